"""Scoring the children of a whole tree's nodes at once, for a head that sees each node's ancestors."""

import torch
from torch import Tensor

from ..layouts import TREE, Choices


def score_candidates(
    corrections: Tensor, block: Tensor, depths: Tensor, candidates: Tensor, rows: Tensor, scales: Tensor | None
) -> Tensor:
    """Float32 logits [B, N, C]: each node's, for the `candidates` [B, D, C] at its place in `depths` [B, N].

    A node's state is its row of `corrections` [B, N, H] plus that place's row of `block` [B, D, H]. It is multiplied
    by the candidates' `rows` [V, H], and by their `scales` [V] if there are any.
    """
    logits = corrections.new_empty(*depths.shape, candidates.shape[2], dtype=torch.float32)
    for b, own_depths in enumerate(depths):
        for depth in own_depths.unique().tolist():
            nodes = own_depths == depth
            ids = candidates[b, depth]
            products = (corrections[b, nodes] + block[b, depth]).float() @ rows.index_select(0, ids).float().T
            logits[b, nodes] = products if scales is None else products * scales[ids]
    return logits


def list_children(choices: Choices, logits: Tensor, candidates: Tensor, tree: Tensor) -> None:
    """Make the first N states of `choices` [B, N + D, K] those of the tree's N nodes, from `score_candidates`' logits.

    A child that is in the tree is in its own node's state. Another is in state N + its depth, or at depth D a leaf.
    """
    batch, nodes, _ = logits.shape
    deepest = candidates.shape[1]
    own = torch.arange(nodes, device=tree.device)
    depths = tree[:, TREE.DEPTH].clamp(max=deepest - 1)
    scores, columns = logits.log_softmax(2).topk(choices.scores.shape[2])
    ids = candidates[torch.arange(batch, device=tree.device)[:, None, None], depths[..., None], columns]
    is_child = (tree[:, None, TREE.PARENT] == own[:, None]) & (own > 0)
    in_tree, node = (is_child[:, :, None] & (tree[:, None, None, TREE.TOKEN] == ids[..., None])).max(3)
    child_depths = depths[..., None] + 1
    choices.scores[:, :nodes] = scores
    choices.ids[:, :nodes] = ids
    choices.below[:, :nodes] = torch.where(child_depths < deepest, node.where(in_tree, nodes + child_depths), -1)
