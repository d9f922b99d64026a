"""Steps run at start-up, so that no request waits for a compiler and the scheduler has measured costs."""

import math
import time
from collections import deque
from collections.abc import Iterator

import numpy as np

from coppice_kernels.layouts import pages_for

from ..capacity import Capacity
from ..progress import Progress
from ..request import SamplingParams
from ..steps.plan import Admission, NewPages, Span, StepPlan
from ..steps.reports import CacheSize
from ..workers.shapes import LAUNCH_BOUND_ROWS, Shapes
from .executor import Executor
from .prefill_costs import PrefillCosts

_TIMED_ROUNDS = 3
_LONGEST_TIMED_EACH = 640  # rows
_TIMED_CONTEXT = 32_768
_MOST_CPU_SECONDS = 15


def _one_token(slot: int, sampling: SamplingParams, seed: int = 0) -> Admission:
    """A sequence that ends with its prefill."""
    return Admission(slot, sampling, seed, stop_tokens=frozenset(), tokens_left=1)


def prefill_plans(capacity: Capacity, size: CacheSize) -> Iterator[StepPlan]:
    """The longest goes first, which shows at once whether memory suffices. Slot 0 and the pages are still free."""
    longest = min(capacity.step_tokens, size.max_model_len)
    plain = SamplingParams()
    adjusted = SamplingParams(temperature=1, top_p=0.5, logit_bias={0: 0})
    for length, sampling in ((longest, plain), (1, adjusted), (1, plain)):
        yield StepPlan(
            admissions=(_one_token(0, sampling),),
            new_pages=(NewPages(0, 0, list(range(pages_for(length)))),),
            segments=(Span(0, 0, [0] * length, last=True),),
        )


def warm_prefill(executor: Executor) -> None:
    if executor.on_gpu:
        for plan in prefill_plans(executor.pair.capacity, executor.size):
            executor.submit(plan)()


def _time_step(executor: Executor, plan: StepPlan) -> float:
    """Paced as the engine paces it, so that the transport's cost is included."""
    timed = _TIMED_ROUNDS if executor.on_gpu else 1
    pending = deque(executor.submit(plan) for _ in range(executor.lookahead))
    # With steps queued ahead, the clock starts when the first of them ends.
    ends = [] if pending else [time.perf_counter()]
    while len(ends) <= timed:
        pending.append(executor.submit(plan))
        pending.popleft()()
        ends.append(time.perf_counter())
    for result in pending:
        result()
    return (ends[-1] - ends[0]) / timed


def time_prefills(executor: Executor, shapes: Shapes) -> PrefillCosts:
    capacity = executor.pair.capacity
    if not shapes.prefills:
        return PrefillCosts(shapes)

    def seconds(length: int, start: int = 0, unpadded: bool = False) -> float:
        """Every page is page 0, which `warm_prefill` has filled."""
        plan = StepPlan(
            segments=(Span(0, start, [0] * length, last=True),),
            admissions=(_one_token(0, SamplingParams()),),
            new_pages=(NewPages(0, 0, [0] * pages_for(start + length)),),
            unpadded=unpadded,
        )
        return _time_step(executor, plan)

    longest = min(capacity.step_tokens, executor.size.max_model_len)
    # The time of long spans lies on a line, so two of them are enough.
    timed = [rows for rows in shapes.prefills if rows <= _LONGEST_TIMED_EACH or rows == shapes.prefills[-1]]
    lengths = {rows: min(rows, longest) for rows in timed}
    alone = {shapes.padded_span(length) or rows: seconds(length) for rows, length in lengths.items()}
    launching = min(seconds(1, unpadded=True) for _ in range(2))

    rows = max(rows for rows in alone if rows <= LAUNCH_BOUND_ROWS)
    context = min(executor.size.max_model_len - rows, _TIMED_CONTEXT)
    if context < _TIMED_CONTEXT // 8:  # too little to tell from noise, or to matter
        return PrefillCosts(shapes, alone, launching)
    added = max(seconds(lengths[rows], start=context) - alone[rows], 0)
    return PrefillCosts(shapes, alone, launching, attending=added / (lengths[rows] * context))


def _draw_random_anchors(executor: Executor) -> None:
    """Give every slot a random anchor and no tokens left. Varied text reaches more experts, and costs more."""
    capacity = executor.pair.capacity
    sampling = SamplingParams(temperature=1e6)
    for first in range(0, capacity.sequences, capacity.step_tokens):
        slots = range(capacity.sequences)[first:][: capacity.step_tokens]
        plan = StepPlan(
            admissions=tuple(_one_token(slot, sampling, seed=slot) for slot in slots),
            new_pages=tuple(NewPages(slot, 0, [0]) for slot in slots),
            segments=tuple(Span(slot, 0, [0], last=True) for slot in slots),
        )
        executor.submit(plan)()


def time_rounds(executor: Executor, shapes: Shapes) -> dict[tuple[int, int], float]:
    """Seconds for a round of each shape, on slots that commit nothing.

    Noise only adds time, so each shape gets the better of two passes, and no more than a larger tree took. A CPU may
    be slow or busy, so there the timing ends after a while, and a shape that is left gets an estimate from its rows.
    """
    largest, *others = shapes
    order = [largest, *reversed(others)] * 2  # the two ends first
    deadline = math.inf if executor.on_gpu else time.monotonic() + _MOST_CPU_SECONDS
    progress = Progress("timing rounds", len(order))
    timed: dict[tuple[int, int], float] = {}
    _draw_random_anchors(executor)
    for batch, nodes in order:
        if len(timed) >= 2 and time.monotonic() > deadline:
            break
        taken = _time_step(executor, StepPlan.of_trees(tuple(range(batch)), nodes))
        timed[batch, nodes] = min(timed.get((batch, nodes), math.inf), taken)
        progress.advance()
    rows, times = zip(*sorted((batch * nodes, taken) for (batch, nodes), taken in timed.items()), strict=True)
    seconds = {shape: timed.get(shape) or float(np.interp(math.prod(shape), rows, times)) for shape in shapes}
    return {
        (batch, nodes): min(seconds[batch, more] for same, more in shapes if same == batch and more >= nodes)
        for batch, nodes in shapes
    }
