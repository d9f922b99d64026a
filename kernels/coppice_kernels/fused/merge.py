"""Joining the parts of an attention whose keys were split among several programs."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .hardware import tile
from .softmax import store_gated

MOST_SPLITS = 32


def room_for_parts(q: Tensor, splits: int) -> tuple[Tensor, Tensor | None]:
    """What `store_part` writes to. With one split there is only the result itself."""
    rows, heads, dim = q.shape
    if splits == 1:
        return q.new_empty(rows, heads * dim), None
    return q.new_empty(rows, heads, splits, dim), q.new_empty(rows, heads, splits, dtype=torch.float32)


@triton.jit
def store_no_part(sums_ptr: tl.tensor, part: tl.tensor, inside: tl.tensor) -> None:
    """For a split that has no keys."""
    tl.store(sums_ptr + part, -float("inf"), inside)


@triton.jit(do_not_specialize=["splits"])
def _merge(
    parts_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    gate_ptr: tl.tensor,
    out_ptr: tl.tensor,
    splits: tl.tensor,
    GATE_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    D: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    row, head = tl.program_id(0), tl.program_id(1)
    split, dim = tl.arange(0, SPLITS), tl.arange(0, D)
    part = (row * HEADS + head) * splits + split
    sums = tl.load(sums_ptr + part, split < splits, -float("inf"))
    parts = tl.load(parts_ptr + part[:, None] * D + dim[None, :], sums[:, None] > -float("inf"), 0).to(tl.float32)
    weights = tl.exp2(sums - tl.max(sums))
    out = tl.sum(parts * weights[:, None], 0) / tl.sum(weights)
    store_gated(out_ptr, gate_ptr, out, row, head * D + dim, dim < D, HEADS * D, GATE_STRIDE)


def merge(parts: Tensor, sums: Tensor, gate: Tensor | None, most_splits: int | None = None) -> Tensor:
    """Calls with the same `most_splits` share one kernel."""
    rows, heads, splits, dim = parts.shape
    out = parts.new_empty(rows, heads * dim)
    gate_stride = 0 if gate is None else gate.stride(0)
    width = tile(most_splits or splits, MOST_SPLITS)
    _merge[(rows, heads)](
        parts, sums, gate, out, splits, gate_stride, heads, dim, width, num_warps=2 if dim > 64 else 1
    )
    return out
