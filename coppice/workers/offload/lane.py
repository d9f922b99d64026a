"""Copying a cache entry between the device and the host, beside the steps that the device is running."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext

import numpy as np
import torch
from torch import Tensor

from ...devices import upload

BUFFER_BYTES = 2**23  # a copy may also take this much on the device, in a temporary tensor


def _pieces(tensor: Tensor) -> Iterator[Tensor]:
    """In the order of its elements."""
    if tensor.nbytes <= BUFFER_BYTES:
        yield tensor.view(torch.uint8)
    elif len(tensor) == 1:
        yield from _pieces(tensor[0])
    else:
        for half in tensor.chunk(2):
            yield from _pieces(half)


class Lane:
    """For one thread. On a GPU its `stream` is not that of the steps, so that they do not wait for each other.

    Entries lie in pageable memory, and pass through a small pinned buffer. On an H100's host that is over twice as fast
    as the driver's own copy from such memory.
    """

    def __init__(self, stream: torch.cuda.Stream | None) -> None:
        self._stream = stream
        self._buffer = torch.empty(BUFFER_BYTES, dtype=torch.uint8, pin_memory=stream is not None)

    def download(self, tensors: Sequence[Tensor]) -> Tensor:
        data = torch.empty(sum(tensor.nbytes for tensor in tensors), dtype=torch.uint8)
        with self._on_own_stream():
            for on_device, buffer, on_host in self._stages(tensors, data):
                buffer.copy_(on_device)
                np.copyto(on_host.numpy(), buffer.numpy())  # torch's copy would start threads of its own
        return data

    def upload(self, tensors: Sequence[Tensor], entries: Mapping[int, Tensor]) -> None:
        """Each entry goes to its number on the tensors' first axis. Together, those that fit the buffer cost as one."""
        with self._on_own_stream():
            if sum(data.nbytes for data in entries.values()) <= BUFFER_BYTES:
                self._upload_together(tensors, entries)
            else:
                for number, data in entries.items():
                    self._upload_in_pieces([tensor[number] for tensor in tensors], data)
        if self._stream is not None:
            self._stream.synchronize()

    def _upload_together(self, tensors: Sequence[Tensor], entries: Mapping[int, Tensor]) -> None:
        sizes = [tensor.nbytes // len(tensor) for tensor in tensors]
        rows = self._buffer[: len(entries) * sum(sizes)].view(len(entries), -1)
        np.stack([data.numpy() for data in entries.values()], out=rows.numpy())
        numbers = upload(tensors[0].device, torch.tensor(list(entries)))
        for tensor, part in zip(tensors, rows.to(numbers.device, non_blocking=True).split(sizes, 1), strict=True):
            tensor[numbers] = part.view(tensor.dtype).unflatten(1, tensor.shape[1:])

    def _upload_in_pieces(self, tensors: Sequence[Tensor], data: Tensor) -> None:
        for on_device, buffer, on_host in self._stages(tensors, data):
            np.copyto(buffer.numpy(), on_host.numpy())
            on_device.copy_(buffer)

    def _stages(self, tensors: Sequence[Tensor], data: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Each piece of the tensors, with its place in the buffer and in the flat bytes of `data`."""
        pieces = [piece for tensor in tensors for piece in _pieces(tensor)]
        for piece, flat in zip(pieces, data.split([piece.numel() for piece in pieces]), strict=True):
            yield piece, self._buffer[: len(flat)].view(piece.shape), flat.view(piece.shape)

    def _on_own_stream(self) -> AbstractContextManager[object]:
        return nullcontext() if self._stream is None else torch.cuda.stream(self._stream)
