"""Two ways to carry a step from the router through the drafter and the target, and its result back."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import ray
from ray.dag import InputNode, MultiOutputNode

from coppice.messages import StepPlan, StepResult
from coppice.pair import Pair
from coppice.shapes import Shapes
from coppice.workers.target import PendingResult

_SMALL_PREFILL_BYTES = 2**22
_PLAN_BYTES = 2**22


class Actors(NamedTuple):
    target: Any
    drafter: Any | None


class ByRefs:
    """Plain actor calls. Trees and hidden states pass between the actors as object refs that are never opened here."""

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
            result, self._features = target.verify.options(num_returns=2).remote(
                plan, self._tree if plan.nodes > 1 else earlier
            )
        return lambda: ray.get(result)

    def hand_over(self) -> None:
        """Let the drafter take the last step's features, which otherwise travel with the next step."""
        if self._features and self._actors.drafter:
            ray.get(self._actors.drafter.absorb.remote(self._features))
        self._features = self._tree = None


class ByCompiledGraph:
    """A Ray Compiled Graph, whose shared-memory channels spare each round the scheduling of actor calls.

    Channels are slow for large messages, so long prefills go by refs. The two paths are not ordered against each
    other, so one is drained before the other is used.
    """

    def __init__(self, actors: Actors, pair: Pair, shapes: Shapes) -> None:
        self._refs = ByRefs(actors)
        row_bytes = 4 * len(pair.taps) * pair.target.stack.hidden_size if actors.drafter else 0
        self._most_tokens = min(_SMALL_PREFILL_BYTES // max(row_bytes, 1), 4096)
        rows = max(
            2 * self._most_tokens, *(batch * pair.path_width(nodes) for batch, nodes in shapes), *shapes.prefills[:1]
        )
        with InputNode() as plan:
            if actors.drafter:
                tree = actors.drafter.draft.bind(plan, None)
                result, features = actors.target.verify.options(num_returns=2).bind(plan, tree)
                outputs = [result, actors.drafter.absorb.bind(features)]
            else:
                outputs = [actors.target.step.bind(plan)]
        self._graph = MultiOutputNode(outputs).experimental_compile(
            _submit_timeout=-1, _buffer_size_bytes=rows * row_bytes + _PLAN_BYTES, _max_inflight_executions=3
        )
        self._on_graph = False
        self._drain: Callable[[], object] = lambda: None

    def submit(self, plan: StepPlan) -> PendingResult:
        on_graph = sum(len(span.tokens) for span in plan.spans) <= self._most_tokens
        if on_graph != self._on_graph:
            self._drain()
            self._refs.hand_over()
            self._on_graph = on_graph
        if not on_graph:
            self._drain = result = self._refs.submit(plan)
            return result
        outputs = self._graph.execute(plan)

        @cache  # an output can be read only once
        def read() -> StepResult:
            result, *_ = [output.get(timeout=-1) for output in outputs]
            return result

        self._drain = read
        return read
