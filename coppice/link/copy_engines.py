"""Swapping large tensors with the other of two ranks on the GPU's copy engines, while its multiprocessors compute."""

from collections.abc import Callable

import torch
from torch import Tensor

from .driver import await_word, queue_copy, queue_words, write_word

_BLOCKS = 3  # in an inbox: one is sent while the one before is fetched, and the third takes up any drift
_BLOCK_BYTES = 2 * 2**20
_FLAGS_BYTES = 4096
_STRIDE = _FLAGS_BYTES + _BLOCK_BYTES
COPY_INBOX_BYTES = _BLOCKS * _STRIDE


class _Block:
    """A place in each rank's inbox. It has two flags, which the peer sets and clears."""

    def __init__(self, here: int, there: int) -> None:
        is_full, peer_is_full = 0, _FLAGS_BYTES // 2
        self.incoming, self.outgoing = here + _FLAGS_BYTES, there + _FLAGS_BYTES
        self.before_sending = [await_word(here + peer_is_full, 0), write_word(here + peer_is_full, 1)]
        self.after_sending = [write_word(there + is_full, 1)]
        self.before_fetching = [await_word(here + is_full, 1), write_word(here + is_full, 0)]
        self.after_fetching = [write_word(there + peer_is_full, 0)]


class CopyEngines:
    """One stream sends and one fetches. Flags go back to 0 and are not counted up, so a CUDA graph can hold the calls.

    CUDA may run the two streams' work in series, in any order that its events allow. So each wait for the peer also
    waits for our own counterpart of what the peer must do, and no such order can leave both ranks waiting.

    A stream's wait has no time limit, but it occupies nothing: the GPU stays free, and ending the process ends it.
    """

    def __init__(self, incoming: Tensor, outgoing: Tensor, device: torch.device) -> None:
        self._inboxes = incoming, outgoing
        self._sender, self._fetcher = torch.cuda.Stream(device), torch.cuda.Stream(device)
        starts = range(0, COPY_INBOX_BYTES, _STRIDE)
        self._blocks = [_Block(incoming.data_ptr() + start, outgoing.data_ptr() + start) for start in starts]

    def start(self, ours: Tensor) -> Callable[[], Tensor]:
        """The function returned holds the current stream until the peer's tensor is here. Keep ours until then."""
        theirs = torch.empty_like(ours)
        sender, fetcher = self._sender, self._fetcher
        fetcher.wait_stream(torch.cuda.current_stream())
        sender.wait_stream(fetcher)
        fetched: list[torch.cuda.Event] = []
        for number, first in enumerate(range(0, ours.nbytes, _BLOCK_BYTES)):
            block, size = self._blocks[number % _BLOCKS], min(ours.nbytes - first, _BLOCK_BYTES)
            if number >= _BLOCKS:
                sender.wait_event(fetched[number - _BLOCKS])
            queue_words(sender.cuda_stream, block.before_sending)
            self.copy(sender.cuda_stream, block.outgoing, ours.data_ptr() + first, size)
            queue_words(sender.cuda_stream, block.after_sending)

            fetcher.wait_stream(sender)
            queue_words(fetcher.cuda_stream, block.before_fetching)
            self.copy(fetcher.cuda_stream, theirs.data_ptr() + first, block.incoming, size)
            queue_words(fetcher.cuda_stream, block.after_fetching)
            fetched.append(fetcher.record_event())

        def finish() -> Tensor:
            fetched[-1].wait()
            return theirs

        return finish

    def copy(self, stream: int, target: int, source: int, size: int) -> None:
        queue_copy(stream, target, source, size)
