"""The worker for a model that has no drafter: all of its drafts are copies from the request's own text."""

import torch
from torch import Tensor, nn

from coppice_kernels.layouts import Choices

from ...models.vocabulary import Vocabulary
from ...pair import Pair
from ..needs import StepBytes
from .base import LEAF, DrafterWorker

_HOPELESS = -30.0  # as a log-probability; every copied token is likelier
_GRAPH_BYTES = 2**24  # a few of the allocator's blocks, since its tensors are a handful of integers for each node


class CopyWorker(DrafterWorker):
    """It has no weights, and its features no hidden states. All it keeps is each sequence's tokens."""

    def __init__(self, pair: Pair, device: torch.device) -> None:
        super().__init__(pair, device, None)
        self.model = nn.Module()

    def _take_vocabulary(self, shared: Vocabulary | None) -> None:
        """It looks up no token."""

    def step_bytes(self) -> StepBytes:
        return StepBytes(graphs=_GRAPH_BYTES, eager=0)

    def _extend(self, places: Tensor, tapped: Tensor) -> None:
        """It has no context."""

    def _choices(self, slots: Tensor, nodes: int) -> Choices:
        """A chain of token 0, which fills the tree when there is nothing to copy."""
        below = torch.arange(1, nodes, dtype=torch.int32, device=self.device).repeat(len(slots), 1)[..., None]
        below[:, -1].fill_(LEAF)
        return Choices(torch.full_like(below, _HOPELESS, dtype=torch.float32), torch.zeros_like(below), below)
