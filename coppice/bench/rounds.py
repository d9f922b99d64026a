"""`coppice bench rounds`: the wall-clock time of the engine's own decode loop."""

import gc
import random
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import torch

from coppice_kernels.layouts import PAGE_SIZE

from ..config import MOST_NODES, EngineConfig
from ..devices import choose_device
from ..engine.engine import Engine
from ..engine.executor import LocalExecutor
from ..engine.prefill_costs import LEAST_SPAN
from ..engine.process_executor import ProcessExecutor, Rank
from ..errors import ConfigError
from ..link.processes import RankProcesses, visible_gpus
from ..link.trial import connect
from ..models.shards import Ranks
from ..pair import resolve
from ..request import MOST_LOGPROBS, Request, SamplingParams
from ..settings import FRACTION, SWITCH, TEXT, Kind, Settings, setting, whole
from ..speculation import method_of
from ..steps.plan import StepPlan
from ..steps.results import PendingResult
from ..workers.forced import ForcedTarget
from ..workers.group import Workers
from ..workers.target import TargetWorker
from .forced import LoneRank
from .probes import gpu_bytes, kernel_milliseconds, read_bandwidth, stage_milliseconds, weight_bytes
from .stand_in import beside_a_stand_in

_TEMPERATURE = Kind("a number of at least 0", float, lambda value: type(value) in (int, float) and value >= 0)
_PROBE_ROUNDS = 32
Probe = Callable[[Workers, StepPlan], dict[str, Any]]  # gives more figures, from rank 0 and a round that it may repeat


@dataclass(frozen=True, kw_only=True)
class RoundsConfig(Settings):
    context: int = setting(1024, whole(1), "prompt tokens for each stream")
    streams: int = setting(1, whole(1, 4096), "requests decoded at once")
    accept: int | None = setting(None, whole(1), "force this many tokens a round; the text is then not the model's")
    rounds: int = setting(50, whole(1), "rounds timed")
    warm_up_rounds: int = setting(10, whole(1), "rounds run first")
    temperature: float = setting(0.0, _TEMPERATURE, "0 is greedy")
    top_k: int = setting(0, whole(0), "0 is no limit")
    top_p: float = setting(1.0, FRACTION, "1 is no limit")
    penalties: bool = setting(False, SWITCH, "all three, with a logit bias")
    logprobs: int | None = setting(None, whole(0, MOST_LOGPROBS), "likeliest tokens reported beside each one")
    grammar: str | None = setting(None, TEXT, "in llguidance's Lark syntax; it must never end")

    def sampling(self) -> SamplingParams:
        plain = SamplingParams(
            temperature=self.temperature,
            top_k=self.top_k,
            top_p=self.top_p,
            seed=0,
            ignore_eos=True,
            logprobs=self.logprobs,
            grammar=self.grammar,
        )
        penalised = replace(plain, presence_penalty=1, frequency_penalty=0.5, repetition_penalty=1.1, logit_bias={0: 1})
        return penalised if self.penalties else plain


class _Recorder(LocalExecutor):
    last_plan = StepPlan()

    def submit(self, plan: StepPlan) -> PendingResult:
        self.last_plan = plan
        return super().submit(plan)


