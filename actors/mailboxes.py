"""Memory that one actor writes and another reads, so that an object ref need hold only a `Ticket`.

Posting queues a copy and returns at once, so a ticket travels while the device is still making what it names. The
reader's work is then held back until that copy is done. Nothing here stops a writer from overwriting what is still
being read: the order of the calls does, as `transports.ByRefs` explains.
"""

import logging
import math
import mmap
import time
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from coppice.link import driver, memory

_EVENTS = 8  # more than there are steps in flight, so that none is recorded again while a stream waits for it
_POLL_SECONDS = 5e-5
log = logging.getLogger(__name__)


class Ticket(NamedTuple):
    number: int  # of the post, from 1
    shape: tuple[int, ...] | None  # None if nothing was posted. It still tells that the writer's earlier work is done


class Address(NamedTuple):
    """What the reader needs to open a mailbox."""

    words: int
    handles: Any


class Mailbox(ABC):
    """One end of an int32 buffer. It holds one post at a time.

    Made with a size it is the writer's end, and with the `handles` of that end's address too it is the reader's.
    """

    _buffer: Tensor

    def __init__(self, words: int, device: torch.device, handles: Any = None) -> None:
        self._words = words
        self._device = device
        self._posts = 0
        self._handles = handles

    @property
    def address(self) -> Address:
        return Address(self._words, self._handles)

    def post(self, tensor: Tensor | None) -> Ticket:
        shape = None
        if tensor is not None:
            shape = tuple(tensor.shape)
            self._view(shape).copy_(tensor, non_blocking=True)
        self._posts += 1
        self._signal(self._posts)
        return Ticket(self._posts, shape)

    def fetch(self, ticket: Ticket) -> Tensor | None:
        """The tensor, on this end's device. It may be a view of the buffer, so queue all use of it before replying."""
        self._wait(ticket.number)
        if ticket.shape is None:
            return None
        return self._view(ticket.shape).to(self._device, non_blocking=True)

    def _view(self, shape: tuple[int, ...]) -> Tensor:
        return self._buffer.narrow(0, 0, math.prod(shape)).view(shape)

    @abstractmethod
    def _signal(self, number: int) -> None:
        """Queue a mark behind all the work that this process has queued."""

    @abstractmethod
    def _wait(self, number: int) -> None:
        """Keep whatever this process queues from now on behind that mark."""


class GpuMailbox(Mailbox):
    """For two actors on one GPU. The mark is an interprocess event, so only the reader's stream waits, not its host."""

    def __init__(self, words: int, device: torch.device, handles: Any = None) -> None:
        super().__init__(words, device, handles)
        size = words * torch.int32.itemsize
        if handles is None:
            shared, handle = memory.make_on_gpu(size, device)
            self._events = [torch.cuda.Event(interprocess=True) for _ in range(_EVENTS)]
            for event in self._events:
                event.record()
            self._handles = handle, [event.ipc_handle() for event in self._events]
        else:
            handle, events = handles
            shared = memory.open_on_gpu(handle, size, device)
            self._events = [torch.cuda.Event.from_ipc_handle(device, event) for event in events]
        self._buffer = shared.view(torch.int32)

    def _signal(self, number: int) -> None:
        self._events[number % _EVENTS].record()

    def _wait(self, number: int) -> None:
        self._events[number % _EVENTS].wait()


class HostMailbox(Mailbox):
    """For actors on different GPUs, or on none. The mark is the post's number, written behind the data.

    On a GPU it is the reader's stream that waits for it, so its host goes on to queue the work that follows.
    """

    def __init__(self, words: int, device: torch.device, handles: Any = None) -> None:
        super().__init__(words, device, handles)
        size = mmap.PAGESIZE + words * torch.int32.itemsize  # the mark has the first page
        if handles is None:
            shared, self._handles = memory.make_on_host(size)
        else:
            shared = memory.open_on_host(handles, size)
        self._mark = shared[: torch.int64.itemsize].view(torch.int64)
        self._buffer = shared[mmap.PAGESIZE :].view(torch.int32)
        self._number = torch.zeros(1, dtype=torch.int64, device=device)
        self._is_pinned = False
        if device.type == "cuda":
            try:
                memory.pin(shared, device)
                self._is_pinned = True
            except RuntimeError as error:
                log.warning("host memory cannot be pinned (%s), so each copy waits and rounds are slower", error)

    def _signal(self, number: int) -> None:
        self._mark.copy_(self._number.fill_(number), non_blocking=True)

    def _wait(self, number: int) -> None:
        """A ticket exists only once its work is queued, so this waits for one step at most, and never when idle."""
        if self._is_pinned:
            reached = driver.await_word(self._mark.data_ptr(), number, or_later=True)
            driver.queue_words(torch.cuda.current_stream().cuda_stream, [reached])
            return
        mark = self._mark.numpy()
        while mark[0] < number:
            time.sleep(_POLL_SECONDS)


def driver_files() -> set[Path]:
    """The files in /dev/shm through which CUDA shares this process's events. A killed process leaves them behind."""
    mapped = (line.split()[-1] for line in Path("/proc/self/maps").read_text().splitlines())
    return {Path(name) for name in mapped if name.startswith("/dev/shm/cuda.shm.")}
