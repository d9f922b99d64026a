"""`coppice doctor --tune`: each worker's steps on each kind of card, the most used first, until the time is up."""

import gc
import logging
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch

from coppice_kernels import ops_for, tuning
from coppice_kernels.layouts import pages_for
from coppice_kernels.packing import MOST_FEW_ROWS

from ..bench.forced import LoneRank
from ..bench.stand_in import beside_a_stand_in
from ..devices import spare_memory
from ..link.member import OUR_WAYS
from ..models.shards import Ranks
from ..pair import Pair
from ..workers.drafters.worker import DrafterWorker
from ..workers.rehearsal import DrafterRehearsal, Rehearsal, Step, TargetRehearsal
from ..workers.target import TargetWorker
from ..workers.tilings import card_name, store_tilings, use_stored_tilings
from .findings import Finding
from .tuner import Tuner

SECONDS = 510  # the work that has begun by then ends within ten minutes
_TARGETS_SHARE = 0.75  # of a card's time
_LONG, _SHORT = 65_536, 1024  # tokens of context
_LONG_CONTEXTS = 4  # that the cache holds; more sequences share their room
_USUAL_NODES = 32
_MOST_THREADS = 8
log = logging.getLogger(__name__)


class Job(NamedTuple):
    name: str
    make_step: Callable[[], Step]  # in the first setting
    settings: Sequence[Callable[[], None]]


def _cache_for(worker: TargetWorker | DrafterWorker) -> tuple[int, int]:
    """Its pages, and the longest sequence."""
    needs, longest = worker.needs(), min(max(worker.pair.capacity.longest, _SHORT), _LONG)
    spare = spare_memory(worker.device, 1)[1] - needs.states - needs.graphs
    pages = min(_LONG_CONTEXTS * pages_for(longest), spare // 2 // max(needs.page_bytes, 1))
    return max(pages, 2 * worker.null_slot, pages_for(MOST_FEW_ROWS)), longest


def rehearse_target(pair: Pair, device: torch.device) -> Rehearsal:
    """Rank 0, whose shapes all ranks have. One of two swaps its sums with a stand-in, inside its products."""
    size = pair.config.tensor_parallel_size
    is_direct = size == 2 and device.type == "cuda" and pair.config.link in ("auto", *OUR_WAYS)
    ranks: Ranks = beside_a_stand_in(device) if is_direct else LoneRank(0, size)
    target = TargetWorker(pair, device, ranks)
    return TargetRehearsal(target, *_cache_for(target), target.null_slot, ranks)


def rehearse_drafter(pair: Pair, device: torch.device) -> Rehearsal:
    drafter = DrafterWorker(pair, device)
    return DrafterRehearsal(drafter, *_cache_for(drafter))


def round_job(rehearsal: Rehearsal, batch: int, nodes: int) -> Job:
    """A graph serves every context, so what wins on a long one must not lose on a short one."""
    long = rehearsal.room(batch) - 1
    settings = [partial(rehearsal.place, batch, length) for length in (long, min(long, _SHORT))]
    return Job(f"{batch} x {nodes} nodes", partial(rehearsal.round, batch, nodes), settings)


def _jobs(rehearsal: Rehearsal) -> list[Job]:
    """Few streams before many, and the usual size of tree before the others."""
    shapes = rehearsal.worker.shapes
    rounds = sorted(shapes, key=lambda shape: math.log2(shape[0]) + abs(math.log2(shape[1] / _USUAL_NODES)))
    jobs = [round_job(rehearsal, *shape) for shape in rounds]
    if isinstance(rehearsal, TargetRehearsal):
        for rows in shapes.prefills:
            if rows <= MOST_FEW_ROWS:
                settings = [partial(rehearsal.place, 1, 0)]
                jobs.append(Job(f"a prefill of {rows}", partial(rehearsal.prefill, 0, rows), settings))
    return jobs


def _tune_worker(rehearsal: Rehearsal, who: str, threads: int, deadline: float) -> Iterator[Finding]:
    tuner = Tuner(ops_for(rehearsal.device), rehearsal.device, threads, deadline)
    jobs = _jobs(rehearsal)
    for number, job in enumerate(jobs):
        if not tuner.has_time:
            text = f"{who}: no time was left for {len(jobs) - number} of {len(jobs)} steps, from {job.name} on"
            yield Finding("warning", "tune", f"{text}. Another run reuses what this one compiled, and gets further")
            return
        job.settings[0]()
        cases, changed, before, after, was_steady = tuner.improve(job.make_step(), job.settings)
        if changed:
            store_tilings(card_name(rehearsal.device))
        if not was_steady:
            text = "its times varied, so its tilings stay; end any other program on the card, and tune again"
            yield Finding("warning", "tune", f"{who}, {job.name}: {text}")
        elif cases:
            now = f"{after * 1e3:.2f} with {changed} of {cases} tilings changed" if changed else "none is faster"
            hurried = "" if tuner.has_time else ", in the time that was left"
            yield Finding("ok", "tune", f"{who}, {job.name}: {before * 1e3:.2f} ms; {now}{hurried}")


def tune_card(pair: Pair, device: torch.device, threads: int, deadline: float) -> Iterator[Finding]:
    """Any worker may be placed on any card. They load in turn, since they need not fit one together."""
    card = card_name(device)
    use_stored_tilings(card)
    file = store_tilings(card)  # so that a folder that cannot be written costs no time
    parts = {}
    if pair.config.exact:
        yield Finding("ok", "tune", "with exact, the target's tilings fix its order of sums, so they are left alone")
    else:
        parts["the target"] = rehearse_target
    if pair.drafter and not pair.speculation.method.copies_alone:
        parts["the drafter"] = rehearse_drafter
    for number, (name, rehearse) in enumerate(parts.items(), 1):
        share = 1 if number == len(parts) else _TARGETS_SHARE
        until = time.monotonic() + share * (deadline - time.monotonic())
        log.info("loading %s on %s, and compiling its candidates; nothing else should be using the card", name, card)
        try:
            yield from _tune_worker(rehearse(pair, device), name, threads, until)
        except torch.OutOfMemoryError:
            yield Finding("warning", "tune", f"{card} has too little free memory to tune {name}; stop any server first")
        gc.collect()
        torch.cuda.empty_cache()
    yield Finding("ok", "tune", f"later starts on {card} take {len(tuning.winners)} tuned tilings from {file}")


def tune(pair: Pair, gpus: int, cpus: int, seconds: float = SECONDS) -> Iterator[Finding]:
    """On the first card of each kind."""
    pair = pair.with_config(replace(pair.config, disk_cache_dir=None))
    deadline = time.monotonic() + seconds
    devices = [torch.device("cuda", gpu) for gpu in reversed(range(gpus))]
    kinds = list({card_name(device): device for device in devices}.values())
    for number, device in enumerate(kinds):
        until = time.monotonic() + (deadline - time.monotonic()) / (len(kinds) - number)
        with torch.cuda.device(device):
            yield from tune_card(pair, device, min(cpus, _MOST_THREADS), until)
