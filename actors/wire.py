"""Tensors in the object store. Ray passes numpy arrays without pickling their data; torch tensors it copies."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from coppice.messages import Features


class Packed(NamedTuple):
    dtype: str  # numpy has no bfloat16
    data: np.ndarray  # bytes


class PackedFeatures(NamedTuple):
    hidden: Packed
    places: Packed
    heads: Packed
    graphed: bool


def pack(*tensors: Tensor) -> list[Packed]:
    """Waits for the device once, however many tensors there are."""
    copies = [tensor.contiguous().to("cpu", non_blocking=True) for tensor in tensors]
    if tensors[0].is_cuda:
        torch.cuda.current_stream(tensors[0].device).synchronize()
    return [
        Packed(
            str(copy.dtype).removeprefix("torch."), copy.flatten().view(torch.uint8).numpy().reshape(*copy.shape, -1)
        )
        for copy in copies
    ]


def unpack(packed: Packed, *, pinned: bool) -> Tensor:
    """A copy, since the store's memory is read-only and is lent only for the call."""
    tensor = torch.empty(packed.data.shape, dtype=torch.uint8, pin_memory=pinned)
    np.copyto(tensor.numpy(), packed.data)
    return tensor.view(getattr(torch, packed.dtype))[..., 0]


def pack_features(features: Features) -> PackedFeatures:
    hidden, places, heads = pack(features.hidden, features.places, features.heads)
    return PackedFeatures(hidden, places, heads, features.graphed)


def unpack_features(packed: PackedFeatures, *, pinned: bool) -> Features:
    hidden, places, heads = (unpack(part, pinned=pinned) for part in (packed.hidden, packed.places, packed.heads))
    return Features(hidden, places, heads, packed.graphed)
