"""Attention over paged keys and values."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from ..int8_kv import Int8Kv, Kv
from ..layouts import PAGE_SIZE


def read_kv(kv: Kv, choose: Callable[[Tensor], Tensor], dtype: torch.dtype) -> Tensor:
    """The keys and values at the locations that `choose` takes from a tensor."""
    if isinstance(kv, Int8Kv):
        return Int8Kv(choose(kv.words), choose(kv.scales)).decode(dtype)
    return choose(kv)


def gather_kv(kv: Kv, pages: Tensor, length: int, dtype: torch.dtype) -> Tensor:
    used = pages[: -(-length // PAGE_SIZE)]

    def choose(held: Tensor) -> Tensor:
        return held.unflatten(2, (-1, PAGE_SIZE)).index_select(2, used).flatten(2, 3)[:, :, :length]

    return read_kv(kv, choose, dtype)


def as_multiplied(q: Tensor, kv: Kv) -> Tensor:
    return Int8Kv.encode(q).decode(q.dtype) if isinstance(kv, Int8Kv) else q


def attend(q: Tensor, kv: Tensor, visible: Tensor | None) -> Tensor:
    out = F.scaled_dot_product_attention(q.transpose(0, 1)[None], kv[:1], kv[1:], visible, enable_gqa=True)
    return out[0].transpose(0, 1).flatten(1)


def gated(parts: list[Tensor], gate: Tensor | None) -> Tensor:
    out = torch.cat(parts)
    return out if gate is None else (out * gate.float().sigmoid()).to(out.dtype)


def tree_attention(
    q: Tensor,
    gate: Tensor | None,
    kv: Kv,
    scratch: Kv,
    pages: Tensor,
    slots: Tensor,
    positions: Tensor,
    mask: Tensor,
    window: int,
) -> Tensor:
    """Each row of q [R, heads, D] sees its slot's cache up to the root, and the scratch rows that `mask` allows.

    With a window, position p sees cached position j only if p - j < window. `slots` is [B] and `positions` [R].
    Returns [R, heads * D], times the sigmoid of `gate` if there is one. The scratch has the cache's format.
    """
    q = as_multiplied(q, kv)
    nodes = mask.shape[1]
    own = read_kv(scratch, lambda held: held[:, :, : len(q)], q.dtype)
    parts = []
    for b, (slot, length) in enumerate(zip(slots.tolist(), positions[::nodes].tolist(), strict=True)):
        rows = slice(b * nodes, (b + 1) * nodes)
        both = torch.cat([gather_kv(kv, pages[slot], length, q.dtype), own[:, :, rows]], dim=2)
        visible = F.pad(mask[b].bool(), (length, 0), value=True)
        if window:
            visible[:, :length] = positions[rows, None] - torch.arange(length, device=q.device) < window
        parts.append(attend(q[rows], both, visible))
    return gated(parts, gate)


def prefill_attention(q: Tensor, gate: Tensor | None, kv: Kv, pages: Tensor, spans: Tensor, longest: int) -> Tensor:
    """Causal attention for packed spans whose own keys are already cached. `longest` bounds a span's rows."""
    q = as_multiplied(q, kv)
    parts = []
    for slot, start, row, count in spans.tolist():
        keys = torch.arange(start + count, device=q.device)
        cached = gather_kv(kv, pages[slot], start + count, q.dtype)
        parts.append(attend(q[row : row + count], cached, keys <= keys[start:, None]))
    return gated(parts, gate)
