"""A loaded worker's kernels, run on made-up sequences in a cache of their own, to be checked or timed.

The worker is left as it was. Its own cache must not have been made yet.
"""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from coppice_kernels import Ops
from coppice_kernels.int8_kv import tensors_of
from coppice_kernels.layouts import CURSOR, PAGE_SIZE, PLACE, TreeRows, pages_for

from ..models.batches import PrefillBatch, TreeBatch, pack_spans
from ..models.cache import Cache
from ..models.shards import Ranks
from ..request import SamplingParams
from ..steps.plan import Admission, Span
from ..steps.reports import CacheSize
from .base import Worker
from .drafters.draws import Draws
from .drafters.sources.source import Draft
from .drafters.texts import Texts
from .drafters.worker import DrafterWorker
from .target import TargetWorker
from .twins import tensors

Step = Callable[[Ops], Any]  # it reads nothing on the host, so it can be captured, and it can be repeated
_TEXT_PERIOD = 7  # a made-up text repeats itself, so that there is something to copy


class _Watched:
    def __init__(self, ops: Ops, watch: Callable[..., Any]) -> None:
        self._ops = ops
        self._watch = watch

    def __getattr__(self, name: str) -> Any:
        kernel = getattr(self._ops, name)
        return partial(self._watch, name) if callable(kernel) else kernel


def watched(ops: Ops, watch: Callable[..., Any]) -> Ops:
    """Each operation is replaced by `watch`, which is given its name and then its arguments."""
    return cast(Ops, _Watched(ops, watch))


