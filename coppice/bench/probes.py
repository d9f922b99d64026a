"""Timing pieces of work on a device."""

import time
from collections import Counter
from collections.abc import Callable
from statistics import median

import torch
from torch import nn
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from ..executor import Workers
from ..messages import StepPlan

_REPEATS = 10


def _clock(device: torch.device) -> Callable[[], Callable[[], float]]:
    """Calling the result marks a time in the device's queue; calling the mark gives it in milliseconds."""
    if device.type != "cuda":

        def mark_host() -> Callable[[], float]:
            now = time.perf_counter() * 1e3
            return lambda: now

        return mark_host
    origin = torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True))

    def mark() -> Callable[[], float]:
        event = torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True))

        def read() -> float:
            event.synchronize()
            return origin.elapsed_time(event)

        return read

    return mark


def read_bandwidth(device: torch.device) -> float:
    """Bytes per second, summing a buffer far larger than any cache."""
    size = min(2**31, torch.cuda.mem_get_info(device)[0] // 16) if device.type == "cuda" else 2**27
    buffer, mark = torch.empty(size, device=device).normal_(), _clock(device)
    marks = []
    for _ in range(_REPEATS + 1):
        buffer.sum()
        marks.append(mark())
    return buffer.nbytes / median(marks[i + 1]() - marks[i]() for i in range(_REPEATS)) * 1e3


def gpu_bytes() -> int:
    """Live tensors, and the whole of the graphs' pools, whose free parts are what replays work in."""
    if not torch.cuda.is_initialized():
        return 0
    torch.cuda.empty_cache()
    segments = torch.cuda.memory_snapshot()
    return sum(segment["total_size" if any(segment["segment_pool_id"]) else "allocated_size"] for segment in segments)


def weight_bytes(workers: Workers) -> int:
    """What a round must read: the layers, and the head once for each of target and drafter."""
    modules: list[nn.Module] = [workers.target.model.stack, workers.target.model.vocabulary.head]
    if workers.drafter:
        modules += [workers.drafter.model, workers.drafter.vocabulary.head]
    return sum(p.numel() * p.element_size() for module in modules for p in module.parameters())


def stage_milliseconds(workers: Workers, plan: StepPlan) -> dict[str, float]:
    """Device time for each stage of the round `plan`, which must have pages for that many more rounds."""
    mark, drafter, laps = _clock(workers.target.device), workers.drafter, []
    for _ in range(_REPEATS):
        start, tree = mark(), drafter.step(plan) if drafter else None
        drafted, (_, features) = mark(), workers.target.step(plan, tree)
        verified = mark()
        if drafter and features is not None:
            drafter.absorb(features)
        laps.append((start, drafted, verified, mark()))
    names = ("draft and build the tree", "verify, sample and commit", "extend the drafter's context")
    return {name: round(median(lap[i + 1]() - lap[i]() for lap in laps), 3) for i, name in enumerate(names)}


def kernel_milliseconds(step: Callable[[], object]) -> dict[str, float]:
    """Each GPU kernel's time in one step, the slowest first."""
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        for _ in range(_REPEATS):
            step()
        torch.cuda.synchronize()
    times: dict[str, float] = {}
    calls: Counter[str] = Counter()
    for event in profiler.key_averages():
        if event.device_type == DeviceType.CUDA:
            times[event.key[:60]] = times.get(event.key[:60], 0) + event.device_time_total / 1e3 / _REPEATS
            calls[event.key[:60]] += event.count
    return {
        f"{name} x{calls[name] / _REPEATS:g}": round(times[name], 4)
        for name in sorted(times, key=lambda name: -times[name])
    }
