"""Zeroed bytes that two processes share. One makes them and gets a handle, with which the other opens them.

torch can share a tensor too, but it then keeps a file in /dev/shm, which a killed process leaves behind.
"""

import ctypes
import mmap
import os
import weakref

import torch
from torch import Tensor

from .driver import bindings, call

_LAZY_ENABLE_PEER_ACCESS = 1  # the only flag that opening a handle takes
_MAPPED_FOR_KERNELS = 2


def make_on_gpu(size: int, device: torch.device) -> tuple[Tensor, bytes]:
    torch.cuda.synchronize(device)  # which makes the context current on this thread
    pointer = int(call("cuMemAlloc", size))
    memory = _as_tensor(pointer, size, device, release="cuMemFree").zero_()
    torch.cuda.synchronize(device)
    return memory, bytes(call("cuIpcGetMemHandle", pointer).reserved)


def open_on_gpu(handle: bytes, size: int, device: torch.device) -> Tensor:
    """The memory may be another card's, even one that this process is not shown, if the two have peer-to-peer."""
    torch.cuda.synchronize(device)
    theirs = bindings().CUipcMemHandle()
    theirs.reserved = handle
    pointer = int(call("cuIpcOpenMemHandle", theirs, _LAZY_ENABLE_PEER_ACCESS))
    return _as_tensor(pointer, size, device, release="cuIpcCloseMemHandle")


def _as_tensor(pointer: int, size: int, device: torch.device, release: str) -> Tensor:
    device = torch.empty(0, device=device).device  # with its index
    storage = torch._C._construct_storage_from_data_pointer(pointer, device, size)
    weakref.finalize(storage, getattr(bindings(), release), pointer).atexit = False
    return torch.empty(0, dtype=torch.uint8, device=device).set_(storage)


def make_on_host(size: int) -> tuple[Tensor, str]:
    """The memory is a file with no name, so it takes no room in /dev/shm and ends with the two processes."""
    descriptor = ctypes.CDLL(None).memfd_create(b"coppice", 0)  # some builds of Python lack os.memfd_create
    os.ftruncate(descriptor, size)
    handle = f"/proc/{os.getpid()}/fd/{descriptor}"
    memory = open_on_host(handle, size)
    weakref.finalize(memory.untyped_storage(), os.close, descriptor)
    return memory, handle


def open_on_host(handle: str, size: int) -> Tensor:
    with open(handle, "r+b") as file:
        return torch.frombuffer(mmap.mmap(file.fileno(), size), dtype=torch.uint8)


def pin(memory: Tensor, device: torch.device) -> None:
    """Lock host memory for as long as it lasts, so that kernels can reach it and copies do not wait."""
    torch.cuda.synchronize(device)
    call("cuMemHostRegister", memory.data_ptr(), memory.nbytes, _MAPPED_FOR_KERNELS)
    weakref.finalize(memory.untyped_storage(), bindings().cuMemHostUnregister, memory.data_ptr()).atexit = False
