"""The executor that runs steps on actors."""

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
from .transports import Actors, ByCompiledGraph, ByRefs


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
        try:
            self._on_all("load", pair)
        except ray.exceptions.RayTaskError as error:
            raise error.cause if isinstance(error.cause, ConfigError) else error from None
        reports = [report for reports in self._on_all("memory") for report in reports]
        self.size, self.on_gpu = size_cache(pair, reports), reports[0].on_gpu
        self._on_all("allocate", self.size)
        actors = Actors(self._target, self._drafter)
        self._transport = ByRefs(actors) if pair.config.transport == "refs" else ByCompiledGraph(actors, pair)
        self.lookahead = self._transport.lookahead if self.on_gpu else 0

    def _on_all(self, method: str, *arguments: Any) -> list[Any]:
        return ray.get([getattr(actor, method).remote(*arguments) for actor in self._actors.values()])

    def whereabouts(self) -> dict[str, dict[str, Any]]:
        """Each actor's process and device. Raises if one has died."""
        return dict(zip(self._actors, self._on_all("whereabouts"), strict=True))

    def submit(self, plan: StepPlan) -> PendingResult:
        return self._transport.submit(plan)
