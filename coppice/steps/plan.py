"""What the engine tells the workers to do in one step."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..request import SamplingParams
from ..vision.places import Image
from .moves import Move

MOST_TOKENS_PAST_A_SNAPSHOT = 128  # how far a span may run on after the position of its snapshot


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
    images: tuple[Image, ...] = ()  # all of the prompt's, without their files
    score_prompt: bool = False
    private: bool = False  # no head may learn from it
    tenant: str = ""


class NewPages(NamedTuple):
    """Pages for a slot's table, from entry `first` on."""

    slot: int
    first: int
    pages: list[int]


class SpanSnapshot(NamedTuple):
    """A snapshot of the recurrent state within a span, or at its end."""

    slot: int  # where it is kept
    later_tokens: int  # those of the span that come after it


class Span(NamedTuple):
    """A segment that reads a piece of a prompt. The token after the `last` piece is sampled."""

    slot: int
    start: int
    tokens: list[int]
    last: bool
    snapshot: SpanSnapshot | None = None  # only a step's last span may have one
    patches: tuple[np.ndarray, ...] = ()  # of each image that it is the first to read from; see `ImageReader.patches`

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


class TreeSegment(NamedTuple):
    """A segment that verifies a tree, rooted at the slot's anchor. A tree of one node needs no draft."""

    slot: int
    nodes: int


Segment = TreeSegment | Span


@dataclass(frozen=True)
class StepPlan:
    """One pass over the target's weights, or else `moves` alone. The moves come first, and the segments last.

    Trees come before spans. They are all of one size, and trees of the null slot pad them to a batch that has a graph.
    """

    segments: tuple[Segment, ...] = ()
    admissions: tuple[Admission, ...] = ()
    new_pages: tuple[NewPages, ...] = ()
    moves: tuple[Move, ...] = ()  # between the cache's tiers
    unpadded: bool = False  # a lone span is launched kernel by kernel, and not padded to the size of a graph

    @classmethod
    def of_trees(cls, slots: Iterable[int], nodes: int) -> "StepPlan":
        return cls(tuple(TreeSegment(slot, nodes) for slot in slots))

    @property
    def spans(self) -> tuple[Span, ...]:
        return tuple(segment for segment in self.segments if isinstance(segment, Span))

    @property
    def tree_slots(self) -> tuple[int, ...]:
        return tuple(segment.slot for segment in self.segments if isinstance(segment, TreeSegment))

    @property
    def nodes(self) -> int:
        """Of each tree, or 0 if there are none."""
        return next((segment.nodes for segment in self.segments if isinstance(segment, TreeSegment)), 0)
