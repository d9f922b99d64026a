"""Scoring the children of a whole tree's nodes at once, for a head that sees each node's ancestors."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..layouts import Choices
from .fields import TREE_DEPTH, TREE_FIELDS, TREE_PARENT, TREE_TOKEN
from .hardware import precision, tile

_NODES = 64
_CANDIDATES = 32
_COLUMNS = 128


@triton.jit(do_not_specialize=["nodes", "block_stride"])
def _score_candidates(
    corrections_ptr: tl.tensor,
    block_ptr: tl.tensor,
    depths_ptr: tl.tensor,
    candidates_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    logits_ptr: tl.tensor,
    nodes: tl.tensor,
    block_stride: tl.tensor,
    D: tl.constexpr,
    C: tl.constexpr,
    H: tl.constexpr,
    BN: tl.constexpr,
    BC: tl.constexpr,
    BK: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """A program has some candidates of one depth, so their rows are read once for all of that depth's nodes."""
    b = (tl.program_id(1) // D).to(tl.int64)
    depth = tl.program_id(1) % D
    node = tl.program_id(2) * BN + tl.arange(0, BN)
    row = b * nodes + node
    mine = tl.load(depths_ptr + row, node < nodes, -1) == depth
    if tl.max(mine.to(tl.int32)) == 0:
        return
    candidate = tl.program_id(0) * BC + tl.arange(0, BC)
    ids = tl.load(candidates_ptr + (b * D + depth) * C + candidate, candidate < C, 0).to(tl.int64)
    block_ptr += (b * block_stride + depth) * H
    total = tl.zeros((BN, BC), tl.float32)
    for first in range(0, H, BK):
        column = first + tl.arange(0, BK)
        inside = column < H
        x = tl.load(corrections_ptr + row[:, None] * H + column[None, :], mine[:, None] & inside[None, :], 0)
        x += tl.load(block_ptr + column, inside, 0)[None, :]
        rows = tl.load(rows_ptr + ids[:, None] * H + column[None, :], inside[None, :], 0)
        total = tl.dot(x, tl.trans(rows.to(x.dtype)), total, input_precision=PRECISION)
    if scales_ptr is not None:
        total *= tl.load(scales_ptr + ids)[None, :]
    tl.store(logits_ptr + row[:, None] * C + candidate[None, :], total, mine[:, None] & (candidate < C)[None, :])


def score_candidates(
    corrections: Tensor, block: Tensor, depths: Tensor, candidates: Tensor, rows: Tensor, scales: Tensor | None
) -> Tensor:
    batch, nodes, width = corrections.shape
    _, deepest, count = candidates.shape
    logits = corrections.new_empty(batch, nodes, count, dtype=torch.float32)
    _score_candidates[(triton.cdiv(count, _CANDIDATES), batch * deepest, triton.cdiv(nodes, _NODES))](
        corrections,
        block,
        depths,
        candidates,
        rows,
        scales,
        logits,
        nodes,
        block.stride(0) // width,  # in rows, since a block is a view that leaves out its anchor's
        deepest,
        count,
        width,
        _NODES,
        _CANDIDATES,
        2 * _COLUMNS // corrections.itemsize,
        precision(corrections.dtype),
    )
    return logits


@triton.jit(do_not_specialize=["nodes", "children"])
def _list_children(
    scores_ptr: tl.tensor,
    ids_ptr: tl.tensor,
    below_ptr: tl.tensor,
    logits_ptr: tl.tensor,
    candidates_ptr: tl.tensor,
    tree_ptr: tl.tensor,
    nodes: tl.tensor,
    children: tl.tensor,
    D: tl.constexpr,
    C: tl.constexpr,
    BC: tl.constexpr,
    K: tl.constexpr,
) -> None:
    """Whatever a broken head scores, NaN included, a node's children are different candidates."""
    b = tl.program_id(1).to(tl.int64)
    node = tl.program_id(0)
    tree_ptr += b * TREE_FIELDS * nodes
    depth = tl.minimum(tl.load(tree_ptr + TREE_DEPTH * nodes + node), D - 1)
    column = tl.arange(0, BC)
    x = tl.load(logits_ptr + (b * nodes + node) * C + column, column < C, 0)
    x = tl.where(column < C, tl.where(tl.abs(x) < 1e30, x, -1e30), -float("inf"))
    x -= tl.max(x)
    normaliser = tl.log(tl.sum(tl.exp(x)))

    rank = tl.arange(0, K)
    scores = tl.zeros((K,), tl.float32)
    columns = tl.zeros((K,), tl.int32)
    for place in range(children):
        best, found = tl.max(x, 0, return_indices=True)
        scores = tl.where(rank == place, best - normaliser, scores)
        columns = tl.where(rank == place, found, columns)
        x = tl.where(column == found, -float("inf"), x)
    ids = tl.load(candidates_ptr + (b * D + depth) * C + columns)

    own_node = tl.zeros((K,), tl.int32)
    for first in range(1, nodes, 32):
        other = first + tl.arange(0, 32)
        is_child = tl.load(tree_ptr + TREE_PARENT * nodes + other, other < nodes, -1) == node
        tokens = tl.load(tree_ptr + TREE_TOKEN * nodes + other, is_child, -1)
        own_node = tl.maximum(own_node, tl.max(tl.where(ids[:, None] == tokens[None, :], other[None, :], 0), 1))
    below = tl.where(depth + 1 < D, tl.where(own_node > 0, own_node, nodes + depth + 1), -1)
    at = (b * (nodes + D) + node) * children + rank
    tl.store(scores_ptr + at, scores, rank < children)
    tl.store(ids_ptr + at, ids, rank < children)
    tl.store(below_ptr + at, below, rank < children)


def list_children(choices: Choices, logits: Tensor, candidates: Tensor, tree: Tensor) -> None:
    batch, nodes, count = logits.shape
    children = choices.scores.shape[2]
    _list_children[(nodes, batch)](
        *choices,
        logits,
        candidates,
        tree,
        nodes,
        children,
        candidates.shape[1],
        count,
        tile(count, 2**16),
        tile(children, 1024),
        num_warps=1,
    )
