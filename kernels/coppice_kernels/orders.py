"""The fixed orders in which the exact operations go through a context and through a tree."""

import torch
from torch import Tensor

RECENT = 64  # the last keys of a row, which attention sums apart from the rest; no path may be longer
# Up to each position, the keys in a segment. Short ones keep a GPU busy, and long ones leave fewer parts to merge.
_SEGMENT_SIZES = {2**10: 128, 2**11: 256, 2**12: 512, 2**14: 1024, 2**16: 2048, 2**18: 4096, 2**31: 16384}


def segment_bounds(longest: int) -> list[int]:
    """From 0 to at least `longest`. A longer context only adds bounds."""
    bounds = [0]
    while bounds[-1] < longest:
        bounds.append(bounds[-1] + next(size for end, size in _SEGMENT_SIZES.items() if bounds[-1] < end))
    return bounds


class WALK:
    """walk [B, 1 + steps]: a count, and then that many steps, which take a recurrent state to every node of a tree.

    A step is a node's number, plus any of these flags. The saved state begins as the committed one.
    """

    RESTORE = 2**16  # first go back to the saved state
    SAVE = 2**17  # afterwards save the state


def plan_walk(mask: Tensor, max_depth: int) -> Tensor:
    """For the trees of `mask` [B, N, N], with fixed shapes and no host reads.

    The walk goes down the *trunk*, which is the longest path, and saves at each of its nodes. Before it goes on, it
    walks from there to every leaf whose path leaves the trunk at that node. So it holds two states, and repeats only
    the nodes that several such leaves share.
    """
    batch, nodes, _ = mask.shape
    node = torch.arange(nodes, device=mask.device)
    descends = mask != 0  # [tree, node, its ancestor or itself]
    depths = descends.sum(2) - 1
    on_trunk = descends.take_along_dim(depths.argmax(1)[:, None, None], 1)[:, 0]
    forks = (descends & on_trunk[:, None]).sum(2) - 1  # the depth at which each node's path leaves the trunk
    is_leaf = descends.sum(1) == 1

    # Each node on the trunk and each leaf ends a run of steps.
    in_run = torch.where(on_trunk[..., None], node[:, None] == node, descends & is_leaf[..., None] & ~on_trunk[:, None])
    lengths = in_run.sum(2)
    turns = (2 * forks + ~on_trunk) * nodes + node
    starts = ((turns[:, None] < turns[..., None]) * lengths[:, None]).sum(2)
    places = (depths - forks - 1).clamp(min=0)  # of each node, in any run that has it
    steps = node + WALK.RESTORE * (places == 0) + WALK.SAVE * on_trunk

    walk = torch.zeros(batch, 1 + nodes * (max_depth + 1), dtype=torch.int32, device=mask.device)
    columns = (1 + starts[..., None] + places[:, None]) * in_run  # what is in no run lands on the count
    walk.scatter_(1, columns.flatten(1), steps.int().repeat(1, nodes))
    walk[:, 0] = lengths.sum(1)
    return walk
