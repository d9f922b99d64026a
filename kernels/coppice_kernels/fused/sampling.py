"""Sampling as a race between the tokens at or above a cutoff."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..layouts import CLUE, SAMPLING, Noise
from .fields import (
    CLUE_FIELDS,
    CLUE_NOISE,
    SAMPLING_FIELDS,
    SAMPLING_MIN_P,
    SAMPLING_TEMPERATURE,
    SAMPLING_TOP_K,
    SAMPLING_TOP_P,
)
from .hardware import tile
from .top_k import ordered, top_k, trial_bound

# A cutoff among this many leading tokens is read off directly. A lower one takes 32 passes over the row.
_LEADERS = 64
_BLOCK = 4096
NOISE_POINTERS = ["lengths_ptr", "temperatures_ptr", "seeds_ptr"]


@triton.jit
def _amount_above(
    row_ptr: tl.tensor,
    bound: tl.tensor,
    top: tl.tensor,
    temperature: tl.tensor,
    MASS: tl.constexpr,
    V: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """The count, or the unnormalised probability, of the tokens whose ordered logit is at least `bound`."""
    amounts = tl.zeros((BLOCK,), tl.float32)
    for first in range(0, V, BLOCK):
        token = first + tl.arange(0, BLOCK)
        x = tl.load(row_ptr + token, token < V, -float("inf"))
        amounts += tl.where(ordered(x) >= bound, tl.exp((x - top) / temperature) if MASS else 1.0, 0.0)
    return tl.sum(amounts)


@triton.jit
def _search(
    row_ptr: tl.tensor,
    wanted: tl.tensor,
    top: tl.tensor,
    temperature: tl.tensor,
    MASS: tl.constexpr,
    V: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """The highest cutoff that keeps the wanted amount."""
    bound = tl.full((), -(2**31), tl.int32)
    for step in range(32):
        trial = trial_bound(bound, step)
        bound = tl.where(_amount_above(row_ptr, trial, top, temperature, MASS, V, BLOCK) >= wanted, trial, bound)
    bound = tl.maximum(bound, ordered(tl.full((), -float("inf"), tl.float32)))
    return ordered(bound).to(tl.float32, bitcast=True)


@triton.jit
def _cutoffs(
    logits_ptr: tl.tensor,
    settings_ptr: tl.tensor,
    leaders_ptr: tl.tensor,
    normalisers_ptr: tl.tensor,
    cutoffs_ptr: tl.tensor,
    V: tl.constexpr,
    LEADERS: tl.constexpr,
    K: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    settings_ptr += row * SAMPLING_FIELDS
    temperature = tl.load(settings_ptr + SAMPLING_TEMPERATURE)
    k = tl.load(settings_ptr + SAMPLING_TOP_K)
    p = tl.load(settings_ptr + SAMPLING_TOP_P)
    if temperature > 0:
        row_ptr = logits_ptr + row * V
        rank = tl.arange(0, K)
        leaders = tl.load(leaders_ptr + row * LEADERS + rank, rank < LEADERS, -float("inf"))
        top = tl.max(leaders)
        masses = tl.exp((leaders - top) / temperature)
        cutoff = tl.full((), -float("inf"), tl.float32)
        total = tl.exp(tl.load(normalisers_ptr + row) - top / temperature)
        if (k > 0) & (k < V):
            cutoff = tl.min(tl.where((rank < k) & (rank < LEADERS), leaders, float("inf")))
            total = tl.sum(tl.where(leaders >= cutoff, masses, 0))
            if cutoff <= tl.load(leaders_ptr + row * LEADERS + LEADERS - 1):
                cutoff = _search(row_ptr, k, top, temperature, False, V, BLOCK)
                total = _amount_above(row_ptr, ordered(cutoff), top, temperature, True, V, BLOCK)
        if p < 1:
            if tl.sum(masses) >= p * total:
                needed = (rank == 0) | (tl.cumsum(masses, 0) - masses < p * total)
                cutoff = tl.maximum(cutoff, tl.min(tl.where(needed, leaders, float("inf"))))
            else:
                cutoff = tl.maximum(cutoff, _search(row_ptr, p * total, top, temperature, True, V, BLOCK))
        min_p = tl.load(settings_ptr + SAMPLING_MIN_P)
        if min_p > 0:
            cutoff = tl.maximum(cutoff, top + temperature * tl.log(min_p))
        tl.store(cutoffs_ptr + row, cutoff)


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * 0x21F0AAAD
    x = (x ^ (x >> 15)) * 0x735A2D97
    return x ^ (x >> 15)


@triton.jit
def _noise(seed: tl.tensor, position: tl.tensor, token: tl.tensor) -> tl.tensor:
    first = _mix(_mix((position + 1).to(tl.uint32)) ^ seed.to(tl.uint32))
    second = _mix(first ^ (seed >> 32).to(tl.uint32) ^ 0x3C6EF372)
    bits = _mix(_mix(token.to(tl.uint32) ^ first) ^ second)
    u = tl.minimum(((bits >> 1).to(tl.float32) + 0.5) * 2.0**-31, 1 - 2.0**-24)
    return -tl.log(tl.where(u < 0.03, u * (1 + u * (0.5 + u * (1 / 3 + u * 0.25))), -tl.log(1 - u)))


@triton.jit(do_not_specialize_on_alignment=["ids_ptr"])
def _heats(
    logits_ptr: tl.tensor,
    settings_ptr: tl.tensor,
    cutoffs_ptr: tl.tensor,
    seeds_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    scores_ptr: tl.tensor,
    winners_ptr: tl.tensor,
    ids_ptr: tl.tensor,
    IDS_STRIDE: tl.constexpr,
    V: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A heat is the race within one block of the vocabulary. `_final` picks the best of the heats' winners."""
    row = tl.program_id(0).to(tl.int64)
    first = tl.program_id(1) * BLOCK
    token = first + tl.arange(0, BLOCK)
    x = tl.load(logits_ptr + row * V + token, token < V, -float("inf"))
    temperature = tl.load(settings_ptr + row * SAMPLING_FIELDS + SAMPLING_TEMPERATURE)
    if temperature > 0:
        x = tl.where(x >= tl.load(cutoffs_ptr + row), x, -float("inf"))
        if tl.max(x) > -float("inf"):
            ids = token
            if ids_ptr is not None:
                ids = tl.load(ids_ptr + row * IDS_STRIDE + token, token < V, 0)
            x = x / temperature + _noise(tl.load(seeds_ptr + row), tl.load(positions_ptr + row), ids)
    score, winner = tl.max(x, 0, return_indices=True)
    tl.store(scores_ptr + row * tl.num_programs(1) + tl.program_id(1), score)
    tl.store(winners_ptr + row * tl.num_programs(1) + tl.program_id(1), tl.minimum(first + winner, V - 1))