def _fitted(config: EngineConfig, bench: RoundsConfig) -> EngineConfig:
    """With room for every stream to run to the end, so that none finishes or is preempted while it is timed.

    This replaces the config's own limits on length, sequences and pages.
    """
    pair = resolve(config)
    width = pair.speculation.path_width(MOST_NODES)
    if bench.accept and bench.accept > min(width, width if config.tree_nodes == "auto" else int(config.tree_nodes)):
        raise ConfigError(f"accept is {bench.accept}; it may be at most tree_nodes and the longest path, {width}")
    joining = -(-(bench.streams - 1) * bench.context // LEAST_SPAN) + bench.streams  # earlier streams decode meanwhile
    length = bench.context + joining * (bench.accept or width)
    each = max(bench.accept, 2) if bench.accept else width  # beside a forced path, the root has only leaves
    length += (bench.warm_up_rounds + bench.rounds + _PROBE_ROUNDS) * each + width
    if length > pair.target.max_positions:
        raise ConfigError(
            f"context and rounds need up to {length} positions and the model has {pair.target.max_positions}; lower one"
        )
    return replace(
        config,
        max_model_len=length,
        max_num_seqs=bench.streams,
        num_gpu_blocks_override=bench.streams * -(-length // PAGE_SIZE),
    )


def _time_rounds(engine: Engine, bench: RoundsConfig) -> dict[str, Any]:
    """A round here is one for every stream, even where the rows need several passes."""
    sampling = bench.sampling()
    tokens = random.Random(0)
    vocabulary = range(engine.limits.vocab_size)
    for stream in range(bench.streams):
        engine.add(Request(str(stream), tokens.choices(vocabulary, k=bench.context), sampling))
    began = time.perf_counter()
    started = 0
    while started < bench.streams:
        started += sum(delta.nodes == 0 for delta in engine.step())
    prefill = time.perf_counter() - began

    def run(rounds: int) -> tuple[float, int, Counter[int]]:
        began = time.perf_counter()
        emitted = 0
        sizes = Counter[int]()
        while sizes.total() < rounds * bench.streams:
            for delta in engine.step():
                emitted += len(delta.token_ids)
                sizes[delta.nodes] += 1
        return time.perf_counter() - began, emitted, sizes

    run(bench.warm_up_rounds)
    seconds, emitted, sizes = run(bench.rounds)
    return {
        "round_ms": round(seconds * bench.streams / sizes.total() * 1e3, 3),
        "tokens_per_round": round(emitted / sizes.total(), 3),
        "tokens_per_second": round(emitted / seconds, 1),
        "tree_sizes": {str(nodes): round(count / sizes.total(), 3) for nodes, count in sorted(sizes.items())},
        "prefill_seconds": round(prefill, 4),
    }


def _target_of(bench: RoundsConfig) -> Callable[..., TargetWorker]:
    return partial(ForcedTarget, accept=bench.accept) if bench.accept else TargetWorker


def measure(
    config: EngineConfig,
    bench: RoundsConfig,
    ranks: Ranks | None = None,
    *,
    profile: bool = False,
    probe: Probe | None = None,
) -> dict[str, Any]:
    """Figures for one engine in this process. With tensor parallelism it is rank 0, by default with no link."""
    config = _fitted(config, bench)
    gc.collect()  # an earlier engine
    ranks = ranks or LoneRank(0, config.tensor_parallel_size)
    workers = Workers.load(resolve(config), ranks=ranks, make_target=_target_of(bench))
    began = time.perf_counter()
    loaded = gpu_bytes()
    executor = _Recorder(workers)
    round_bytes = gpu_bytes() - loaded - workers.cached_bytes()
    engine = Engine(config, _executor=executor)
    start_up = time.perf_counter() - began
    figures = _time_rounds(engine, bench) | {
        "start_up_seconds": round(start_up, 1),
        "round_memory_mib": round(round_bytes / 2**20) if executor.on_gpu else None,
    }
    if profile and executor.on_gpu:
        figures["kernels_ms"] = kernel_milliseconds(engine.step)
    # These rounds go round the scheduler and may write to pages that are not theirs, so they come last.
    plan = replace(executor.last_plan, new_pages=())
    figures |= {"weight_bytes": weight_bytes(workers, plan), "stages_ms": stage_milliseconds(workers, plan)}
    return figures | (probe(workers, plan) if probe else {})


def _measure_with_link(config: EngineConfig, bench: RoundsConfig, device: torch.device) -> dict[str, Any]:
    """With real ranks where each can have a device, and else beside a stand-in."""
    size, on_gpu = config.tensor_parallel_size, device.type == "cuda"
    if on_gpu and torch.cuda.device_count() < size:
        if size > 2:
            return {"link": f"left out: {size} ranks need as many GPUs, and a stand-in replaces only one of two"}
        figures = measure(config, bench, beside_a_stand_in(device))
        return figures | {"link": "a stand-in peer in host memory, at no more than PCIe 4's rate"}
    config = _fitted(config, bench)
    gc.collect()
    torch.cuda.empty_cache()  # for rank 0's process
    with RankProcesses(visible_gpus(size) if on_gpu else [""] * size, Rank) as ranks:
        link = connect(ranks.start, config.link, size, on_gpu)
        engine = Engine(config, _executor=ProcessExecutor(ranks, resolve(config), _target_of(bench)))
        return _time_rounds(engine, bench) | {"link": f"{size} real ranks, by {link.way}"}


def bench_rounds(
    config: EngineConfig,
    bench: RoundsConfig,
    *,
    profile: bool = False,
    probe: Probe | None = None,
    with_plain: bool = True,
) -> dict[str, Any]:
    _fitted(config, bench)
    device = choose_device(config)
    bandwidth = read_bandwidth(device)
    figures = measure(config, bench, profile=profile, probe=probe)
    figures |= {"link": "none: one rank", "link_ms": 0.0}
    measure_plain: Callable[[EngineConfig, RoundsConfig], dict[str, Any]] = measure
    if config.tensor_parallel_size > 1:
        linked = _measure_with_link(config, bench, device)
        figures |= {"link_ms": None}
        if "round_ms" in linked:
            figures["link_ms"] = round(linked["round_ms"] - figures["round_ms"], 3)
            measure_plain = partial(_measure_with_link, device=device)
        figures |= linked
    plain = figures
    if method_of(config).drafts and with_plain:
        plain = measure_plain(config.without_speculation(), replace(bench, accept=None))
    return {
        "format_version": 1,
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
        "model": config.model,
        "tree_nodes": config.tree_nodes,
        "tensor_parallel_size": config.tensor_parallel_size,
        **asdict(bench),
        "read_gb_per_second": round(bandwidth / 1e9, 1),
        "floor_ms": round(figures["weight_bytes"] / bandwidth * 1e3, 3),
        "plain_step_ms": plain["round_ms"] if with_plain else None,
        **figures,
    }
