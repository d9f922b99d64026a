"""Attention over paged keys and values."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..layouts import PAGE_SIZE


def _gather(kv: Tensor, pages: Tensor, length: int) -> Tensor:
    used = pages[: -(-length // PAGE_SIZE)]
    return kv.unflatten(2, (-1, PAGE_SIZE)).index_select(2, used).flatten(2, 3)[:, :, :length]


def _attend(q: Tensor, kv: Tensor, visible: Tensor) -> Tensor:
    out = F.scaled_dot_product_attention(q.transpose(0, 1)[None], kv[:1], kv[1:], visible, enable_gqa=True)
    return out[0].transpose(0, 1).flatten(1)


def _gated(parts: list[Tensor], gate: Tensor | None) -> Tensor:
    out = torch.cat(parts)
    return out if gate is None else (out * gate.float().sigmoid()).to(out.dtype)


def tree_attention(
    q: Tensor,
    gate: Tensor | None,
    kv: Tensor,
    scratch: Tensor,
    pages: Tensor,
    slots: Tensor,
    positions: Tensor,
    mask: Tensor,
    window: int,
) -> Tensor:
    """Each row of q [R, heads, D] sees its slot's cache up to the root, and the scratch rows that `mask` allows.

    With a window, position p sees cached position j only if p - j < window. `slots` is [B] and `positions` [R].
    Returns [R, heads * D], times the sigmoid of `gate` if there is one.
    """
    nodes = mask.shape[1]
    parts = []
    for b, (slot, length) in enumerate(zip(slots.tolist(), positions[::nodes].tolist(), strict=True)):
        rows = slice(b * nodes, (b + 1) * nodes)
        both = torch.cat([_gather(kv, pages[slot], length), scratch[:, :, rows]], dim=2)
        visible = F.pad(mask[b].bool(), (length, 0), value=True)
        if window:
            visible[:, :length] = positions[rows, None] - torch.arange(length, device=q.device) < window
        parts.append(_attend(q[rows], both, visible))
    return _gated(parts, gate)


def prefill_attention(q: Tensor, gate: Tensor | None, kv: Tensor, pages: Tensor, spans: Tensor, longest: int) -> Tensor:
    """Causal attention for packed spans whose own keys are already cached. `longest` bounds a span's rows."""
    parts = []
    for slot, start, row, count in spans.tolist():
        keys = torch.arange(start + count, device=q.device)
        parts.append(_attend(q[row : row + count], _gather(kv, pages[slot], start + count), keys <= keys[start:, None]))
    return _gated(parts, gate)
