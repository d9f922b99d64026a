"""What passes between the engine and the workers. Layouts are those of `coppice_kernels.layouts`."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from .request import SamplingParams


class Admission(NamedTuple):
    """A sequence takes a slot, with nothing cached."""

    slot: int
    sampling: SamplingParams
    seed: int
    stop_tokens: frozenset[int]
    tokens_left: int


class Grant(NamedTuple):
    """Pages for a slot's table, from entry `first` on."""

    slot: int
    first: int
    pages: list[int]


class Span(NamedTuple):
    """A piece of a prompt. The token after the `last` piece is sampled."""

    slot: int
    start: int
    tokens: list[int]
    last: bool


@dataclass(frozen=True)
class StepPlan:
    """A prefill of `spans`, or else a round of `nodes` nodes for each of `slots`, which the null slot pads."""

    admissions: tuple[Admission, ...] = ()
    grants: tuple[Grant, ...] = ()
    spans: tuple[Span, ...] = ()
    slots: tuple[int, ...] = ()
    nodes: int = 0


class StepResult(NamedTuple):
    """One entry for each last span, or for each slot of a round."""

    tokens: list[list[int]]
    paths: list[list[int]]  # the accepted nodes of a round, the root first


class Features(NamedTuple):
    """The rows that a step committed, from which the drafter makes its context."""

    hidden: Tensor  # [rows, taps * hidden_size]
    places: Tensor  # [2, rows] positions, then cache locations (-1 for padding)
    heads: Tensor  # [sequences, 3] slot, length, anchor
    graphed: bool  # whether it has one of the fixed shapes


class MemoryReport(NamedTuple):
    """A worker's view of its device, once every worker has loaded."""

    device: str  # the same for workers that share one
    on_gpu: bool
    spare_bytes: int
    working_bytes: int  # what this worker's steps will take
    page_bytes: int


class CacheSize(NamedTuple):
    pages: int
    max_model_len: int
