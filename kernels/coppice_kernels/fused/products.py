"""Products with packed matrices."""

from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..packing import BAND, BITS, TILE, Packed
from .decode import multiply_tiles, row_gain
from .hardware import Hardware, hardware, precision, tile
from .pointwise import silu_mul
from .unpack import unpack

_TILE = tl.constexpr(TILE)
_BAND = tl.constexpr(BAND)
_OUTLIERS_AT_ONCE = tl.constexpr(16)  # of each band
_MOST_FEW_ROWS = 512  # beyond this, arithmetic dominates and cuBLAS is worth unpacking the matrix for
_MOST_SHARED_BLOCKS = 2**16
_USUAL_ROWS = 32  # exact products are dealt to programs as those of this many rows are


class _Tiling(NamedTuple):
    rows: int
    outputs: int
    warps: int
    stages: int
    resident: int  # programs for each multiprocessor

    @property
    def registers(self) -> int:
        """The most that a thread may take if all programs are to run at once."""
        return min(2048 // (self.resident * self.warps) // 8 * 8, 255)


def _data_centre_tiling(rows: int, weight: Packed) -> _Tiling:
    """The best of many that were timed on an H100, at the 27B's shapes."""
    bits, rows = BITS[weight.format], tile(rows, 128)
    is_small = weight.outputs * weight.inputs < 2**25
    is_long = weight.outputs > 2**15
    if rows == 128:
        return _Tiling(rows, 128, 8, 3, 1)
    if bits == 12:
        return _Tiling(rows, 64, 4, 4, 2)
    if rows == 64:
        return _Tiling(rows, 128, 4, 4, 2) if bits == 4 else _Tiling(rows, 128, 8, 3, 2)
    if weight.format == "fp4":  # its decoding is the longest, and a third program hides some of that
        return _Tiling(rows, 128, 4, 3, 2 if is_small else 3)
    if is_small:
        return _Tiling(rows, 64, 4, 4, 2)
    if bits == 4 and is_long:
        return _Tiling(rows, 128, 4, 4, 3) if rows == 16 else _Tiling(rows, 128, 4, 5, 2)
    return _Tiling(rows, 128, 4, 4 if bits == 4 else 3, 2)


def _step_bytes(rows: int, outputs: int, weight: Packed) -> int:
    """The shared memory that a program needs for each step that it reads ahead."""
    return outputs * (TILE * BITS[weight.format] // 8 + 4 * weight.scale_entries) + rows * TILE * 2


def _workstation_tiling(rows: int, weight: Packed, card: Hardware) -> _Tiling:
    """The first choice in which each program has shared memory for two steps, so that it reads while it multiplies."""
    bits, rows = BITS[weight.format], tile(rows, 64)
    choices = [(128, 4, 2), (256, 8, 1)] if bits == 4 else [(128, 4, 2), (64, 4, 2), (128, 8, 1)]
    for outputs, warps, resident in choices:
        buffers = min(card.shared_bytes_each(resident) // _step_bytes(rows, outputs, weight), 3)
        if buffers >= 2:
            return _Tiling(rows, outputs, warps, buffers + 1, resident)
    raise RuntimeError(f"a GPU with {card.shared_bytes} bytes of shared memory is too small for packed products")


def _tiling(x: Tensor, rows: int, weight: Packed) -> _Tiling:
    card = hardware(x.device)
    if x.dtype == torch.float32:
        return _Tiling(16, 128, 4, 1, 2)
    return _data_centre_tiling(rows, weight) if card.roomy else _workstation_tiling(rows, weight, card)


def _exact_tiling(x: Tensor, weight: Packed, usual: _Tiling) -> _Tiling:
    """The usual blocks of outputs, for the rows of x."""
    rows = tile(len(x), 2 * _USUAL_ROWS)
    if rows <= _USUAL_ROWS or x.dtype == torch.float32:
        return usual._replace(rows=min(rows, usual.rows))
    card, step_bytes = hardware(x.device), _step_bytes(rows, usual.outputs, weight)
    resident = 2 if card.shared_bytes_each(2) >= (3 if card.roomy else 2) * step_bytes else 1
    buffers = min(card.shared_bytes_each(resident) // step_bytes, 3)
    return usual._replace(rows=rows, stages=buffers + (not card.roomy), resident=resident)


def _programs(tiling: _Tiling, lanes: int, blocks: int, tiles: int, device: torch.device) -> int:
    """As many as run at once. A multiple of the blocks gives no program two, which is worth a few more tiles each."""
    card, work = hardware(device), blocks * tiles
    programs = max(min(tiling.resident * card.multiprocessors // lanes, work // 4), 1)
    multiple = programs - programs % blocks
    spare_tiles = 8 if card.roomy else 3
    return multiple if multiple and work / multiple <= work / programs + spare_tiles else programs


@triton.jit
def block_outputs(
    block: tl.tensor, place: tl.tensor, outputs: tl.tensor, BN: tl.constexpr, GATED: tl.constexpr
) -> tl.tensor:
    """The output at each place of a block. When GATED, eight gates alternate with their eight values.

    Tensor cores leave results that are eight places apart with one thread, which can then multiply them.
    """
    if GATED:
        return block * (BN // 2) + place // 16 * 8 + place % 8 + place // 8 % 2 * (outputs // 2)
    else:
        return block * BN + place


@triton.jit
def _outlier_bands(block: tl.tensor, outputs: tl.tensor, BN: tl.constexpr, GATED: tl.constexpr) -> tl.tensor:
    """The block's bands share the columns of a small tile evenly. For each column: its band, and a list's entry."""
    column = tl.arange(0, BN // _BAND * _OUTLIERS_AT_ONCE)
    number = column // _OUTLIERS_AT_ONCE
    if GATED:
        band = (block * (BN // 2) + number % 2 * (outputs // 2)) // _BAND + number // 2
    else:
        band = block * (BN // _BAND) + number
    return band, column % _OUTLIERS_AT_ONCE


@triton.jit
def _add_outliers(
    acc: tl.tensor,
    rows_ptr: tl.tensor,
    output: tl.tensor,
    gain: tl.tensor,
    band: tl.tensor,
    place: tl.tensor,
    value: tl.tensor,
    listed: tl.tensor,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """Each outlier is a column of a small tile, which is 0 but for its own output, over a gathered input."""
    x = tl.load(rows_ptr[None, :] + (place // _BAND)[:, None], listed[:, None], 0)
    owns = output[:, None] == (band * _BAND + place % _BAND)[None, :]
    stand_in = gain * 2.0**-15  # what its code of 0 has already added
    acc = tl.dot(tl.where(owns, (-stand_in).to(x.dtype), 0), x, acc, input_precision=PRECISION)
    return tl.dot(tl.where(owns, value.to(x.dtype)[None, :], 0), x, acc, input_precision=PRECISION)


@triton.jit
def _sum_parts(part_ptr: tl.tensor, first: tl.tensor, last: tl.tensor) -> tl.tensor:
    """Two at a time, so that their loads overlap."""
    total = tl.zeros(part_ptr.shape, tl.float32)
    for start in tl.range(first, last + 1, 2, num_stages=1):
        for i in tl.static_range(2):
            exists = tl.zeros(part_ptr.shape, tl.int32) + (start + i) <= last
            total += tl.load(part_ptr + (start + i) * part_ptr.numel, exists, 0, cache_modifier=".cg")
    return total


@triton.jit
def store_block(
    out_ptr: tl.tensor,
    acc: tl.tensor,
    block: tl.tensor,
    row: tl.tensor,
    rows: tl.tensor,
    outputs: tl.tensor,
    GATED: tl.constexpr,
) -> None:
    BN: tl.constexpr = acc.shape[0]
    BM: tl.constexpr = acc.shape[1]
    if GATED:
        gate, value = acc.reshape(BN // 16, 2, 8, BM).permute(0, 2, 3, 1).reshape(BN // 2, BM, 2).split()
        result, width = gate * tl.sigmoid(gate) * value, outputs // 2
        width = tl.multiple_of(width, _BAND)
    else:
        result, width = acc, outputs
    column = block * result.shape[0] + tl.arange(0, result.shape[0])[:, None]
    tl.store(out_ptr + row[None, :].to(tl.int64) * width + column, result, (row[None, :] < rows) & (column < width))


@triton.jit(do_not_specialize=["rows"])
def _packed_product(
    x_ptr: tl.tensor,
    words_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    row_scales_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    places_ptr: tl.tensor,
    values_ptr: tl.tensor,
    out_ptr: tl.tensor,
    parts_ptr: tl.tensor,
    arrivals_ptr: tl.tensor,
    x_stride: tl.tensor,
    rows: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    room: tl.tensor,
    FORMAT: tl.constexpr,
    ENTRIES: tl.constexpr,
    WHOLE_TILES: tl.constexpr,
    GATED: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    STAGES: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """Programs take equal runs of tiles, which may start and end within a block of BN outputs.

    Of those that share a block, the last to finish adds up the parts, in a fixed order, so timing cannot change a bit.
    """
    tiles, blocks = tl.cdiv(inputs, _TILE), tl.cdiv(outputs, BN)
    program, programs, work = tl.program_id(1), tl.num_programs(1), blocks * tiles
    run_begin, run_end = program * work // programs, (program + 1) * work // programs
    row = tl.program_id(0) * BM + tl.arange(0, BM)
    rows_ptr = x_ptr + tl.minimum(row, rows - 1).to(tl.int64) * x_stride
    for block in tl.range(run_begin // tiles, tl.cdiv(run_end, tiles), num_stages=1):
        start = block * tiles
        begin, end = tl.maximum(run_begin - start, 0), tl.minimum(run_end - start, tiles)
        output = block_outputs(block, tl.arange(0, BN), outputs, BN, GATED)
        if BN > _TILE:  # the last block may reach past the padding
            output = tl.where(output < tl.cdiv(outputs, _TILE) * _TILE, output, output % _TILE)
        output = tl.max_contiguous(tl.multiple_of(output, 8), 8)
        gain = row_gain(row_scales_ptr, output, FORMAT, x_ptr.dtype.element_ty)
        first_sharer = ((start + 1) * programs - 1) // work
        last_sharer = ((start + tiles) * programs - 1) // work
        if counts_ptr is not None:  # the first outliers are asked for now, so that they arrive with the weights
            band, number = _outlier_bands(block, outputs, BN, GATED)
            number += (program - first_sharer) * _OUTLIERS_AT_ONCE
            exists = (band * _BAND < outputs) & (number < room)
            count = tl.load(counts_ptr + band, exists, 0)
            place = tl.load(places_ptr + band * room + number, exists, 0)
            value = tl.load(values_ptr + band * room + number, exists, 0)
        acc = gain * multiply_tiles(
            rows_ptr, words_ptr, scales_ptr, output, begin, end, inputs, FORMAT, ENTRIES, WHOLE_TILES, STAGES, PRECISION
        )
        if counts_ptr is not None:  # the block's sharers take the lists in turns
            stride = (last_sharer - first_sharer + 1) * _OUTLIERS_AT_ONCE
            for _ in tl.range(0, tl.max(count - number), stride, num_stages=1):
                following = number + stride
                next_place = tl.load(places_ptr + band * room + following, following < count, 0)
                next_value = tl.load(values_ptr + band * room + following, following < count, 0)
                acc = _add_outliers(acc, rows_ptr, output, gain, band, place, value, number < count, PRECISION)
                number, place, value = following, next_place, next_value

        if first_sharer == last_sharer:
            store_block(out_ptr, acc, block, row, rows, outputs, GATED)
        else:
            meeting = tl.program_id(0) * (programs + blocks) + block
            part_ptr = parts_ptr + meeting * BN * BM + tl.arange(0, BN)[:, None] * BM + tl.arange(0, BM)[None, :]
            tl.store(part_ptr + program * BN * BM, acc)
            tl.debug_barrier()
            if tl.atomic_add(arrivals_ptr + meeting, 1) == last_sharer - first_sharer:
                total = _sum_parts(part_ptr, first_sharer, last_sharer)
                store_block(out_ptr, total, block, row, rows, outputs, GATED)
                tl.store(arrivals_ptr + meeting, 0)


@cache
def _arrivals(device: torch.device) -> Tensor:
    """Counters that every launch leaves at 0."""
    return torch.zeros(_MOST_SHARED_BLOCKS, dtype=torch.int32, device=device)


def multiply_packed(
    x: Tensor, weight: Packed, dtype: torch.dtype, *, gated: bool = False, exact: bool = False
) -> Tensor:
    """If `exact`, the runs of tiles depend on the weight alone, and so does the order of every sum."""
    dealt_rows = _USUAL_ROWS if exact else len(x)
    tiling = _tiling(x, dealt_rows, weight)
    blocks = triton.cdiv(weight.outputs, tiling.outputs)
    programs = _programs(tiling, triton.cdiv(dealt_rows, tiling.rows), blocks, weight.words.shape[1], x.device)
    if exact:
        tiling = _exact_tiling(x, weight, tiling)
    lanes = triton.cdiv(len(x), tiling.rows)
    most_lanes = _MOST_SHARED_BLOCKS // (programs + blocks)
    if lanes > most_lanes:  # there would be too few counters
        pieces = x.split(most_lanes * tiling.rows)
        return torch.cat([multiply_packed(piece, weight, dtype, gated=gated, exact=exact) for piece in pieces])
    out = x.new_empty(len(x), weight.outputs // 2 if gated else weight.outputs, dtype=dtype)
    parts = x.new_empty(lanes * (programs + blocks), tiling.outputs, tiling.rows, dtype=torch.float32)
    _packed_product[(lanes, programs)](
        x,
        weight.words,
        weight.scales,
        weight.row_scales,
        *(weight.outliers or (None, None, None)),
        out,
        parts,
        _arrivals(x.device),
        x.stride(0),
        len(x),
        weight.outputs,
        weight.inputs,
        weight.outliers.places.shape[1] if weight.outliers else 0,
        weight.format,
        weight.scale_entries,
        weight.inputs % TILE == 0,
        gated,
        tiling.rows,
        tiling.outputs,
        tiling.stages,
        precision(x.dtype),
        num_warps=tiling.warps,
        maxnreg=tiling.registers,
    )
    return out


def packed_product(x: Tensor, weight: Packed, dtype: torch.dtype | None = None) -> Tensor:
    dtype = dtype or x.dtype
    if len(x) > _MOST_FEW_ROWS and dtype == x.dtype:
        return x @ unpack(weight, dtype).T
    return multiply_packed(x, weight, dtype)


def can_gate(weight: Packed) -> bool:
    """Whether a product's kernel can apply `silu_mul` itself: each half of the outputs must be whole bands."""
    return weight.outputs % (2 * BAND) == 0


def packed_silu_mul(x: Tensor, weight: Packed) -> Tensor:
    if len(x) > _MOST_FEW_ROWS or not can_gate(weight):
        return silu_mul(packed_product(x, weight))
    return multiply_packed(x, weight, x.dtype, gated=True)
