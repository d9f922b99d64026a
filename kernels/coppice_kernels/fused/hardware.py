"""What launch settings depend on. They are rules or stored winners, so nothing is tuned while a request waits."""

from functools import cache
from typing import Any, NamedTuple

import torch
import triton


class Hardware(NamedTuple):
    multiprocessors: int
    shared_bytes: int  # per block
    memory_bytes: int = 48 * 2**30

    @property
    def roomy(self) -> bool:
        """True for data-centre cards; workstation cards have about 100 KB."""
        return self.shared_bytes > 200_000

    def shared_bytes_each(self, programs: int) -> int:
        """What each may use if this many are to run at once on a multiprocessor. CUDA keeps 1 KiB for every one."""
        return (self.shared_bytes + 1024) // programs - 1024


A6000 = Hardware(multiprocessors=84, shared_bytes=101_376)
# Stands in for a GPU under Triton's interpreter and when compiling ahead of time.
assumed = Hardware(multiprocessors=8, shared_bytes=101_376)
# Stands in for the GPU that is there; see `as_sm86`.
pretended: Hardware | None = None


@cache
def _query(device: torch.device) -> Hardware:
    properties: Any = torch.cuda.get_device_properties(device)
    return Hardware(properties.multi_processor_count, properties.shared_memory_per_block_optin, properties.total_memory)


def hardware(device: torch.device) -> Hardware:
    if device.type != "cuda":
        return assumed
    return pretended or _query(device)


def precision(dtype: torch.dtype) -> str:
    """How to multiply float32 tiles. Plain TF32 would leave a float32 model with three digits."""
    return "tf32x3" if dtype == torch.float32 else "tf32"


def tile(size: int, largest: int) -> int:
    """A tile edge for `size` elements: a power of two from 16, the least that `tl.dot` takes, up to `largest`."""
    return min(max(triton.next_power_of_2(size), 16), largest)
