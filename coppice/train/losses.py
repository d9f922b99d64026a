"""Losses through the target's output head. Logits are large, so they are made in chunks and never kept."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from coppice_kernels import ops_for

_LOGITS_AT_ONCE = 2**28


def output_losses(
    hidden: Tensor, output: Tensor, labels: Tensor, look: Callable[[Tensor, slice], None] | None = None
) -> tuple[Tensor, Tensor]:
    """Each row's cross-entropy and likeliest token, for `hidden` [B, depths, H] and the head `output` [V, H].

    A negative label gives a loss with no meaning. `look` is shown each chunk's logits, and which blocks those are.
    """
    ops = ops_for(hidden.device)
    count = max(_LOGITS_AT_ONCE // len(output) // hidden.shape[1] // 16, 1) * 16
    gradient = torch.zeros_like(hidden)
    losses = []
    likeliest = []
    for first in range(0, len(hidden), count):
        some = slice(first, first + count)
        logits = hidden[some].detach().contiguous() @ output.T
        likeliest.append(logits.argmax(2))
        if look:
            look(logits, some)
        wanted = labels[some].flatten().clamp(min=0)
        losses.append(ops.cross_entropy(logits.flatten(0, 1), wanted, torch.ones_like(wanted, dtype=torch.float32)))
        if hidden.requires_grad:  # cross_entropy has overwritten the logits with their gradient
            gradient[some] = logits @ output
    # The loss was differentiated by hand as far as `hidden`. This product is 0, and carries that further back.
    return torch.cat(losses).view_as(labels) + ((hidden - hidden.detach()) * gradient).sum(2), torch.cat(likeliest)


@torch.no_grad()
def expected_rows(last_states: Tensor, output: Tensor, temperature: float) -> Tensor:
    """For each of the target's last hidden states [R, H]: the mean row of `output` under the target's distribution."""
    chunks = last_states.split(max(_LOGITS_AT_ONCE // len(output), 1))
    with torch.autocast(output.device.type, enabled=False):  # it would keep the probabilities in float32
        return torch.cat([((states / temperature) @ output.T).softmax(1) @ output for states in chunks])


def distilled(losses: Tensor, hidden: Tensor, output: Tensor, labels: Tensor, expected: Tensor) -> Tensor:
    """`output_losses` against the target's whole distribution, which teaches more than the one token that it drew.

    A cross-entropy is the normaliser less the label's logit. So only that logit changes, to its mean.
    """
    return losses + (hidden * (F.embedding(labels.clamp(min=0), output).float() - expected)).sum(2)
