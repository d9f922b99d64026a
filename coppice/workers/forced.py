"""A target for timing. It does a real round's work, and its text is wrong."""

import torch
from torch import Tensor

from coppice_kernels.layouts import TREE, TreeRows

from ..models.shards import Ranks
from ..pair import Pair
from .sampler import DrawMode
from .target import TargetWorker, Trees


class ForcedTarget(TargetWorker):
    """Accepts a path of a set length, since a random drafter's never are."""

    def __init__(self, pair: Pair, device: torch.device, ranks: Ranks | None, accept: int) -> None:
        super().__init__(pair, device, ranks)
        self._accept = accept
        node = torch.arange(max(self.shapes.batches), dtype=torch.int32, device=device)
        on_path = node < accept  # the first nodes form a chain, and all others are children of the root
        parents = torch.where(on_path, (node - 1).clamp(min=0), 0)
        depths = torch.where(on_path, node, 1)
        self._links = torch.stack([parents, depths])

    def lay_out(self, trees: Trees, depth: int) -> TreeRows:
        trees.tree[:, TREE.PARENT_AND_DEPTH] = self._links[:, : trees.tree.shape[2]]
        return super().lay_out(trees, depth)

    def draw_nodes(self, hidden: Tensor, rows: TreeRows, mode: DrawMode) -> tuple[Tensor, Tensor | None]:
        (drawn, logprobs) = super().draw_nodes(hidden, rows, mode)
        nodes = rows.mask.shape[1]
        length = min(self._accept, nodes)
        drawn.view(-1, nodes)[:, : length - 1] = rows.tokens.view(-1, nodes)[:, 1:length]
        return drawn, logprobs