class Rehearsal(ABC):
    def __init__(self, worker: Worker, pages: int, longest: int) -> None:
        """All sequences share `pages`, and none passes `longest` tokens."""
        self.worker = worker
        self.device = worker.device
        self.size = CacheSize(pages, longest)
        self.pages = worker.integers(worker.slot_count, pages_for(longest))
        self.cursor = worker.integers(worker.slot_count, CURSOR.FIELDS)
        self._generator = torch.Generator(self.device).manual_seed(0)

    def _fill(self, cache: Cache) -> None:
        for held in (*tensors_of(cache.kv), *tensors_of(cache.scratch)):
            if held.is_floating_point():
                held.uniform_(-1, 1, generator=self._generator)
            else:
                held.random_(generator=self._generator)

    def _random(self, rows: int, width: int) -> Tensor:
        return torch.randn(rows, width, generator=self._generator, device=self.device).to(self.worker.dtype)

    def _numbers(self, count: int) -> Tensor:
        return torch.arange(count, dtype=torch.int32, device=self.device)

    def room(self, batch: int) -> int:
        """The most tokens that each of so many sequences can have."""
        return min(self.size.pages // batch * PAGE_SIZE, self.size.max_model_len)

    def place(self, batch: int, length: int) -> None:
        """The first slots get sequences of this length, in pages that run backwards."""
        each = pages_for(self.room(batch))
        self.pages[:batch, :each] = self._numbers(batch * each).flip(0).view(batch, each)
        self.cursor[:batch, CURSOR.LENGTH] = length
        self.cursor[:batch, CURSOR.ANCHOR] = length % _TEXT_PERIOD
        self.cursor[:batch, CURSOR.TOKENS_LEFT] = self.size.max_model_len

    @abstractmethod
    def round(self, batch: int, nodes: int) -> Step:
        """This worker's part of a round, for the sequences as they are placed when it runs."""


def forking_tree(nodes: int, deepest: int) -> tuple[list[list[int]], list[int]]:
    """A tree (see TREE) whose tokens are its nodes' numbers, and for each node a token to draw: its last child's."""
    parents, depths, drawn = [0], [0], [0] * nodes
    for node in range(1, nodes):
        parent = node - 1 if node % 3 else parents[node - 1]
        while depths[parent] >= deepest:
            parent = parents[parent]
        parents.append(parent)
        depths.append(depths[parent] + 1)
        drawn[parent] = node
    return [list(range(nodes)), parents, depths], drawn


class Verified(NamedTuple):
    trees: Tensor
    rows: TreeRows
    logits: Tensor


class TargetRehearsal(Rehearsal):
    def __init__(self, target: TargetWorker, pages: int, longest: int, most_sequences: int, ranks: Ranks) -> None:
        """Sums go through `ranks`, in place of the target's own."""
        super().__init__(target, pages, longest)
        self._stack = copy.copy(target.model.stack)
        self._stack.ranks = ranks
        self._vocabulary = target.model.vocabulary
        rows = max(batch * nodes for batch, nodes in target.shapes if batch <= most_sequences)
        self.cache = Cache(self._stack.spec, pages, most_sequences, rows, self.device, target.dtype)
        self._fill(self.cache)

    def prefill(self, start: int, count: int) -> Step:
        """Of the first slot, in the pages that it has now."""
        rows = pack_spans([Span(0, start, [0] * count, last=False)], self.pages.cpu().numpy(), self.cache)
        embedded = self._random(count, self._stack.spec.hidden_size)
        return lambda ops: self._stack(
            PrefillBatch(ops, self.cache, self._stack.rope, self.pages, rows, count), embedded
        )

    def round(self, batch: int, nodes: int) -> Callable[[Ops], Verified]:
        """Up to the logits. Each tree is a `forking_tree`."""
        depth = self.worker.pair.speculation.path_width(nodes) - 1
        trees = torch.tensor([forking_tree(nodes, depth)[0]] * batch, dtype=torch.int32, device=self.device)
        slots, shifts = self._numbers(batch), self.worker.integers(batch)
        embedded = self._random(batch * nodes, self._stack.spec.hidden_size)

        def verify(ops: Ops) -> Verified:
            rows = ops.lay_out_tree(trees, slots, self.cursor, depth, self.cache.conv_width, shifts)
            hidden, _ = self._stack(
                TreeBatch(ops, self.cache, self._stack.rope, self.pages, slots, rows, depth), embedded
            )
            return Verified(trees, rows, self._vocabulary.logits(ops, hidden))

        return verify


class DrafterRehearsal(Rehearsal):
    """All of its sources take part, as copies that share the weights. So what they count is forgotten."""

    def __init__(self, drafter: DrafterWorker, pages: int, longest: int) -> None:
        super().__init__(drafter, pages, longest)
        shared: list[object] = [*drafter.model.modules(), *drafter.model.parameters()]
        for source in drafter.sources:  # a copy of a table in host memory would be out of the GPU's reach
            shared += [source.setting, *(held for held in tensors(tuple(vars(source).values())) if held.is_pinned())]
        self._sources = copy.deepcopy(drafter.sources, {id(thing): thing for thing in shared})
        self._texts = Texts(pages, self.cursor)
        sampled = SamplingParams(temperature=0.7)
        admissions = [Admission(slot, sampled, slot, frozenset(), longest) for slot in range(drafter.null_slot)]
        self._draws = Draws(drafter.slot_count, self.device)
        self._draws.admit(admissions)
        for source in self._sources:
            source.allocate(self.size)
            source.admit(admissions)
            if cache := vars(source).get("cache"):
                self._fill(cache)

    def absorb(self, batch: int, count: int) -> Step:
        """The last rows of each sequence, as it is placed when this runs."""
        slots = self._numbers(batch).repeat_interleave(count)
        back = (self._numbers(count) - count).repeat(batch)
        pair = self.worker.pair
        tapped = self._random(batch * count, len(pair.taps) * pair.target.stack.hidden_size)

        def absorb(ops: Ops) -> None:
            places = self.worker.integers(PLACE.FIELDS, len(slots))
            places[PLACE.LENGTH_AND_ANCHOR] = self.cursor[slots, CURSOR.LENGTH_AND_ANCHOR].T
            positions = places[PLACE.POSITION] = places[PLACE.LENGTH] + back
            places[PLACE.LOCATION] = self.pages[slots, positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE
            places[PLACE.SLOT] = slots
            places[PLACE.TOKEN] = positions % _TEXT_PERIOD
            for source in self._sources:
                source.absorb(ops, self.pages, places, tapped)
            self._texts.record(places)

        return absorb

    def round(self, batch: int, nodes: int) -> Step:
        """Absorbing the longest paths, and then drafting. The sequences must be as long as those paths."""
        speculation = self.worker.pair.speculation
        absorb = self.absorb(batch, speculation.path_width(nodes))
        slots = self._numbers(batch)

        def draft(ops: Ops) -> None:
            absorb(ops)
            if nodes > 1:
                history = self._texts.of(slots, self.pages)
                draft = Draft(ops, self.cursor, history, self._draws, nodes, speculation.deepest, self._sources)
                for source in self._sources:
                    draft.stages.append(source.choices(draft))
                ops.build_tree(*draft.stages[-1], nodes)

        return draft
