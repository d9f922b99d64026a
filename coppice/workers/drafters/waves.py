"""Growing a tree in a few waves, for a head that must see a node's ancestors to score its children.

Strictly best first, that takes a pass for each node. Here a wave builds a whole tree from the scores so far, in which
a node that has not been scored has the children that the drafter gives its depth. One pass then scores all of its
nodes. Each wave settles at least one more depth, and most settle several, since the drafter often guesses right.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from coppice_kernels import Ops
from coppice_kernels.layouts import Choices

_WAVES = 5
_LARGE_TREE = 48  # its paths are longer, so it gets one more wave
_MOST_WIDENED = 64


class Waves(NamedTuple):
    passes: int
    nodes: int  # that each scores

    @classmethod
    def for_tree(cls, nodes: int, depths: int, branches: bool) -> "Waves":
        """A small pass takes the time of reading the head, so it also scores the nodes that nearly got in."""
        count = min(_WAVES + (nodes >= _LARGE_TREE), nodes - 1, depths)
        return cls(count, max(nodes, min(2 * nodes, _MOST_WIDENED)) if branches else min(nodes, depths + 1))


def grow_in_waves(
    ops: Ops, by_depth: Choices, candidates: Tensor, score: Callable[[Tensor], Tensor], waves: Waves
) -> Choices:
    """`by_depth` has a state for each depth. `score` gives a tree's logits, as `ops.list_children` takes them."""
    below = torch.full_like(by_depth.below, -1)
    below[:, :-1] = by_depth.below[:, :-1] + waves.nodes
    tables = by_depth.scores, by_depth.ids, below
    choices = Choices(*(torch.cat([table[:, :1].expand(-1, waves.nodes, -1), table], dim=1) for table in tables))
    for _ in range(waves.passes):
        tree = ops.build_tree(*choices, waves.nodes)
        ops.list_children(choices, score(tree), candidates, tree)
    return choices
