"""Products with quantised matrices and with experts.

The weights are each product's left operand, which tensor cores take from registers, so they are unpacked where they are
used. The few rows of x are the right operand, which may be narrow.
"""

from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..layouts import Routes
from ..packing import TILE, Packed
from .hardware import hardware, precision, tile

_TILE = tl.constexpr(TILE)
_MOST_FEW_ROWS = 256  # beyond this, arithmetic dominates and cuBLAS is worth unpacking the matrix for
_MOST_STRIPS = 2**16


class _Tiling(NamedTuple):
    rows: int
    outputs: int
    warps: int
    stages: int
    resident: int  # programs for each multiprocessor


def _tiling(x: Tensor, rows: int, outputs: int, bits: int) -> _Tiling:
    if x.dtype == torch.float32:
        return _Tiling(16, 64, 4, 1, 2)
    if not hardware(x.device).roomy:
        return _Tiling(tile(rows, 64), 64 if bits == 16 else 128, 4, 3 if rows <= 32 else 2, 2)
    if bits == 16:
        return _Tiling(tile(rows, 128), 64 if rows <= 32 else 128, 4, 3, 0)
    if rows <= 32:
        return _Tiling(tile(rows, 32), 128, 4, 3, 3 if bits == 4 and outputs > 2**15 else 2)
    return _Tiling(tile(rows, 128), 128, 8, 3, 2 if rows <= 64 else 1)


@triton.constexpr_function
def _to_bfloat16(field: int, bits: int) -> str:
    """PTX for two words at once; the compiler would take them one by one. An int4 field comes out 128 too high."""
    if bits == 4:
        return f"{{.reg .b32 t; shr.b32 t, $1, {4 * field}; lop3.b32 $0, t, 0x000F000F, 0x43004300, 0xEA;}}"
    return (
        f"{{.reg .b32 t, u; shl.b32 t, $1, {8 - 8 * field}; shr.b32 u, t, 4; and.b32 t, t, 0x80008000;"
        " lop3.b32 $0, u, 0x07F007F0, t, 0xEA;}"
    )


