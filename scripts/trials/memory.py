"""The memory forecast against what the driver counts, for each process and each term, on one large GPU.

python -m scripts.trials.memory                 the 27B on two ranks and on one, each with a drafter's process
python -m scripts.trials.memory --ranks 2       one layout; it takes the engine's flags too

Layouts that fit the GPU together run together. The GPU must be otherwise idle. The status is 1 if any process's peak
is more than 1 GiB from its forecast.
"""

import argparse
import itertools
import multiprocessing
import os
import sys
import tempfile
import time
from concurrent.futures import Future, ProcessPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from coppice import EngineConfig, SamplingParams
from coppice.models.shards import Ranks
from coppice.pair import Pair, resolve
from coppice.steps.plan import Admission, NewPages, Span, StepPlan
from coppice.steps.reports import CacheSize
from coppice.workers.drafters.worker import DrafterWorker
from coppice.workers.forecast import Usage, forecast
from coppice.workers.group import load_drafter
from coppice.workers.target import TargetWorker
from coppice_kernels.layouts import NOWHERE, pages_for
from scripts.trials.one_card import pose_as_a_host

GIB = 2**30
TOLERANCE = GIB
SHAPES = Path(__file__).resolve().parents[1] / "shapes/qwen3.6-27b"
PAGES = 256  # a page's size is exact, so a small cache shows as much as a large one
# With a cutoff and log-probabilities, so that all logits are adjusted and gathered.
DEMANDING = SamplingParams(temperature=1, top_p=0.5, logprobs=2, logit_bias={0: 0})


@dataclass(frozen=True)
class HastyRanks(Ranks):
    """Two ranks on one GPU wait for each other's time slices, so these leave out most of the layers' sums."""

    every: int = 1
    calls: "itertools.count[int]" = field(default_factory=itertools.count)

    def sum(self, x: Tensor) -> Tensor:
        return x if next(self.calls) % self.every else super().sum(x)


