"""Qwen3.5's own drafter: one layer that takes a hidden state and the token after it, and predicts the next."""

import torch
from torch import Tensor, nn

from coppice_kernels import Ops

from ..weights.sources import Part, Weights
from .decoder import Stack
from .layers import Norm
from .linear import Linear
from .shards import Ranks
from .spec import StackSpec


class Mtp(nn.Module):
    def __init__(self, weights: Weights, spec: StackSpec) -> None:
        super().__init__()
        hidden = spec.hidden_size
        self.fc = Linear.read(weights, Part("mtp.fc", (hidden, 2 * hidden), delicate=True))
        self.token_norm, self.state_norm = (
            Norm(weights, f"mtp.pre_fc_norm_{x}", hidden, spec.eps, spec.norm_offset) for x in ("embedding", "hidden")
        )
        self.stack = Stack(weights, "mtp.", spec, Ranks())
        weights.refuse_unread(within="mtp.")

    def join(self, ops: Ops, embedded: Tensor, states: Tensor) -> Tensor:
        """The layer's input."""
        halves = self.token_norm(ops, embedded, None)[0], self.state_norm(ops, states.contiguous(), None)[0]
        return self.fc(ops, torch.cat(halves, dim=1))
