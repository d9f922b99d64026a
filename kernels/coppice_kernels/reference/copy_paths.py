"""Adding a copy from a sequence's own text to any drafter's choices, and counting how such copies fare."""

import math

from torch import Tensor

from ..copy_paths import EVEN_RUN, LEAST_CHANCE, NO_CHILD, PRIOR_TRIES, with_room
from ..layouts import OFFER, TALLY, Choices, Copy, History
from .copies import text_of

_Child = tuple[float, int, int]  # its score, its token, and the state that it is in


def _kind(run: int, score: float | None) -> int:
    match = min(run, 16).bit_length() - 1
    if score is None:
        return match * TALLY.OPINIONS + TALLY.NO_OPINION
    log_odds = score - math.log(max(1 - math.exp(score), LEAST_CHANCE))
    return match * TALLY.OPINIONS + sum(log_odds >= edge for edge in range(-4, 4))


def _with_copy(children: list[_Child], found: int, copy: _Child) -> list[_Child]:
    """`copy` takes the place of the child at `found`. The others share what it leaves, in their old proportions."""
    had = max(1 - math.exp(children[found][0]), LEAST_CHANCE)
    shift = math.log1p(-math.exp(copy[0])) - math.log(had)
    others = [(min(score + shift, 0), token, state) for score, token, state in children[:found] + children[found + 1 :]]
    place = sum(score > copy[0] for score, _, _ in others)
    return [*others[:place], copy, *others[place:]]


def add_copy_path(
    choices: Choices, copy: Copy, history: History, tally: Tensor, offers: Tensor, sees_parents: bool, sees_copies: bool
) -> Choices:
    """`with_room(choices)`, in which each sequence's `copy` is a path from the root.

    The path is as deep as `offers`, where it is noted. Its nodes have the new states, in order. Each has the children
    that the drafter gives such a node, and the next copied token is among them once. That token's chance is its kind's
    share of hits in `tally`, drawn towards the drafter's own chance. Unless it `sees_copies`, the run raises that.

    Below a token that it did not list, a drafter that `sees_parents` has no opinion. Another's holds for any parent.
    """
    _, states, count = choices.scores.shape
    depths = offers.shape[2]
    out = with_room(choices, depths)
    counts = tally.tolist()
    for b, slot in enumerate(history.slots.tolist()):
        first_run = int(copy.runs[b])
        offers[slot] = 0
        state = 0  # the drafter's own, for the path so far
        for depth, token in enumerate(copy.tokens[b].tolist() if first_run else ()):
            run = first_run + depth
            has_opinion = state >= 0
            children = [NO_CHILD] * (count + 1)
            found = count
            if has_opinion:
                children[:count] = zip(*(table[b, state].tolist() for table in choices), strict=True)
                found = next((rank for rank in range(count) if children[rank][1] == token), count)
            score = children[found][0]
            kind = _kind(run, score if has_opinion else None)
            prior = math.exp(score)
            if not (sees_copies and has_opinion):
                prior += (1 - prior) * run**2 / (run**2 + EVEN_RUN**2)
            chance = (counts[kind][TALLY.HITS] + PRIOR_TRIES * prior) / (counts[kind][TALLY.TRIES] + PRIOR_TRIES)
            chance = min(max(chance, LEAST_CHANCE), 1 - LEAST_CHANCE)

            copied = (math.log(chance), token, states + depth if depth + 1 < depths else -1)
            row = states + depth - 1 if depth else 0
            for table, values in zip(out, zip(*_with_copy(children, found, copied), strict=True), strict=True):
                table[b, row] = table.new_tensor(values)
            offers[slot, OFFER.POSITION, depth] = history.lengths[b] + 1 + depth
            offers[slot, OFFER.TOKEN, depth] = token
            offers[slot, OFFER.KIND, depth] = kind
            state = children[found if sees_parents else min(found, count - 1)][2]
    return out


def tally_copies(tally: Tensor, offers: Tensor, history: History) -> None:
    """Count each sequence's offered tokens as tried, as far as its text has come and up to the first that missed."""
    for b, slot in enumerate(history.slots.tolist()):
        text = text_of(history, b)
        for offer in offers[slot].T.tolist():
            if not 0 < offer[OFFER.POSITION] < len(text):
                break
            tally[offer[OFFER.KIND], TALLY.TRIES] += 1
            if text[offer[OFFER.POSITION]] != offer[OFFER.TOKEN]:
                break
            tally[offer[OFFER.KIND], TALLY.HITS] += 1
