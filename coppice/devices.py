"""Choosing a device, and moving small data to and from it without waiting for it."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache

import numpy as np
import psutil
import torch
from torch import Tensor

from .config import EngineConfig
from .driver import gpu_problem
from .errors import ConfigError

_MOST_CPU_CACHE_BYTES = 4 * 2**30
_SMALL_BLOCK_BYTES = 2**20  # torch keeps tensors up to this size apart from the others
_HUGE_BLOCK_BYTES = 2**29


def choose_device(config: EngineConfig) -> torch.device:
    if config.device != "cpu" and (problem := gpu_problem()):
        raise ConfigError(f"device is {config.device}, but {problem}")
    if config.device == "cuda" and not torch.cuda.is_available():
        raise ConfigError(
            f"device is cuda, but torch {torch.__version__} finds no GPU; check nvidia-smi, or set device to cpu"
        )
    on_gpu = config.device != "cpu" and torch.cuda.is_available()
    return torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")


def choose_dtype(config: EngineConfig, device: torch.device) -> torch.dtype:
    if config.dtype == "auto":
        return torch.float32 if device.type == "cpu" else torch.bfloat16
    return getattr(torch, config.dtype)


def drafter_dtype(target: torch.dtype) -> torch.dtype:
    """Of a drafter, and of the hidden states that it is sent. Both can pass the largest float16."""
    return torch.bfloat16 if target == torch.float16 else target


def spare_memory(device: torch.device, utilization: float) -> tuple[str, int]:
    """A name that identifies the device across processes, and the bytes that may still be taken on it."""
    if device.type != "cuda":
        return device.type, min(psutil.virtual_memory().available // 2, _MOST_CPU_CACHE_BYTES)
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    return str(torch.cuda.get_device_properties(device).uuid), int(free - (1 - utilization) * total)


@cache
def _weights_stream(device: torch.device) -> torch.cuda.Stream:
    """Nothing runs on it. It is there because torch keeps each stream's blocks of memory apart."""
    return torch.cuda.Stream(device)


def store_tightly(weights: Iterable[Tensor]) -> None:
    """Move weights, with every view of them, out of the blocks that loading's temporary tensors have left.

    Torch cuts a new tensor from any freed block that is large enough. It can then never give the rest of that block
    back, so a model would take far more than its size.
    """
    for weight in weights:
        if not weight.is_cuda or weight.nbytes <= _SMALL_BLOCK_BYTES:
            continue
        storage = weight.untyped_storage()
        size = storage.nbytes()
        contents = storage.clone()
        storage.resize_(0)
        if size >= _HUGE_BLOCK_BYTES:
            torch.cuda.empty_cache()
        with torch.cuda.stream(_weights_stream(weight.device)):
            storage.resize_(size)
        storage.copy_(contents)
        del contents


def upload(device: torch.device, tensor: Tensor) -> Tensor:
    """A copy from pageable memory would wait for all the work queued on the GPU."""
    if device.type == "cuda" and not tensor.is_cuda:
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=True)


def upload_together(device: torch.device, *arrays: np.ndarray) -> list[Tensor]:
    """Integer arrays as int32 tensors, in one copy. Each starts on 16 bytes, which Triton specialises on."""
    padded_sizes = [(array.size + 3) // 4 * 4 for array in arrays]
    starts = np.cumsum([0, *padded_sizes]).tolist()
    host = np.zeros(starts[-1], np.int32)
    for start, array in zip(starts, arrays, strict=False):
        host[start : start + array.size] = array.ravel()
    flat = upload(device, torch.from_numpy(host))
    return [flat[start : start + array.size].view(array.shape) for start, array in zip(starts, arrays, strict=False)]


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@contextmanager
def side_by_side(device: torch.device, work: Callable[[], object]) -> Iterator[None]:
    """On a GPU, what `work` queues runs beside what the block does. Both follow all before, and precede all after.

    So tensors can pass between the two streams with no further care.
    """
    if device.type != "cuda":
        work()
        yield
        return
    side = _side_stream(device)
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        work()
    yield
    torch.cuda.current_stream().wait_stream(side)


def mark_queued_work(device: torch.device) -> Callable[[], None]:
    """The function returned waits, on any thread, for the work that has been queued so far."""
    if device.type != "cuda":
        return lambda: None
    event = torch.cuda.Event(blocking=True)
    event.record()
    return event.synchronize


def stopwatch(device: torch.device) -> Callable[[], Callable[[], float]]:
    """Starts behind the work that is queued. Its result stops it likewise, and gives a wait for the seconds."""
    if device.type != "cuda":
        began = time.perf_counter()

        def stop_on_host() -> Callable[[], float]:
            seconds = time.perf_counter() - began
            return lambda: seconds

        return stop_on_host
    start = torch.cuda.Event(enable_timing=True)
    start.record()

    def stop() -> Callable[[], float]:
        end = torch.cuda.Event(enable_timing=True)
        end.record()

        def read() -> float:
            end.synchronize()
            return start.elapsed_time(end) / 1e3

        return read

    return stop


def download(tensor: Tensor) -> Callable[[], Tensor]:
    """Queue a copy to the host. The function returned waits for that copy alone, not for later work."""
    if not tensor.is_cuda:
        return lambda: tensor
    host = tensor.to("cpu", non_blocking=True)
    done = torch.cuda.Event()
    done.record()

    def wait() -> Tensor:
        done.synchronize()
        return host

    return wait
