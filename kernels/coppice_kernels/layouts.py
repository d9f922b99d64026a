"""The tensor layouts that operations share.

B is the number of sequences, N the nodes of each tree, R = B * N the rows, and P the longest path.

kv      [2, kv_heads, locations, head_dim]   keys, then values; position p lies at page * PAGE_SIZE + p % PAGE_SIZE
pages   [slots, max_pages]                   each slot's page ids
cursor  [slots, 3]                           length, anchor, tokens left
tree    [B, 3, N]                            token, parent, depth; parents precede children and the root is its own
spans   [S, 4]                               slot, first position, first row, rows
"""

from typing import NamedTuple

from torch import Tensor

PAGE_SIZE = 64


class TreeRows(NamedTuple):
    """A batch of trees laid out as rows."""

    tokens: Tensor  # [R]
    positions: Tensor  # [R]
    slots: Tensor  # [R]
    mask: Tensor  # [B, N, N] int8; 1 where the column is the row's node or an ancestor of it
    history: Tensor  # [R, conv_width - 1] rows of the nearest ancestors, oldest first; -k is k back in the slot's tail


class Accepted(NamedTuple):
    """The path that each sequence keeps."""

    report: Tensor  # [B, 1 + 2P] the count, the emitted tokens, then the path's nodes
    path: Tensor  # [B, P] rows; the last one repeats past the count
    places: Tensor  # [2, B * P] positions, then cache locations (-1 past the count)
    heads: Tensor  # [B, 3] slot, new length, new anchor


class DeltaGates(NamedTuple):
    """What a Gated DeltaNet layer makes its decay and write strength from."""

    a: Tensor  # [R, value_heads]
    b: Tensor  # [R, value_heads], with the row stride of `a`
    a_log: Tensor  # [value_heads] float32
    dt_bias: Tensor  # [value_heads] float32


class DeltaStash(NamedTuple):
    """What verifying leaves for the commit. The commit takes all layers at once, on a leading axis."""

    keys: Tensor  # [rows, key_heads, key_dim]
    updates: Tensor  # [rows, value_heads, value_dim] float32
    decays: Tensor  # [rows, value_heads] float32; log-decay summed from the root
