"""Matrices held in fewer than 16 bits a weight, in the one order that the kernels read.

A matrix is padded and cut into tiles of TILE outputs by TILE inputs, each contiguous. A row of tiles is a *strip*. A
tile's inputs fall into *runs* of 32, or of 16 for fp4. Its bits fall into *planes*, which give each output as many
16-bit words as a run has inputs. Word j of every plane holds only input j of the runs, so a run is a dense block, and
decoding it moves nothing between threads. A bf12 tile is stored as four *sheets*, each with eight words of every
plane. So a kernel with no room for a whole tile still reads whole cache lines, and tensor cores load them from shared
memory as they lie.

    int4, int8     (code - 8 or 128) * scale
    uint4, uint8   (code - zero) * scale, with a zero point for each group
    fp8            an e4m3 number * scale
    fp4            an e2m1 number * an e4m3 scale for 16 inputs * the row's scale; this is NVFP4
    bf12           bfloat16 with no loss; see `twelve_bits`
"""

from collections.abc import Callable, Iterable
from itertools import chain
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

TILE = 128
RUN = 32
FP4_GROUP = 16
BAND = 32  # outputs that share a list of outliers
MOST_FEW_ROWS = 512  # beyond this, arithmetic dominates and cuBLAS is worth unpacking the matrix for
FP4_SCALE_BIAS = 13  # of the exponent in a recoded fp4 scale

Format = Literal["int4", "uint4", "int8", "uint8", "fp8", "fp4", "bf12"]
BITS: dict[Format, int] = {"int4": 4, "uint4": 4, "fp4": 4, "int8": 8, "uint8": 8, "fp8": 8, "bf12": 12}
# Where the four bits of an fp4 code lie in a word, for each of its runs: the mantissa, the exponent's two, the sign.
# The first run's are where a bfloat16 has them, and the others' are as few steps away as can be.
FP4_BITS = ((6, 7, 8, 15), (3, 4, 5, 12), (0, 1, 2, 9), (14, 10, 11, 13))
_E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)


class Codes(NamedTuple):
    """A quantised matrix [N, K] in no checkpoint's packing."""

    format: Format
    codes: Tensor  # [N, K] uint8
    scales: Tensor  # [N, ceil(K / group)]; for fp4 they must be e4m3 numbers of at least 0, in any dtype
    group: int  # 32, 64 or 128; for fp4, 16
    zeros: Tensor | None = None  # as `scales`; for uint4 and uint8
    row_scales: Tensor | None = None  # [N]; for fp4
    order: Tensor | None = None  # the input that each column stands for, if they are not in order


class Outliers(NamedTuple):
    """The weights that bf12 cannot hold. All lists have the same room, so a kernel finds one with no look-up."""

    counts: Tensor  # [bands] int32
    places: Tensor  # [bands, room] int32: input * BAND + the output's place in its band
    values: Tensor  # [bands, room] bfloat16


