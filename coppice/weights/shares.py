"""One rank's share of a quantised matrix, and its regrouping into what the kernels read."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from coppice_kernels.packing import FP4_GROUP, RUN, TILE, Codes, Format, run_length

from ..errors import ConfigError
from .schemes import ALL, Scheme

WEIGHT_SIZE = 0.02  # the root mean square of random weights
_FP8_BELOW_2 = 0b10111111  # without the exponent's top bit, no code is NaN


class Share(NamedTuple):
    """Codes for a rank's rows and columns. Scales and zero points are for its rows, and all of the matrix's groups."""

    codes: Tensor
    scales: Tensor
    zeros: Tensor | None = None
    row_scales: Tensor | None = None  # for fp4
    groups: Tensor | None = None  # each column's group, where the checkpoint lists them; on the CPU


def _format(scheme: Scheme, has_zeros: bool) -> Format:
    if scheme.packing in ("fp8", "inverse-fp8"):
        return "fp8"
    if scheme.packing in ("compressed-fp4", "modelopt-fp4"):
        return "fp4"
    if has_zeros:
        return "uint4" if scheme.bits == 4 else "uint8"
    return "int4" if scheme.bits == 4 else "int8"


def group_count(scheme: Scheme, inputs: int) -> int:
    return 1 if scheme.group == ALL else -(-inputs // scheme.group)


def _sort_groups(groups: Tensor, width: int) -> tuple[int, Tensor, Tensor, Tensor]:
    """For activation order: the run length, each run's group, each column's input, and which columns are real.

    A rank has only some inputs of each group, so groups are padded to whole runs with weights of 0.
    """
    counts = groups.bincount()
    run = math.gcd(TILE, width) if (counts == width).all() else RUN
    runs = -(-counts // run)
    source = torch.arange(len(counts)).repeat_interleave(runs)
    column_groups = source.repeat_interleave(run)
    real = torch.arange(len(column_groups)) - run * (runs.cumsum(0) - runs)[column_groups] < counts[column_groups]
    order = torch.zeros_like(column_groups)
    order[real] = groups.argsort(stable=True)
    return run, source, order, real


def regroup(share: Share, scheme: Scheme, inputs: int, columns: slice) -> Codes:
    """The kernels' groups divide a tile and start at the share's first column. `inputs` is the whole matrix's."""
    codes, scales, zeros, row_scales, groups = share
    format = _format(scheme, zeros is not None)
    width = scheme.group or inputs
    order = None
    if groups is None or torch.equal(groups, torch.arange(columns.start, columns.stop) // width):
        group = TILE if scheme.group == ALL else math.gcd(TILE, width, columns.start)
        source = torch.arange(columns.start, columns.stop, group, device=codes.device) // width
    else:
        group, source, order, real = _sort_groups(groups, width)
        real, source = real.to(codes.device), source.to(codes.device)
        order = order if codes.is_meta else order.to(codes.device)  # its values say which matrices can be stacked
        nothing = 0 if format == "fp8" else 2 ** (scheme.bits - 1)
        padding = nothing if zeros is None else zeros[:, source.repeat_interleave(group)]
        codes = torch.where(real, codes[:, order], padding)
    if group < run_length(format):
        raise ConfigError(
            f"quantisation groups of {width} inputs, split at input {columns.start}, leave runs of {group}, and the "
            f"kernels need {run_length(format)}; lower tensor_parallel_size, or use a checkpoint with larger groups"
        )
    zeros = None if zeros is None else zeros[:, source]
    return Codes(format, codes, scales[:, source].float(), group, zeros, row_scales, order)


def random_share(
    scheme: Scheme,
    shape: tuple[int, int],
    slices: tuple[slice, slice],
    device: torch.device,
    seed: torch.Generator | None,
) -> Share:
    """The whole matrix is drawn, so that the ranks' shares fit together."""
    rows, _ = slices
    format = _format(scheme, not scheme.symmetric)
    levels = 2**scheme.bits
    # With their lowest code, symmetric integers would have a mean, which each layer amplifies until all rows are alike.
    least = int(format in ("int4", "int8"))
    codes = torch.empty(shape, device=device, dtype=torch.uint8).random_(least, levels, generator=seed)[slices]
    by_group = shape[0], group_count(scheme, shape[1])
    scales = torch.empty(by_group, device=device).uniform_(0.5, 1.5, generator=seed)[rows]
    if format == "fp4":
        assert scheme.group == FP4_GROUP
        row_scales = torch.full((len(codes),), WEIGHT_SIZE / 3, device=device)
        return Share(codes, scales.to(torch.float8_e4m3fn).float(), row_scales=row_scales)
    if format == "fp8":
        return Share(codes & _FP8_BELOW_2, scales * (WEIGHT_SIZE / 0.6))
    zeros = None
    if not scheme.symmetric:
        zeros = codes.new_empty(by_group).random_(levels // 2 - 1, levels // 2 + 1, generator=seed)[rows]
    return Share(codes, scales * (WEIGHT_SIZE * math.sqrt(12) / levels), zeros)
