"""Where each request's time goes, by the engine's own clock."""

import time
from collections import deque
from dataclasses import dataclass, replace

from ..request import Delta, Times
from ..steps.results import StepResult, TimedResult
from .scheduler import ScheduledStep


@dataclass
class _Waiting:
    since: float  # its arrival, and then its last delta
    queued: float | None = None  # from its arrival to its first step
    has_output: bool = False


class Timekeeper:
    """Steps are `submitted`, and have `ended`, in the same order."""

    def __init__(self) -> None:
        self._requests: dict[str, _Waiting] = {}
        self._submitted: deque[float] = deque()
        self._last_end = 0.0

    def arrived(self, request_id: str) -> None:
        self._requests[request_id] = _Waiting(time.perf_counter())

    def left(self, request_id: str) -> None:
        self._requests.pop(request_id, None)

    def submitted(self) -> None:
        self._submitted.append(time.perf_counter())

    def ended(self, step: ScheduledStep, result: StepResult, deltas: list[Delta]) -> list[Delta]:
        """The step's deltas, with their times."""
        now = time.perf_counter()
        began = max(self._submitted.popleft(), self._last_end)  # it may have been queued behind others
        self._last_end = now
        for owner in step.owners:
            waiting = owner and self._requests.get(owner.sequence.request.id)
            if waiting and waiting.queued is None:
                waiting.queued = max(began - waiting.since, 0)
        verifying = min(result.seconds, now - began) if isinstance(result, TimedResult) else None
        timed = []
        for delta in deltas:
            waiting = self._requests[delta.request_id]
            queued = None if waiting.has_output else waiting.queued
            timed.append(replace(delta, times=Times(now - waiting.since, now - began, queued, verifying)))
            waiting.since, waiting.has_output = now, True
            if delta.finish_reason:
                self.left(delta.request_id)
        return timed
