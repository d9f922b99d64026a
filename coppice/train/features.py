"""The target's tapped states, which a drafter reads as its context. They come from the engine's own prefill."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from coppice_kernels import ops_for
from coppice_kernels.layouts import pages_for

from ..devices import upload_together
from ..models.batches import PrefillBatch, pack_spans
from ..models.cache import Cache
from ..models.decoder import Target
from ..steps.plan import Span
from .answers import Answer
from .prefixes import PrefixTree

LONGEST_SHORT = 4096  # sequences up to this length are prefilled side by side, and longer ones in spans of it


class Features(NamedTuple):
    tapped: Tensor  # [rows, taps * hidden_size]; the receiver may overwrite it
    rows: list[np.ndarray]  # for each answer, the row of each of its tokens


class FeatureSource(Protocol):
    def __call__(self, answers: Sequence[Answer]) -> Features: ...


def is_long(answer: Answer) -> bool:
    return len(answer.tokens) > LONGEST_SHORT


def packed_rows(answers: Sequence[Answer]) -> list[np.ndarray]:
    """Of answers that lie end to end, as in `tap`."""
    ends = np.cumsum([len(answer.tokens) for answer in answers])
    return np.split(np.arange(ends[-1]), ends[:-1])


class _Prefiller:
    def __init__(self, target: Target, taps: tuple[int, ...], slots: int, longest: int) -> None:
        embedding = target.vocabulary.embedding
        self._target = target
        self._taps = taps
        self._ops = ops_for(embedding.device)
        self._host_pages = np.arange(slots * pages_for(longest)).reshape(slots, -1)
        (self._pages,) = upload_together(embedding.device, self._host_pages)
        self.cache = Cache(target.stack.spec, self._host_pages.size, slots, 0, embedding.device, embedding.dtype)

    @torch.no_grad()
    def __call__(self, spans: Sequence[Span]) -> Tensor:
        rows = pack_spans(spans, self._host_pages, self.cache)
        longest = max(len(span.tokens) for span in spans)
        batch = PrefillBatch(self._ops, self.cache, self._target.stack.rope, self._pages, rows, longest)
        _, tapped = self._target(batch, rows.tokens, self._taps)
        return tapped


def tap(target: Target, answers: Sequence[Answer], taps: tuple[int, ...]) -> Tensor:
    """The tapped states of the packed tokens, in one pass."""
    prefill = _Prefiller(target, taps, len(answers), max(len(answer.tokens) for answer in answers))
    return prefill([Span(slot, 0, answer.tokens.tolist(), last=False) for slot, answer in enumerate(answers)])


def walk(target: Target, tree: PrefixTree, taps: tuple[int, ...], known_rows: int = 0) -> Iterator[Tensor]:
    """The tapped states of the tree's rows after those that are known, in order. A piece may have none.

    One slot serves: a branch writes its keys over its sibling's, and goes on from the recurrent state of their fork.
    """
    prefill = _Prefiller(target, taps, 1, tree.longest)
    state = prefill.cache.by_slot()
    forks = {-1: [tensor.clone() for tensor in state]}
    last_child = {branch.parent: number for number, branch in enumerate(tree.branches)}
    for number in tree.needed_after(known_rows):
        parent, start, tokens, first_row = tree.branches[number]
        for tensor, saved in zip(state, forks[parent], strict=True):
            tensor.copy_(saved)
        if last_child[parent] == number:
            del forks[parent]
        for done in range(0, len(tokens), LONGEST_SHORT):
            tapped = prefill([Span(0, start + done, tokens[done : done + LONGEST_SHORT].tolist(), last=False)])
            yield tapped[max(known_rows - first_row - done, 0) :]
        if number in last_child:
            forks[number] = [tensor.clone() for tensor in state]


class LiveFeatures:
    """Computed for each pass, by a target that stays loaded."""

    def __init__(self, target: Target, taps: tuple[int, ...]) -> None:
        self._target = target
        self._taps = taps

    def __call__(self, answers: Sequence[Answer]) -> Features:
        if not any(map(is_long, answers)):
            return Features(tap(self._target, answers, self._taps), packed_rows(answers))
        tree = PrefixTree(answer.tokens for answer in answers)
        tapped = torch.cat(list(walk(self._target, tree, self._taps)))
        return Features(tapped, [tree.rows_of(answer.tokens) for answer in answers])
