"""Scoring nodes' children by two opinions. One program serves each node."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..layouts import MIXTURE, Choices, Noise
from .hardware import tile
from .sampling import NOISE_POINTERS, noise_of_children

_DRAFTER = tl.constexpr(MIXTURE.DRAFTER)
_HEAD = tl.constexpr(MIXTURE.HEAD)
_TRUST = tl.constexpr(MIXTURE.TRUST)
_FIELDS = tl.constexpr(MIXTURE.FIELDS)
_UNLISTED_GAP = tl.constexpr(MIXTURE.UNLISTED_GAP)
_LEAST_OPINION = tl.constexpr(MIXTURE.LEAST_OPINION)
_STEEPEST = tl.constexpr(MIXTURE.STEEPEST)
_PRODUCTS_AT_ONCE = 2**15


@triton.jit
def _opinion(logits: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return tl.where(inside, tl.maximum(logits - tl.max(tl.where(inside, logits, -float("inf"))), _LEAST_OPINION), 0.0)


@triton.jit
def _slope(opinion: tl.tensor, chances: tl.tensor, exists: tl.tensor) -> tl.tensor:
    return tl.where(exists, tl.clamp(opinion - tl.sum(chances * opinion), -_STEEPEST, _STEEPEST), 0.0)


@triton.jit(
    do_not_specialize=["all_states", "first_by_depth", "mixed_depths"],
    do_not_specialize_on_alignment=["states_ptr", "depths_ptr", *NOISE_POINTERS],
)
def _mix_children(
    hidden_ptr: tl.tensor,
    proposed_ptr: tl.tensor,
    states_ptr: tl.tensor,
    depths_ptr: tl.tensor,
    scores_ptr: tl.tensor,
    ids_ptr: tl.tensor,
    below_ptr: tl.tensor,
    mixture_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    temperatures_ptr: tl.tensor,
    seeds_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    out_scores_ptr: tl.tensor,
    out_ids_ptr: tl.tensor,
    out_below_ptr: tl.tensor,
    taught_ptr: tl.tensor,
    all_states: tl.tensor,
    first_by_depth: tl.tensor,
    mixed_depths: tl.tensor,
    K: tl.constexpr,
    M: tl.constexpr,
    H: tl.constexpr,
    BP: tl.constexpr,
    BK: tl.constexpr,
) -> None:
    b = tl.program_id(1).to(tl.int64)
    node = b * tl.num_programs(0) + tl.program_id(0)
    depth = tl.load(depths_ptr + node)
    child = tl.arange(0, BP)
    inside = child < K + M
    is_theirs = child < K
    is_proposed = inside & (child >= K)
    at = (b * all_states + tl.load(states_ptr + node)) * (K + M) + child
    theirs = tl.load(scores_ptr + at, is_theirs, -float("inf"))
    listed = theirs > -1e30
    ids = tl.load(ids_ptr + at, is_theirs, 0) + tl.load(proposed_ptr + node * M + child - K, is_proposed, 0)
    repeats = tl.max(((ids[:, None] == ids[None, :]) & listed[None, :]).to(tl.int32), 1)
    exists = listed | (is_proposed & (repeats == 0))
    guessed_below = tl.load(below_ptr + (b * all_states + first_by_depth + depth) * (K + M))
    below = tl.where(is_theirs, tl.load(below_ptr + at, is_theirs, 0), guessed_below)

    heads = tl.zeros((BP,), tl.float32)
    for first in range(0, H, BK):
        column = first + tl.arange(0, BK)
        x = tl.load(hidden_ptr + node * H + column, column < H, 0).to(tl.float32)
        rows = tl.load(rows_ptr + ids.to(tl.int64)[:, None] * H + column[None, :], (column < H)[None, :], 0)
        heads += tl.sum(rows.to(tl.float32) * x[None, :], 1)
    if scales_ptr is not None:
        heads *= tl.load(scales_ptr + ids)
    drafters = tl.where(listed, theirs, tl.min(tl.where(listed, theirs, 0.0)) - _UNLISTED_GAP)
    first_chance = tl.exp(tl.sum(tl.where(child == 0, drafters, 0.0)))
    drafters = _opinion(drafters, inside)
    heads = tl.where(tl.abs(heads) < float("inf"), heads, 0.0)
    heads = _opinion(heads + noise_of_children(ids, depth, b, lengths_ptr, temperatures_ptr, seeds_ptr), inside)

    mixture_ptr += (b * mixed_depths + depth) * _FIELDS
    scores = tl.load(mixture_ptr + _DRAFTER) * drafters + tl.load(mixture_ptr + _HEAD) * heads
    scores = tl.where(exists, scores, -float("inf"))
    scores -= tl.max(scores)
    scores -= tl.log(tl.sum(tl.exp(scores)))
    chances = tl.exp(scores)
    to = node * (K + M) + child
    tl.store(out_scores_ptr + to, scores, inside)
    tl.store(out_ids_ptr + to, ids, inside)
    tl.store(out_below_ptr + to, below, inside)
    surprise = (child == 0).to(tl.float32) - tl.load(mixture_ptr + _TRUST) * first_chance
    tl.store(taught_ptr + to * _FIELDS + _DRAFTER, _slope(drafters, chances, exists), inside)
    tl.store(taught_ptr + to * _FIELDS + _HEAD, _slope(heads, chances, exists), inside)
    tl.store(taught_ptr + to * _FIELDS + _TRUST, tl.where(exists, surprise, 0.0), inside)


def mix_children(
    hidden: Tensor,
    proposed: Tensor,
    states: Tensor,
    depths: Tensor,
    drafted: Choices,
    first_by_depth: int,
    mixture: Tensor,
    noise: Noise,
    rows: Tensor,
    scales: Tensor | None,
) -> tuple[Choices, Tensor]:
    batch, nodes, width = hidden.shape
    _, all_states, count = drafted.scores.shape
    out = Choices(*(table.new_empty(batch, nodes, count) for table in drafted))
    taught = hidden.new_empty(batch, nodes, count, MIXTURE.FIELDS, dtype=torch.float32)
    children = tile(count, 1024)
    _mix_children[(nodes, batch)](
        hidden,
        proposed,
        states.contiguous(),
        depths.contiguous(),
        *drafted,
        mixture,
        *noise,
        rows,
        scales,
        *out,
        taught,
        all_states,
        first_by_depth,
        mixture.shape[1],
        count - proposed.shape[2],
        proposed.shape[2],
        width,
        children,
        tile(width, _PRODUCTS_AT_ONCE // children),
        num_warps=16,
    )
    return out, taught
