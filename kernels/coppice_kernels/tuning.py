"""Tilings that were timed on this process's card, and that take the place of the rules' own.

A *case* is one variant of a kernel at one set of sizes. Kernels whose bits `exact` promises have no cases.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

AnyTiling = TypeVar("AnyTiling", bound=NamedTuple)
Fields = dict[str, Any]  # of a tiling

winners: dict[str, Fields] = {}  # by the name of the case


class Case(NamedTuple):
    name: str
    variant: str  # cases of one variant share their compiled kernels
    tiling: Fields  # the one in use
    candidates: list[Fields]  # others that may be faster


@dataclass
class _Trial:
    tiling: Fields | None
    cases: list[Case] = field(default_factory=list)


_trial: ContextVar[_Trial | None] = ContextVar("trial", default=None)


def tuned(variant: str, sizes: str, rule: AnyTiling, likely: Callable[[AnyTiling], Iterable[AnyTiling]]) -> AnyTiling:
    """The tiling to launch with. `likely` gives the candidates that are worth timing against a tiling."""
    name = f"{variant}, {sizes}"
    tiling = rule._replace(**winners[name]) if name in winners else rule
    if (trial := _trial.get()) is None:
        return tiling
    if trial.tiling is not None:
        return tiling._replace(**trial.tiling)
    others = [other._asdict() for other in dict.fromkeys(likely(tiling)) if other != tiling]
    trial.cases.append(Case(name, variant, tiling._asdict(), others))
    return tiling


@contextmanager
def trying(tiling: Fields | None = None) -> Iterator[list[Case]]:
    """This thread's launches take the tiling. Without one they run as usual, and their cases are listed."""
    trial = _Trial(tiling)
    token = _trial.set(trial)
    try:
        yield trial.cases
    finally:
        _trial.reset(token)
