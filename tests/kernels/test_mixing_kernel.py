"""The kernel that mixes a drafter's opinion with an MTP head's, against its twin."""

import pytest
import torch

from coppice_kernels.layouts import Choices, Noise
from tests.checkpoints import DEVICE
from tests.kernels.twins import GPU, check, each_dtype, ints, randn


@each_dtype
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's, about NaN
@pytest.mark.parametrize(("listed", "proposals", "in_int8"), [(32, 16, True), (5, 2, False)])
def test_children_are_mixed(dtype, listed, proposals, in_int8):
    width = 5120 if GPU else 80
    ids = torch.rand(2, 9, 60, device=DEVICE).topk(listed + proposals).indices.int()
    scores = (3 * randn(*ids.shape)).log_softmax(2).sort(descending=True).values
    scores[0, 3, 3:] = -torch.inf
    scores[1, 4] = torch.nan
    drafted = Choices(scores, ids, torch.randint(-1, 9, ids.shape, device=DEVICE).int())
    states, depths = ints([[2, 3, 3], [4, 8, 2]]), ints([[0, 1, 2], [2, 1, 1]])
    proposed = ids.take_along_dim(states.long()[..., None], 1)[..., listed - 1 : -1].contiguous()  # one is listed
    rows = torch.randint(-127, 128, (60, width), device=DEVICE).char() if in_int8 else randn(60, width, dtype=dtype)
    scales = torch.rand(60, device=DEVICE) / 50 if in_int8 else None
    hidden = (3 * randn(2, 3, width) / width**0.5).to(dtype)
    mixture = torch.rand(2, 3, 3, device=DEVICE)
    noise = Noise(ints([70, 3]), torch.tensor([0.0, 0.9], device=DEVICE), torch.randint(2**62, (2,), device=DEVICE))
    children, _ = check("mix_children", hidden, proposed, states, depths, drafted, 6, mixture, noise, rows, scales)
    counts = [[listed + proposals - 1, 3 + proposals, 3 + proposals], [proposals, *[listed + proposals - 1] * 2]]
    assert children.scores.isfinite().sum(2).tolist() == counts
