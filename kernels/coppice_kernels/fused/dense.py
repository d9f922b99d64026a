"""Products with unpacked matrices: cuBLAS's, and one whose sums have the same order for any number of rows."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from .hardware import hardware, precision
from .products import block_outputs, store_block

_ROW_TILES_AT_ONCE = tl.constexpr(8)


def dense_product(x: Tensor, weight: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    if dtype in (None, x.dtype):
        return F.linear(x, weight)
    return torch.mm(x, weight.T, out_dtype=dtype)


class _Tiling(NamedTuple):
    rows: int
    outputs: int
    warps: int
    stages: int


def _tiling(x: Tensor) -> _Tiling:
    """Each is one that a prefill at start-up gets, so no prompt waits for the compiler."""
    roomy = hardware(x.device).roomy
    if x.dtype == torch.float32:
        return _Tiling(32, 64, 4, 2)
    if len(x) <= 64:
        return _Tiling(32 if len(x) <= 32 else 64, 64, 4, 8 if roomy else 4)
    if len(x) <= 512:
        return _Tiling(128, 128, 4, 3) if roomy else _Tiling(64, 128, 4, 3)
    return _Tiling(256, 128, 8, 3)


@triton.jit
def _place(row_tiles: tl.tensor, blocks: tl.tensor) -> tl.tensor:
    """This program's tile of rows and block of outputs. Those that run at once share both, and so share their reads."""
    first = tl.program_id(0) // (_ROW_TILES_AT_ONCE * blocks) * _ROW_TILES_AT_ONCE
    number, together = tl.program_id(0) - first * blocks, tl.minimum(row_tiles - first, _ROW_TILES_AT_ONCE)
    return first + number % together, number // together


@triton.jit(do_not_specialize=["rows"])
def _ordered_product(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    out_ptr: tl.tensor,
    x_stride: tl.tensor,
    output_stride: tl.tensor,
    input_stride: tl.tensor,
    rows: tl.tensor,
    outputs: tl.tensor,
    K: tl.constexpr,
    GATED: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """One program sums each result, from the first input to the last, so the tiling changes no bit."""
    BK: tl.constexpr = 64
    row_tile, block = _place(tl.cdiv(rows, BM), tl.cdiv(outputs, BN))
    row = row_tile * BM + tl.arange(0, BM)
    output = block_outputs(block, tl.arange(0, BN), outputs, BN, GATED) % outputs
    column = tl.arange(0, BK)
    x_at = x_ptr + (row % rows).to(tl.int64)[None, :] * x_stride + column[:, None]  # spare rows must not all read one
    weight_at = weight_ptr + output.to(tl.int64)[:, None] * output_stride + column[None, :] * input_stride
    acc = tl.zeros((BN, BM), tl.float32)
    for first in range(0, K, BK):
        if K % BK == 0:
            weights, x = tl.load(weight_at), tl.load(x_at)
        else:
            inside = first + column < K
            weights, x = tl.load(weight_at, inside[None, :], 0), tl.load(x_at, inside[:, None], 0)
        acc = tl.dot(weights, x, acc, input_precision=PRECISION)
        x_at += BK
        weight_at += BK * input_stride
    store_block(out_ptr, acc, block, row, rows, outputs, GATED)


def ordered_product(x: Tensor, weight: Tensor, dtype: torch.dtype | None = None, *, gated: bool = False) -> Tensor:
    """If `gated`, it gives `silu_mul` of the product, whose halves must be whole bands."""
    outputs, inputs = weight.shape
    out = x.new_empty(len(x), outputs // 2 if gated else outputs, dtype=dtype or x.dtype)
    tiling = _tiling(x)
    _ordered_product[(triton.cdiv(len(x), tiling.rows) * triton.cdiv(outputs, tiling.outputs),)](
        x,
        weight,
        out,
        x.stride(0),
        *weight.stride(),
        len(x),
        outputs,
        inputs,
        gated,
        tiling.rows,
        tiling.outputs,
        precision(x.dtype),
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )
    return out