class Child:
    """The worker in one process. Its methods are the stages, and return the terms that torch's allocator knows."""

    def begin(self, pair: Pair, rank: int | None) -> dict[str, int]:
        """A `rank` of None is the drafter."""
        self.pair = pair
        self.rank = rank
        self.device = torch.device("cuda", 0)
        torch.zeros(1, device=self.device).item()
        return {}

    def join(self, meeting_file: str) -> dict[str, int]:
        assert self.rank is not None
        pose_as_a_host()
        ranks = Ranks.join(self.rank, self.pair.config.tensor_parallel_size, self.device, meeting_file, 300)
        ranks.gather(ranks.broadcast(torch.zeros(2**20, device=self.device))).sum().item()
        torch.cuda.empty_cache()
        return {}

    def load(self, sum_every: int) -> dict[str, int]:
        self.worker: TargetWorker | DrafterWorker
        if self.rank is None:
            self.worker = load_drafter(self.pair, self.device)
        else:
            ranks = HastyRanks(self.rank, self.pair.config.tensor_parallel_size, sum_every)
            self.worker = TargetWorker(self.pair, self.device, ranks)
        self.loaded = torch.cuda.memory_reserved()
        return {
            "weights": self.loaded,
            "unused beside weights": self.loaded - torch.cuda.memory_allocated(),
            "loading": torch.cuda.max_memory_reserved() - self.loaded,
        }

    def work(self) -> dict[str, int]:
        config = self.pair.config
        torch.cuda.reset_peak_memory_stats()
        self.worker.allocate(CacheSize(PAGES, config.max_model_len or self.pair.target.max_positions))
        held = torch.cuda.memory_reserved()
        capturing = torch.cuda.max_memory_reserved() - held
        torch.cuda.reset_peak_memory_stats()
        chunk = config.max_num_batched_tokens
        shared_chunk = [max(chunk * 3 // 4 // config.max_num_seqs, 1)] * config.max_num_seqs
        for lengths in ([chunk], shared_chunk, [max(chunk // 6, 1)], [chunk]):
            self.step(prefill(lengths))
        batch, nodes = next(iter(self.worker.shapes))
        self.step(StepPlan.of_trees(tuple(range(batch)), nodes))
        torch.cuda.synchronize()
        prefilling = torch.cuda.max_memory_reserved() - held
        cache = self.worker.cache
        return {
            "states": cache.nbytes - cache.kv.nbytes,
            "cache": cache.kv.nbytes,
            "graphs": held - self.loaded - cache.nbytes,
            "working": max(capturing, prefilling),
            "working, to capture": capturing,
            "working, to prefill": prefilling,
            "reserved": torch.cuda.memory_reserved(),
        }

    def step(self, plan: StepPlan) -> None:
        """Memory depends on shapes alone, so each worker is given blanks in place of what the other would send."""
        worker = self.worker
        if isinstance(worker, TargetWorker):
            worker.step(plan, worker.blank_trees(len(plan.tree_slots), plan.nodes) if plan.tree_slots else None)[0]()
            return
        worker.step(plan)
        if rows := sum(len(span.tokens) for span in plan.spans):
            worker.absorb(worker.integers(rows, worker.feature_width, fill=NOWHERE))


def prefill(lengths: list[int]) -> StepPlan:
    return StepPlan(
        tuple(Span(slot, 0, [0] * length, last=True) for slot, length in enumerate(lengths)),
        tuple(Admission(slot, DEMANDING, slot, frozenset(), tokens_left=1) for slot in range(len(lengths))),
        tuple(NewPages(slot, 0, [0] * pages_for(length)) for slot, length in enumerate(lengths)),
    )


CHILD = Child()


def in_child(stage: str, *arguments: Any) -> dict[str, int]:
    return getattr(CHILD, stage)(*arguments)


@dataclass
class Process:
    pair: Pair
    rank: int | None
    usage: Usage
    measured: dict[str, int] = field(default_factory=dict)

    def __post_init__(self) -> None:
        size = self.pair.config.tensor_parallel_size
        self.name = f"{size} rank(s): " + ("drafter" if self.rank is None else f"rank {self.rank}")
        self.pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))

    def start(self, stage: str, *arguments: Any) -> Future[dict[str, int]]:
        return self.pool.submit(in_child, stage, *arguments)

    @property
    def expected_peak(self) -> int:
        return self.usage.fixed + PAGES * self.usage.page_bytes


def used() -> int:
    free, total = torch.cuda.mem_get_info()
    return total - free


def run_stage(processes: list[Process], stage: str, *arguments: Any) -> None:
    began = time.monotonic()
    for process, done in [(process, process.start(stage, *arguments)) for process in processes]:
        terms = done.result()
        process.measured |= terms
        text = ", ".join(f"{term} {size / GIB:.2f}" for term, size in terms.items())
        print(f"{stage}, {process.name}, {time.monotonic() - began:.0f} s: {text}", file=sys.stderr, flush=True)


def measure(processes: list[Process], sum_every: int, folder: str) -> None:
    """In a container the driver does not say which process holds what. So each is measured as it comes and goes."""
    for imported in [process.pool.submit(os.getpid) for process in processes]:
        imported.result()
    for process in processes:
        before = used()
        process.start("begin", process.pair, process.rank).result()
        process.measured |= {"context alone": used() - before, "nccl": 0}
    for size in {process.pair.config.tensor_parallel_size for process in processes} - {1}:
        ranks = [one for one in processes if one.rank is not None and one.pair.config.tensor_parallel_size == size]
        before = used()
        run_stage(ranks, "join", f"{folder}/meeting-of-{size}")
        for process in ranks:
            process.measured["nccl"] = (used() - before) // size
    run_stage(processes, "load", sum_every)
    run_stage(processes, "work")
    for process in reversed(processes):
        before = used()
        process.pool.submit(os._exit, 0).exception()  # leaving NCCL in good order would wait for the other rank
        process.pool.shutdown()
        time.sleep(0.5)
        terms = process.measured
        terms["cuda"] = before - used() - terms.pop("reserved") - terms["nccl"]


def report(process: Process) -> bool:
    """Whether the forecast holds."""
    usage = process.usage
    expected = usage._asdict() | {"cache": PAGES * usage.page_bytes, "peak": process.expected_peak}
    terms = ("weights", "states", "cache", "graphs", "working", "cuda", "nccl")
    measured = process.measured | {"peak": sum(process.measured[term] for term in terms)}
    print(f"\n{process.name:<24}{'forecast':>9}{'measured':>9}  GiB")
    for term in dict.fromkeys((*terms, "peak", "loading", *measured)):
        forecast_text = f"{expected[term] / GIB:.2f}" if term in expected else ""
        print(f"{term:<24}{forecast_text:>9}{measured[term] / GIB:>9.2f}", flush=True)
    loading_holds = measured["loading"] <= usage.loading + TOLERANCE
    return abs(measured["peak"] - process.expected_peak) <= TOLERANCE and loading_holds


def layout(config: EngineConfig) -> list[Process]:
    pair = resolve(config)
    ranks, drafter = forecast(pair)
    processes = [Process(pair, rank, usage) for rank, usage in enumerate(ranks)]
    return [*processes, Process(pair, None, drafter)] if drafter else processes


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 1], help="the layouts (default 2 1)")
    parser.add_argument("--sum-every", type=int, default=50, metavar="N", help="run one in N all-reduces (default 50)")
    EngineConfig.add_flags(parser)
    flags = parser.parse_args()
    config = replace(EngineConfig.from_flags(flags), load_format="dummy", placement="split")
    if "model" not in flags:
        config = replace(config, model=str(SHAPES), drafter=f"{SHAPES}-dflash")
    layouts = [layout(replace(config, tensor_parallel_size=size)) for size in flags.ranks]
    everyone = [process for processes in layouts for process in processes]
    needed = sum(max(process.expected_peak, process.usage.while_loading) for process in everyone)
    fit_together = needed < 0.95 * torch.cuda.mem_get_info()[0]
    holds: list[bool] = []
    for processes in [everyone] if fit_together else layouts:
        with tempfile.TemporaryDirectory() as folder:
            measure(processes, flags.sum_every, folder)
        holds += map(report, processes)
    return 0 if all(holds) else 1


if __name__ == "__main__":
    sys.exit(main())
