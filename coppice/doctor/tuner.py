"""Finding the fastest tilings for one step of a worker, without ever making that step slower."""

import logging
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from statistics import median
from typing import Any, NamedTuple

import torch

from coppice_kernels import Ops, reference, tuning
from coppice_kernels.tuning import Case, Fields, trying

from ..devices import stopwatch
from ..workers.graphs import Graphs
from ..workers.rehearsal import Step, watched
from ..workers.twins import TOLERANCE, difference, distance_from_twin

_MOST_CALLS = 6  # of a case, each with its own layer's weights
_REPEATS = 5
_OTHER_BYTES = 2**29  # reading them empties any L2 cache, and gives the host time to queue what is timed
_LEAST_GAIN = 1.02  # a smaller one may be noise
_NOISE = 1.002  # of a whole step's time
_STEADY = 1.1  # the most that a usual lap may take over the best, on a card that nothing else is using
_TOLERANCE = 0.01  # between two tilings, which differ only in the order of their sums
log = logging.getLogger(__name__)


class Clock:
    """Times work as a round runs it: from a CUDA graph, with nothing of its own in the L2 cache."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._other_data = torch.zeros(_OTHER_BYTES // 4 if device.type == "cuda" else 0, device=device)
        self._memory = Graphs(self._other_data.sum, device)
        self._memory.capture()
        self.was_steady = True  # in the latest timing

    def captured(self, work: Callable[[], object]) -> Callable[[], None]:
        """With the tilings that are in use now."""

        def run() -> None:  # a graph would keep whatever it returned
            work()

        graph = self._memory.beside(run)
        graph.capture()
        return graph

    def seconds(self, graphs: Sequence[Callable[[], None]]) -> list[float]:
        """They take turns, so a card that warms up slows all alike. Other noise only adds, so the best lap counts."""
        laps = []
        for graph in [*graphs] * (_REPEATS + 1):
            self._other_data.sum()
            stop = stopwatch(self._device)
            graph()
            laps.append(stop())
        times = [lap() for lap in laps[len(graphs) :]]  # a graph's first replay also uploads it
        by_graph = [times[number :: len(graphs)] for number in range(len(graphs))]
        self.was_steady = all(median(own) < _STEADY * min(own) for own in by_graph)
        return [min(own) for own in by_graph]


@dataclass
class _Contest:
    """The calls that a step makes in one case, and the candidates that have compiled and are right."""

    case: Case
    operation: str
    calls: list[partial[Any]] = field(default_factory=list)
    sound: list[Fields] = field(default_factory=list)

    def run(self, tiling: Fields) -> None:
        with trying(tiling):
            for call in self.calls:
                call()


class Outcome(NamedTuple):
    cases: int  # that no earlier step had
    changed: int
    seconds_before: float
    seconds_after: float
    was_steady: bool = True  # if not, the times prove nothing, and no tiling is changed


class Tuner:
    """It changes `tuning.winners`, for the device that is current. Nothing more is compiled after the `deadline`."""

    def __init__(self, kernels: Ops, device: torch.device, threads: int, deadline: float) -> None:
        self._kernels = kernels
        self._device = device
        self._threads = threads
        self._deadline = deadline
        self.clock = Clock(device)
        self._settled: set[str] = set()
        self._compiles: dict[str, bool] = {}  # by variant and tiling

    @property
    def has_time(self) -> bool:
        return time.monotonic() < self._deadline

    def _contests(self, step: Step) -> list[_Contest]:
        contests: dict[str, _Contest] = {}

        def note(operation: str, *arguments: Any, **options: Any) -> Any:
            call = partial(getattr(self._kernels, operation), *arguments, **options)
            with trying() as cases:
                result = call()
            if len(cases) == 1 and cases[0].name not in self._settled:
                calls = contests.setdefault(cases[0].name, _Contest(cases[0], operation)).calls
                calls += [call][: _MOST_CALLS - len(calls)]
            return result

        step(watched(self._kernels, note))
        return list(contests.values())

    @torch.no_grad()
    def _qualify(self, contest: _Contest, tiling: Fields) -> None:
        """Its first launch compiles it, and fails if it does not fit the card."""
        key = f"{contest.case.variant}: {tiling}"
        if not self._compiles.get(key, self.has_time):
            return
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)  # each thread has its own
        try:
            with trying(tiling):
                result = contest.calls[0]()
        except Exception as error:  # each stage of the compiler has its own kinds
            log.debug("%s is left out: %s", key, error)
            self._compiles[key] = False
            return
        self._compiles[key] = True
        if difference(result, contest.calls[0]()) < _TOLERANCE:
            contest.sound.append(tiling)
        else:
            log.warning("%s is left out, since its result is wrong with %s", tiling, contest.case.name)

    @torch.no_grad()
    def prepare(self, step: Step) -> list[_Contest]:
        """Compile and check the candidates. That is most of the work, and the compiler lets other threads run."""
        contests = self._contests(step)
        entries = [(contest, tiling) for contest in contests for tiling in contest.case.candidates]
        distinct = {f"{contest.case.variant}: {tiling}": number for number, (contest, tiling) in enumerate(entries)}
        first = sorted(distinct.values())
        pool = ThreadPoolExecutor(self._threads)
        try:
            for numbers in (first, sorted({*range(len(entries))} - {*first})):  # so that none is compiled twice
                list(pool.map(lambda number: self._qualify(*entries[number]), numbers))
        finally:
            pool.shutdown(cancel_futures=True)
        return contests

    def _agrees_with_twin(self, contest: _Contest, tiling: Fields) -> bool:
        call, name = contest.calls[0], contest.operation

        def kernel(*arguments: Any, **options: Any) -> Any:
            with trying(tiling):
                return call.func(*arguments, **options)

        twin = getattr(reference, name)
        return distance_from_twin(self._kernels, name, kernel, twin, *call.args, **call.keywords) < TOLERANCE

    def _winner(self, contest: _Contest) -> Fields | None:
        tilings = [contest.case.tiling, *contest.sound]
        times = self.clock.seconds([self.clock.captured(partial(contest.run, tiling)) for tiling in tilings])
        best = tilings[times.index(min(times))]
        return best if times[0] > _LEAST_GAIN * min(times) and self._agrees_with_twin(contest, best) else None

    @torch.no_grad()
    def improve(self, step: Step, settings: Sequence[Callable[[], None]]) -> Outcome:
        """Tilings are chosen in the first of the `settings`, and are kept only if the step is slower in none."""
        settings[0]()
        contests = self.prepare(step)
        self._settled |= {contest.case.name for contest in contests}
        found = {contest.case.name: tiling for contest in contests if (tiling := self._winner(contest))}
        earlier = tuning.winners
        graphs = [self.clock.captured(partial(step, self._kernels))]
        try:
            tuning.winners = earlier | found
            graphs += [self.clock.captured(partial(step, self._kernels))] if found else []
        finally:
            tuning.winners = earlier
        times = self.clock.seconds(graphs)
        is_faster, is_steady = times[-1] < times[0], self.clock.was_steady
        for setting in settings[1:] if is_faster else ():
            setting()
            before, after = self.clock.seconds(graphs)
            is_faster &= after < _NOISE * before
            is_steady &= self.clock.was_steady
        if not (is_faster and is_steady):
            return Outcome(len(contests), 0, times[0], times[0], is_steady)
        tuning.winners = earlier | found
        return Outcome(len(contests), len(found), times[0], times[-1])
