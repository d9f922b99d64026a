"""The workers of one process, and the order in which they take part in a step."""

from collections.abc import Callable
from functools import partial

import torch

from ..devices import choose_device
from ..errors import ConfigError
from ..models.shards import Ranks
from ..models.vocabulary import Vocabulary
from ..pair import Pair
from ..steps.moves import Shard, all_restored
from ..steps.plan import StepPlan
from ..steps.reports import CacheSize, Learning, MemoryReport
from ..steps.results import PendingResult
from .base import Features
from .drafters.learning import LearningWorker
from .drafters.worker import DrafterWorker
from .forced import ForcedTarget
from .target import TargetWorker


def load_drafter(pair: Pair, device: torch.device, vocabulary: Vocabulary | None = None) -> DrafterWorker:
    """Without the target's `vocabulary` to share, the drafter loads its own copy."""
    return (LearningWorker if pair.speculation.learned_head else DrafterWorker)(pair, device, vocabulary)


class Workers:
    """A target worker and, if there is one, a drafter worker, in one process."""

    def __init__(self, target: TargetWorker, drafter: DrafterWorker | None) -> None:
        self.target = target
        self.drafter = drafter
        self._all = [target, drafter] if drafter else [target]

    @classmethod
    def load(
        cls,
        pair: Pair,
        device: torch.device | None = None,
        ranks: Ranks | None = None,
        *,
        with_drafter: bool = True,
        make_target: Callable[..., TargetWorker] = TargetWorker,
    ) -> "Workers":
        """With several ranks, only rank 0 gets a drafter."""
        if ranks is None and pair.config.tensor_parallel_size > 1:
            raise ConfigError(
                "tensor_parallel_size above 1 runs on Ray actors; use `coppice serve` or `coppice generate`"
            )
        if pair.config.forced_path and make_target is TargetWorker:
            make_target = partial(ForcedTarget, accept=pair.config.forced_path)
        target = make_target(pair, device or choose_device(pair.config), ranks)
        drafts_here = with_drafter and pair.drafter is not None and target.ranks.rank == 0
        if not drafts_here:
            return cls(target, None)
        # The drafter needs the whole vocabulary, and one rank among several has only a share of it.
        shared_vocabulary = target.model.vocabulary if target.ranks.size == 1 else None
        return cls(target, load_drafter(pair, target.device, shared_vocabulary))

    def memory(self) -> list[MemoryReport]:
        return [worker.memory() for worker in self._all]

    def cached_bytes(self) -> int:
        return sum(worker.cache.lasting_bytes for worker in self._all)

    def allocate(self, size: CacheSize) -> None:
        for worker in self._all:
            worker.allocate(size)

    def shards(self) -> list[Shard]:
        return [worker.mover.shard for worker in self._all]

    def restored(self, number: int) -> set[str] | None:
        return all_restored([worker.mover.restored(number) for worker in self._all])

    def learn(self) -> Learning:
        assert self.drafter
        return self.drafter.learn()

    def flush(self) -> None:
        for worker in self._all:
            worker.mover.flush()

    def submit(self, plan: StepPlan) -> PendingResult:
        """Draft, verify, then give the drafter what the target committed."""
        tree = self.drafter.step(plan) if self.drafter else None
        result, features = self.verify(plan, tree)
        if self.drafter and features is not None:
            self.drafter.absorb(features)
        return result

    def verify(self, plan: StepPlan, tree: torch.Tensor | None) -> tuple[PendingResult, Features | None]:
        """The target's part of a step. Only rank 0 is given the tree, and it sends it to the others."""
        if self.target.ranks.size > 1 and plan.nodes > 1:
            if tree is None:
                tree = self.target.blank_trees(len(plan.tree_slots), plan.nodes)
            self.target.ranks.broadcast(tree)
        return self.target.step(plan, tree)
