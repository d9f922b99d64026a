"""Keys and values in 8 bits.

Each head's key or value at each location has a scale of its own, so writing one token never changes another. A number
is `code / 128 * scale`, where the code is a signed byte. Queries are rounded in the same way before they meet such
keys, so that tensor cores can multiply the two as they are.

Two codes share a 16-bit word: dimension d in its low byte, and d + head_dim / 2 in its high byte. Ampere can transpose
words on their way to the tensor cores, but not bytes, and a tile of words decodes into two tiles of whole dimensions.
"""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

UNIT = 128  # the code that would stand for the scale itself
STEPS = 127  # on each side of zero
LEAST_PEAK = 1e-30  # so that a head of zeros divides


@dataclass(frozen=True)
class Int8Kv:
    """Stands in for a `kv` tensor (see layouts.py), with or without a leading axis of layers."""

    words: Tensor  # [..., locations, head_dim / 2] int16
    scales: Tensor  # [..., locations] float32

    @classmethod
    def blank(cls, shape: tuple[int, ...], device: torch.device) -> Self:
        *leading, head_dim = shape
        words = torch.empty(*leading, head_dim // 2, dtype=torch.int16, device=device)
        return cls(words, torch.empty(leading, dtype=torch.float32, device=device))

    @classmethod
    def encode(cls, x: Tensor) -> Self:
        x = x.float()
        peaks = x.abs().amax(-1).clamp(min=LEAST_PEAK)
        codes = (x * (STEPS / peaks)[..., None] + (UNIT + 0.5)).int() - UNIT
        low, high = codes.chunk(2, dim=-1)
        return cls((low & 255 | high << 8).to(torch.int16), peaks * (UNIT / STEPS))

    def decode(self, dtype: torch.dtype) -> Tensor:
        codes = torch.cat([self.words.to(torch.int8), (self.words >> 8).to(torch.int8)], dim=-1)
        return (codes.float() / UNIT * self.scales[..., None]).to(dtype)

    def __getitem__(self, layer: int | None) -> Self:
        return type(self)(self.words[layer], self.scales[layer])

    @property
    def device(self) -> torch.device:
        return self.words.device

    @property
    def nbytes(self) -> int:
        return self.words.nbytes + self.scales.nbytes


Kv = Tensor | Int8Kv


def tensors_of(kv: Kv) -> list[Tensor]:
    """All that it holds. They agree in every axis up to that of the locations."""
    return [kv.words, kv.scales] if isinstance(kv, Int8Kv) else [kv]


def numbers_and_scales(kv: Kv) -> tuple[Tensor, Tensor | None]:
    """As a kernel takes them."""
    return (kv.words, kv.scales) if isinstance(kv, Int8Kv) else (kv, None)
