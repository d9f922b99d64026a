"""Swapping large tensors with the other of two ranks on the GPU's copy engines, while its multiprocessors compute."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .driver import queue_copy, queue_wait, queue_write

_LANES = 2  # one fetches a block while the other sends the next
_BLOCK_BYTES = 2 * 2**20
_FLAGS_BYTES = 4096
_LANE_BYTES = _FLAGS_BYTES + _BLOCK_BYTES
COPY_INBOX_BYTES = _LANES * _LANE_BYTES


class _Box(NamedTuple):
    """The addresses of one lane's share of an inbox."""

    is_full: int  # the peer has written a block here
    peer_is_full: int  # the peer has not yet fetched the block that was sent to it
    block: int

    @classmethod
    def of(cls, inbox: Tensor, lane: int) -> "_Box":
        start = inbox.data_ptr() + lane * _LANE_BYTES
        return cls(start, start + _FLAGS_BYTES // 2, start + _FLAGS_BYTES)


class CopyEngines:
    """Flags go back to 0 and are not counted up, so a CUDA graph can hold the same calls.

    A stream's wait has no time limit, but it occupies nothing: the GPU stays free, and ending the process ends it.
    """

    def __init__(self, incoming: Tensor, outgoing: Tensor, device: torch.device) -> None:
        self._inboxes = incoming, outgoing
        self._lanes = [(torch.cuda.Stream(device), _Box.of(incoming, i), _Box.of(outgoing, i)) for i in range(_LANES)]

    def start(self, ours: Tensor) -> Callable[[], Tensor]:
        """The function returned holds the current stream until the peer's tensor is here. Keep ours until then."""
        theirs = torch.empty_like(ours)
        is_ready = torch.cuda.current_stream().record_event()
        for stream, *_ in self._lanes:
            stream.wait_event(is_ready)
        for number, first in enumerate(range(0, ours.nbytes, _BLOCK_BYTES)):
            stream, here, there = self._lanes[number % _LANES]
            lane, size = stream.cuda_stream, min(ours.nbytes - first, _BLOCK_BYTES)
            queue_wait(lane, here.peer_is_full, 0)
            queue_write(lane, here.peer_is_full, 1)
            self.copy(lane, there.block, ours.data_ptr() + first, size)
            queue_write(lane, there.is_full, 1)

            queue_wait(lane, here.is_full, 1)
            queue_write(lane, here.is_full, 0)
            self.copy(lane, theirs.data_ptr() + first, here.block, size)
            queue_write(lane, there.peer_is_full, 0)
        ends = [stream.record_event() for stream, *_ in self._lanes]

        def finish() -> Tensor:
            for end in ends:
                end.wait()
            return theirs

        return finish

    def copy(self, stream: int, target: int, source: int, size: int) -> None:
        queue_copy(stream, target, source, size)
