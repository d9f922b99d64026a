"""Two ways to carry a step from the router through the drafter and the target, and its result back."""

import math
from collections import deque
from functools import partial
from typing import Any, NamedTuple

import ray
from ray.dag import InputNode, MultiOutputNode

from coppice.messages import StepPlan, StepResult
from coppice.pair import Pair
from coppice.workers.target import PendingResult

from .faults import StalledError, wait_for_all

_SMALL_PREFILL_BYTES = 2**22


def rank_name(rank: int) -> str:
    return f"target rank {rank}"


class Actors(NamedTuple):
    ranks: list[Any]
    drafter: Any | None

    def by_name(self) -> dict[str, Any]:
        return {rank_name(i): rank for i, rank in enumerate(self.ranks)} | (
            {"drafter": self.drafter} if self.drafter else {}
        )


class ByRefs:
    """Plain actor calls. Trees and hidden states pass between the actors as object refs that are never opened here."""

    lookahead = 1

    def __init__(self, actors: Actors, seconds: float) -> None:
        self._actors, self._seconds = actors, seconds
        self._features = self._tree = None
        self._last: list[Any] = []

    def submit(self, plan: StepPlan) -> PendingResult:
        ranks, drafter = self._actors
        if drafter is None:
            results = [rank.step.remote(plan) for rank in ranks]
        else:
            earlier, self._tree = self._tree, drafter.draft.remote(plan, self._features)
            # A step with no tree waits only for the drafter's previous call. The two then overlap, and the drafter
            # can neither fall further behind nor fail unnoticed.
            tree = self._tree if plan.nodes > 1 else earlier
            self._features, result = ranks[0].verify.options(num_returns=2).remote(plan, tree)
            results = [result, *(rank.follow.remote(plan, tree) for rank in ranks[1:])]
        self._last = results
        return partial(self._wait, results)

    def _wait(self, results: list[Any]) -> StepResult:
        return wait_for_all({rank_name(i): ref for i, ref in enumerate(results)}, "a step", self._seconds)[0]

    def flush(self) -> None:
        """Wait for every step, and let the drafter take the last one's features."""
        if self._last:
            self._wait(self._last)
        if drafter := self._actors.drafter:
            wait_for_all({"drafter": drafter.draft.remote(StepPlan(), self._features)}, "a step", self._seconds)
        self._features = self._tree = None


class ByCompiledGraph:
    """A Ray Compiled Graph, whose shared-memory channels spare each round the scheduling of actor calls.

    With a drafter actor, one execution collects the previous step, drafts, and launches its own step. Reading plans
    and writing results then happen while the GPU works. A step's result comes with the next execution.

    Channels are slow for large messages, so long prefills go by refs. The two paths are not ordered against each
    other, so one is flushed before the other is used.
    """

    def __init__(self, actors: Actors, pair: Pair) -> None:
        ranks, drafter = actors
        self._names, self._seconds = list(actors.by_name()), pair.config.step_timeout
        self._refs, self._lag = ByRefs(actors, self._seconds), int(drafter is not None)
        self.lookahead = ByRefs.lookahead + self._lag
        row_bytes = 2 * len(pair.taps) * pair.target.stack.hidden_size if drafter else 0
        self._most_tokens = _SMALL_PREFILL_BYTES // row_bytes if row_bytes else math.inf
        with InputNode() as plan:
            if drafter:
                features, result = ranks[0].collect.options(num_returns=2).bind(plan)
                tree = drafter.draft.bind(plan, features)
                outputs = [result, *(rank.launch.bind(plan, tree) for rank in ranks)]
            else:
                outputs = [rank.step.bind(plan) for rank in ranks]
        self._graph = MultiOutputNode(outputs).experimental_compile(
            _submit_timeout=-1, _max_inflight_executions=self.lookahead + 3
        )
        # Executions, and where each one's result goes.
        self._unread: deque[tuple[list[Any], list[StepResult]]] = deque()
        self._awaiting: list[StepResult] = []  # where the result of the step launched last will go
        self._on_graph = False

    def submit(self, plan: StepPlan) -> PendingResult:
        on_graph = sum(len(span.tokens) for span in plan.spans) <= self._most_tokens
        if on_graph and not self._on_graph:
            self._refs.flush()
        elif self._on_graph and not on_graph:
            if self._lag:
                self._execute(StepPlan())
            while self._unread:
                self._read()
        self._on_graph = on_graph
        return partial(self._wait, self._execute(plan)) if on_graph else self._refs.submit(plan)

    def _execute(self, plan: StepPlan) -> list[StepResult]:
        earlier, self._awaiting = self._awaiting, []
        self._unread.append((self._graph.execute(plan), earlier if self._lag else self._awaiting))
        return self._awaiting

    def _read(self) -> None:
        outputs, destination = self._unread.popleft()
        try:
            result, *_ = [output.get(timeout=self._seconds) for output in outputs]
        except ray.exceptions.RayChannelTimeoutError:
            raise StalledError(self._names, "a step", self._seconds) from None
        destination.append(result)

    def _wait(self, destination: list[StepResult]) -> StepResult:
        while not destination:
            if not self._unread:
                self._execute(StepPlan())
            self._read()
        return destination[0]
