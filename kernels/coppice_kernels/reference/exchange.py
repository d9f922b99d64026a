"""Swapping a tensor with the other of two ranks."""

import time

import torch
from torch import Tensor

from ..channel import Channel, as_units, from_units

_POLL_SECONDS = 2e-5


def exchange(x: Tensor, channel: Channel, cuts: tuple[int, ...] = ()) -> Tensor:
    """Send x, of at most MESSAGE_BYTES, and return the peer's. `cuts` are those of a peer that may send in waves.

    If that takes longer than the channel allows, nothing is returned: this raises, and a kernel ends its CUDA context.
    """
    message = as_units(x)
    number = int(channel.swapped[0])
    mark = number + 1 << 32
    channel.outgoing.words[number % 2, : message.numel()] = message.flatten()
    channel.outgoing.marks[:, 0] = mark
    deadline = time.monotonic() + channel.seconds
    while channel.incoming.marks[:, 0].min() < mark:
        if time.monotonic() > deadline:
            raise RuntimeError(f"the other rank sent nothing for {channel.seconds:g} s")
        time.sleep(_POLL_SECONDS)
    channel.swapped.add_(1)
    theirs = torch.empty_like(message).flatten().copy_(channel.incoming.words[number % 2, : message.numel()])
    return from_units(theirs, x)
