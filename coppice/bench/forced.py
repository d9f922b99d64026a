"""A stand-in that does a real rank's work. Its text is wrong."""

import torch
from torch import Tensor

from ..models.shards import Ranks


class WithEveryToken(Ranks):
    """It embeds its peers' tokens as its own. They would else be zeros, and all choose the same experts."""

    def is_mine(self, ranks: Tensor) -> Tensor:
        return ranks >= 0


class LoneRank(WithEveryToken):
    """One rank's shapes, with no peers."""

    def sum(self, x: Tensor) -> Tensor:
        return x

    def broadcast(self, x: Tensor) -> Tensor:
        return x

    def gather(self, x: Tensor) -> Tensor:
        return x if self.size == 1 else torch.cat([x] * self.size, dim=-1)
