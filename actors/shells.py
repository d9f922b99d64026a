"""The actors: each holds workers and converts what crosses the object store."""

import logging
import os
from collections.abc import Callable
from typing import Any

import ray
import torch

from coppice.config import EngineConfig
from coppice.devices import choose_device
from coppice.executor import Workers
from coppice.messages import CacheSize, MemoryReport, StepPlan, StepResult
from coppice.models.shards import Ranks
from coppice.pair import Pair
from coppice.workers.drafter import DrafterWorker
from coppice.workers.target import PendingResult

from .wire import Inbox, Packed, pack_features, pack_tree

_MOST_THREADS = 16
log = logging.getLogger(__name__)


class _Shell:
    def claim_device(self, config: EngineConfig) -> None:
        """An actor that Ray gave no GPU can still see them all, and must not take one."""
        self.device = choose_device(config) if ray.get_gpu_ids() else torch.device("cpu")
        self._inbox = Inbox(self.device)
        if self.device.type == "cpu":
            if ray.get_gpu_ids():
                log.warning("Ray assigned a GPU, but torch %s cannot use it; running on CPU", torch.__version__)
            here = ray.get_runtime_context().get_node_id()
            cpus = next(node["Resources"].get("CPU", 1) for node in ray.nodes() if node["NodeID"] == here)
            torch.set_num_threads(min(max(int(cpus) // config.tensor_parallel_size, 1), _MOST_THREADS))  # Ray sets 1

    def whereabouts(self) -> dict[str, Any]:
        group = ray.util.get_current_placement_group()
        return {
            "pid": os.getpid(),
            "device": self.device.type,
            "gpu_ids": [str(gpu) for gpu in ray.get_gpu_ids()],
            "placement_group": group and group.id.hex(),
        }


class TargetActor(_Shell):
    def join(self, config: EngineConfig, rank: int, meeting_file: str) -> None:
        # The router's own wait ends first, and can name the ranks.
        self._ranks = Ranks.join(rank, config.tensor_parallel_size, self.device, meeting_file, 2 * config.step_timeout)

    def load(self, pair: Pair) -> None:
        self._workers = Workers.load(pair, self.device, self._ranks, with_drafter=pair.config.placement == "fused")
        self._launched: tuple[Callable[[], Packed | None], PendingResult] | None = None

    def memory(self) -> list[MemoryReport]:
        return self._workers.memory()

    def allocate(self, size: CacheSize) -> None:
        self._workers.allocate(size)

    def step(self, plan: StepPlan) -> StepResult:
        """A step with no drafter actor."""
        return self._workers.submit(plan)()

    def verify(self, plan: StepPlan, tree: Packed | None) -> tuple[Packed | None, StepResult | None]:
        """A step with a drafter actor. The two results are separate objects, so the router reads only the second."""
        self.launch(plan, tree)
        return self.collect(plan)

    def follow(self, plan: StepPlan, tree: Packed | None) -> None:
        """`verify` on a rank other than 0, whose results are the same and are not needed."""
        self.verify(plan, tree)

    def launch(self, plan: StepPlan, tree: Packed | None) -> None:
        """The first half of `verify`, which does not wait for the device. An empty plan does nothing."""
        if plan.spans or plan.slots:
            result, features = self._workers.target.step(
                plan, self._inbox.tree(tree) if tree is not None and plan.nodes > 1 else None
            )
            self._launched = pack_features(features) if features else lambda: None, result

    def collect(self, _: StepPlan) -> tuple[Packed | None, StepResult | None]:
        """The second half, for the step launched last. A graph's every node needs an input."""
        launched, self._launched = self._launched, None
        return (launched[0](), launched[1]()) if launched else (None, None)


class DrafterActor(_Shell):
    def load(self, pair: Pair) -> None:
        self._worker = DrafterWorker(pair, self.device)

    def memory(self) -> list[MemoryReport]:
        return [self._worker.memory()]

    def allocate(self, size: CacheSize) -> None:
        self._worker.allocate(size)

    def draft(self, plan: StepPlan, features: Packed | None) -> Packed | None:
        """`features` are those of the step before `plan`."""
        if features is not None:
            self._worker.absorb(self._inbox.features(features))
        tree = self._worker.step(plan)
        return None if tree is None else pack_tree(tree)
