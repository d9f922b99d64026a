"""Adding a copy to a drafter's choices, and counting how such copies fare. One warp serves each sequence."""

import triton
import triton.language as tl
from torch import Tensor

from ..copy_paths import EVEN_RUN, LEAST_CHANCE, PRIOR_TRIES, with_room
from ..layouts import Choices, Copy, History
from .copies import open_sequence, token_at
from .fields import (
    OFFER_FIELDS,
    OFFER_KIND,
    OFFER_POSITION,
    OFFER_TOKEN,
    TALLY_FIELDS,
    TALLY_HITS,
    TALLY_NO_OPINION,
    TALLY_OPINIONS,
    TALLY_TRIES,
)
from .hardware import tile

_EVEN_RUN = tl.constexpr(EVEN_RUN)
_PRIOR_TRIES = tl.constexpr(PRIOR_TRIES)
_LEAST_CHANCE = tl.constexpr(LEAST_CHANCE)


@triton.jit
def _kind(run: tl.tensor, log_odds: tl.tensor, has_opinion: tl.tensor) -> tl.tensor:
    match = (run >= 2).to(tl.int32) + (run >= 4).to(tl.int32) + (run >= 8).to(tl.int32) + (run >= 16).to(tl.int32)
    opinion = tl.sum((log_odds >= (tl.arange(0, 8) - 4).to(tl.float32)).to(tl.int32))
    return match * TALLY_OPINIONS + tl.where(has_opinion, opinion, TALLY_NO_OPINION)


@triton.jit
def _chance(counts_ptr: tl.tensor, prior: tl.tensor) -> tl.tensor:
    hits = tl.load(counts_ptr + TALLY_HITS).to(tl.float32) + prior * _PRIOR_TRIES
    tries = tl.load(counts_ptr + TALLY_TRIES).to(tl.float32) + _PRIOR_TRIES
    return tl.minimum(tl.maximum(hits / tries, _LEAST_CHANCE), 1 - _LEAST_CHANCE)


@triton.jit(
    do_not_specialize=["states", "count", "depths"], do_not_specialize_on_alignment=["slots_ptr", "lengths_ptr"]
)
def _add_copy_path(
    runs_ptr: tl.tensor,
    copied_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    tally_ptr: tl.tensor,
    offers_ptr: tl.tensor,
    scores_ptr: tl.tensor,
    ids_ptr: tl.tensor,
    below_ptr: tl.tensor,
    out_scores_ptr: tl.tensor,
    out_ids_ptr: tl.tensor,
    out_below_ptr: tl.tensor,
    states: tl.tensor,
    count: tl.tensor,
    depths: tl.tensor,
    SEES_PARENTS: tl.constexpr,
    SEES_COPIES: tl.constexpr,
    K: tl.constexpr,
    D: tl.constexpr,
) -> None:
    """Whatever a broken drafter scores, NaN included, each row that this writes holds all of its children once."""
    b = tl.program_id(0).to(tl.int64)
    first_run = tl.load(runs_ptr + b)
    copied = tl.where(first_run > 0, depths, 0)
    step = tl.arange(0, D)
    tokens = tl.load(copied_ptr + b * depths + step, step < depths, 0)
    kinds = tl.zeros((D,), tl.int32)
    rank = tl.arange(0, K)
    state = tl.full((), 0, tl.int32)  # the drafter's own, for the path so far
    for depth in range(0, copied):
        token = tl.sum(tl.where(step == depth, tokens, 0))
        run = first_run + depth
        has_opinion = state >= 0
        listed = rank < tl.where(has_opinion, count, 0)
        at = (b * states + tl.maximum(state, 0)) * count + rank
        scores = tl.load(scores_ptr + at, listed, -float("inf"))
        ids = tl.load(ids_ptr + at, listed, 0)
        below = tl.load(below_ptr + at, listed, -1)
        found = tl.min(tl.where(listed & (ids == token), rank, count))
        is_copy = rank == found

        score = tl.max(tl.where(is_copy, scores, -float("inf")))
        prior = tl.exp(score)
        others_had = tl.log(tl.maximum(1 - prior, _LEAST_CHANCE))
        kind = _kind(run, score - others_had, has_opinion)
        trust = (run * run).to(tl.float32) / (run * run + _EVEN_RUN * _EVEN_RUN).to(tl.float32)
        if SEES_COPIES:
            trust = tl.where(has_opinion, 0.0, trust)
        chance = _chance(tally_ptr + kind * TALLY_FIELDS, prior + (1 - prior) * trust)
        copy_score = tl.log(chance)
        scores = tl.minimum(scores + (tl.log(1 - chance) - others_had), 0.0)

        place = tl.sum(((rank < count) & (rank != found) & (scores > copy_score)).to(tl.int32))
        among_others = rank - (rank > found).to(tl.int32)
        new_rank = tl.where(is_copy, place, among_others + (among_others >= place).to(tl.int32))
        row = b * (states + depths - 1) + tl.where(depth > 0, states + depth - 1, 0)
        to = row * (count + 1) + new_rank
        next_row = tl.where(depth + 1 < depths, states + depth, -1)
        tl.store(out_scores_ptr + to, tl.where(is_copy, copy_score, scores), rank <= count)
        tl.store(out_ids_ptr + to, tl.where(is_copy, token, ids), rank <= count)
        tl.store(out_below_ptr + to, tl.where(is_copy, next_row, below), rank <= count)
        kinds = tl.where(step == depth, kind, kinds)
        followed = found if SEES_PARENTS else tl.minimum(found, count - 1)
        state = tl.sum(tl.where(rank == followed, below, 0))

    offer_ptr = offers_ptr + tl.load(slots_ptr + b) * OFFER_FIELDS * depths + step
    position = tl.load(lengths_ptr + b) + 1 + step
    tl.store(offer_ptr + depths * OFFER_POSITION, tl.where(step < copied, position, 0), step < depths)
    tl.store(offer_ptr + depths * OFFER_TOKEN, tl.where(step < copied, tokens, 0), step < depths)
    tl.store(offer_ptr + depths * OFFER_KIND, kinds, step < depths)


