"""A product with few rows and few outputs, for which cuBLAS takes two launches or few multiprocessors."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .dense import dense_product

_MOST_ROWS = 64
_MOST_MULTIPLICATIONS = 2**25
_EDGE = 4


@triton.jit(do_not_specialize=["rows"])
def _thin_product(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    out_ptr: tl.tensor,
    x_stride: tl.tensor,
    rows: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    EDGE: tl.constexpr,
    BK: tl.constexpr,
) -> None:
    """Tiles too small for tensor cores, so that every multiprocessor has one."""
    row, output = tl.program_id(0) * EDGE + tl.arange(0, EDGE), tl.program_id(1) * EDGE + tl.arange(0, EDGE)
    x_ptr += tl.minimum(row, rows - 1)[:, None, None] * x_stride
    weight_ptr += tl.minimum(output, N - 1)[None, :, None] * K
    acc = tl.zeros((EDGE, EDGE, BK), tl.float32)
    for first in tl.static_range(0, K, BK):
        column = first + tl.arange(0, BK)[None, None, :]
        x, weight = tl.load(x_ptr + column, column < K, 0), tl.load(weight_ptr + column, column < K, 0)
        acc += x.to(tl.float32) * weight.to(tl.float32)
    tl.store(
        out_ptr + row[:, None] * N + output[None, :], tl.sum(acc, 2), (row[:, None] < rows) & (output[None, :] < N)
    )


def thin_product(x: Tensor, weight: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    is_thin = len(x) <= _MOST_ROWS and len(x) * weight.numel() <= _MOST_MULTIPLICATIONS
    return (multiply_thin if is_thin else dense_product)(x, weight, dtype)


def multiply_thin(x: Tensor, weight: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    out = x.new_empty(len(x), len(weight), dtype=dtype)
    _thin_product[(triton.cdiv(len(x), _EDGE), triton.cdiv(len(weight), _EDGE))](
        x, weight, out, x.stride(0), len(x), *weight.shape, _EDGE, 1024, num_warps=4
    )
    return out
