"""A product with an unpacked matrix."""

import torch
import torch.nn.functional as F
from torch import Tensor


def dense_product(x: Tensor, weight: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """x [R, K] times the transposed `weight` [N, K], in the `dtype` if one is given."""
    return F.linear(x, weight).to(dtype or x.dtype)
