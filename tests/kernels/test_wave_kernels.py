"""The kernels of a wave against their twins."""

import pytest
import torch

from coppice_kernels import fused
from coppice_kernels.layouts import TREE, Choices
from tests.checkpoints import DEVICE
from tests.kernels.twins import GPU, check, each_dtype, randn, random_trees


def candidates_of(batch, depths, count, vocabulary):
    return torch.rand(batch, depths, vocabulary, device=DEVICE).topk(count).indices.int()


def blank_choices(*shape):
    return Choices(randn(*shape), *torch.zeros(2, *shape, dtype=torch.int32, device=DEVICE))


@each_dtype
@pytest.mark.parametrize(("nodes", "in_int8"), [(5, False), (70, True)])
def test_candidates_are_scored_at_each_nodes_depth(dtype, nodes, in_int8):
    width, count = (5120, 512) if GPU else (80, 40)
    depths = random_trees(2, nodes, deepest=2)[:, TREE.DEPTH].contiguous()
    rows = torch.randint(-127, 128, (600, width), device=DEVICE).char() if in_int8 else randn(600, width, dtype=dtype)
    block = randn(2, 5, width, dtype=dtype)[:, 1:]
    corrections, scales = randn(2, nodes, width, dtype=dtype), randn(600) if in_int8 else None
    check("score_candidates", corrections, block, depths, candidates_of(2, 4, count, 600), rows, scales)


@pytest.mark.parametrize(("nodes", "count", "children"), [(3, 5, 1), (36, 7, 6), (128, 512, 32)][: 3 if GPU else 2])
def test_children_are_listed_with_their_states(nodes, count, children):
    tree = random_trees(1, nodes, deepest=4)
    for node in range(1, nodes):  # siblings differ
        siblings = (tree[0, TREE.PARENT, 1:node] == tree[0, TREE.PARENT, node]).sum()
        tree[0, TREE.TOKEN, node] = siblings
    choices = blank_choices(1, nodes + 4, children)
    candidates = candidates_of(1, 4, count, count)
    is_first_child = candidates[0, tree[:, TREE.DEPTH].clamp(max=3)] == 0
    check("list_children", choices, 3 * randn(1, nodes, count) + 20 * is_first_child, candidates, tree)
    assert choices.below[0, 0, 0] == 1


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's, about NaN
def test_a_head_that_scores_nan_lists_different_children():
    choices = blank_choices(1, 6, 5)
    logits = torch.tensor([[[torch.nan] * 6, [torch.inf, 0, torch.nan, -torch.inf, 1, 2]]], device=DEVICE)
    fused.list_children(choices, logits, candidates_of(1, 4, 6, 99), random_trees(1, 2))
    assert [len(set(row)) for row in choices.ids[0, :2].tolist()] == [5, 5] and choices.scores.isfinite().all()
