"""The actors: each holds workers and converts what crosses the object store."""

import logging
import os
from typing import Any

import ray
import torch

from coppice.devices import choose_device
from coppice.executor import Workers
from coppice.messages import CacheSize, MemoryReport, StepPlan, StepResult
from coppice.pair import Pair
from coppice.workers.drafter import DrafterWorker

from .wire import Packed, PackedFeatures, pack, pack_features, unpack, unpack_features

log = logging.getLogger(__name__)


def _claim_device(pair: Pair) -> torch.device:
    """An actor that Ray gave no GPU can still see them all, and must not take one."""
    device = choose_device(pair.config) if ray.get_gpu_ids() else torch.device("cpu")
    if device.type == "cpu":
        if ray.get_gpu_ids():
            log.warning("Ray assigned a GPU, but torch %s cannot use it; running on CPU", torch.__version__)
        torch.set_num_threads(max(int(ray.cluster_resources().get("CPU", 1)) // len(ray.nodes()), 1))  # Ray sets 1
    return device


class _Shell:
    device: torch.device

    def whereabouts(self) -> dict[str, Any]:
        group = ray.util.get_current_placement_group()
        return {
            "pid": os.getpid(),
            "device": self.device.type,
            "gpu_ids": [str(gpu) for gpu in ray.get_gpu_ids()],
            "placement_group": group and group.id.hex(),
        }


class TargetActor(_Shell):
    def load(self, pair: Pair) -> None:
        self.device = _claim_device(pair)
        self._workers = Workers.load(pair, self.device, with_drafter=pair.config.placement == "fused")

    def memory(self) -> list[MemoryReport]:
        return self._workers.memory()

    def allocate(self, size: CacheSize) -> None:
        self._workers.allocate(size)

    def step(self, plan: StepPlan) -> StepResult:
        """A step with no drafter actor."""
        return self._workers.submit(plan)()

    def verify(self, plan: StepPlan, tree: Packed | None) -> tuple[StepResult, PackedFeatures]:
        """A step with a drafter actor. The two results are separate objects, so the router reads only the first."""
        wanted = unpack(tree, pinned=self.device.type == "cuda") if tree and plan.nodes > 1 else None
        result, features = self._workers.target.step(plan, wanted)
        assert features
        packed = pack_features(features)
        return result(), packed


class DrafterActor(_Shell):
    def load(self, pair: Pair) -> None:
        self.device = _claim_device(pair)
        self._worker = DrafterWorker(pair, self.device)

    def memory(self) -> list[MemoryReport]:
        return [self._worker.memory()]

    def allocate(self, size: CacheSize) -> None:
        self._worker.allocate(size)

    def absorb(self, features: PackedFeatures) -> None:
        self._worker.absorb(unpack_features(features, pinned=self.device.type == "cuda"))

    def draft(self, plan: StepPlan, features: PackedFeatures | None) -> Packed | None:
        """`features` are those of the step before `plan`, unless they were absorbed already."""
        if features:
            self.absorb(features)
        tree = self._worker.step(plan)
        return None if tree is None else pack(tree)[0]
