"""Filling a step: with trees for the sequences that decode, and with spans of prompts."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain

from ..speculation import Speculation
from ..steps.plan import MOST_TOKENS_PAST_A_SNAPSHOT, Admission, NewPages, Segment, Span, SpanSnapshot, TreeSegment
from ..workers.shapes import Shapes
from .admission import Admitter
from .prefill_costs import PrefillCosts
from .prefixes.cache import PrefixCache
from .prefixes.pages import Pages
from .sequences import Running
from .tree_size import TreeSizer


@dataclass
class Filling:
    """A step so far."""

    segments: list[Segment] = field(default_factory=list)
    owners: list[Running | None] = field(default_factory=list)  # of each segment; None for padding
    admissions: list[Admission] = field(default_factory=list)
    new_pages: list[NewPages] = field(default_factory=list)

    def add(self, segment: Segment, owner: Running | None) -> None:
        self.segments.append(segment)
        self.owners.append(owner)


class TreeFiller:
    def __init__(
        self,
        admitter: Admitter,
        pages: Pages,
        speculation: Speculation,
        shapes: Shapes,
        sizer: TreeSizer,
        null_slot: int,
    ) -> None:
        self._admitter = admitter
        self._pages = pages
        self._speculation = speculation
        self._shapes = shapes
        self._sizer = sizer
        self._null_slot = null_slot
        self.rounds = 0

    def can_ride(self) -> bool:
        """Whether any sequence decodes, and none has asked for a larger tree than those that have graphs with spans."""
        decoding = self._admitter.decoding
        if not (decoding and self._shapes.riding):
            return bool(decoding)
        return max(one.nodes or 1 for one in decoding) <= self._shapes.riding_shape(len(decoding))[1]

    def fill(self, step: Filling, *, riding: bool = False) -> tuple[int, int] | None:
        """Add a round, if any sequence decodes, and return its shape. If pages run out, the newest are preempted."""
        while True:
            decoding = self._admitter.decoding
            if not decoding:
                return None
            batch, nodes = self._shape(decoding, riding)
            if batch < len(decoding):  # they take turns
                decoding = sorted(decoding, key=lambda one: one.last_round)[:batch]
            width = self._speculation.path_width(nodes)
            needs = [one.missing_pages(width) for one in decoding]
            if sum(needs) <= self._pages.free:
                break
            self._admitter.preempt_newest()

        self.rounds += 1
        for one, need in zip(decoding, needs, strict=True):
            one.least_owed += 1
            one.most_owed += width
            one.last_round = self.rounds
            step.add(TreeSegment(one.slot, nodes), one)
            if need:
                pages = self._pages.take(need)
                step.new_pages.append(NewPages(one.slot, len(one.allocation.pages), pages))
                one.allocation.pages += pages
        for _ in range(len(decoding), batch):
            step.add(TreeSegment(self._null_slot, nodes), None)
        return batch, nodes

    def _shape(self, decoding: list[Running], riding: bool) -> tuple[int, int]:
        """The batch and the tree size. A request that set a smaller size uses a leading part of its tree."""
        if riding and self._shapes.riding:
            return self._shapes.riding_shape(len(decoding))
        wanted = max(one.nodes or 1 for one in decoding)
        if any(one.nodes is None for one in decoding):
            wanted = max(wanted, self._sizer.choose(len(decoding)))
        nodes = next(size for size in self._shapes.batches if size >= wanted)
        return self._shapes.padded(len(decoding), nodes), nodes


def _within(lengths: Iterable[int], budget: int) -> Iterator[int]:
    """As much of each as a step would take."""
    for length in lengths:
        yield min(length, budget)
        budget -= length
        if budget <= 0:
            return


class SpanFiller:
    """The oldest prompt in progress, the leader, has at least every other prefill. Short ones may have the rest."""

    def __init__(self, admitter: Admitter, cache: PrefixCache, costs: PrefillCosts, unit: int) -> None:
        """A prompt is split only at multiples of `unit`."""
        self._admitter = admitter
        self._cache = cache
        self._costs = costs
        self._unit = unit
        self._passed_last = False

    @property
    def has_work(self) -> bool:
        return bool(self._admitter.prefilling) or self._admitter.can_admit()

    def fill(self, step: Filling, budget: Callable[[int], int]) -> bool:
        """Add spans, if any are due. `budget` gives the most tokens for them, from where the first one starts."""
        begun = self._admitter.prefilling
        self._passed_last = bool(begun) and not self._passed_last and self._fill(step, budget, begun[1:], begun[0])
        return self._passed_last or self._fill(step, budget, begun, None)

    def _fill(self, step: Filling, budget: Callable[[int], int], begun: list[Running], leader: Running | None) -> bool:
        """First from the `begun` prompts, then from new ones that may pass the `leader`."""
        queue = deque(begun)

        def take() -> Running | None:
            return queue.popleft() if queue else self._admit(step, leader)

        first = take()
        if first is None:
            return False
        left = budget(first.prefilled)
        span = self._add_span(step, first, left)
        # A snapshot ends the step, so that whoever waits with the same prefix is admitted after it exists.
        if span.snapshot:
            return True
        others = chain((one.tokens_to_prefill for one in queue), self._admitter.upcoming(leader))
        if self._costs.sooner_apart(_within(chain([len(span.tokens)], others), left)):
            return True
        while not span.snapshot and (left := left - len(span.tokens)) >= self._unit and (one := take()):
            span = self._add_span(step, one, left)
        return True

    def _admit(self, step: Filling, leader: Running | None) -> Running | None:
        admitted = self._admitter.admit(leader)
        if admitted is None:
            return None
        one, admission = admitted
        step.admissions.append(admission)
        step.new_pages.append(NewPages(one.slot, 0, list(one.allocation.pages)))
        return one

    def _add_span(self, step: Filling, one: Running, most: int) -> Span:
        start = one.prefilled
        end = min(start + most // self._unit * self._unit, one.prompt_length)
        snapshot = None
        due = one.allocation.snapshots_due
        if due and due[-1] <= end:
            # Running on past the last snapshot spares the prompt's last few tokens another step.
            runs_on = len(due) == 1 and end == one.prompt_length and end - due[-1] <= MOST_TOKENS_PAST_A_SNAPSHOT
            end = end if runs_on else due[-1]
            later_tokens = end - due[-1]
            slot = self._cache.take_snapshot_slot(one.allocation)
            snapshot = None if slot is None else SpanSnapshot(slot, later_tokens)
        one.prefilled = end
        if not one.tokens_to_prefill:
            one.least_owed = one.most_owed = 1
        patches = one.sequence.take_patches(start, end)
        span = Span(one.slot, start, one.sequence.tokens[start:end], not one.tokens_to_prefill, snapshot, patches)
        step.add(span, one)
        return span
