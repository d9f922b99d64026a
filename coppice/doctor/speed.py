"""`coppice doctor --speed`: a round, its floor and its parts, and what would close the largest gap between them."""

import platform
import re
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from importlib import metadata
from typing import Any

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from coppice_kernels import tuning
from coppice_kernels.layouts import PAGE_SIZE

from ..bench.probes import weight_bytes
from ..bench.rounds import RoundsConfig, bench_rounds
from ..config import EngineConfig
from ..pair import Pair
from ..settings import Settings, setting, whole
from ..steps.plan import StepPlan
from ..workers.group import Workers
from .findings import GIB
from .host import Host
from .projection import HOST_MEMORY, bytes_read, nearest_card, on_meta, project

PARTS = ("drafting", "products", "attention", "other kernels", "link", "host")
_PACKAGES = ("coppice", "torch", "triton", "transformers", "ray")
_CARD_FACTS = "name,driver_version,memory.total,pcie.link.gen.max,pcie.link.width.current,power.limit,clocks.max.memory"
# By the names of our kernels, of cuBLAS's, and of torch's operations on a CPU.
_KERNELS = {
    "attention": re.compile(r"attention|attend_|^_merge"),
    "products": re.compile(r"product|gemm|gemv|nvjet|cutlass|splitK|linear|aten::(add)?mm|^_unpack|outliers"),
}
_PROFILED_ROUNDS = 3
_USUAL_NODES = 32
_USUAL_ACCEPTED = 6
_ROOM_TO_DECODE = 4096  # tokens


