"""Timing pieces of work on a device."""

import time
from collections import Counter
from collections.abc import Callable
from statistics import median
from typing import Any

import torch
from torch import nn
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from ..models.experts import Experts
from ..models.vocabulary import CheapHead
from ..steps.plan import StepPlan
from ..workers.group import Workers
from ..workers.target import Trees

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
    buffer = torch.empty(size, device=device).normal_()
    mark = _clock(device)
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


def _bytes(*modules: nn.Module | None) -> int:
    return sum(p.numel() * p.element_size() for module in modules if module for p in module.parameters())


@torch.no_grad()
def weight_bytes(workers: Workers, plan: StepPlan) -> int:
    """What the round `plan` must read: the layers but for experts that no node chooses, and each pass's head."""
    target = workers.target
    drafter = workers.drafter
    unread = []

    def count_unchosen(module: Experts, arguments: tuple[Any, ...]) -> None:
        chosen = len(module.choose(*arguments)[0].experts.unique())
        unread.append(_bytes(module.gate_up, module.down) * (module.count - chosen) // module.count)

    hooks = [m.register_forward_pre_hook(count_unchosen) for m in target.model.modules() if isinstance(m, Experts)]
    if hooks:
        tree = drafter.step(plan) if drafter else None
        slots = target.slots_on_device(plan.tree_slots)
        target.run_layers(Trees(slots, target.blank_trees(len(slots), 1) if tree is None else tree), None)
    for hook in hooks:
        hook.remove()
    drafting = 0
    if drafter and not target.pair.speculation.method.copies_alone:
        head = drafter.vocabulary.head
        head_bytes = head.read_bytes(drafter.spec.depths) if isinstance(head, CheapHead) else _bytes(head)
        drafting = drafter.sources[0].passes(plan.nodes) * head_bytes
        drafting += sum(one.passes(plan.nodes) * _bytes(one.model) for one in drafter.in_use if one.model)
    return _bytes(target.model.stack, target.model.vocabulary.head) - sum(unread) + drafting


def stage_milliseconds(workers: Workers, plan: StepPlan) -> dict[str, float]:
    """Device time for each stage of the round `plan`, which must have pages for that many more rounds."""
    mark = _clock(workers.target.device)
    drafter = workers.drafter
    laps = []
    for _ in range(_REPEATS):
        start = mark()
        tree = drafter.step(plan) if drafter else None
        drafted = mark()
        (_, features) = workers.target.step(plan, tree)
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
