import copy

import pytest
import torch

from coppice.models.optimisers import Float32Muon, make_optimisers


@pytest.mark.parametrize("shape", [(8, 24), (24, 8)])
def test_the_cpus_muon_goes_on_from_torchs_state_as_torch_does(shape):
    torch.manual_seed(0)
    ours = torch.nn.Linear(*shape)
    theirs = copy.deepcopy(ours)
    our_muon = make_optimisers(ours)[0]
    their_muon = torch.optim.Muon([theirs.weight], lr=0.1, weight_decay=0.1, adjust_lr_fn="match_rms_adamw")
    theirs.weight.grad = torch.randn_like(theirs.weight)
    their_muon.step()
    ours.load_state_dict(theirs.state_dict())
    our_muon.load_state_dict(copy.deepcopy(their_muon.state_dict()))
    start = ours.weight.detach().clone()

    for _ in range(5):
        ours.weight.grad = theirs.weight.grad = torch.randn_like(start)
        our_muon.step()
        their_muon.step()

    assert isinstance(our_muon, Float32Muon)
    assert (ours.weight - theirs.weight).norm() < 0.04 * (theirs.weight - start).norm()