class Packed(NamedTuple):
    """Experts add a leading axis to each tensor."""

    format: Format
    outputs: int
    inputs: int
    words: Tensor  # [strips, input tiles, sheets * planes, TILE, run / sheets] int16
    # [strips, input tiles, entries, TILE] int32. An entry is one group's float32 scale, with any zero point in its last
    # 4 or 8 bits. For fp4 it is four groups' scales, a byte each: 5 bits of exponent, then 3 of mantissa.
    # After `pair_scales` it is int16 and twice as wide, and each entry's two halves are two groups' bfloat16 scales.
    scales: Tensor | None = None
    row_scales: Tensor | None = None  # [strips, TILE] float32; for fp4 and bf12
    outliers: Outliers | None = None  # for bf12
    unpacked: Tensor | None = None  # what `unpack` gives, if it is kept for products of many rows

    @property
    def tensors(self) -> list[Tensor]:
        return [
            tensor
            for tensor in (self.words, self.scales, self.row_scales, *(self.outliers or ()))
            if tensor is not None
        ]

    @property
    def scale_entries(self) -> int:
        """For each output of a tile."""
        return 0 if self.scales is None else self.scales.shape[-2]

    def expert(self, number: int) -> "Packed":
        return self._indexed(number)

    def from_strip(self, strip: int) -> "Packed":
        """Without the outputs before this strip."""
        rest = self._indexed(slice(strip, None))._replace(outputs=self.outputs - strip * TILE)
        if self.outliers is None:
            return rest
        return rest._replace(outliers=Outliers(*(tensor[strip * TILE // BAND :] for tensor in self.outliers)))

    def _indexed(self, index: int | slice) -> "Packed":
        return self._replace(
            words=self.words[index],
            unpacked=None,
            scales=None if self.scales is None else self.scales[index],
            row_scales=None if self.row_scales is None else self.row_scales[index],
        )


def stack_experts(experts: list[Packed], stack: Callable[[list[Tensor]], Tensor] = torch.stack) -> Packed:
    def stacked(tensors: list[Tensor | None]) -> Tensor | None:
        present = [tensor for tensor in tensors if tensor is not None]
        return stack(present) if present else None

    assert experts[0].outliers is None
    return experts[0]._replace(
        words=stack([expert.words for expert in experts]),
        scales=stacked([expert.scales for expert in experts]),
        row_scales=stacked([expert.row_scales for expert in experts]),
    )


def to_tiles(x: Tensor, width: int = TILE) -> Tensor:
    """[N, columns] as [strips, input tiles, TILE, width], padded with zeros."""
    x = F.pad(x, (0, -x.shape[1] % width, 0, -len(x) % TILE))
    return x.view(-1, TILE, x.shape[1] // width, width).transpose(1, 2)


def from_tiles(tiles: Tensor) -> Tensor:
    return tiles.transpose(1, 2).flatten(2).flatten(0, 1)


def to_strips(x: Tensor) -> Tensor:
    """[N] as [strips, TILE], padded with zeros."""
    return F.pad(x, (0, -len(x) % TILE)).view(-1, TILE)


def run_length(format: Format) -> int:
    return FP4_GROUP if format == "fp4" else RUN


def count_sheets(format: Format) -> int:
    return 4 if format == "bf12" else 1


def _words(codes: Tensor, format: Format) -> Tensor:
    """A plane's runs lie in its words from the low bits up."""
    runs = to_tiles(codes).unflatten(3, (-1, run_length(format)))
    if BITS[format] == 4:
        runs = runs[..., ::2, :] | runs[..., 1::2, :] << 4
    low_and_high_bytes = runs.unflatten(3, (-1, 2)).permute(0, 1, 3, 2, 5, 4)
    return low_and_high_bytes.contiguous().view(torch.int16)[..., 0]


def _move_bits(words: Tensor, sources: Iterable[int], destinations: Iterable[int]) -> Tensor:
    moved = torch.zeros_like(words)
    for source, destination in zip(sources, destinations, strict=True):
        moved |= (words >> source & 1) << destination
    return moved


def _zero_point_mask(format: Format) -> int:
    return 2 ** BITS[format] - 1 if format in ("uint4", "uint8") else 0


def _pack_fp4(matrix: Codes) -> Packed:
    """Scales are recoded with no denormals, so that decoding one is a shift. That leaves no 0: the codes say it."""
    assert matrix.row_scales is not None and matrix.group == FP4_GROUP
    outputs, inputs = matrix.codes.shape
    scales = matrix.scales.float()
    vanishes = (scales == 0).repeat_interleave(FP4_GROUP, dim=1)[:, :inputs]
    exponent_and_mantissa = scales.clamp(min=2**-9).contiguous().view(torch.int32) >> 20
    recoded = (exponent_and_mantissa + (FP4_SCALE_BIAS - 127 << 3)).to(torch.uint8)
    entries = to_tiles(recoded, TILE // FP4_GROUP).contiguous().view(torch.int32).mT.contiguous()
    words = _move_bits(_words(matrix.codes.masked_fill(vanishes, 0), "fp4"), range(16), chain(*FP4_BITS))
    return Packed("fp4", outputs, inputs, words, entries, to_strips(matrix.row_scales.float()))


def pack(matrix: Codes) -> Packed:
    """The columns stay as they are, so a matrix with an `order` needs its inputs gathered."""
    if matrix.format == "fp4":
        return _pack_fp4(matrix)
    entries = matrix.scales.float().contiguous().view(torch.int32)
    if mask := _zero_point_mask(matrix.format):
        assert matrix.zeros is not None
        entries = entries & ~mask | matrix.zeros.int()
    entries = to_tiles(entries, TILE // matrix.group).mT.contiguous()
    outputs, inputs = matrix.codes.shape
    return Packed(matrix.format, outputs, inputs, _words(matrix.codes, matrix.format), entries)


def pair_scales(packed: Packed) -> Packed:
    """With two groups' scales in each entry, if the format allows. In groups of 32, int4 then takes a tenth less.

    It is for a model in bfloat16, whose kernels round each scale to that anyway.
    """
    if packed.format not in ("int4", "int8") or packed.scale_entries == 1:
        return packed
    assert packed.scales is not None
    halves = packed.scales.view(torch.float32).bfloat16().view(torch.int16)
    return packed._replace(scales=halves.unflatten(-2, (-1, 2)).mT.flatten(-2).contiguous())


def _unpaired(scales: Tensor) -> Tensor:
    if scales.dtype == torch.int32:
        return scales
    return scales.unflatten(-1, (TILE, 2)).mT.flatten(-3, -2).int() << 16


def dequantise(packed: Packed) -> Tensor:
    """The float32 matrix [N, K], from any format but bf12."""
    assert packed.scales is not None
    bits = BITS[packed.format]
    words = _move_bits(packed.words, chain(*FP4_BITS), range(16)) if packed.format == "fp4" else packed.words
    runs = [plane >> shift & 2**bits - 1 for plane in words.unbind(2) for shift in range(0, 16, bits)]
    codes = from_tiles(torch.cat(runs, dim=3))
    entries = from_tiles(_unpaired(packed.scales).mT).contiguous()
    if packed.format == "fp4":
        assert packed.row_scales is not None
        magnitudes = torch.tensor(_E2M1, device=codes.device)
        values = torch.cat([magnitudes, -magnitudes])[codes.int()].unflatten(1, (-1, FP4_GROUP))
        scales = (entries.view(torch.uint8).int() + (127 - FP4_SCALE_BIAS << 3) << 20).view(torch.float32)
        matrix = (values * scales[..., None]).flatten(1) * packed.row_scales.view(-1, 1)
        return matrix[: packed.outputs, : packed.inputs]
    codes = codes.unflatten(1, (entries.shape[1], -1))
    mask = _zero_point_mask(packed.format)
    if packed.format == "fp8":
        values = codes.to(torch.uint8).view(torch.float8_e4m3fn).float()
    else:
        values = codes - ((entries & mask)[..., None] if mask else 2 ** (bits - 1))
    scales = (entries & ~mask).view(torch.float32)
    return (values * scales[..., None]).flatten(1)[: packed.outputs, : packed.inputs]
