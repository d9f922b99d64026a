"""What a request does to the logits before a token is drawn."""

import torch
from torch import Tensor

from ..layouts import DISCOURAGED, Adjustments, TreeRows


def adjust(logits: Tensor, rows: TreeRows, held: Adjustments, allowed: Tensor, first_id: int) -> Tensor:
    """New logits [R, V] for the tokens from `first_id` on: bias, penalties, early stop tokens, then the mask.

    A node's counts are its slot's plus the tokens on its path below the root. `allowed` [R, words] has a bit for each
    token of the whole vocabulary, and is read only for masked slots.
    """
    nodes, ids = rows.mask.shape[1], torch.arange(logits.shape[1], device=logits.device) + first_id
    out = logits.clone()
    for row, (slot, position) in enumerate(zip(rows.slots.tolist(), rows.positions.tolist(), strict=True)):
        tabled, presence, frequency, repetition, first_stop, masked = held.settings[slot].tolist()
        x, root = out[row], row // nodes * nodes
        if tabled:
            path = rows.tokens[root + 1 : root + nodes][rows.mask[row // nodes, row % nodes, 1:] > 0]
            counts = held.counts[slot] + 2 * (path[:, None] == ids).sum(0)
            x = x + held.bias[slot]
            x = torch.where(counts > 0, torch.where(x > 0, x / repetition, x * repetition), x)
            x = x - frequency * (counts // 2) - presence * (counts > 1)
        if position + 1 < first_stop:
            x = torch.where(torch.isin(ids, held.stops[slot]), DISCOURAGED, x)
        out[row] = torch.where(allowed[row, ids // 32] >> ids % 32 & 1 > 0, x, -torch.inf) if masked else x
    return out
