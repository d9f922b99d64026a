"""Continuous batching: planning each step, and recording its result. Integers only."""

from functools import partial
from typing import NamedTuple

from ..capacity import Capacity
from ..numerics import Arithmetic
from ..request import Delta, Tree
from ..speculation import Speculation
from ..steps.plan import Segment, Span, StepPlan, TreeSegment
from ..steps.results import Outcome, StepResult
from ..workers.shapes import Shapes
from .admission import Admitter
from .filling import Filling, SpanFiller, TreeFiller
from .prefill_costs import PrefillCosts
from .prefixes.cache import PrefixCache
from .sequences import Running
from .tree_size import TreeSizer


class ScheduledStep(NamedTuple):
    """A plan for the workers, and what the scheduler needs to record its result."""

    plan: StepPlan
    owners: list[Running | None]  # of each segment; None for padding


class Scheduler:
    """Plans may run ahead of results."""

    def __init__(
        self,
        speculation: Speculation,
        capacity: Capacity,
        arithmetic: Arithmetic,
        admitter: Admitter,
        cache: PrefixCache,
        shapes: Shapes,
        sizer: TreeSizer,
        costs: PrefillCosts,
    ) -> None:
        self._speculation = speculation
        self._step_tokens = capacity.step_tokens
        self._mixes_steps = arithmetic.mixes_steps
        self._admitter = admitter
        self._cache = cache
        self._costs = costs
        self._sizer = sizer
        self._trees = TreeFiller(admitter, cache.pages, speculation, shapes, sizer, capacity.null_slot)
        self._spans = SpanFiller(admitter, cache, costs, arithmetic.prefill_unit)
        self._prefilled_last = False
        self._mixed_steps = 0

    def counts(self) -> dict[str, int]:
        return {"rounds": self._trees.rounds, "mixed_steps": self._mixed_steps}

    def plan(self) -> ScheduledStep | None:
        self._admitter.prepare_next()
        step = Filling()
        self._fill(step)
        moves = self._cache.take_moves()
        if not (step.segments or moves):
            return None
        rows = sum(len(segment.tokens) if isinstance(segment, Span) else segment.nodes for segment in step.segments)
        unpadded = self._costs.sooner_unpadded(rows)
        plan = StepPlan(tuple(step.segments), tuple(step.admissions), tuple(step.new_pages), moves, unpadded)
        return ScheduledStep(plan, step.owners)

    def submitted(self, step: ScheduledStep) -> None:
        """Call this before all else. It goes through whole prompts, so it is done while the device is at work."""
        for segment, owner in zip(step.plan.segments, step.owners, strict=True):
            if owner and isinstance(segment, Span):
                self._cache.keep(owner.allocation, owner.prefilled)

    def _fill(self, step: Filling) -> None:
        """Trees ride with spans where they can. Otherwise prefills and rounds take turns."""
        most = self._step_tokens
        rides = self._mixes_steps and self._trees.can_ride() and self._spans.has_work
        if rides and (shape := self._trees.fill(step, riding=True)):
            batch, nodes = shape
            seconds = self._sizer.seconds(batch, nodes)
            budget = partial(self._costs.span_beside_trees, most, tree_rows=batch * nodes, round_seconds=seconds)
            self._mixed_steps += self._spans.fill(step, budget)
            self._prefilled_last = False
        elif self._prefilled_last and self._trees.fill(step):
            self._prefilled_last = False
        else:
            streams_wait = bool(self._admitter.decoding)
            self._prefilled_last = self._spans.fill(
                step, partial(self._costs.span_between_rounds, most) if streams_wait else lambda _: most
            )
            if not self._prefilled_last:
                self._trees.fill(step)

    def record(self, step: ScheduledStep, result: StepResult) -> list[Delta]:
        """Give each sequence its new tokens, and release those that have finished."""
        each = zip(step.plan.segments, step.owners, result, strict=True)
        deltas = (self._record(segment, owner, outcome) for segment, owner, outcome in each if owner)
        return [delta for delta in deltas if delta]

    def _record(self, segment: Segment, one: Running, outcome: Outcome) -> Delta | None:
        sequence = one.sequence
        request = sequence.request
        tokens = outcome.tokens
        one.prompt_logprobs += outcome.prompt_logprobs or ()
        if self._admitter.running.get(request.id) is not one or not tokens:
            return None
        nodes = segment.nodes if isinstance(segment, TreeSegment) else 0
        one.least_owed -= 1
        one.most_owed -= self._speculation.path_width(nodes) if nodes else 1

        own_nodes = min(nodes, one.nodes or nodes)
        tree = None
        if outcome.tree:
            drafts, parents = outcome.tree
            anchor = sequence.tokens[-1]
            tree = Tree([anchor, *drafts[1:own_nodes]], parents[:own_nodes], outcome.path)
        cached, reuse = (0, None) if sequence.has_output else (one.cached, one.reuse)
        scores = one.prompt_logprobs if sequence.scores_prompt else None

        repeated = sequence.extend(tokens)
        reason = "error" if outcome.broken else sequence.finish_reason
        if reason:
            self._admitter.release(one, ended=not outcome.broken)
        logprobs = outcome.logprobs
        if repeated:
            tokens, logprobs, tree = tokens[repeated:], logprobs and logprobs[repeated:], None
        if not (tokens or reason):
            return None
        return Delta(request.id, tokens, reason, own_nodes, cached, logprobs, tree, scores, reuse)