@triton.jit
def _field(
    words: tl.tensor,
    scales_ptr: tl.tensor,
    F: tl.constexpr,
    BITS: tl.constexpr,
    GROUPS: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """The weights in field F of a tile. An FP8 number's bits, moved into a wider float, give it times 2**-120."""
    stored = tl.load(scales_ptr + F * BITS * GROUPS // 16 * _TILE)[:, None]
    zero, scale = stored & 15, (stored & -16).to(tl.float32, bitcast=True)
    if DTYPE == tl.bfloat16:  # noqa: SIM300
        x = tl.inline_asm_elementwise(_to_bfloat16(F, BITS), "=r,r", [words], tl.bfloat16, is_pure=True, pack=2)
        if BITS == 4:
            return (x - (zero | 0x4300).to(tl.int16).to(tl.bfloat16, bitcast=True)) * scale.to(DTYPE)
        else:
            return x * (scale * 2.0**120).to(DTYPE)
    elif BITS == 4:
        return (((words >> 4 * F & 15) - zero).to(tl.float32) * scale).to(DTYPE)
    else:
        byte = words.to(tl.int32) >> 8 * F
        return (((byte & 0x80) << 24 | (byte & 0x7F) << 20).to(tl.float32, bitcast=True) * 2.0**120 * scale).to(DTYPE)


@triton.jit
def _accumulate(
    x_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    matrix: tl.tensor,
    first: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    BITS: tl.constexpr,
    GROUPS: tl.constexpr,
    BN: tl.constexpr,
    STAGES: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """[BN, rows] for the outputs from `first` on, over input tiles `begin` to `end`; `x_ptr` points at each row."""
    W: tl.constexpr = _TILE * BITS // 16
    WHOLE: tl.constexpr = K % _TILE.value == 0
    word, output, acc = tl.arange(0, W), tl.arange(0, BN), tl.zeros((BN, x_ptr.shape[0]), tl.float32)
    if BITS == 16:
        words_ptr = weights_ptr + (matrix.to(tl.int64) * N + tl.minimum(first + output, N - 1))[:, None] * K
    else:
        strip = (matrix * tl.cdiv(N, _TILE) + first // _TILE).to(tl.int64) * tl.cdiv(K, _TILE)
        words_ptr = weights_ptr + (strip * _TILE + first % _TILE.value + output[:, None]) * W
        scales_ptr += strip * GROUPS * _TILE + first % _TILE.value
    for i in tl.range(begin, end, num_stages=STAGES):  # naming the stages has the scales' loads pipelined too
        if BITS == 16:
            words = tl.load(words_ptr + i * W + word[None, :], (i * W + word[None, :] < K) | WHOLE, 0)
        else:
            words = tl.load(words_ptr + i * _TILE * W + word[None, :])
        for f in tl.static_range(16 // BITS):
            column = i * _TILE + f * W + word[:, None]
            x = tl.load(x_ptr[None, :] + column, (column < K) | WHOLE, 0)
            block = words
            if BITS < 16:
                block = _field(words, scales_ptr + i * GROUPS * _TILE + output, f, BITS, GROUPS, x.dtype)
            acc = tl.dot(block, x, acc, input_precision=PRECISION)
    return acc


@triton.jit(do_not_specialize=["rows"])
def _packed_product(
    x_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    out_ptr: tl.tensor,
    parts_ptr: tl.tensor,
    arrivals_ptr: tl.tensor,
    x_stride: tl.tensor,
    rows: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    BITS: tl.constexpr,
    GROUPS: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    STAGES: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """Programs take equal runs of tiles, which may start and end within a strip of outputs.

    Of those that share a strip, the last to finish adds up the parts, in a fixed order, so timing cannot change a bit.
    """
    TILES: tl.constexpr = (K - 1) // _TILE.value + 1
    STRIPS: tl.constexpr = (N + BN - 1) // BN
    program, programs, row = tl.program_id(1), tl.num_programs(1), tl.program_id(0) * BM + tl.arange(0, BM)
    begin, end = program * (STRIPS * TILES) // programs, (program + 1) * (STRIPS * TILES) // programs
    rows_ptr = x_ptr + tl.minimum(row, rows - 1).to(tl.int64) * x_stride
    for strip in tl.range(begin // TILES, tl.cdiv(end, TILES), num_stages=1):
        start, output = strip * TILES, strip * BN + tl.arange(0, BN)[:, None]
        span = tl.maximum(begin - start, 0), tl.minimum(end - start, TILES)
        acc = _accumulate(
            rows_ptr,
            weights_ptr,
            scales_ptr,
            program * 0,
            strip * BN,
            span[0],
            span[1],
            N,
            K,
            BITS,
            GROUPS,
            BN,
            STAGES,
            PRECISION,
        )
        at, inside = out_ptr + row[None, :].to(tl.int64) * N + output, (row[None, :] < rows) & (output < N)
        low, high = (
            ((start + 1) * programs - 1) // (STRIPS * TILES),
            ((start + TILES) * programs - 1) // (STRIPS * TILES),
        )
        if TILES == 1 or low == high:  # Triton 3.6 fails on a branch that it can prove dead
            tl.store(at, acc, inside)
        else:
            place = tl.program_id(0) * (programs + STRIPS) + strip
            part_ptr = parts_ptr + place * BN * BM + tl.arange(0, BN)[:, None] * BM + tl.arange(0, BM)[None, :]
            tl.store(part_ptr + program * BN * BM, acc)
            tl.debug_barrier()
            if tl.atomic_add(arrivals_ptr + place, 1) == high - low:
                total = tl.zeros((BN, BM), tl.float32)
                for other in tl.range(low, high + 1, 2, num_stages=1):
                    second = tl.load(part_ptr + tl.minimum(other + 1, high) * BN * BM, cache_modifier=".cg")
                    total += tl.load(part_ptr + other * BN * BM, cache_modifier=".cg") + tl.where(
                        other < high, second, 0
                    )
                tl.store(at, total, inside)
                tl.store(arrivals_ptr + place, 0)


@triton.jit
def _unpack(
    weights_ptr: tl.tensor, scales_ptr: tl.tensor, out_ptr: tl.tensor, BITS: tl.constexpr, GROUPS: tl.constexpr
) -> None:
    W: tl.constexpr = _TILE * BITS // 16
    number = tl.program_id(1).to(tl.int64) * tl.num_programs(0) + tl.program_id(0)
    output, word = tl.arange(0, _TILE), tl.arange(0, W)[None, :]
    words = tl.load(weights_ptr + (number * _TILE + output[:, None]) * W + word)
    out_ptr += (
        (tl.program_id(1).to(tl.int64) * _TILE + output[:, None]) * tl.num_programs(0) + tl.program_id(0)
    ) * _TILE
    for f in tl.static_range(16 // BITS):
        block = _field(words, scales_ptr + number * GROUPS * _TILE + output, f, BITS, GROUPS, out_ptr.dtype.element_ty)
        tl.store(out_ptr + f * W + word, block)


@cache
def _arrivals(device: torch.device) -> Tensor:
    """Counters that every launch leaves at 0."""
    return torch.zeros(_MOST_STRIPS, dtype=torch.int32, device=device)


def packed_product(x: Tensor, weight: Packed) -> Tensor:
    (rows, inputs), (strips, tiles, _, _) = x.shape, weight.words.shape
    if rows > _MOST_FEW_ROWS:
        matrix = x.new_empty(strips * TILE, tiles * TILE)
        _unpack[(tiles, strips)](*weight[:2], matrix, weight.bits, weight.groups, num_warps=8)
        return x @ matrix[: weight.outputs, :inputs].T
    tiling, out = _tiling(x, rows, weight.outputs, weight.bits), x.new_empty(rows, weight.outputs)
    lanes, strips = triton.cdiv(rows, tiling.rows), triton.cdiv(weight.outputs, tiling.outputs)
    programs = max(min(tiling.resident * hardware(x.device).multiprocessors // lanes, strips * tiles // 4), 1)
    if programs // strips * strips > 0.9 * programs:  # nearly as even, and no program has two strips
        programs -= programs % strips
    parts = x.new_empty(lanes * (programs + strips), tiling.outputs, tiling.rows, dtype=torch.float32)
    _packed_product[(lanes, programs)](
        *(x, *weight[:2], out, parts, _arrivals(x.device), x.stride(0), rows, weight.outputs, inputs),
        *(weight.bits, weight.groups, tiling.rows, tiling.outputs, tiling.stages, precision(x.dtype)),
        num_warps=tiling.warps,
        maxnreg=min(2048 // (tiling.resident * tiling.warps) // 8 * 8, 255),  # so that all programs run at once
    )
    return out


@triton.jit
def _expert_product(
    x_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    order_ptr: tl.tensor,
    bounds_ptr: tl.tensor,
    out_ptr: tl.tensor,
    SHARING: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    BITS: tl.constexpr,
    GROUPS: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    STAGES: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """The programs of an expert that no row chose read nothing. SHARING choices have one row of x."""
    expert, first = tl.program_id(2), tl.program_id(1) * BN
    begin, end, output = (
        tl.load(bounds_ptr + expert),
        tl.load(bounds_ptr + expert + 1),
        first + tl.arange(0, BN)[:, None],
    )
    for start in tl.range(begin + tl.program_id(0) * BM, end, tl.num_programs(0) * BM, num_stages=1):
        at = start + tl.arange(0, BM)
        choice = tl.load(order_ptr + tl.minimum(at, end - 1)).to(tl.int64)
        rows_ptr, tiles = x_ptr + choice // SHARING * K, tl.cdiv(K, _TILE)
        acc = _accumulate(
            rows_ptr, weights_ptr, scales_ptr, expert, first, 0, tiles, N, K, BITS, GROUPS, BN, STAGES, PRECISION
        )
        tl.store(out_ptr + choice[None, :] * N + output, acc, (at[None, :] < end) & (output < N))


def expert_product(x: Tensor, weights: Tensor | Packed, routes: Routes) -> Tensor:
    choices, experts = len(routes.order), len(routes.bounds) - 1
    tensors: tuple[Tensor, Tensor | None]
    if isinstance(weights, Packed):
        tensors, outputs, bits, groups = weights[:2], weights.outputs, weights.bits, weights.groups
    else:
        tensors, outputs, bits, groups = (weights, None), weights.shape[1], 16, 1
    # Only the longest and the shortest prefill run at start-up, so there are two tilings.
    busy = 2 * triton.cdiv(choices, experts)
    tiling, out = _tiling(x, 16 if busy <= 32 else 64, outputs, bits), x.new_empty(choices, outputs)
    _expert_product[(triton.cdiv(busy, tiling.rows), triton.cdiv(outputs, tiling.outputs), experts)](
        *(x, *tensors, routes.order, routes.bounds, out, choices // len(x), outputs, x.shape[1]),
        *(bits, groups, tiling.rows, tiling.outputs, tiling.stages, precision(x.dtype)),
        num_warps=tiling.warps,
    )
    return out
