"""What a worker's steps take on a GPU, counted from the tensors that the Triton path makes.

The counts are of what torch's allocator reserves. A tensor that is larger than every freed block needs a new one, so
it adds to the count though those others are gone. `scripts/trials/memory.py` measures each term.
"""

from typing import NamedTuple

import torch

from coppice_kernels.orders import segment_bounds
from coppice_kernels.packing import TILE

from ..models.drafter_spec import HeadSpec
from ..models.shards import Ranks, shard
from ..models.spec import StackSpec
from ..numerics import Exact
from ..pair import Pair
from .learning.learner import PASS_ROWS
from .shapes import Shapes

_FLOAT = torch.float32.itemsize  # logits, and the residual stream
_PARTS_BYTES = 48 * 2**20  # the partial sums of a packed product's programs, on the largest card
_WORKSPACE_BYTES = 2**26  # cuBLAS's, and the blocks that hold small tensors; each stream has its own
_GRAPH_BYTES_A_LAYER = 2**16  # CUDA's own record of a layer's launches in one graph; an estimate


class StepBytes(NamedTuple):
    graphs: int  # held for good by CUDA graphs
    eager: int  # the most that a step outside a graph takes: the longest prefill, with trees
    kept: int = 0  # by graphs, beyond what any one of them works in


class Needs(NamedTuple):
    states: int  # recurrent states, rings, a round's scratch, and the page table
    graphs: int
    working: int
    page_bytes: int


def _mixer_outputs(spec: StackSpec) -> int:
    """The numbers that one row has at once inside attention or Gated DeltaNet."""
    attention = spec.attention
    queries = attention.heads * attention.head_dim
    widths = [(3 + attention.gated) * queries + 2 * attention.kv_heads * attention.head_dim]
    if latent := attention.latent:
        widths.append(4 * attention.heads * (latent.kv_rank + attention.head_dim))
    if delta := spec.delta:
        widths.append(2 * delta.channels + 3 * delta.value_heads * delta.value_dim)
    return max(widths)


def _layer_bytes(spec: StackSpec, dtype: torch.dtype, rows: int) -> int:
    """The fullest moment of a layer, with the embeddings, the normed input, the output and two residual streams."""
    widths = [_mixer_outputs(spec), 3 * spec.mlp_size]  # gate, up and their product
    if experts := spec.experts:
        widths.append(experts.active * (3 * experts.size + spec.hidden_size) + 3 * experts.shared_size)
    return rows * ((max(widths) + 3 * spec.hidden_size) * dtype.itemsize + 2 * spec.hidden_size * _FLOAT)


