"""A product with few outputs."""

import torch
from torch import Tensor

from .dense import dense_product


def thin_product(x: Tensor, weight: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """As `dense_product`, for a `weight` [N, K] that is stored by rows, where N is at most a few hundred."""
    return dense_product(x, weight, dtype)
