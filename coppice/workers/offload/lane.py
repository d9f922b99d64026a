"""Copying a cache entry between the device and the host, beside the steps that the device is running."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext

import numpy as np
import torch
from torch import Tensor

_LARGEST_PIECE_BYTES = 2**23  # a strided piece is first gathered in a temporary tensor on the device


def _pieces(tensor: Tensor) -> Iterator[Tensor]:
    """In the order of its elements."""
    if tensor.nbytes <= _LARGEST_PIECE_BYTES:
        yield tensor.view(torch.uint8)
    elif len(tensor) == 1:
        yield from _pieces(tensor[0])
    else:
        for half in tensor.chunk(2):
            yield from _pieces(half)


class Lane:
    """For one thread. On a GPU it has a stream of its own, so that steps and copies do not wait for each other.

    Entries lie in pageable memory, and pass through a small pinned buffer. That is nearly three times as fast as the
    driver's own copy from such memory.
    """

    def __init__(self, device: torch.device) -> None:
        on_gpu = device.type == "cuda"
        self._stream = torch.cuda.Stream(device) if on_gpu else None
        self._buffer = torch.empty(_LARGEST_PIECE_BYTES, dtype=torch.uint8, pin_memory=on_gpu)

    def download(self, tensors: Sequence[Tensor]) -> Tensor:
        data = torch.empty(sum(tensor.nbytes for tensor in tensors), dtype=torch.uint8)
        with self._on_own_stream():
            for on_device, buffer, on_host in self._stages(tensors, data):
                buffer.copy_(on_device)
                np.copyto(on_host.numpy(), buffer.numpy())  # torch's copy would start threads of its own
        return data

    def upload(self, tensors: Sequence[Tensor], data: Tensor) -> None:
        with self._on_own_stream():
            for on_device, buffer, on_host in self._stages(tensors, data):
                np.copyto(buffer.numpy(), on_host.numpy())
                on_device.copy_(buffer)
        if self._stream is not None:
            self._stream.synchronize()

    def _stages(self, tensors: Sequence[Tensor], data: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Each piece of the tensors, with its place in the buffer and in the flat bytes of `data`."""
        pieces = [piece for tensor in tensors for piece in _pieces(tensor)]
        for piece, flat in zip(pieces, data.split([piece.numel() for piece in pieces]), strict=True):
            yield piece, self._buffer[: len(flat)].view(piece.shape), flat.view(piece.shape)

    def _on_own_stream(self) -> AbstractContextManager[object]:
        return nullcontext() if self._stream is None else torch.cuda.stream(self._stream)