@dataclass(frozen=True, kw_only=True)
class Load(Settings):
    context: int | None = setting(
        None, whole(1), "with --speed: each stream's tokens; by default up to 65,536 on a GPU"
    )
    streams: int = setting(1, whole(1, 4096), "with --speed: requests decoded at once")

    def tokens(self, longest: int, on_gpu: bool) -> int:
        """`longest` is the most that the cache would hold."""
        room = longest // self.streams
        return self.context or max(min(65_536 if on_gpu else 256, max(room - _ROOM_TO_DECODE, room // 8)), 1)


def _nodes(pair: Pair) -> int:
    """On a random prompt `auto` would soon stop drafting, so it stands for its usual size."""
    sizes = pair.speculation.tree_sizes
    return max((size for size in sizes if size <= _USUAL_NODES), default=sizes[0])


def _as_served(pair: Pair) -> EngineConfig:
    """The server's settings with a fixed size, and without its folders."""
    return replace(
        pair.config,
        tree_nodes=_nodes(pair),
        copy_drafts=pair.speculation.copies or pair.config.copy_drafts,
        learn=pair.speculation.learned_head is not None,
        learned_dir=None,
        disk_cache_dir=None,
        host_cache_gb=0,
    )


def _shares_of_verifying(workers: Workers, plan: StepPlan) -> dict[str, float]:
    """Of the target's time on its device, by torch's profiler. Empty if that sees nothing, as with no CUPTI."""
    on_gpu = workers.target.device.type == "cuda"
    tree = workers.drafter.step(plan) if workers.drafter else None
    if on_gpu:
        torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU], acc_events=True) as profiler:
        for _ in range(_PROFILED_ROUNDS):
            workers.target.step(plan, tree)
        if on_gpu:
            torch.cuda.synchronize()
    times = dict.fromkeys((*_KERNELS, "other kernels"), 0.0)
    for event in profiler.key_averages():
        part = next((part for part, names in _KERNELS.items() if names.search(event.key)), "other kernels")
        if not on_gpu:
            times[part] += event.self_cpu_time_total
        elif event.device_type == DeviceType.CUDA:
            times[part] += event.device_time_total
    whole_time = sum(times.values())
    return {part: taken / whole_time for part, taken in times.items() if whole_time}


def _probe(workers: Workers, plan: StepPlan) -> dict[str, Any]:
    return {
        "target_bytes": weight_bytes(Workers(workers.target, None), plan),
        "page_bytes": workers.target.needs().page_bytes,
        "shares": _shares_of_verifying(workers, plan),
    }


def measured(pair: Pair, load: Load, context: int) -> dict[str, Any]:
    nodes = _nodes(pair)
    accepted = min(_USUAL_ACCEPTED, pair.speculation.path_width(nodes))
    bench = RoundsConfig(context=context, streams=load.streams, accept=accepted, rounds=20, warm_up_rounds=5)
    found = bench_rounds(_as_served(pair), bench, probe=_probe, with_plain=False)
    drafting, verifying, absorbing = found["stages_ms"].values()
    stages = {"drafting": drafting + absorbing, "link": max(found["link_ms"] or 0, 0)}
    stages |= {part: share * verifying for part, share in (found["shares"] or {"other kernels": 1}).items()}
    # The stages are timed apart from the rounds, so on a busy machine they can add up to more.
    scale = min(found["round_ms"] / sum(stages.values()), 1)
    stages = {part: taken * scale for part, taken in stages.items()}
    stages["host"] = max(found["round_ms"] - sum(stages.values()), 0)
    sizes = {
        "drafting": max(found["weight_bytes"] - found["target_bytes"], 0),
        "products": found["target_bytes"],
        "attention": load.streams * found["page_bytes"] * context / PAGE_SIZE,
    }
    floors = {part: size / found["read_gb_per_second"] / 1e6 for part, size in sizes.items()}
    facts = {name: found[name] for name in ("device", "link", "read_gb_per_second", "prefill_seconds")}
    facts["tuned_tilings"] = len(tuning.winners)
    return _report(pair, stages, floors, projected=False, nodes=nodes, context=context, streams=load.streams, **facts)


def projected(pair: Pair, load: Load, context: int, card_bytes: int) -> dict[str, Any]:
    """For the known card that is nearest in size."""
    card = nearest_card(card_bytes)
    nodes = _nodes(pair)
    link = HOST_MEMORY if pair.config.tensor_parallel_size > 1 else None
    workers = on_meta(pair)
    sizes = bytes_read(workers, nodes, context, load.streams)
    return _report(
        pair,
        project(workers, card, link, nodes, context, load.streams),
        {part: size / card.bytes_per_second * 1e3 for part, size in sizes.items()},
        projected=True,
        nodes=nodes,
        context=context,
        streams=load.streams,
        device=card.name,
        link="host memory over PCIe 4" if link else "none: one rank",
        read_gb_per_second=card.bytes_per_second / 1e9,
    )


def _report(pair: Pair, stages: Mapping[str, float], floors: Mapping[str, float], **facts: Any) -> dict[str, Any]:
    gaps = {part: stages.get(part, 0) - floors.get(part, 0) for part in PARTS}
    part = max(gaps, key=gaps.__getitem__)
    on_cpu = facts["device"] == "cpu"
    remedy = _remedy(part, pair, facts["nodes"], facts["streams"], on_cpu=on_cpu)
    has_tilings = part == "drafting" or (part in ("products", "attention") and not pair.config.exact)
    if has_tilings and not on_cpu and facts.get("tuned_tilings") == 0:
        remedy = f"run `coppice doctor --tune`, since the tilings were chosen on another card. If it stays: {remedy}"
    return {
        "format_version": 1,
        **facts,
        "round_ms": round(sum(stages.values()), 3),
        "floor_ms": round(sum(floors.values()), 3),
        "stages_ms": {part: round(stages.get(part, 0), 3) for part in PARTS},
        "floors_ms": {part: round(floors.get(part, 0), 3) for part in PARTS},
        "largest_gap": {"part": part, "ms": round(gaps[part], 3), "remedy": remedy},
        # The engine's alone, since the others hold keys and this is for pasting into a report.
        "settings": {item.name: getattr(pair.config, item.name) for item in fields(EngineConfig)},
    }


def _remedy(part: str, pair: Pair, nodes: int, streams: int, *, on_cpu: bool) -> str:
    config = pair.config
    fewer_nodes = f"try --tree-nodes {nodes // 2}, which also accepts fewer tokens; auto weighs the two by itself"
    if part == "host":
        return "the device waits for the CPU: give the container more cores, or end other programs that use them"
    if part == "link":
        return (
            "the ranks wait for each other: fit an NVLink bridge, or check that both slots are x16. "
            "A checkpoint that fits one card needs no link, with --tensor-parallel-size 1"
        )
    if part == "drafting":
        if not on_cpu and config.drafter_quantization not in (None, "int4"):
            return "set --drafter-quantization int4, which leaves the output alone"
        return "drafting is not cheap for this model; see whether it pays, with `coppice bench --compare off,tree`"
    if config.exact:
        return "leave out --exact, whose kernels keep a fixed order of sums"
    if on_cpu:
        return "a CPU is bound by arithmetic: " + (fewer_nodes if nodes > 1 else "give it more cores, or use a GPU")
    if part == "attention" and config.kv_cache_dtype != "int8" and not pair.target.stack.attention.latent:
        return "set --kv-cache-dtype int8, which halves the cache's bytes and changes the output a little"
    if part == "products" and config.pack_weights and not pair.target.quantisation and streams * nodes >= 128:
        return (
            f"try --no-pack-weights: with {streams * nodes} rows, unpacking can cost more than the bytes that it saves"
        )
    if nodes > 16:
        return fewer_nodes
    return "no setting closes it; see whether `nvidia-smi -q -d PERFORMANCE` shows a limit on power or heat"


def machine(host: Host) -> dict[str, Any]:
    """Versions and hardware."""
    versions = {"python": platform.python_version(), "cuda": torch.version.cuda, "linux": platform.release()}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    cards = []
    with suppress(OSError, subprocess.SubprocessError):
        command = ["nvidia-smi", f"--query-gpu={_CARD_FACTS}", "--format=csv,noheader"]
        lines = subprocess.run(command, capture_output=True, text=True, check=True, timeout=60).stdout.splitlines()
        cards = [dict(zip(_CARD_FACTS.split(","), line.split(", "), strict=False)) for line in lines]
    hardware = {
        "cpus": host.cpus,
        "cpu_kind": f"{platform.machine()}, {torch.backends.cpu.get_cpu_capability()}",
        "memory_gib": round(host.memory / GIB, 1),
        "shared_memory_gib": round(host.shared_memory / GIB, 1),
        "gpus": cards,
        "gpus_without_peer_to_peer": host.unlinked,
    }
    return {"versions": versions, "hardware": hardware}


def in_words(report: Mapping[str, Any]) -> Iterator[str]:
    kind = "A projection, not a measurement, for" if report["projected"] else "Measured on"
    yield (
        f"{kind} {report['device']}: {report['streams']} x {report['nodes']} nodes at a context of "
        f"{report['context']:,}. Link: {report['link']}."
    )
    yield f"{'':<16}{'ms':>9}{'floor':>9}"
    for part in PARTS:
        floor = report["floors_ms"][part]
        yield f"  {part:<14}{report['stages_ms'][part]:>9.2f}" + (f"{floor:>9.2f}" if floor else "")
    yield f"{'a round':<16}{report['round_ms']:>9.2f}{report['floor_ms']:>9.2f}"
    yield f"The floor is the time to read the weights and the cache at {report['read_gb_per_second']:g} GB/s."
    yield f"Each token that a round accepts gives a stream {1e3 / report['round_ms']:.1f} tokens a second."
    gap = report["largest_gap"]
    yield f"The largest gap is {gap['ms']:.2f} ms, in {gap['part']}: {gap['remedy']}."
