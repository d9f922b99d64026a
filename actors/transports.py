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

_SMALL_PREFILL_BYTES = 2**22


class Actors(NamedTuple):
    target: Any
    drafter: Any | None


class ByRefs:
    """Plain actor calls. Trees and hidden states pass between the actors as object refs that are never opened here."""

    lookahead = 1

    def __init__(self, actors: Actors) -> None:
        self._actors = actors
        self._features = self._tree = None

    def submit(self, plan: StepPlan) -> PendingResult:
        target, drafter = self._actors
        if drafter is None:
            result = target.step.remote(plan)
        else:
            earlier, self._tree = self._tree, drafter.draft.remote(plan, self._features)
            # A step with no tree waits only for the drafter's previous call. The two then overlap, and the drafter
            # can neither fall further behind nor fail unnoticed.
            self._features, result = target.verify.options(num_returns=2).remote(
                plan, self._tree if plan.nodes > 1 else earlier
            )
        return lambda: ray.get(result)

    def flush(self) -> None:
        """Wait for every step, and let the drafter take the last one's features."""
        target, drafter = self._actors
        ray.get(drafter.draft.remote(StepPlan(), self._features) if drafter else target.whereabouts.remote())
        self._features = self._tree = None


class ByCompiledGraph:
    """A Ray Compiled Graph, whose shared-memory channels spare each round the scheduling of actor calls.

    With a drafter actor, one execution collects the previous step, drafts, and launches its own step. Reading plans
    and writing results then happen while the GPU works. A step's result comes with the next execution.

    Channels are slow for large messages, so long prefills go by refs. The two paths are not ordered against each
    other, so one is flushed before the other is used.
    """

    def __init__(self, actors: Actors, pair: Pair) -> None:
        target, drafter = actors
        self._refs, self._lag = ByRefs(actors), int(drafter is not None)
        self.lookahead = ByRefs.lookahead + self._lag
        row_bytes = 2 * len(pair.taps) * pair.target.stack.hidden_size if drafter else 0
        self._most_tokens = _SMALL_PREFILL_BYTES // row_bytes if row_bytes else math.inf
        with InputNode() as plan:
            if drafter:
                features, result = target.collect.options(num_returns=2).bind(plan)
                outputs = [result, target.launch.bind(plan, drafter.draft.bind(plan, features))]
            else:
                outputs = [target.step.bind(plan)]
        self._graph = MultiOutputNode(outputs).experimental_compile(
            _submit_timeout=-1, _max_inflight_executions=self.lookahead + 3
        )
        self._unread: deque[tuple[list[Any], list[StepResult]]] = (
            deque()
        )  # executions, and where each one's result goes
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
        result, *_ = [output.get(timeout=-1) for output in outputs]
        destination.append(result)

    def _wait(self, destination: list[StepResult]) -> StepResult:
        while not destination:
            if not self._unread:
                self._execute(StepPlan())
            self._read()
        return destination[0]
