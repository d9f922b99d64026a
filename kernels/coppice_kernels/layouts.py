"""The tensor layouts that operations share.

B is the number of sequences, N the nodes of each tree, R = B * N the rows, and P the longest path.

kv      [2, kv_heads, locations, head_dim]   keys, then values; position p lies at page * PAGE_SIZE + p % PAGE_SIZE
pages   [slots, max_pages]                   each slot's page ids
cursor  [slots, 3]                           length, anchor, tokens left
tree    [B, 3, N]                            token, parent, depth; parents precede children and the root is its own
spans   [S, 4]                               slot, first position, first row, rows
places  [8, rows]                            position, cache location (-1 for padding), slot, the slot's new length
                                             and anchor, token; the rest keeps what follows it aligned
"""

from typing import NamedTuple

from torch import Tensor

PAGE_SIZE = 64
PLACE_FIELDS = 8
MOST_MATCHED = 16  # of a text's last tokens, when looking for an earlier copy of them
DISCOURAGED = -1e9  # a logit that wins only where a mask leaves nothing else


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
    places: Tensor  # of the B * P rows; those past the count are padding


class Adjustments(NamedTuple):
    """What each slot does to its logits. The tables cover one rank's share of the vocabulary."""

    # [slots, 6] float32: whether the tables apply; presence, frequency and repetition penalty; the first position that
    # a stop token may take; whether a mask applies
    settings: Tensor
    counts: Tensor  # [slots, V] twice a token's count in the output, plus 1 if the prompt has it
    bias: Tensor  # [slots, V] float32
    stops: Tensor  # [slots, K], padded with -1


class History(NamedTuple):
    """The text so far of B sequences."""

    tokens: Tensor  # by cache location
    pages: Tensor
    slots: Tensor  # [B]
    lengths: Tensor  # [B]
    anchors: Tensor  # [B] the token at the length


class Routes(NamedTuple):
    """Each row's k choices of expert. Choice j of row i is number i * k + j."""

    experts: Tensor  # [R, k]
    weights: Tensor  # [R, k] float32
    order: Tensor  # [R * k] the choices, sorted by expert
    bounds: Tensor  # [experts + 1] where each expert's choices start in `order`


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
