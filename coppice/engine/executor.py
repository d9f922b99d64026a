"""The one seam between the engine and the workers."""

from typing import Protocol

from ..pair import Pair
from ..steps.plan import StepPlan
from ..steps.reports import CacheSize, Learning
from ..steps.results import PendingResult
from ..workers.drafters.formats import needs_int8
from ..workers.group import Workers
from ..workers.memory import size_cache
from ..workers.offload.storage import Storage
from ..workers.sample_answers import sample_answers


class Executor(Protocol):
    """Carries plans to the workers. `LocalExecutor` calls them, and `actors.executor.RayExecutor` sends to actors."""

    pair: Pair
    size: CacheSize
    storage: Storage  # for the prefix cache's lower tiers
    on_gpu: bool
    # How many steps to submit beyond the one that is awaited. A plan needs no earlier result, because each
    # sequence's length and anchor are kept on the device.
    lookahead: int

    def submit(self, plan: StepPlan) -> PendingResult:
        """Steps run in the order given. One may be submitted before the last one's result is read."""

    def restored(self, number: int) -> set[str] | None:
        """The names of the entries that this restore could not bring back, or None until it ends. It never waits."""

    def learn(self) -> Learning:
        """One short step of learning the drafter's head, if one is due. No other step may be in flight."""


class LocalExecutor:
    """Runs the workers in the engine's own process."""

    def __init__(self, workers: Workers) -> None:
        self.workers = workers
        self.pair = workers.target.pair
        self.on_gpu = workers.target.device.type == "cuda"
        self.lookahead = 1 if self.on_gpu else 0  # a CPU has finished a step by the time `submit` returns
        drafter, target = workers.drafter, workers.target
        if drafter and needs_int8(self.pair, target.device, lambda: drafter.compare_formats(sample_answers(target))):
            drafter.use_int8()
        self.size = size_cache(self.pair, workers.memory())
        workers.allocate(self.size)
        self.storage = Storage(self.pair.config, workers.shards())

    def submit(self, plan: StepPlan) -> PendingResult:
        return self.workers.submit(plan)

    def restored(self, number: int) -> set[str] | None:
        return self.workers.restored(number)

    def learn(self) -> Learning:
        return self.workers.learn()
