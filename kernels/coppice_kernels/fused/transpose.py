"""Laying the rows of a product's input side by side."""

import triton
import triton.language as tl
from torch import Tensor

_INPUTS_AT_ONCE = 64


@triton.jit(do_not_specialize=["rows"])
def _transpose(
    x_ptr: tl.tensor,
    out_ptr: tl.tensor,
    x_stride: tl.tensor,
    rows: tl.tensor,
    inputs: tl.tensor,
    HEIGHT: tl.constexpr,
    BM: tl.constexpr,
    BK: tl.constexpr,
) -> None:
    row = tl.program_id(0) * BM + tl.arange(0, BM)[:, None]
    column = tl.program_id(1) * BK + tl.arange(0, BK)[None, :]
    x = tl.load(x_ptr + row.to(tl.int64) * x_stride + column, (row < rows) & (column < inputs), 0)
    lane = (tl.program_id(0) * BM // HEIGHT).to(tl.int64)
    tl.store(out_ptr + (lane * inputs + column) * HEIGHT + row % HEIGHT, x, column < inputs)


def transposed(x: Tensor, height: int) -> Tensor:
    """[tiles of rows, inputs, height], padded with rows of zeros."""
    rows, inputs = x.shape
    out = x.new_empty(triton.cdiv(rows, height), inputs, height)
    at_once = min(height, 32)
    grid = len(out) * height // at_once, triton.cdiv(inputs, _INPUTS_AT_ONCE)
    _transpose[grid](x, out, x.stride(0), rows, inputs, height, at_once, _INPUTS_AT_ONCE)
    return out
