"""Products with the experts that each row chose."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..layouts import NARROW_TILE, Routes
from ..packing import TILE, Packed
from .decode import multiply_tiles, row_gain
from .hardware import hardware, precision
from .products import block_outputs

_TILE = tl.constexpr(TILE)


class _Tiling(NamedTuple):
    rows: int
    outputs: int
    warps: int
    stages: int


def _tiling(x: Tensor, routes: Routes, packed: bool) -> _Tiling:
    width = routes.tiles.shape[1]
    if x.dtype == torch.float32:
        return _Tiling(min(width, 16), 64, 4, 1)
    if width == NARROW_TILE:
        is_short = packed and x.shape[1] <= 2 * TILE  # each warp's start then weighs as much as its products
        return _Tiling(width, 128 if packed else 64, 2 if is_short else 4, 3)
    if hardware(x.device).roomy:
        return _Tiling(width, 128, 8 if packed else 4, 3)
    return _Tiling(32, 128, 4, 3) if packed else _Tiling(width, 64, 4, 2)


@triton.jit
def _multiply_dense(
    rows_ptr: tl.tensor, outputs_ptr: tl.tensor, K: tl.constexpr, STAGES: tl.constexpr, PRECISION: tl.constexpr
) -> tl.tensor:
    """[outputs, rows], given a pointer to each row of x and to each output's weights."""
    acc = tl.zeros((outputs_ptr.shape[0], rows_ptr.shape[0]), tl.float32)
    for first in tl.range(0, K, _TILE, num_stages=STAGES):
        column = first + tl.arange(0, _TILE)
        inside = (column < K) | (K % _TILE.value == 0)
        weights = tl.load(outputs_ptr[:, None] + column[None, :], inside[None, :], 0)
        x = tl.load(rows_ptr[None, :] + column[:, None], inside[:, None], 0)
        acc = tl.dot(weights, x, acc, input_precision=PRECISION)
    return acc


@triton.jit
def _expert_product(
    x_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    row_scales_ptr: tl.tensor,
    tiles_ptr: tl.tensor,
    owners_ptr: tl.tensor,
    out_ptr: tl.tensor,
    WIDTH: tl.constexpr,
    SHARING: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    FORMAT: tl.constexpr,
    ENTRIES: tl.constexpr,
    GATED: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    STAGES: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """A program takes BN outputs for BM choices of one tile. SHARING choices have one row of x."""
    BLOCKS: tl.constexpr = (N + BN - 1) // BN
    PADDED: tl.constexpr = (N + _TILE - 1) // _TILE * _TILE
    WHOLE_TILES: tl.constexpr = K % _TILE.value == 0
    start, block = tl.program_id(0) // BLOCKS * BM, tl.program_id(0) % BLOCKS
    expert = tl.load(owners_ptr + start // WIDTH)
    first, choice = tl.load(tiles_ptr + start), tl.load(tiles_ptr + start + tl.arange(0, BM))
    if tl.minimum(first, expert) < 0:  # naming the expert has it loaded now, and not after this wait
        return
    rows_ptr = x_ptr + (tl.maximum(choice, first) // SHARING).to(tl.int64) * K
    output = block_outputs(block, tl.arange(0, BN), N, BN, GATED)
    if N % BN != 0:
        output %= N
    if N % 16 == 0:
        output = tl.max_contiguous(tl.multiple_of(output, 8), 8)
    if FORMAT is None:
        acc = _multiply_dense(rows_ptr, weights_ptr + (expert.to(tl.int64) * N + output) * K, K, STAGES, PRECISION)
    else:
        stacked = expert * PADDED + output  # as if all experts were one matrix
        tiles = tl.cdiv(K, _TILE)
        acc = multiply_tiles(
            rows_ptr, weights_ptr, scales_ptr, stacked, 0, tiles, K, FORMAT, ENTRIES, WHOLE_TILES, STAGES, PRECISION
        )
        acc *= row_gain(row_scales_ptr, stacked, FORMAT, x_ptr.dtype.element_ty)
    if GATED:
        gate, value = acc.reshape(BN // 16, 2, 8, BM).permute(0, 2, 3, 1).reshape(BN // 2, BM, 2).split()
        result = gate * tl.sigmoid(gate) * value
    else:
        result = acc
    COLUMNS: tl.constexpr = N // 2 if GATED else N
    column = block * result.shape[0] + tl.arange(0, result.shape[0])[:, None]
    tl.store(out_ptr + choice[None, :].to(tl.int64) * COLUMNS + column, result, (choice >= 0) & (column < COLUMNS))


def expert_product(x: Tensor, weights: Tensor | Packed, routes: Routes, gated: bool = False) -> Tensor:
    tensors: tuple[Tensor | None, ...]
    if isinstance(weights, Packed):
        tensors = weights.words, weights.scales, weights.row_scales
        outputs, format, entries = weights.outputs, weights.format, weights.scale_entries
    else:
        tensors = weights, None, None
        outputs, format, entries = weights.shape[1], None, 0
    tiling = _tiling(x, routes, packed=format is not None)
    out = x.new_empty(routes.experts.numel(), outputs // 2 if gated else outputs)
    _expert_product[(routes.tiles.numel() // tiling.rows * triton.cdiv(outputs, tiling.outputs),)](
        x,
        *tensors,
        routes.tiles,
        routes.owners,
        out,
        routes.tiles.shape[1],
        len(out) // len(x),
        outputs,
        x.shape[1],
        format,
        entries,
        gated,
        tiling.rows,
        tiling.outputs,
        tiling.stages,
        precision(x.dtype),
        num_warps=tiling.warps,
    )
    return out
