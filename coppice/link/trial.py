"""Choosing how tensor-parallel ranks add up their results: each way is tried, and the fastest that is right is taken.

Behind an IOMMU, or through some PCIe switches, the driver offers peer-to-peer copies that hang or lose data. A process
cannot leave a hung collective, and NCCL reads its settings once, so some of the attempts need new processes.
"""

import logging
import math
import os
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ..errors import ConfigError
from .member import OUR_WAYS, TRIAL_SECONDS, Timing

_NO_PEER_TO_PEER = "NCCL_P2P_DISABLE"
_PEER_TO_PEER_REACH = "NCCL_P2P_LEVEL"
_LAST_SECONDS = 60  # when nothing else is left, a slow start is better than none
log = logging.getLogger(__name__)

Ask = Callable[[str, str, float], list[Any]]  # a `Member`'s method, the way, and the seconds; gives each rank's answer
Start = Callable[[Mapping[str, str]], Ask]  # ends any earlier ranks, and starts new ones with these variables


class LinkError(RuntimeError):
    """An attempt hung or crashed, and its processes cannot be used again."""


class Way(NamedTuple):
    name: str  # a value of the setting `link`, or gloo, which is to a CPU what NCCL is to a GPU
    environment: tuple[tuple[str, str], ...] = ()

    def __str__(self) -> str:
        name = {"peer": "peer memory", "host": "host memory", "nccl": "NCCL", "gloo": "gloo"}[self.name]
        return name + "".join(f" with {variable}={value}" for variable, value in self.environment)


_NCCL = Way("nccl")
_NCCL_ACROSS_BRIDGES = Way("nccl", ((_PEER_TO_PEER_REACH, "SYS"),))  # by default it stops at a CPU's host bridge
_NCCL_BY_HOST = Way("nccl", ((_NO_PEER_TO_PEER, "1"),))


class Link(NamedTuple):
    way: Way
    outcomes: dict[Way, Timing | str]  # of every way that was tried: its speed, or what was wrong with it
    stalled: bool = False  # some way hung or crashed, which makes each start slow

    @property
    def timing(self) -> Timing:
        timing = self.outcomes[self.way]
        assert isinstance(timing, Timing)
        return timing

    def __str__(self) -> str:
        others = "".join(f". By {way}, {outcome}" for way, outcome in self.outcomes.items() if way != self.way)
        return f"sums go by {self.way}: {self.timing}{others}"


def check_setting(link: str, size: int, on_gpu: bool) -> None:
    if size > 2 and link in OUR_WAYS:
        raise ConfigError(
            f"link is {link}, which joins two ranks, and tensor_parallel_size is {size}; set link to auto"
        )
    if size > 1 and link in ("peer", "nccl") and not on_gpu:
        raise ConfigError(f"link is {link}, which needs GPUs, and the ranks run on CPU; set link to auto")


def _ways(link: str, size: int, on_gpu: bool) -> list[Way]:
    """What the user has told NCCL is kept, and turning its peer-to-peer off turns ours off too."""
    if link in OUR_WAYS:
        return [Way(link)]
    if not on_gpu:
        return [Way("gloo")]
    ours = [Way("host")] if os.environ.get(_NO_PEER_TO_PEER) == "1" else [Way("host"), Way("peer")]
    if link == "nccl" or size > 2:
        ours = []
    if _NO_PEER_TO_PEER in os.environ or _PEER_TO_PEER_REACH in os.environ:
        return [*ours, _NCCL]
    return [*ours, _NCCL_ACROSS_BRIDGES] if ours else [_NCCL, _NCCL_ACROSS_BRIDGES]


class _Attempts:
    """Keeps one set of processes for as long as it serves. Our own ways read no variables, so any set serves them."""

    def __init__(self, start: Start, first_environment: tuple[tuple[str, str], ...]) -> None:
        self._start = start
        self._environment = first_environment
        self._ask: Ask | None = None
        self.stalled = False

    def ask(self, method: str, way: Way, seconds: float) -> list[Any]:
        if way.name == "nccl" and way.environment != self._environment:
            self._environment, self._ask = way.environment, None
        try:
            self._ask = self._ask or self._start(dict(self._environment))
            return self._ask(method, way.name, seconds)
        except LinkError:
            self._ask, self.stalled = None, True
            raise

    def outcome(self, way: Way, seconds: float) -> Timing | str:
        try:
            answers = self.ask("try_way", way, seconds)
        except LinkError as error:
            log.warning("between the ranks, the way by %s failed: %s", way, error)
            return str(error)
        faults = [answer for answer in answers if isinstance(answer, str)]
        return faults[0] if faults else Timing(*map(max, zip(*answers, strict=True)))


def connect(start: Start, link: str, size: int, on_gpu: bool) -> Link:
    """The processes that `start` made last are left using the way that is chosen. `link` is the setting."""
    check_setting(link, size, on_gpu)
    ways = _ways(link, size, on_gpu)
    attempts = _Attempts(start, next((way.environment for way in ways if way.name == "nccl"), ()))
    outcomes: dict[Way, Timing | str] = {}
    times: dict[Way, float] = {}

    def attempt(way: Way, is_last: bool) -> None:
        outcome = outcomes[way] = attempts.outcome(way, _LAST_SECONDS if is_last and not times else TRIAL_SECONDS)
        if isinstance(outcome, Timing):
            times[way] = math.prod(outcome)  # so that being twice as fast counts the same at each size

    may_turn_off = ways[-1].name == "nccl" and _NO_PEER_TO_PEER not in os.environ
    for way in ways:
        attempt(way, is_last=way == ways[-1] and not may_turn_off)
    if may_turn_off and not any(way.name == "nccl" for way in times):
        attempt(_NCCL_BY_HOST, is_last=True)
    if not times:
        raise ConfigError(_why_none_works(link, outcomes))
    chosen = Link(min(times, key=times.__getitem__), outcomes, attempts.stalled)
    attempts.ask("use_way", chosen.way, _LAST_SECONDS)
    return chosen


def advice(link: Link) -> str:
    """For a link whose trial stalled."""
    settings = " and ".join(
        [f"link to {link.way.name}", *(f"{name} to {value}" for name, value in link.way.environment)]
    )
    return (
        f"Set {settings} for a quicker start, or mend peer-to-peer: boot the host with iommu=pt and turn off PCIe ACS"
    )


def _why_none_works(link: str, outcomes: Mapping[Way, Timing | str]) -> str:
    causes = "; ".join(f"by {way}, {outcome}" for way, outcome in outcomes.items())
    fix = (
        "Give /dev/shm 1 GiB or more, leave NCCL_CUMEM_HOST_ENABLE unset or 0, or try NCCL_SHM_DISABLE=1; "
        "NCCL_DEBUG=INFO shows the cause"
    )
    if os.environ.get(_NO_PEER_TO_PEER) == "0":
        fix = f"Set {_NO_PEER_TO_PEER}=1"
    if link in OUR_WAYS:
        fix = f"link is {link}; set it to auto"
    return f"the link between the GPUs failed ({causes}). {fix}"
