"""What this machine or container gives to Ray and NCCL."""

import os
from collections.abc import Iterator
from itertools import combinations
from typing import NamedTuple

import psutil
import torch

from ..config import EngineConfig
from ..driver import gpu_problem
from .findings import GIB, Finding

_LEAST_SHARED_MEMORY = GIB
_PROCESS_BYTES = GIB  # about what one process with torch loaded takes of the host's memory
_OTHER_PROCESSES = 3  # Ray's own, the router and the ingress


class Host(NamedTuple):
    cpus: int
    memory: int
    shared_memory: int  # free in /dev/shm
    gpus: tuple[int, ...] = ()  # the bytes of each
    unlinked: tuple[tuple[int, int], ...] | None = ()  # pairs of GPUs with no peer-to-peer access, if known
    gpu_problem: str | None = None  # why the GPUs that are there cannot be used


def gpu_sizes() -> tuple[int, ...]:
    """The bytes of each GPU that torch finds."""
    gpus = range(torch.cuda.device_count() if torch.cuda.is_available() else 0)
    return tuple(torch.cuda.get_device_properties(gpu).total_memory for gpu in gpus)


def this_host() -> Host:
    """Before any cgroup limits."""
    gpus = gpu_sizes()
    return Host(
        len(os.sched_getaffinity(0)),
        psutil.virtual_memory().total,
        psutil.disk_usage("/dev/shm").free if os.path.isdir("/dev/shm") else 0,
        gpus,
        tuple(pair for pair in combinations(range(len(gpus)), 2) if not torch.cuda.can_device_access_peer(*pair)),
        gpu_problem(),
    )


def check_host(host: Host, config: EngineConfig) -> Iterator[Finding]:
    ranks = config.tensor_parallel_size
    actors = ranks + 1 if config.has_drafter_actor else ranks
    text = f"{host.shared_memory / GIB:.2f} GiB free"
    if host.shared_memory < _LEAST_SHARED_MEMORY:
        fix = "Ray's object store and NCCL need 1 GiB; run `mount -o remount,size=8G /dev/shm`"
        yield Finding("problem" if ranks > 1 and host.gpus else "warning", "/dev/shm", f"{text}; {fix}")
    else:
        yield Finding("ok", "/dev/shm", text)

    text = f"{host.cpus} CPUs and {host.memory / GIB:.1f} GiB"
    memory = (actors + _OTHER_PROCESSES) * _PROCESS_BYTES
    if host.cpus < actors + 2 or host.memory < memory:
        fix = f"a replica wants {actors + 2} CPUs and {memory / GIB:.0f} GiB; raise the container's limits"
        yield Finding("warning", "host", f"{text}; {fix}")
    else:
        yield Finding("ok", "host", text)

    if host.gpu_problem and config.device != "cpu":
        yield Finding("problem", "GPUs", host.gpu_problem)
    elif not host.gpus and config.device != "cpu":
        yield Finding("warning", "GPUs", "torch finds none here; check nvidia-smi, or describe them with --gpus")
    if 1 < ranks <= len(host.gpus) and host.unlinked:
        pairs = ", ".join(f"{first} and {second}" for first, second in host.unlinked)
        text = f"none between GPUs {pairs}, so collectives go through host memory; an NVLink bridge makes them faster"
        yield Finding("warning", "peer-to-peer", text)
    elif 1 < ranks <= len(host.gpus) and host.unlinked is not None:
        yield Finding("ok", "peer-to-peer", "the driver offers it; the trial of the link shows whether it works")
