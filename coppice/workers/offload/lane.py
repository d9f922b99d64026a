"""Copying cache entries between the device and the host, beside the steps that the device is running."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from typing import TypeVar

import torch
from torch import Tensor

from ...devices import mark_queued_work, upload

BATCH_BYTES = 2**24  # a copy also takes up to twice this on the device, in temporary tensors
Item = TypeVar("Item")


def in_batches(items: Sequence[Item], item_bytes: int) -> list[Sequence[Item]]:
    count = max(BATCH_BYTES // max(item_bytes, 1), 1)
    return [items[start : start + count] for start in range(0, len(items), count)]


def _pieces(tensor: Tensor) -> Iterator[Tensor]:
    """In the order of its elements."""
    if tensor.nbytes <= BATCH_BYTES:
        yield tensor.view(torch.uint8)
    elif len(tensor) == 1:
        yield from _pieces(tensor[0])
    else:
        for half in tensor.chunk(2):
            yield from _pieces(half)


def _gathers(device: torch.device) -> bool:
    """A CPU has no link to fill, and malloc would never give the temporary tensors' memory back."""
    return device.type == "cuda"


class Lane:
    """One direction of copying. On a GPU it has its own stream, so that it and the steps never wait for each other.

    An entry is one index on the first axis of several tensors. On the host it is their bytes, one tensor after another.
    """

    def __init__(self, device: torch.device, *, to_device: bool) -> None:
        self._device = device
        self._to_device = to_device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._lock = threading.Lock()  # threads take turns to queue copies, and so share the temporary tensors' memory

    def copy(self, tensors: Sequence[Tensor], entries: Sequence[tuple[int, Tensor]]) -> None:
        """Each entry is its index and its bytes on the host. Returns once all have arrived."""
        if not entries or not tensors:
            return
        size = entries[0][1].nbytes
        with self._lock, torch.cuda.stream(self._stream) if self._stream is not None else nullcontext():
            if size > BATCH_BYTES or not _gathers(self._device):
                for index, on_host in entries:
                    self._in_pieces([tensor[index] for tensor in tensors], on_host)
            else:
                for batch in in_batches(entries, size):
                    self._together(tensors, batch)
            arrived = mark_queued_work(self._device)
        arrived()

    def _in_pieces(self, tensors: Sequence[Tensor], on_host: Tensor) -> None:
        pieces = [piece for tensor in tensors for piece in _pieces(tensor)]
        for piece, flat in zip(pieces, on_host.split([piece.numel() for piece in pieces]), strict=True):
            if self._to_device:
                piece.copy_(flat.view(piece.shape), non_blocking=True)
            else:
                flat.view(piece.shape).copy_(piece, non_blocking=True)

    def _together(self, tensors: Sequence[Tensor], entries: Sequence[tuple[int, Tensor]]) -> None:
        """An entry is scattered over the layers, so it crosses the link as one row, which a kernel fills or spreads."""
        sizes = [tensor.nbytes // len(tensor) for tensor in tensors]
        indices = upload(self._device, torch.tensor([index for index, _ in entries]))
        rows = torch.empty(len(entries), sum(sizes), dtype=torch.uint8, device=self._device)
        shaped = [
            (tensor, columns.view(tensor.dtype).unflatten(1, tensor.shape[1:]))
            for tensor, columns in zip(tensors, rows.split(sizes, 1), strict=True)
        ]
        if self._to_device:
            for row, (_, on_host) in zip(rows, entries, strict=True):
                row.copy_(on_host, non_blocking=True)
            for tensor, in_rows in shaped:
                tensor[indices] = in_rows
        else:
            for tensor, in_rows in shaped:
                in_rows.copy_(tensor[indices])
            for row, (_, on_host) in zip(rows, entries, strict=True):
                on_host.copy_(row, non_blocking=True)
