"""Steps run at start-up, so that no request waits for a compiler and tree sizes have measured costs."""

import time
from collections.abc import Iterator
from itertools import pairwise
from statistics import median

from coppice_kernels.layouts import PAGE_SIZE

from .executor import Executor
from .messages import Admission, CacheSize, Grant, Span, StepPlan
from .pair import Pair
from .request import SamplingParams
from .shapes import Shapes


def prefill_plans(pair: Pair, size: CacheSize) -> Iterator[StepPlan]:
    """The longest goes first, which shows at once whether memory suffices. Slot 0 and the pages are still free."""
    longest = min(pair.config.max_num_batched_tokens, size.max_model_len)
    for length in (longest, 1):
        yield StepPlan(
            admissions=(Admission(0, SamplingParams(), 0, frozenset(), 1),),
            grants=(Grant(0, 0, list(range(-(-length // PAGE_SIZE)))),),
            spans=(Span(0, 0, [0] * length, last=True),),
        )


def warm_prefill(executor: Executor) -> None:
    if executor.on_gpu:
        for plan in prefill_plans(executor.pair, executor.size):
            executor.submit(plan)()


def time_rounds(executor: Executor, shapes: Shapes) -> dict[tuple[int, int], float]:
    """Seconds for a round of each shape on null slots, paced as the engine paces it, so transport is included."""
    seconds = {}
    for batch, nodes in shapes:
        plan = StepPlan(slots=(executor.pair.config.max_num_seqs,) * batch, nodes=nodes)
        if executor.on_gpu:
            ends, pending = [], executor.submit(plan)
            for _ in range(6):
                waited, pending = pending, executor.submit(plan)
                waited()
                ends.append(time.perf_counter())
            pending()
            seconds[batch, nodes] = median(b - a for a, b in pairwise(ends))
        else:
            ends = [time.perf_counter()]
            for _ in range(3):
                executor.submit(plan)()
                ends.append(time.perf_counter())
            seconds[batch, nodes] = min(b - a for a, b in pairwise(ends))
    return seconds
