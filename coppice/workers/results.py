"""Bringing a step's outcome to the host: its tokens, and logprobs and trees for the requests that want them.

Each function queues a copy and returns at once. What it returns waits for that copy when it is called.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import NamedTuple

from torch import Tensor

from coppice_kernels.layouts import REPORT, TREE

from ..devices import download
from ..steps.results import Outcome, PendingResult, StepResult, TimedResult
from .sampler import read_logprobs

HostTrees = list[list[list[int]]]  # a batch of trees as lists; see TREE


class Extras(NamedTuple):
    """What a request wants reported besides its tokens."""

    logprobs: int | None  # how many of the likeliest tokens
    trace: bool  # each round's tree


def queue_report(report: Tensor) -> PendingResult:
    pending = download(report)
    width = report.shape[1] // 2  # a span's report has one token and no path

    def outcome(row: list[int]) -> Outcome:
        count = row[REPORT.COUNT]
        return Outcome(row[REPORT.tokens(width)][:count], row[REPORT.path(width)][:count])

    return lambda: [outcome(row) for row in pending().tolist()]


def queue_trees(tree: Tensor) -> Callable[[], HostTrees]:
    """Call this before the step is queued. Otherwise reading the trees would wait for the step."""
    pending = download(tree)
    return cache(lambda: pending().tolist())


def with_extras(
    plain: PendingResult,
    extras: Mapping[int, Extras],
    logprobs: Tensor | None,
    read_trees: Callable[[], HostTrees] | None,
) -> PendingResult:
    """`extras` are by segment. `logprobs` has a row for each token that a segment can get. Spans have no trees."""
    any_wanted = any(wanted.logprobs is not None for wanted in extras.values())
    read_rows = download(logprobs) if any_wanted and logprobs is not None else None

    def result() -> StepResult:
        outcomes = plain()
        for index, wanted in extras.items():
            if read_rows and wanted.logprobs is not None:
                rows = read_rows()[index, : len(outcomes[index].tokens)].tolist()
                scores = [read_logprobs(row, wanted.logprobs) for row in rows]
                outcomes[index] = outcomes[index]._replace(logprobs=scores)
            if read_trees and wanted.trace:
                tree = read_trees()[index]
                outcomes[index] = outcomes[index]._replace(tree=[tree[TREE.TOKEN], tree[TREE.PARENT]])
        return outcomes

    return result


def timed(result: PendingResult, seconds: Callable[[], float]) -> PendingResult:
    return lambda: TimedResult(result(), seconds())


def joined(parts: Sequence[PendingResult]) -> PendingResult:
    return lambda: [outcome for part in parts for outcome in part()]
