"""Quantising a matrix as it loads."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from coppice_kernels.packing import TILE, Codes

_LARGEST_FP8 = 448
_INT4_GROUP = 64
# Shares of a group's largest weight at which to clip it. That makes the steps finer for the rest.
_CLIPS = (1.0, 0.95, 0.9, 0.85, 0.8, 0.75)
_WEIGHTS_AT_ONCE = 2**25  # so that the float32 copies stay small


def _groups(matrix: Tensor, size: int) -> Tensor:
    return F.pad(matrix, (0, -matrix.shape[1] % size)).unflatten(1, (-1, size)).float()


def _in_blocks(encode: Callable[[Tensor], tuple[Tensor, Tensor]], matrix: Tensor) -> tuple[Tensor, Tensor]:
    """The codes and scales that `encode` gives, a block of rows at a time."""
    rows = len(matrix) if matrix.is_meta else max(_WEIGHTS_AT_ONCE // matrix.shape[1], 1)
    codes, scales = zip(*map(encode, matrix.split(rows)), strict=True)
    return torch.cat(codes).flatten(1)[:, : matrix.shape[1]], torch.cat(scales)


def to_fp8(matrix: Tensor) -> Codes:
    """With a scale for every 128 weights of a row, which is finer than released checkpoints' blocks."""

    def encode(rows: Tensor) -> tuple[Tensor, Tensor]:
        groups = _groups(rows, TILE)
        scales = (groups.abs().amax(2) / _LARGEST_FP8).clamp(min=1e-20).bfloat16()
        codes = (groups / scales[..., None]).clamp_(-_LARGEST_FP8, _LARGEST_FP8).to(torch.float8_e4m3fn)
        return codes.view(torch.uint8), scales

    return Codes("fp8", *_in_blocks(encode, matrix), TILE)


def to_int4(matrix: Tensor, group: int = _INT4_GROUP) -> Codes:
    """Each group gets whichever of a few scales leaves the least squared error.

    The steps run from -8 to 7, so the scale takes the sign that puts the group's largest weight at -8.
    """

    def steps(groups: Tensor, scales: Tensor) -> Tensor:
        return (groups / scales).nan_to_num_(0).round_().clamp_(-8, 7)

    def encode(rows: Tensor) -> tuple[Tensor, Tensor]:
        groups = _groups(rows, group)
        largest = groups.gather(2, groups.abs().argmax(2, keepdim=True))
        if rows.is_meta:  # a forecast needs only the shapes, and torch works out each operation's slowly
            return groups.to(torch.uint8), largest[..., 0].bfloat16()
        tried = [(largest * clip / -8).bfloat16() for clip in _CLIPS]
        errors = [(steps(groups, scales) * scales - groups).norm(dim=2) for scales in tried]
        best = torch.cat(tried, dim=2).gather(2, torch.stack(errors, dim=2).argmin(2, keepdim=True))
        return (steps(groups, best) + 8).to(torch.uint8), best[..., 0]

    return Codes("int4", *_in_blocks(encode, matrix), group)


def to_int8(matrix: Tensor) -> Codes:
    def encode(rows: Tensor) -> tuple[Tensor, Tensor]:
        groups = _groups(rows, TILE)
        scales = (groups.abs().amax(2) / 127).clamp(min=1e-20).bfloat16()
        return ((groups / scales[..., None]).round_().clamp_(-128, 127) + 128).to(torch.uint8), scales

    return Codes("int8", *_in_blocks(encode, matrix), TILE)


def to_int8_rows(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """A plain int8 matrix, whose rows can be looked up, and a float32 scale for each row."""

    def encode(rows: Tensor) -> tuple[Tensor, Tensor]:
        scales = (rows.abs().amax(1).float() / 127).clamp(min=1e-30)
        return (rows / scales[:, None]).round_().to(torch.int8), scales

    return _in_blocks(encode, matrix)


def quantise(format: str, name: str, matrix: Tensor) -> Codes:
    """To fp8, or for a drafter to int8 or int4. Only its MLPs take int4: they hold five sixths of its layers' weights.

    The rest gets int8. In int4, attention alone would lose twice as many accepted tokens as the MLPs do.
    """
    if format == "fp8":
        return to_fp8(matrix)
    return to_int4(matrix) if format == "int4" and ".mlp." in name else to_int8(matrix)
