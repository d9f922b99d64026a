"""A product with few outputs."""

import torch.nn.functional as F
from torch import Tensor


def thin_product(x: Tensor, weight: Tensor) -> Tensor:
    """x [R, K] times the transposed `weight` [N, K], which is contiguous."""
    return F.linear(x, weight)
