"""A target that accepts a path of a set length, since a random drafter's never are. Its text is wrong."""

import torch
from torch import Tensor

from coppice_kernels.layouts import Accepted, TreeRows

from ..pair import Pair
from ..workers.target import TargetWorker


class ForcedTarget(TargetWorker):
    """Does all the work of a real round, and a little more."""

    def __init__(self, pair: Pair, device: torch.device, accept: int) -> None:
        super().__init__(pair, device)
        self._accept, self._nodes = accept, 1
        node = torch.arange(max(self.shapes.batches), dtype=torch.int32, device=device)
        on_path = node < accept
        self._links = torch.stack([(node - 1).clamp(min=0) * on_path, torch.where(on_path, node, 1)])

    def verify(self, slots: Tensor, tree: Tensor) -> tuple[Accepted, Tensor | None]:
        self._nodes = tree.shape[2]
        tree[:, 1:] = self._links[:, : self._nodes]
        return super().verify(slots, tree)

    def draw_nodes(self, hidden: Tensor, rows: TreeRows) -> Tensor:
        drawn, length = super().draw_nodes(hidden, rows), min(self._accept, self._nodes)
        drawn.view(-1, self._nodes)[:, : length - 1] = rows.tokens.view(-1, self._nodes)[:, 1:length]
        return drawn
