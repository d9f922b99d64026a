"""Products with packed matrices."""

import torch
from torch import Tensor

from ..channel import Channel
from ..packing import Packed, dequantise
from ..twelve_bits import unpack_twelve_bits
from .exchange import exchange
from .pointwise import silu_mul


def unpack(weight: Packed, dtype: torch.dtype) -> Tensor:
    """The matrix [N, K]."""
    if weight.unpacked is not None:
        return weight.unpacked.to(dtype)
    return (unpack_twelve_bits(weight) if weight.format == "bf12" else dequantise(weight)).to(dtype)


def packed_product(x: Tensor, weight: Packed, dtype: torch.dtype | None = None) -> Tensor:
    """x [R, K] times the transposed matrix. With a `dtype`, the sums are not rounded to that of x."""
    dtype = dtype or x.dtype
    return x.to(dtype) @ unpack(weight, x.dtype).to(dtype).T


def packed_silu_mul(x: Tensor, weight: Packed) -> Tensor:
    """`silu_mul` of the product."""
    return silu_mul(packed_product(x, weight))


def packed_exchange(x: Tensor, weight: Packed, channel: Channel) -> tuple[Tensor, Tensor]:
    """The product, and `exchange` of it."""
    ours = packed_product(x, weight)
    return ours, exchange(ours, channel)


def gains_from_unpacked(device: torch.device) -> bool:
    """Whether a bf12 matrix that is also kept `unpacked` is worth its memory on this device, in steps of many rows."""
    return False
