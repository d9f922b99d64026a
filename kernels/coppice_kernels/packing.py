"""Quantised matrices, in the one order that the kernels read whatever format they were stored in.

A matrix is padded and cut into tiles of TILE outputs by TILE inputs, each contiguous. A tile's row is a run of 16-bit
words, each with 2 FP8 or 4 int4 fields. Field f of word j is input f * words + j, so that one field of all the words is
a dense block and unpacking moves nothing between threads.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

TILE = 128


class Packed(NamedTuple):
    """Experts add a leading axis to each tensor."""

    words: Tensor  # [output tiles, input tiles, TILE, 64 or 32] int16
    # [output tiles, groups, TILE] int32; a group is at least one field's block and at most a tile. An entry is a
    # float32 scale whose last 4 bits hold the zero point: an int4 weight is (field - zero) * scale.
    scales: Tensor
    outputs: int

    @property
    def bits(self) -> int:
        return 16 * self.words.shape[-1] // TILE

    @property
    def groups(self) -> int:
        """In each tile."""
        return self.scales.shape[-2] // self.words.shape[-3]


def pack(codes: Tensor, scales: Tensor, zeros: Tensor | None, bits: int, group: int) -> Packed:
    """From uint8 `codes` [N, K], which are e4m3 bytes or 0 to 15, and `scales` and `zeros` [N, ceil(K / group)].

    With no `zeros` they are 8.
    """

    def tiled(x: Tensor, per_tile: int) -> Tensor:
        x = F.pad(x, (0, -x.shape[1] % per_tile, 0, -len(x) % TILE))
        return x.view(-1, TILE, x.shape[1] // per_tile, per_tile).transpose(1, 2)

    fields = tiled(codes, TILE).unflatten(3, (16 // bits, -1))
    if bits == 4:
        fields = fields[..., ::2, :] | fields[..., 1::2, :] << 4
    words = fields.mT.contiguous().view(torch.int16)[..., 0]
    entries = scales.float().contiguous().view(torch.int32) & -16 | (8 if zeros is None else zeros.int())
    return Packed(words, tiled(entries, TILE // group).mT.flatten(1, 2).contiguous(), len(codes))


def unpack(packed: Packed, inputs: int) -> Tensor:
    """The float32 matrix [N, K]."""
    bits, words, entries = packed.bits, packed.words, packed.scales.mT[..., None]
    codes = torch.cat([words >> shift & 2**bits - 1 for shift in range(0, 16, bits)], dim=3).transpose(1, 2).flatten(2)
    codes = codes.unflatten(2, (packed.scales.shape[1], -1))
    values = codes.to(torch.uint8).view(torch.float8_e4m3fn).float() if bits == 8 else codes - (entries & 15)
    return (values * (entries & -16).view(torch.float32)).flatten(2).flatten(0, 1)[: packed.outputs, :inputs]
