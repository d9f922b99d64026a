"""What passes between the engine and the workers. Layouts are those of `coppice_kernels.layouts`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from ..models.batches import Cut, Span
from ..request import Logprobs, SamplingParams
from ..vision.places import Image
from .offload.moves import Move


class Admission(NamedTuple):
    """A sequence takes a slot. Its first span starts where its cached prefix ends."""

    slot: int
    sampling: SamplingParams
    seed: int
    stop_tokens: frozenset[int]
    tokens_left: int
    prompt_length: int = 0  # what lies beyond it is output from before a preemption or a failure
    tokens: tuple[int, ...] = ()  # all so far, if penalties, a constraint or scoring need them
    snapshot: int | None = None  # the slot that holds the cached prefix's recurrent state
    trace: bool = False
    images: tuple[Image, ...] = ()  # all of the prompt's, but those within the cached prefix have no file
    score_prompt: bool = False
    private: bool = False  # no head may learn from it


class Grant(NamedTuple):
    """Pages for a slot's table, from entry `first` on."""

    slot: int
    first: int
    pages: list[int]


@dataclass(frozen=True)
class StepPlan:
    """One step: a prefill of `spans`, or else a round with a tree of `nodes` nodes for each of `slots`.

    `slots` is padded with the null slot, up to a batch size that has a graph. A plan may also have `moves` alone.
    """

    admissions: tuple[Admission, ...] = ()
    grants: tuple[Grant, ...] = ()
    spans: tuple[Span, ...] = ()
    cut: Cut | None = None
    slots: tuple[int, ...] = ()
    nodes: int = 0
    overlaps: bool = False  # the step before is a round of other slots, so drafting need not wait for it
    moves: tuple[Move, ...] = ()  # between the cache's tiers; they come before all else in the step

    @property
    def runs_model(self) -> bool:
        return bool(self.spans or self.slots)


class Learning(NamedTuple):
    """How far a drafter has come in learning its head."""

    has_work: bool = False  # another short step is due
    rounds: int = 0  # recorded so far
    heads: int = 0  # swapped in so far
    # Of recent held-out rounds: the tokens that they gave, and those that plain DDTree would have.
    served_tokens: int = 0
    plain_tokens: int = 0
    news: str = ""  # for the log
    warning: str = ""


class Details(NamedTuple):
    """What an entry of a result has besides its tokens."""

    logprobs: list[Logprobs] | None = None
    tree: list[list[int]] | None = None  # tokens, parents
    broken: bool = False  # the grammar could not go on
    prompt_logprobs: list[Logprobs] | None = None  # of the prompt's token after each of the span's


class StepResult(NamedTuple):
    """One entry for each span, or for each slot of a round. Only a last span has a token."""

    tokens: list[list[int]]
    paths: list[list[int]]  # the accepted nodes of a round, the root first
    details: dict[int, Details] | None = None  # by entry, for requests that want any


PendingResult = Callable[[], StepResult]
HostTrees = list[list[list[int]]]  # a batch of trees as lists; see TREE
# The rows that a step committed, from which the drafter makes its context: int32 [rows, feature_width]; see PLACE.
Features = Tensor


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
