"""The chunked losses, whose gradients are worked out by hand, against torch's own."""

import pytest
import torch
import torch.nn.functional as F

from coppice.train import losses
from tests.checkpoints import DEVICE


@pytest.mark.parametrize("distils", [False, True])
def test_losses_and_gradients_are_those_of_a_cross_entropy(monkeypatch, distils):
    monkeypatch.setattr(losses, "_LOGITS_AT_ONCE", 1000)
    torch.manual_seed(0)
    hidden, last_states = torch.randn(2, 40, 3, 8, device=DEVICE)
    output, weights = torch.randn(50, 8, device=DEVICE), torch.rand(40, 3, device=DEVICE)
    labels = torch.randint(50, (40, 3), device=DEVICE)
    logits = hidden.requires_grad_() @ output.T
    truth = (last_states @ output.T / 0.6).softmax(2).mT if distils else labels
    wanted = F.cross_entropy(logits.mT, truth, reduction="none")

    found, likeliest = losses.output_losses(hidden, output, labels)
    if distils:
        expected = losses.expected_rows(last_states.flatten(0, 1), output, 0.6).view_as(hidden)
        found = losses.distilled(found, hidden, output, labels, expected)
    assert torch.equal(likeliest, logits.argmax(2))
    gradients = [torch.autograd.grad((each * weights).sum(), hidden) for each in (found, wanted)]
    torch.testing.assert_close((found, gradients[0]), (wanted, gradients[1]), atol=1e-4, rtol=1e-4)
