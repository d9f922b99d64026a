"""A stand-in that does a real rank's work. Its text is wrong."""

import torch
from torch import Tensor

from ..models.shards import Ranks


class LoneRank(Ranks):
    """One rank's shapes, with no peers."""

    def sum(self, x: Tensor) -> Tensor:
        return x

    def broadcast(self, x: Tensor) -> Tensor:
        return x

    def gather(self, x: Tensor) -> Tensor:
        return x if self.size == 1 else torch.cat([x] * self.size, dim=-1)
