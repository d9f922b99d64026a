"""Products with packed matrices."""

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..channel import MESSAGE_BYTES, MOVERS, UNIT_BYTES, Channel, cuts_for
from ..packing import BAND, MOST_FEW_ROWS, TILE, Packed
from .decode import multiply_tiles, row_gain
from .exchange import INTERPRETED, exchange, link_arguments, move, pack_cuts, tell_movers, wave_bytes
from .hardware import hardware, precision
from .outliers import add_outliers, outlier_bands
from .pointwise import silu_mul
from .product_tilings import (
    USUAL_ROWS,
    Tiling,
    choose_tiling,
    count_programs,
    exact_tiling,
    linked_tiling,
    tuned_tiling,
)
from .shared_blocks import arrive, leave, store_part, sum_parts
from .transpose import transposed
from .unpack import unpack

_TILE = tl.constexpr(TILE)
_BAND = tl.constexpr(BAND)
_MOVERS = tl.constexpr(MOVERS)
_UNIT_BYTES = tl.constexpr(UNIT_BYTES)
_MOST_SHARED_BLOCKS = 2**15
_LARGE_CARD_BYTES = 64 * 2**30  # on a smaller one, what the cache leaves over would hold few matrices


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


@triton.jit
def _deal_wave(
    cuts: tl.tensor,
    wave: tl.tensor,
    most: tl.tensor,
    tiles: tl.tensor,
    outputs: tl.tensor,
    BN: tl.constexpr,
    ITEM_BYTES: tl.constexpr,
) -> tl.tensor:
    """A wave's first block, its tiles in all, and how many of the `most` programs share them.

    A multiple of the blocks gives no program two, which is worth leaving a quarter of them idle.
    """
    begin, end = wave_bytes(cuts, wave, outputs * ITEM_BYTES)
    blocks = tl.cdiv(end - begin, BN * ITEM_BYTES)
    sharers = tl.minimum(most // blocks, tl.cdiv(tiles, 2))
    programs = tl.where((4 * sharers * blocks >= 3 * most) | (sharers < most // blocks), sharers * blocks, most)
    return begin // (BN * ITEM_BYTES), blocks * tiles, tl.minimum(programs, blocks * tiles)


@triton.jit(do_not_specialize=["rows", "waves", "cuts"])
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
    link: tl.tensor,
    waves: tl.tensor,
    cuts: tl.tensor,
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
    SUMMED_ROWS: tl.constexpr,
    PARTS: tl.constexpr,
    TOGETHER: tl.constexpr,
    STAGES: tl.constexpr,
    PRECISION: tl.constexpr,
    STEPS: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    COPIES: tl.constexpr,
    LISTED: tl.constexpr,
) -> None:
    """Programs take equal runs of tiles, which may start and end within a block of BN outputs.

    Of those that share a block, the last to finish adds up the parts, or if TOGETHER each adds up some rows.
    With a `link` they do so for one wave of blocks after another, and a few more programs swap each finished wave.
    """
    ITEM_BYTES: tl.constexpr = out_ptr.dtype.element_ty.primitive_bitwidth // 8
    tiles, all_blocks, lanes = tl.cdiv(inputs, _TILE), tl.cdiv(outputs, BN), tl.cdiv(rows, BM)
    index, workers = tl.program_id(0), tl.num_programs(0)
    if link is not None:
        workers -= 2 * _MOVERS
        if not INTERPRETED:  # the movers start first, but the interpreter must end with them
            index = (index + workers) % tl.num_programs(0)
        if index >= workers:
            move(index - workers, out_ptr, link, rows, outputs * ITEM_BYTES, waves, cuts, lanes, COPIES)
            return
    lane, program, most = index % lanes, index // lanes, workers // lanes
    row = lane * BM + tl.arange(0, BM)
    INPUT_STRIDE: tl.constexpr = BM if TRANSPOSED else 1
    if TRANSPOSED:
        rows_ptr = x_ptr + lane.to(tl.int64) * inputs * BM + tl.arange(0, BM)
    else:
        rows_ptr = x_ptr + tl.minimum(row, rows - 1).to(tl.int64) * x_stride
    all_waves = 1 if link is None else waves
    for wave in tl.range(all_waves, num_stages=1, disable_licm=True):
        if link is None:
            first_block, work, programs = 0, all_blocks * tiles, most
        else:
            first_block, work, programs = _deal_wave(cuts, wave, most, tiles, outputs, BN, ITEM_BYTES)
        run_begin, run_end = program * work // programs, tl.minimum((program + 1) * work // programs, work)
        for in_wave in tl.range(run_begin // tiles, tl.cdiv(run_end, tiles), num_stages=1, disable_licm=True):
            block, start = first_block + in_wave, in_wave * tiles
            begin, end = tl.maximum(run_begin - start, 0), tl.minimum(run_end - start, tiles)
            output = block_outputs(block, tl.arange(0, BN), outputs, BN, GATED)
            if BN > _TILE:  # the last block may reach past the padding
                output = tl.where(output < tl.cdiv(outputs, _TILE) * _TILE, output, output % _TILE)
            output = tl.max_contiguous(tl.multiple_of(output, 8), 8)
            gain = row_gain(row_scales_ptr, output, FORMAT, x_ptr.dtype.element_ty)
            first_sharer = ((start + 1) * programs - 1) // work
            sharer, sharers = program - first_sharer, ((start + tiles) * programs - 1) // work - first_sharer + 1
            if counts_ptr is not None:  # the first outliers are asked for now, so that they arrive with the weights
                band, number = outlier_bands(block, outputs, BN, GATED, LISTED)
                number += sharer * LISTED
                exists = (band * _BAND < outputs) & (number < room)
                count = tl.load(counts_ptr + band, exists, 0)
                place = tl.load(places_ptr + band * room + number, exists, 0)
                value = tl.load(values_ptr + band * room + number, exists, 0)
            acc = gain * multiply_tiles(
                rows_ptr,
                words_ptr,
                scales_ptr,
                output,
                begin,
                end,
                inputs,
                FORMAT,
                ENTRIES,
                WHOLE_TILES,
                STAGES,
                PRECISION,
                INPUT_STRIDE,
                STEPS,
            )
            if counts_ptr is not None:  # the block's sharers take the lists in turns
                stride = sharers * LISTED
                for _ in tl.range(0, tl.max(count - number), stride, num_stages=1):
                    following = number + stride
                    next_place = tl.load(places_ptr + band * room + following, following < count, 0)
                    next_value = tl.load(values_ptr + band * room + following, following < count, 0)
                    acc = add_outliers(
                        acc, rows_ptr, INPUT_STRIDE, output, gain, band, place, value, number < count, PRECISION
                    )
                    number, place, value = following, next_place, next_value

            is_stored = sharers == 1
            if is_stored:
                store_block(out_ptr, acc, block, row, rows, outputs, GATED)
            else:
                # A program is the first sharer of at most one block, and a later sharer of at most one other.
                meeting = (lane * all_waves + wave) * most + first_sharer
                block_parts_ptr = parts_ptr + 2 * meeting * BN * BM
                store_part(block_parts_ptr + sharer * BN * BM, acc)
                adders = 1
                if TOGETHER:  # a program with two blocks would keep the second's sharers waiting
                    adders = tl.where(programs * tiles % work == 0, tl.minimum(sharers, BM // SUMMED_ROWS), 1)
                adder = arrive(arrivals_ptr + meeting, sharer, sharers, adders, link[7] if TOGETHER else None)
                if adder < adders:
                    for first in tl.range(adder * SUMMED_ROWS, BM, adders * SUMMED_ROWS, num_stages=1):
                        total = sum_parts(block_parts_ptr + first * BN, sharers, BN, BM, SUMMED_ROWS, PARTS)
                        some = lane * BM + first + tl.arange(0, SUMMED_ROWS)
                        store_block(out_ptr, total, block, some, rows, outputs, GATED)
                    is_stored = leave(arrivals_ptr + meeting, sharers, adders)
            if link is not None:  # noqa: SIM102
                if is_stored:
                    tell_movers(link, wave, tl.minimum(outputs - block * BN, BN) * ITEM_BYTES)


@cache
def _arrivals(device: torch.device) -> Tensor:
    """Counters that every launch leaves at 0."""
    return torch.zeros(_MOST_SHARED_BLOCKS, dtype=torch.int64, device=device)


def _launch(
    x: Tensor,
    weight: Packed,
    out: Tensor,
    tiling: Tiling,
    programs: int,
    channel: Channel | None = None,
    theirs: Tensor | None = None,
    cuts: tuple[int, ...] = (),
) -> None:
    """`programs` are for each tile of rows. An `out` that is half as wide as the product gets its `silu_mul`."""
    lanes = triton.cdiv(len(x), tiling.rows)
    if tiling.transposes:
        x = transposed(x, tiling.rows)
    link = link_arguments(theirs, channel) if channel and theirs is not None else None
    waves, packed_cuts = pack_cuts(cuts)
    meetings = lanes * waves * programs
    assert meetings <= _MOST_SHARED_BLOCKS
    together = tiling.together and link is not None and not INTERPRETED
    _packed_product[(lanes * programs + (2 * MOVERS if link else 0),)](
        x,
        weight.words,
        weight.scales,
        weight.row_scales,
        *(weight.outliers or (None, None, None)),
        out,
        x.new_empty(2 * meetings, tiling.outputs, tiling.rows, dtype=torch.float32),
        _arrivals(x.device),
        link,
        waves,
        packed_cuts,
        x.stride(0),
        len(out),
        weight.outputs,
        weight.inputs,
        weight.outliers.places.shape[1] if weight.outliers else 0,
        weight.format,
        weight.scale_entries,
        weight.inputs % TILE == 0,
        out.shape[1] < weight.outputs,
        tiling.rows,
        tiling.outputs,
        tiling.summed_rows,
        tiling.parts,
        together,
        tiling.stages,
        precision(x.dtype),
        tiling.steps,
        tiling.transposes,
        channel.copies if channel else 0,
        tiling.listed,
        num_warps=tiling.warps,
        maxnreg=tiling.registers,
        launch_cooperative_grid=together,
    )


def multiply_packed(
    x: Tensor, weight: Packed, dtype: torch.dtype, *, gated: bool = False, exact: bool = False
) -> Tensor:
    """If `exact`, the runs of tiles depend on the weight alone, and so does the order of every sum."""
    dealt_rows = USUAL_ROWS if exact else len(x)
    tiling = choose_tiling(x, dealt_rows, weight)
    if not exact:
        tiling = tuned_tiling(tiling, x, weight, "gated" if gated else f"to {dtype}")
    blocks = triton.cdiv(weight.outputs, tiling.outputs)
    programs = count_programs(tiling, triton.cdiv(dealt_rows, tiling.rows), blocks, weight.words.shape[1], x.device)
    if exact:
        tiling = exact_tiling(x, weight, tiling)
    most_rows = _MOST_SHARED_BLOCKS // programs * tiling.rows
    if len(x) > most_rows:  # there would be too few counters
        pieces = x.split(most_rows)
        return torch.cat([multiply_packed(piece, weight, dtype, gated=gated, exact=exact) for piece in pieces])
    out = x.new_empty(len(x), weight.outputs // 2 if gated else weight.outputs, dtype=dtype)
    _launch(x, weight, out, tiling, programs)
    return out


def gains_from_unpacked(device: torch.device) -> bool:
    return hardware(device).memory_bytes >= _LARGE_CARD_BYTES


def _suits_cublas(x: Tensor, weight: Packed) -> bool:
    """It wins sooner on a matrix that need not be unpacked first, and sooner still with a data-centre card's cores."""
    if weight.unpacked is None:
        return len(x) > MOST_FEW_ROWS
    return len(x) > (64 if hardware(x.device).roomy else 192)


def packed_product(x: Tensor, weight: Packed, dtype: torch.dtype | None = None) -> Tensor:
    dtype = dtype or x.dtype
    if _suits_cublas(x, weight) and dtype == x.dtype:
        return x @ unpack(weight, dtype).T
    if _suits_cublas(x, weight) and weight.unpacked is not None:
        return torch.mm(x, weight.unpacked.T, out_dtype=dtype)
    return multiply_packed(x, weight, dtype)


def packed_exchange(x: Tensor, weight: Packed, channel: Channel) -> tuple[Tensor, Tensor]:
    cuts = cuts_for(len(x), weight.outputs, weight.inputs, x.element_size())
    if _suits_cublas(x, weight) or weight.outputs * x.element_size() % UNIT_BYTES:
        ours = packed_product(x, weight)
        return ours, exchange(ours, channel, cuts)
    ours, theirs = x.new_empty(len(x), weight.outputs), x.new_empty(len(x), weight.outputs)
    assert ours.nbytes <= MESSAGE_BYTES
    tiling = tuned_tiling(linked_tiling(x, weight), x, weight, "exchanged")
    programs = (tiling.resident * hardware(x.device).multiprocessors - 2 * MOVERS) // triton.cdiv(len(x), tiling.rows)
    _launch(x, weight, ours, tiling, max(programs, 1), channel, theirs, cuts)
    return ours, theirs


def can_gate(weight: Packed) -> bool:
    """Whether a product's kernel can apply `silu_mul` itself: each half of the outputs must be whole bands."""
    return weight.outputs % (2 * BAND) == 0


def packed_silu_mul(x: Tensor, weight: Packed) -> Tensor:
    if _suits_cublas(x, weight) or not can_gate(weight):
        return silu_mul(packed_product(x, weight))
    return multiply_packed(x, weight, x.dtype, gated=True)
