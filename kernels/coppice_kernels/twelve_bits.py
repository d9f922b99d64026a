"""bf12: a bfloat16 matrix in 12 bits a weight, with no loss.

Nearly all of a row's weights lie in the 16 binades up to its largest. So a weight keeps its sign and its 7 mantissa
bits, and 4 bits say which of those binades it is in. The kernels complete that *code* to a bfloat16 from 2**-15 up to
2, and the row's scale, a power of two, makes it the weight.

Any other weight is an *outlier*: a tiny one, a zero, a denormal, an infinity. It is listed apart. Its code is 0, which
stands for 2**-15, and products take that away again when they add the outlier in.

Planes 0 to 2 hold the first three runs' codes where a bfloat16 has them. That leaves bits 11 to 14 of each word
free, and the fourth run's codes are cut up to fill those.
"""

import torch
from torch import Tensor

from .packing import BAND, RUN, TILE, Outliers, Packed, count_sheets, from_tiles, to_strips, to_tiles

_SHEETS = count_sheets("bf12")
_BINADES = 16
_SPECIAL = 255  # the exponent of infinities and NaNs
_SIGN = 0x8000
# A band with a greater share of outliers would hold up a product for longer than its smaller size saves.
_MOST_OUTLIERS = 1 / 256
_ROOM_STEP = 32
_WEIGHTS_AT_ONCE = 2**24  # packing takes about 30 bytes of memory for each


def _encode(rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each weight's code, each row's scale, and which weights are outliers."""
    bits = rows.contiguous().view(torch.int16).int() & 0xFFFF
    exponents = bits >> 7 & 255
    largest = exponents.masked_fill(exponents == _SPECIAL, 0).amax(1, keepdim=True)
    top = largest.clamp(min=_BINADES)  # so that the lowest binade is not that of the denormals
    lowest = top - (_BINADES - 1)
    in_range = (exponents >= lowest) & (exponents <= top)
    codes = torch.where(in_range, bits - (lowest << 7), 0)
    # A row with no normal number has a scale of 0. Its zeros are then no outliers: they need only their signs.
    free_zero = (largest == 0) & (bits & ~_SIGN == 0)
    scales = torch.where(largest > 0, top << 23, 0).view(torch.float32)
    return torch.where(free_zero, bits, codes), scales[:, 0], ~(in_range | free_zero)


def _to_planes(codes: Tensor) -> Tensor:
    runs = to_tiles(codes).unflatten(3, (4, RUN)).transpose(2, 3)
    last = runs[:, :, 3]
    nibbles = torch.stack([last & 15, last >> 4 & 15, last >> 8 & 7 | last >> 12 & 8], dim=2)
    planes = (runs[:, :, :3] | nibbles << 11).to(torch.int16)
    return planes.unflatten(4, (_SHEETS, -1)).movedim(4, 2).flatten(2, 3)


def _from_planes(words: Tensor) -> Tensor:
    planes = words.int().unflatten(2, (_SHEETS, -1)).movedim(2, 4).flatten(4)
    low, middle, high = (planes >> 11 & 15).unbind(2)
    last = low | middle << 4 | (high & 7) << 8 | (high & 8) << 12
    return from_tiles(torch.cat([*(planes & 0x87FF).unbind(2), last], dim=3))


def _list_outliers(matrix: Tensor, found: Tensor, counts: Tensor) -> Outliers:
    """`found` [outliers, 2] are their outputs, rising, and their inputs. `counts` is for each band."""
    most = 0 if matrix.is_meta else int(counts.max())
    room = (most // _ROOM_STEP + 1) * _ROOM_STEP
    places = counts.new_zeros(len(counts), room)
    values = matrix.new_zeros(len(counts), room)
    if most:
        output, column = found.T
        band = output // BAND
        number = torch.arange(len(found), device=found.device) - (counts.cumsum(0) - counts)[band]
        places[band, number] = (column * BAND + output % BAND).int()
        values.view(torch.int16)[band, number] = matrix.view(torch.int16)[output, column]
    return Outliers(counts, places, values)


def pack_twelve_bits(matrix: Tensor) -> Packed | None:
    """None if the bfloat16 matrix [N, K] has too many outliers. On the meta device it is taken to have none."""
    outputs, inputs = matrix.shape
    strips, tiles = -(-outputs // TILE), -(-inputs // TILE)
    words = matrix.new_empty(strips, tiles, _SHEETS * 3, TILE, RUN // _SHEETS, dtype=torch.int16)
    scales = matrix.new_empty(strips, TILE, dtype=torch.float32)
    counts = matrix.new_empty(strips, TILE // BAND, dtype=torch.int32)
    found = [matrix.new_empty(0, 2, dtype=torch.int64)]
    step = max(_WEIGHTS_AT_ONCE // (TILE * inputs), 1)
    for strip in () if matrix.is_meta else range(0, strips, step):
        these = slice(strip, strip + step)
        codes, row_scales, is_outlier = _encode(matrix[strip * TILE : (strip + step) * TILE])
        counts[these] = to_strips(is_outlier.sum(1)).unflatten(1, (-1, BAND)).sum(2)
        if counts[these].max() > _MOST_OUTLIERS * BAND * inputs:
            return None
        words[these] = _to_planes(codes)
        scales[these] = to_strips(row_scales)
        found.append(is_outlier.nonzero())
        found[-1][:, 0] += strip * TILE
    outliers = _list_outliers(matrix, torch.cat(found), counts.flatten())
    return Packed("bf12", outputs, inputs, words, None, scales, outliers)


def unpack_twelve_bits(packed: Packed) -> Tensor:
    """The bfloat16 matrix, bit for bit."""
    assert packed.row_scales is not None and packed.outliers is not None
    top = packed.row_scales.view(torch.int32).view(-1, 1) >> 23
    lowest = (top - (_BINADES - 1)).clamp(min=0)
    bits = (_from_planes(packed.words) + (lowest << 7)).to(torch.int16)
    if not bits.is_meta:
        counts, places, values = packed.outliers
        listed = torch.arange(places.shape[1], device=places.device) < counts[:, None]
        band = listed.nonzero()[:, 0]
        bits[band * BAND + places[listed] % BAND, places[listed] // BAND] = values.view(torch.int16)[listed]
    return bits.view(torch.bfloat16)[: packed.outputs, : packed.inputs]
