"""Host memory for cache entries of one size. Beside a GPU it is pinned, so that copies run at the link's rate."""

import logging
import mmap
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

# The system gives and takes back memory in slabs of over half this size, which malloc never keeps for itself.
SLAB_BYTES = 2**26
_TOUCHING_THREADS = 4
log = logging.getLogger(__name__)


class _Slab(NamedTuple):
    buffers: np.ndarray  # [buffers, bytes]
    free: list[int]


def _unpin(device: torch.device, address: int) -> None:
    with torch.cuda.device(device):
        torch.cuda.cudart().cudaHostUnregister(address)


class Pool:
    """Any thread may use it. Torch's own pinned memory would round each size up to a power of two, and never shrink."""

    def __init__(self, size: int, device: torch.device) -> None:
        self.size = size
        self._device = device
        self._pins = device.type == "cuda"
        self._per_slab = max(SLAB_BYTES // max(size, 1), 1)
        self._slabs: list[_Slab] = []
        self._lock = threading.Lock()
        self._touchers = ThreadPoolExecutor(_TOUCHING_THREADS, "cache-pin")

    def take(self) -> Tensor:
        """`size` bytes, which return to the pool when the last view of them has gone. Raises MemoryError."""
        if not self.size:
            return torch.empty(0, dtype=torch.uint8)
        with self._lock:
            slab = next((slab for slab in self._slabs if slab.free), None) or self._grow()
            index = slab.free.pop()
        buffer = slab.buffers[index]
        weakref.finalize(buffer, slab.free.append, index).atexit = False
        return torch.from_numpy(buffer)

    def reserve(self) -> None:
        """Have a buffer ready for the next `take`, if there is memory for one."""
        with suppress(MemoryError):
            self.take()

    def retire(self, spare_bytes: int) -> set[int]:
        """Give up the emptiest slabs, as long as the others have room for all that is in use and for `spare_bytes`.

        Returns the addresses of those slabs' buffers. A slab goes back to the system once none of them is in use.
        """
        with self._lock:
            surplus = sum(len(slab.free) for slab in self._slabs) * self.size - spare_bytes
            if not self.size or surplus < self._per_slab * self.size:
                return set()
            count = surplus // (self._per_slab * self.size)
            self._slabs.sort(key=lambda slab: len(slab.free))
            self._slabs, retired = self._slabs[:-count], self._slabs[-count:]
        return {slab.buffers.ctypes.data + index * self.size for slab in retired for index in range(self._per_slab)}

    def _grow(self) -> _Slab:
        size = self._per_slab * self.size
        memory = np.empty(size + mmap.PAGESIZE, np.uint8)  # numpy asks the kernel for huge pages
        aligned = memory[-memory.ctypes.data % mmap.PAGESIZE :][:size]
        if self._pins and self._pin(aligned):
            weakref.finalize(memory, _unpin, self._device, aligned.ctypes.data).atexit = False
        self._slabs.append(_Slab(aligned.reshape(self._per_slab, -1), list(reversed(range(self._per_slab)))))
        return self._slabs[-1]

    def _pin(self, memory: np.ndarray) -> bool:
        # The driver would fault the pages in one by one, and hold up the launching of kernels meanwhile.
        first_bytes = np.array_split(memory[:: mmap.PAGESIZE], _TOUCHING_THREADS)
        list(self._touchers.map(lambda some: np.copyto(some, np.uint8(0)), first_bytes))
        return self._touchers.submit(self._register, memory).result()

    def _register(self, memory: np.ndarray) -> bool:
        """On a thread that launches nothing, since CUDA would blame a failure on that thread's next kernel."""
        runtime = torch.cuda.cudart()
        with torch.cuda.device(self._device):
            status = runtime.cudaHostRegister(memory.ctypes.data, memory.nbytes, 0)
        if int(status):
            self._pins = False
            reason = runtime.cudaGetErrorString(status)
            log.warning("no more host memory can be pinned (%s), so the prefix cache's copies will be slower", reason)
        return self._pins