def _widest_product(spec: StackSpec) -> int:
    return max(2 * spec.mlp_size, _mixer_outputs(spec) // 2)


def _unpacked_outputs(spec: StackSpec, ranks: Ranks) -> int:
    """Several ranks unpack the rest of a layer's matrices ahead, on a stream that keeps its own memory."""
    if ranks.size == 1:
        return _widest_product(spec)
    return 3 * spec.mlp_size + _mixer_outputs(spec) * 3 // 4


def _feature_bytes(pair: Pair, dtype: torch.dtype, rows: int) -> int:
    return rows * len(pair.taps) * pair.target.stack.hidden_size * dtype.itemsize


def _exact_attention_bytes(pair: Pair, spec: StackSpec, dtype: torch.dtype, rows: int) -> int:
    """Each head of each row has a part for every segment of the longest context."""
    parts = len(segment_bounds(pair.capacity.longest))
    return rows * spec.attention.heads * parts * (spec.attention.head_dim * dtype.itemsize + _FLOAT)


def target_step_bytes(pair: Pair, device: torch.device, dtype: torch.dtype, shapes: Shapes, ranks: Ranks) -> StepBytes:
    spec = shard(pair.target.stack, ranks.size)
    taps = ranks.rank == 0
    packed = bool(
        pair.target.quantisation or pair.numerics.quantization or pair.numerics.packs_twelve_bits(device, dtype)
    )

    def layers(rows: int) -> int:
        tapped = 2 * _feature_bytes(pair, dtype, rows)  # each tap, and then all side by side
        return _layer_bytes(spec, dtype, rows) + taps * tapped + _WORKSPACE_BYTES

    # A packed product of many rows unpacks its whole matrix. One of few rows keeps partial sums instead.
    unpacked = packed * _unpacked_outputs(spec, ranks) * spec.hidden_size * dtype.itemsize
    eager = layers(pair.capacity.step_tokens + shapes.most_rows) + unpacked

    rows = shapes.most_graph_rows
    graphs = layers(rows) + max(unpacked, packed * 2 * _PARTS_BYTES)  # twice, for a product in waves
    if isinstance(pair.numerics.arithmetic, Exact):  # every tile of rows has programs of its own
        graphs += _exact_attention_bytes(pair, spec, dtype, shapes.most_rows)
        graphs += packed * shapes.most_rows // TILE * _PARTS_BYTES
    # The logits and their adjusted copy. Gathering them takes NCCL's buffer, each rank's part, and the parts joined.
    copies = 2 if ranks.size == 1 else 2 + 3 * ranks.size
    graphs += copies * shapes.most_rows * spec.vocab_size * _FLOAT
    # Every graph keeps what it returns.
    kept = sum(batch * nodes for batch, nodes, *_ in (*shapes, *shapes.with_span())) * spec.hidden_size * dtype.itemsize
    kept += len(shapes.with_span()) * len(spec.layers) * _GRAPH_BYTES_A_LAYER
    return StepBytes(graphs, eager, kept)


def drafter_step_bytes(
    pair: Pair, dtype: torch.dtype, *, round_rows: int, absorbed_rows: list[int], added: int, embeds: bool
) -> StepBytes:
    """`absorbed_rows` are the sizes of the graphs that absorb features. Later sources have `added` to a draft's bytes.

    Our own head `embeds` its candidates, unless it has a table.
    Graphs that draft and those that absorb work in memory of their own, and are captured one kind after the other.
    """
    assert pair.drafter
    spec = pair.drafter.stack
    attention = spec.attention

    def absorbing(rows: int) -> int:
        """The features projected and normed, and every layer's keys and values."""
        kv = len(spec.layers) * 2 * attention.kv_heads * attention.head_dim
        return rows * ((2 * spec.hidden_size + kv) * dtype.itemsize + spec.hidden_size * _FLOAT) + _WORKSPACE_BYTES

    rows = pair.capacity.step_tokens + round_rows
    unpacked_projection = max(len(pair.drafter.taps), 2) * spec.hidden_size**2 * dtype.itemsize  # MTP's joins two
    eager = _feature_bytes(pair, dtype, rows) + absorbing(rows) + unpacked_projection

    absorbs = absorbing(max(absorbed_rows)) + _feature_bytes(pair, dtype, max(absorbed_rows))  # they share one input
    drafts = _layer_bytes(spec, dtype, round_rows) + _PARTS_BYTES + _WORKSPACE_BYTES
    logits = round_rows * pair.drafter.draft_vocab_size * _FLOAT
    head = pair.speculation.learned_head or pair.drafter.head
    scoring = _head_bytes(pair, head, dtype, round_rows, embeds) if head and head.kind == "parent" else 0
    drafts += max(logits, scoring) + added
    return StepBytes(max(absorbs, drafts), eager, kept=min(absorbs, drafts))


def _head_bytes(pair: Pair, head: HeadSpec, dtype: torch.dtype, rows: int, embeds: bool = True) -> int:
    """For each candidate: its query, its row of the cheap head in three types, and perhaps its embedding twice."""
    return rows * head.candidates * pair.target.stack.hidden_size * ((2 + 2 * embeds) * dtype.itemsize + _FLOAT + 1)


def learner_bytes(pair: Pair, head: torch.nn.Module, dtype: torch.dtype) -> tuple[int, int]:
    """What learning keeps (weights, their average, gradients and momentum), and the most that one of its steps adds."""
    assert pair.speculation.learned_head
    weights = sum(parameter.numel() for parameter in head.parameters()) * _FLOAT
    return 4 * weights + _WORKSPACE_BYTES, 2 * weights + _head_bytes(
        pair, pair.speculation.learned_head, dtype, PASS_ROWS
    )