@triton.jit
def _final(
    scores_ptr: tl.tensor, winners_ptr: tl.tensor, drawn_ptr: tl.tensor, HEATS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    row = tl.program_id(0)
    heat = tl.arange(0, BLOCK)
    best = tl.argmax(tl.load(scores_ptr + row * HEATS + heat, heat < HEATS, -float("inf")), 0)
    tl.store(drawn_ptr + row, tl.load(winners_ptr + row * HEATS + tl.minimum(best, HEATS - 1)))


def sample(logits: Tensor, settings: Tensor, seeds: Tensor, positions: Tensor, ids: Tensor | None = None) -> Tensor:
    rows, vocabulary = logits.shape
    heats = triton.cdiv(vocabulary, _BLOCK)
    count = min(_LEADERS, vocabulary)
    leaders, _, normalisers = top_k(logits, count, settings[:, SAMPLING.TEMPERATURE])
    cutoffs = logits.new_empty(rows)
    scores = logits.new_empty(rows, heats)
    winners = logits.new_empty(rows, heats, dtype=torch.int32)
    drawn = logits.new_empty(rows, dtype=torch.int32)
    _cutoffs[(rows,)](
        logits, settings, leaders, normalisers, cutoffs, vocabulary, count, _LEADERS, 2 * _BLOCK, num_warps=16
    )
    ids_stride = 0 if ids is None else ids.stride(0)
    _heats[(rows, heats)](
        logits, settings, cutoffs, seeds, positions, scores, winners, ids, ids_stride, vocabulary, _BLOCK, num_warps=8
    )
    _final[(rows,)](scores, winners, drawn, heats, triton.next_power_of_2(heats), num_warps=1)
    return drawn


@triton.jit
def noise_of_children(
    ids: tl.tensor,
    depth: tl.tensor,
    b: tl.tensor,
    lengths_ptr: tl.tensor,
    temperatures_ptr: tl.tensor,
    seeds_ptr: tl.tensor,
) -> tl.tensor:
    return _noise(tl.load(seeds_ptr + b), tl.load(lengths_ptr + b) + depth, ids) * tl.load(temperatures_ptr + b)


@triton.jit
def _log_total(scores: tl.tensor) -> tl.tensor:
    top = tl.max(scores)
    return top + tl.log(tl.sum(tl.exp(scores - top)))


@triton.jit(
    do_not_specialize=["children", "depths_stride"], do_not_specialize_on_alignment=["depths_ptr", *NOISE_POINTERS]
)
def _add_noise(
    scores_ptr: tl.tensor,
    ids_ptr: tl.tensor,
    depths_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    temperatures_ptr: tl.tensor,
    seeds_ptr: tl.tensor,
    out_ptr: tl.tensor,
    depths_stride: tl.tensor,
    children: tl.tensor,
    weight: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    node, b = tl.program_id(0), tl.program_id(1).to(tl.int64)
    child = tl.arange(0, BLOCK)
    at = (b * tl.num_programs(0) + node) * children + child
    scores = tl.load(scores_ptr + at, child < children, -float("inf"))
    ids = tl.load(ids_ptr + at, child < children, 0)
    depth = tl.load(depths_ptr + b * depths_stride + node)
    noisy = scores + weight * noise_of_children(ids, depth, b, lengths_ptr, temperatures_ptr, seeds_ptr)
    tl.store(out_ptr + at, noisy + (_log_total(scores) - _log_total(noisy)), child < children)


def add_noise(scores: Tensor, ids: Tensor, depths: Tensor, noise: Noise, weight: float) -> Tensor:
    batch, nodes, children = scores.shape
    out = torch.empty_like(scores)
    _add_noise[(nodes, batch)](
        scores, ids, depths, *noise, out, depths.stride(0), children, weight, tile(children, 1024), num_warps=1
    )
    return out


@triton.jit(do_not_specialize_on_alignment=NOISE_POINTERS)
def _clues(
    logits_ptr: tl.tensor,
    normalisers_ptr: tl.tensor,
    ids_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    temperatures_ptr: tl.tensor,
    seeds_ptr: tl.tensor,
    out_ptr: tl.tensor,
    V: tl.constexpr,
    K: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    b = tl.program_id(0).to(tl.int64)
    depth = tl.program_id(1)
    depths = tl.num_programs(1)
    at = (b * depths + depth) * K + tl.minimum(tl.arange(0, BLOCK), K - 1)  # padding repeats the last
    ids = tl.load(ids_ptr + at)
    for shift in tl.static_range(3):  # the depth before, its own and the next, which are the first three clues
        row = b * depths + tl.minimum(tl.maximum(depth + shift - 1, 0), depths - 1)
        tl.store(
            out_ptr + at * CLUE_FIELDS + shift,
            tl.maximum(tl.load(logits_ptr + row * V + ids) - tl.load(normalisers_ptr + row), -16),
        )
    noise = noise_of_children(ids, depth, b, lengths_ptr, temperatures_ptr, seeds_ptr)
    tl.store(out_ptr + at * CLUE_FIELDS + CLUE_NOISE, noise)


def clues(logits: Tensor, normalisers: Tensor, ids: Tensor, noise: Noise) -> Tensor:
    out = logits.new_empty(*ids.shape, CLUE.FIELDS)
    block = triton.next_power_of_2(ids.shape[2])
    sizes = logits.shape[2], ids.shape[2], block
    _clues[ids.shape[:2]](logits, normalisers, ids, *noise, out, *sizes, num_warps=4 if block > 64 else 1)
    return out
