"""Writing a packed matrix out whole, for products of many rows."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..packing import BAND, TILE, Packed
from .decode import decode_run, load_planes, row_gain, run_of, word_pointers

_TILE = tl.constexpr(TILE)
_BAND = tl.constexpr(BAND)
_OUTPUTS_AT_ONCE = 64
_OUTLIERS_AT_ONCE = 128


@triton.jit
def _unpack(
    words_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    row_scales_ptr: tl.tensor,
    out_ptr: tl.tensor,
    FORMAT: tl.constexpr,
    ENTRIES: tl.constexpr,
    BN: tl.constexpr,
) -> None:
    DTYPE: tl.constexpr = out_ptr.dtype.element_ty
    RUN: tl.constexpr = run_of(FORMAT)
    i, tiles = tl.program_id(0), tl.num_programs(0)
    output = tl.program_id(1) * BN + tl.arange(0, BN)
    number = output // _TILE * tiles + i
    planes = load_planes(word_pointers(words_ptr, number, output, FORMAT), FORMAT)
    gain = row_gain(row_scales_ptr, output, FORMAT, DTYPE)
    at = out_ptr + (output[:, None].to(tl.int64) * tiles + i) * _TILE + tl.arange(0, RUN)[None, :]
    for run in tl.static_range(_TILE // RUN):
        weights = decode_run(planes, scales_ptr, number, output, run, FORMAT, ENTRIES, DTYPE)
        tl.store(at + run * RUN, weights.to(tl.float32) * gain)


@triton.jit
def _put_outliers(
    counts_ptr: tl.tensor,
    places_ptr: tl.tensor,
    values_ptr: tl.tensor,
    out_ptr: tl.tensor,
    room: tl.tensor,
    out_stride: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    band = tl.program_id(0)
    count = tl.load(counts_ptr + band)
    for first in tl.range(0, count, BLOCK, num_stages=1):
        number = first + tl.arange(0, BLOCK)
        place = tl.load(places_ptr + band * room + number, number < count, 0)
        value = tl.load(values_ptr + band * room + number, number < count)
        output = (band * _BAND + place % _BAND).to(tl.int64)
        tl.store(out_ptr + output * out_stride + place // _BAND, value, number < count)


def unpack(weight: Packed, dtype: torch.dtype) -> Tensor:
    if weight.unpacked is not None:
        return weight.unpacked.to(dtype)
    strips, tiles = weight.words.shape[:2]
    matrix = weight.words.new_empty(strips * TILE, tiles * TILE, dtype=dtype)
    _unpack[(tiles, len(matrix) // _OUTPUTS_AT_ONCE)](
        weight.words, weight.scales, weight.row_scales, matrix, weight.format, weight.scale_entries, _OUTPUTS_AT_ONCE
    )
    if weight.outliers is not None:
        bands, room = weight.outliers.places.shape
        _put_outliers[(bands,)](*weight.outliers, matrix, room, matrix.stride(0), _OUTLIERS_AT_ONCE)
    return matrix[: weight.outputs, : weight.inputs]
