"""A stand-in for the second of two ranks, for a machine with one GPU.

It is a mirror in pinned host memory: what this rank sends comes back as its peer's. So every byte crosses PCIe twice,
as between two cards with no peer-to-peer, and no faster than PCIe 4 would carry it. But the two never drift apart, and
no second card or chipset is in the way. The text is wrong.
"""

import math
import time
from dataclasses import replace

import torch
from torch import Tensor

from coppice_kernels.channel import INBOX_BYTES

from ..link.copy_engines import CopyEngines
from ..link.direct import SHARED_BYTES, DirectRanks
from .forced import WithEveryToken

PCIE4_BYTES_PER_SECOND = 25e9  # what 16 lanes carry each way, of their 31.5e9
_KERNELS_SHARE = 0.85
_SECONDS = 60
_PROBE_BYTES = 2**26
_PROBES = 64


def _copy_rate(device: torch.device) -> float:
    """That of the fastest copy. One that was disturbed would make a fast link pass for a slow one, and go unslowed."""
    host = torch.empty(_PROBE_BYTES, dtype=torch.uint8, pin_memory=True)
    there = host.to(device)
    seconds = []
    for _ in range(_PROBES):
        began = time.perf_counter()
        there.copy_(host)
        seconds.append(time.perf_counter() - began)
    return _PROBE_BYTES / min(seconds)


class _SlowedCopyEngines(CopyEngines):
    """They repeat part of each copy."""

    def __init__(self, mirror: Tensor, device: torch.device, times: float) -> None:
        super().__init__(mirror, mirror, device)
        self._times = times

    def copy(self, stream: int, target: int, source: int, size: int) -> None:
        for done in range(0, int(size * self._times), size):
            super().copy(stream, target, source, min(int(size * self._times) - done, size))


class _Mirrored(DirectRanks, WithEveryToken):
    pass


def beside_a_stand_in(device: torch.device) -> DirectRanks:
    """On a faster link every byte is sent more than once. Kernels get a little less of a link than copy engines do."""
    times = max(_copy_rate(device) / PCIE4_BYTES_PER_SECOND, 1)
    mirror = torch.zeros(SHARED_BYTES, dtype=torch.uint8, pin_memory=True)
    ranks = _Mirrored.over(mirror, mirror, 0, device, _SECONDS)
    words = ranks.channel.incoming.words.repeat(math.ceil(_KERNELS_SHARE * times), 1).pin_memory()
    inbox = ranks.channel.incoming._replace(words=words)
    return replace(
        ranks,
        channel=ranks.channel._replace(incoming=inbox, outgoing=inbox),
        copy_engines=_SlowedCopyEngines(mirror[INBOX_BYTES:], device, times),
    )
