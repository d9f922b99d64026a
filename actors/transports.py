"""Carrying a step from the router through the drafter and the target, and its result back, by plain object refs."""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import psutil
import ray

from coppice.steps.plan import StepPlan
from coppice.steps.results import PendingResult, StepResult

from .faults import StalledError, process_state, wait_for_all


def rank_name(rank: int) -> str:
    return f"target rank {rank}"


@dataclass
class Actors:
    """A replica's actors, which are all on the router's node."""

    ranks: list[Any]
    drafter: Any | None
    seconds: float  # after which they count as hung
    pids: dict[str, int] = field(default_factory=dict)  # by name
    on_gpu: bool = False

    def by_name(self) -> dict[str, Any]:
        named = {rank_name(i): rank for i, rank in enumerate(self.ranks)}
        if self.drafter:
            named["drafter"] = self.drafter
        return named

    def stopped(self) -> list[str]:
        """Those whose process is frozen. The others are then only waiting for them."""
        return self._in_state(psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)

    def wait(self, calls: Mapping[str, Any], doing: str) -> list[Any]:
        try:
            return wait_for_all(calls, doing, self.seconds, meanwhile=self._raise_if_one_died)
        except StalledError:
            if stopped := self.stopped():
                raise StalledError(stopped, doing, self.seconds) from None
            raise

    def _raise_if_one_died(self) -> None:
        """An actor can die after its call has returned, and leave another waiting for the work that it had queued."""
        for name in self._in_state(psutil.STATUS_ZOMBIE):
            call = self.by_name()[name].whereabouts.remote()  # which fails with Ray's account of the death
            wait_for_all({name: call}, "a step", self.seconds)

    def _in_state(self, *states: str) -> list[str]:
        return [name for name, pid in self.pids.items() if process_state(pid) in states]


@dataclass
class _Step:
    """The refs of one step's calls."""

    launches: list[Any]  # by rank
    result: Any = None  # until it is asked for


class ByRefs:
    """Plain actor calls, which queue work on the device and return. So Ray's latency passes while the device is busy.

    The actors pass each other object refs, which are never opened here. Each holds a ticket for a post to a mailbox.
    Step n is `draft(n)`, given the tickets of earlier `verify` calls, and then `verify(n)`, given that of `draft(n)`.

    A mark is queued before anyone waits for it, because a call starts only when those that made its arguments have
    returned.

    A mailbox is never written while it is read. Each call waits for its tickets' marks first and queues its own mark
    last, and an actor has one stream. `draft(n)` has had the tickets of all earlier steps, so it writes after every
    earlier tree has been read. `verify(n)` follows `draft(n)`, so it writes after all earlier features have been read.
    """

    # One step runs, the next is queued behind it, and the calls of a third are on their way.
    lookahead = 2

    def __init__(self, actors: Actors) -> None:
        self._actors = actors
        # How many steps are launched before the first one's result is asked for. Asking blocks the actor, so a GPU
        # needs another step queued. On CPU a launch ends with its work, and a later one would only delay the result.
        self._most_unasked = self.lookahead if actors.on_gpu else 1
        self._verified: list[Any] = []  # the tickets for features that the drafter has not been sent
        self._drafts: deque[tuple[Any, list[Any]]] = deque(maxlen=self.lookahead + 2)  # each with its arguments
        self._unasked: deque[_Step] = deque()

    def submit(self, plan: StepPlan) -> PendingResult:
        # An actor takes its calls in order, and launching a prefill can take long. So an older result goes first.
        if len(self._unasked) >= self._most_unasked:
            self._ask_oldest()
        first, *others = self._actors.ranks
        if self._actors.drafter:
            launched = first.verify.remote(plan, self._draft(plan))
            self._verified.append(launched)
        else:
            launched = first.launch.remote(plan)
        step = _Step([launched, *(rank.launch.remote(plan) for rank in others)])
        self._unasked.append(step)
        return partial(self._wait, step)

    def _draft(self, plan: StepPlan) -> Any:
        assert self._actors.drafter
        due, self._verified = self._verified, []
        drafted = self._actors.drafter.draft.remote(plan, *due)
        self._drafts.append((drafted, due))
        return drafted

    def _ask_oldest(self) -> None:
        step = self._unasked.popleft()
        step.result = self._actors.ranks[0].result.remote(step.launches[0])

    def _wait(self, step: _Step) -> StepResult:
        while step.result is None:
            self._ask_oldest()
        calls = {rank_name(i): call for i, call in enumerate([step.result, *step.launches[1:]])}
        try:
            return self._actors.wait(calls, "a step")[0]
        except StalledError as error:
            raise StalledError(self._suspects(late=error.args[0]), "a step", self._actors.seconds) from None

    def _suspects(self, late: list[str]) -> list[str]:
        """Whom to name for a stall. `late` are the ranks that did not answer."""

        def returned(call: Any) -> bool:
            return bool(ray.wait([call], timeout=0, fetch_local=False)[0])

        if stopped := self._actors.stopped():
            return stopped
        if self._actors.on_gpu:  # a call can return though its work hangs, and the next actor is then the late one
            return list(self._actors.by_name())
        for drafted, arguments in self._drafts:
            if not returned(drafted):  # the oldest such; it is at fault if it has all that it needs
                return ["drafter"] if all(map(returned, arguments)) else late
        return late
