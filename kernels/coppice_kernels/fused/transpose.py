"""Laying the rows of a product's input side by side."""

import triton
import triton.language as tl
from torch import Tensor


@triton.jit(do_not_specialize=["rows"])
def _transpose(
    x_ptr: tl.tensor, out_ptr: tl.tensor, x_stride: tl.tensor, rows: tl.tensor, inputs: tl.tensor, EDGE: tl.constexpr
) -> None:
    row = tl.program_id(0) * EDGE + tl.arange(0, EDGE)[:, None]
    column = tl.program_id(1) * EDGE + tl.arange(0, EDGE)[None, :]
    x = tl.load(x_ptr + row.to(tl.int64) * x_stride + column, (row < rows) & (column < inputs), 0)
    tl.store(out_ptr + column * (tl.num_programs(0) * EDGE) + row, x, column < inputs)


def transposed(x: Tensor, rows: int) -> Tensor:
    """[inputs, rows], padded with rows of zeros. `rows` are 16, or a multiple of 32."""
    out = x.new_empty(x.shape[1], rows)
    edge = min(rows, 32)
    _transpose[(rows // edge, triton.cdiv(len(out), edge))](x, out, x.stride(0), *x.shape, edge)
    return out
