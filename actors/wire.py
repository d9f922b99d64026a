"""Tensors between actors, as one buffer: a JSON header, then their bytes.

Every torch call here lies between two GPU launches of a round, so there are as few as can be. Ray passes bytes without
pickling them, and maps a large array without copying it.
"""

import json
from collections.abc import Callable
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from coppice.devices import download
from coppice.messages import Features

Packed = bytes | np.ndarray
_HEADER_BYTES = 256
_MOST_AS_BYTES = 2**18


def _pack(tensors: list[Tensor], flag: bool = False) -> Callable[[], Packed]:
    """Queue the copy; the function returned waits for it. Wider elements go first, so that every tensor is aligned."""
    flat = [tensor.contiguous().view(-1).view(torch.uint8) for tensor in tensors]
    pending = download(torch.cat(flat) if len(flat) > 1 else flat[0])
    layout = [flag, [(str(tensor.dtype).removeprefix("torch."), tensor.shape) for tensor in tensors]]
    header = json.dumps(layout).encode().ljust(_HEADER_BYTES)

    def wait() -> Packed:
        data = pending().numpy()
        return (
            header + data.data
            if data.size <= _MOST_AS_BYTES
            else np.concatenate([np.frombuffer(header, np.uint8), data])
        )

    return wait


def pack_tree(tree: Tensor) -> Packed:
    return _pack([tree])()


def pack_features(features: Features) -> Callable[[], Packed]:
    return _pack([features.places, features.heads, features.hidden], features.graphed)


class Inbox:
    """Host memory that a device can copy from. What it returns holds until the next message."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        self._memory = torch.empty(0, dtype=torch.uint8)
        self._views = lru_cache(maxsize=256)(self._make_views)

    def _make_views(self, header: bytes, size: int) -> tuple[np.ndarray, bool, list[Tensor]]:
        if size > len(self._memory):
            self._memory = torch.empty(size, dtype=torch.uint8, pin_memory=self._stream is not None)
            self._views.cache_clear()
        (flag, layout), tensors, rest = json.loads(header), [], self._memory
        for name, shape in layout:
            dtype = getattr(torch, name)
            used = torch.Size(shape).numel() * dtype.itemsize
            tensors.append(rest[:used].view(dtype).view(shape))
            rest = rest[used:]
        return self._memory[:size].numpy(), flag, tensors

    def _open(self, packed: Packed) -> tuple[bool, list[Tensor]]:
        buffer = np.frombuffer(packed, np.uint8)
        memory, flag, tensors = self._views(buffer[:_HEADER_BYTES].tobytes(), len(buffer) - _HEADER_BYTES)
        if self._stream is not None:
            self._stream.synchronize()  # the device may still be reading the last message
        np.copyto(memory, buffer[_HEADER_BYTES:])
        return flag, tensors

    def tree(self, packed: Packed) -> Tensor:
        return self._open(packed)[1][0]

    def features(self, packed: Packed) -> Features:
        graphed, (places, heads, hidden) = self._open(packed)
        return Features(hidden, places, heads, graphed)
