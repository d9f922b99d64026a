"""The executor that runs steps on actors. Trees and hidden states pass between them as refs that it never opens."""

from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from coppice.errors import ConfigError
from coppice.executor import size_cache
from coppice.messages import StepPlan
from coppice.pair import Pair
from coppice.workers.target import PendingResult

from .placement import Place, Placement
from .shells import DrafterActor, TargetActor


def _start(shell: type, group: Any, place: Place) -> Any:
    strategy = PlacementGroupSchedulingStrategy(group, placement_group_bundle_index=place.bundle)
    return (
        ray.remote(shell)
        .options(num_cpus=0, num_gpus=place.gpus, scheduling_strategy=strategy, enable_task_events=False)
        .remote()
    )


class RayExecutor:
    """The actors end with the process that made this, or when it is collected."""

    def __init__(self, pair: Pair, placement: Placement, group: Any) -> None:
        self.pair = pair
        self._target = _start(TargetActor, group, placement.target)
        self._drafter = _start(DrafterActor, group, placement.drafter) if placement.drafter else None
        self._actors = {"target": self._target} | ({"drafter": self._drafter} if self._drafter else {})
        self._features = self._tree = None
        try:
            self._on_all("load", pair)
        except ray.exceptions.RayTaskError as error:
            raise error.cause if isinstance(error.cause, ConfigError) else error from None
        reports = [report for reports in self._on_all("memory") for report in reports]
        self.size, self.on_gpu = size_cache(pair, reports), reports[0].on_gpu
        self._on_all("allocate", self.size)

    def _on_all(self, method: str, *arguments: Any) -> list[Any]:
        return ray.get([getattr(actor, method).remote(*arguments) for actor in self._actors.values()])

    def whereabouts(self) -> dict[str, dict[str, Any]]:
        """Each actor's process and device. Raises if one has died."""
        return dict(zip(self._actors, self._on_all("whereabouts"), strict=True))

    def submit(self, plan: StepPlan) -> PendingResult:
        if self._drafter is None:
            result = self._target.step.remote(plan)
        else:
            earlier, self._tree = self._tree, self._drafter.draft.remote(plan, self._features)
            # A step with no tree waits only for the drafter's previous call. The two then overlap, and the drafter
            # can neither fall further behind nor fail unnoticed.
            result, self._features = self._target.verify.options(num_returns=2).remote(
                plan, self._tree if plan.nodes > 1 else earlier
            )
        return lambda: ray.get(result)
