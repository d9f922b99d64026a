"""Real tensor-parallel ranks with no Ray: each is a child process, and rank 0's also holds the drafter."""

from collections import deque
from collections.abc import Callable
from typing import Any

from ..link.member import Member
from ..link.processes import RankProcesses
from ..pair import Pair
from ..steps.plan import StepPlan
from ..steps.reports import Learning
from ..steps.results import PendingResult, StepResult
from ..workers.group import Workers
from ..workers.memory import size_cache
from ..workers.offload.storage import Storage
from ..workers.target import TargetWorker
from .executor import LocalExecutor

_START_SECONDS = 1800  # loading, and compiling kernels with a cold cache


class Rank(Member):
    def load(self, pair: Pair, make_target: Callable[..., TargetWorker]) -> bool:
        self._workers = Workers.load(pair, self.device, self.ranks, make_target=make_target)
        self._launched: deque[PendingResult] = deque()
        return self.device.type == "cuda"

    def ask_workers(self, method: str, *arguments: Any) -> Any:
        return getattr(self._workers, method)(*arguments)

    def launch(self, plan: StepPlan) -> None:
        self._launched.append(self._workers.submit(plan))

    def result(self) -> StepResult:
        return self._launched.popleft()()


class ProcessExecutor(LocalExecutor):
    """`ranks` are `Rank`s that have been connected. It neither restores from the cache's lower tiers nor learns."""

    def __init__(
        self, ranks: RankProcesses, pair: Pair, make_target: Callable[..., TargetWorker] = TargetWorker
    ) -> None:
        self._ranks = ranks
        self.pair = pair
        self.on_gpu = ranks.call("load", pair, make_target, seconds=_START_SECONDS)[0]
        self.lookahead = int(self.on_gpu)
        self.size = size_cache(pair, [report for reports in self._ask("memory") for report in reports])
        self._ask("allocate", self.size)
        self.storage = Storage(pair.config, [shard for shards in self._ask("shards") for shard in shards])
        self._unread: deque[list[StepResult]] = deque()  # where each step's result will go

    def _ask(self, method: str, *arguments: Any) -> list[Any]:
        return self._ranks.call("ask_workers", method, *arguments, seconds=_START_SECONDS)

    def learn(self) -> Learning:
        return Learning()

    def submit(self, plan: StepPlan) -> PendingResult:
        self._ranks.tell("launch", plan)
        result: list[StepResult] = []
        self._unread.append(result)

        def wait() -> StepResult:
            while not result:
                self._unread.popleft().append(self._ranks.call("result", seconds=self.pair.config.step_timeout)[0])
            return result[0]

        return wait