def add_copy_path(
    choices: Choices, copy: Copy, history: History, tally: Tensor, offers: Tensor, sees_parents: bool, sees_copies: bool
) -> Choices:
    batch, states, count = choices.scores.shape
    depths = offers.shape[2]
    out = with_room(choices, depths)
    _add_copy_path[(batch,)](
        *copy,
        history.slots,
        history.lengths,
        tally,
        offers,
        *choices,
        *out,
        states,
        count,
        depths,
        sees_parents,
        sees_copies,
        tile(count + 1, 1024),
        tile(depths, 1024),
        num_warps=1,
    )
    return out


@triton.jit(
    do_not_specialize=["stride", "depths"], do_not_specialize_on_alignment=["slots_ptr", "lengths_ptr", "anchors_ptr"]
)
def _tally_copies(
    tokens_ptr: tl.tensor,
    pages_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    anchors_ptr: tl.tensor,
    stride: tl.tensor,
    tally_ptr: tl.tensor,
    offers_ptr: tl.tensor,
    depths: tl.tensor,
    D: tl.constexpr,
) -> None:
    sequence = open_sequence(pages_ptr, slots_ptr, lengths_ptr, anchors_ptr, stride)
    step = tl.arange(0, D)
    offer_ptr = offers_ptr + tl.load(slots_ptr + tl.program_id(0)) * OFFER_FIELDS * depths + step
    position = tl.load(offer_ptr + depths * OFFER_POSITION, step < depths, 0)
    token = tl.load(offer_ptr + depths * OFFER_TOKEN, step < depths, 0)
    counts_ptr = tally_ptr + tl.load(offer_ptr + depths * OFFER_KIND, step < depths, 0) * TALLY_FIELDS
    hit = token_at(tokens_ptr, sequence, position) == token
    tried = (position > 0) & (position <= sequence[1]) & (step <= tl.min(tl.where(hit, D, step)))
    tl.atomic_add(counts_ptr + TALLY_TRIES, tried.to(tl.int32), tried, sem="relaxed")
    tl.atomic_add(counts_ptr + TALLY_HITS, hit.to(tl.int32), tried, sem="relaxed")


def tally_copies(tally: Tensor, offers: Tensor, history: History) -> None:
    depths = offers.shape[2]
    stride = history.pages.stride(0)
    _tally_copies[(len(history.slots),)](*history, stride, tally, offers, depths, tile(depths, 1024), num_warps=1)
