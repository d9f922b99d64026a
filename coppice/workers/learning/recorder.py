"""Labelling recorded rounds with the tokens that followed them, on a thread beside the steps."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import count
from threading import Semaphore

import numpy as np
from torch import Tensor

from ...devices import mark_queued_work
from ...steps.plan import Admission
from .examples import Layout, Store

_HELD_OUT_EVERY = 8  # requests, and not rounds, since the rounds of one request share their labels
_MOST_BACKLOG = 16  # rounds; any more go unrecorded


@dataclass
class _Unlabelled:
    recorded: np.void
    following: list[int] = field(default_factory=list)


@dataclass
class _Request:
    held_out: bool
    rounds: list[_Unlabelled] = field(default_factory=list)  # the oldest first


class Recorder:
    """A round's labels come with the next rounds of its sequence, each of which records the end of the text."""

    def __init__(self, layout: Layout, most_bytes: int) -> None:
        self._layout = layout
        self.training = Store(layout.row, most_bytes - most_bytes // _HELD_OUT_EVERY)
        self.held_out = Store(layout.row, most_bytes // _HELD_OUT_EVERY)
        self.rounds = 0
        self.tenants: set[str] = set()  # of the requests that were recorded
        self.failure: Exception | None = None
        self._thread = ThreadPoolExecutor(1, "record")
        self._backlog = Semaphore(_MOST_BACKLOG)
        self._requests: dict[int, _Request] = {}  # by slot; only those that may be learnt from
        self._admitted = count(1)

    def admit(self, admissions: Sequence[Admission]) -> None:
        self._later(self._admit, admissions)

    def record(self, slots: Sequence[int], packed: Tensor | None) -> None:
        """`packed` is from `Layout.pack`, and may be overwritten by later work. None is a round with no draft."""
        if self.failure:
            return
        if packed is None or not self._backlog.acquire(blocking=False):
            self._later(self._store_pending, slots)
            return
        on_host = packed.to("cpu", non_blocking=True, copy=True)
        self._later(self._record, slots, on_host, mark_queued_work(packed.device))

    def settle(self) -> None:
        """Label all rounds so far as far as that can be done. The stores then stay as they are until the next one."""
        self._thread.submit(self._guarded, lambda: self._store_pending(list(self._requests))).result()

    def _later(self, function: Callable[..., None], *arguments: object) -> None:
        self._thread.submit(self._guarded, function, *arguments)

    def _guarded(self, function: Callable[..., None], *arguments: object) -> None:
        try:
            function(*arguments)
        except Exception as error:
            self.failure = error

    def _admit(self, admissions: Sequence[Admission]) -> None:
        for admission in admissions:
            self._store_pending([admission.slot])
            self._requests.pop(admission.slot, None)
            if not admission.private:
                self.tenants.add(admission.tenant)
                held_out = next(self._admitted) % _HELD_OUT_EVERY == 0
                self._requests[admission.slot] = _Request(held_out)

    def _record(self, slots: Sequence[int], packed: Tensor, wait_for_copy: Callable[[], None]) -> None:
        wait_for_copy()
        self._backlog.release()
        rounds = packed.numpy().view(self._layout.round)[:, 0]
        for slot, recorded in zip(slots, rounds, strict=True):
            request = self._requests.get(slot)
            if request is None:
                continue
            if request.rounds:
                added = int(recorded["length"] - request.rounds[-1].recorded["length"])
                if added == 0:  # it has ended, and this round was already queued
                    continue
                for earlier in request.rounds:
                    earlier.following += recorded["text"][-added:].tolist()
            while request.rounds and len(request.rounds[0].following) >= self._layout.depths:
                self._store(request, request.rounds.pop(0))
            request.rounds.append(_Unlabelled(recorded.copy()))

    def _store_pending(self, slots: Sequence[int]) -> None:
        for request in filter(None, map(self._requests.get, slots)):
            for unlabelled in request.rounds:
                if unlabelled.following:
                    self._store(request, unlabelled)
            request.rounds.clear()

    def _store(self, request: _Request, one: _Unlabelled) -> None:
        self.rounds += 1
        (self.held_out if request.held_out else self.training).add(self._layout.label(one.recorded, one.following))
