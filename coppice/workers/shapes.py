"""The sizes that a step may have. On a GPU each one is a CUDA graph."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from ..capacity import Capacity
from ..models.cache import Cache
from ..models.spec import StackSpec
from ..numerics import Arithmetic
from ..speculation import Speculation

LAUNCH_BOUND_ROWS = 512  # up to here, launching a step's kernels one by one takes about as long as any GPU's work
_PREFILL_ROWS = (32, 64, 128, 192, 256, 384, 512, 640, 768, 896, 1024, 1280, 1536, 1792, 2048)
_MIXED_ROWS = (64, 128, 256, 384, 512, 640, 768, 1024, 1536)  # fewer, since each has a graph for each batch of trees
# Each node of a tree that rides takes the place of a prompt's token. So the trees share these rows, within these sizes.
_RIDING_ROWS = 128
_RIDING_NODES = (8, 32)
_ROUND_BYTES = 2**30
_MOST_ROWS = 2048
_BATCHES = sorted({1, *(base << shift for base in (2, 3) for shift in range(12))})  # 1, 2, 3, 4, 6, 8, 12, ...
_MOST_AUTO_ROWS_ON_CPU = 32  # a CPU is bound by arithmetic well before this


@dataclass(frozen=True)
class Shapes:
    batches: dict[int, tuple[int, ...]]  # the batch sizes for each tree size; both rise
    choices: tuple[int, ...]  # the tree sizes that the engine picks from; a request can always ask for 1
    # The graphs of steps with one span, of which a CPU has none. All rise.
    prefills: tuple[int, ...] = ()  # the rows of a span alone
    mixed: tuple[int, ...] = ()  # the rows of a span and trees together
    riding: tuple[tuple[int, int], ...] = ()  # the (batch, nodes) of those trees

    def __iter__(self) -> Iterator[tuple[int, int]]:
        """Every (batch, nodes), the most rows first."""
        pairs = [(batch, nodes) for nodes, batches in self.batches.items() for batch in batches]
        return iter(sorted(pairs, key=lambda pair: -pair[0] * pair[1]))

    @property
    def most_rows(self) -> int:
        return max(batch * nodes for batch, nodes in self)

    @property
    def most_trees(self) -> int:
        """In a round with drafts."""
        return max((batch for batch, nodes in self if nodes > 1), default=1)

    def padded(self, sequences: int, nodes: int) -> int:
        """The smallest batch that holds the sequences, or the largest there is."""
        return next((batch for batch in self.batches[nodes] if batch >= sequences), self.batches[nodes][-1])

    @property
    def most_graph_rows(self) -> int:
        return max((self.most_rows, *self.prefills, *self.mixed))

    def riding_shape(self, sequences: int) -> tuple[int, int]:
        """The smallest of `riding` that holds the sequences, or the largest there is."""
        return next((shape for shape in self.riding if shape[0] >= sequences), self.riding[-1])

    def span_rows(self, batch: int = 0, nodes: int = 0) -> list[int]:
        """The span's rows in each graph that has such trees, or none."""
        if not batch:
            return list(self.prefills)
        return [rows - batch * nodes for rows in self.mixed if rows > batch * nodes and (batch, nodes) in self.riding]

    def padded_span(self, tokens: int, batch: int = 0, nodes: int = 0) -> int | None:
        """The smallest of `span_rows` that holds the tokens, if one does."""
        return next((rows for rows in self.span_rows(batch, nodes) if rows >= tokens), None)

    def with_span(self) -> list[tuple[int, int, int]]:
        """The (batch, nodes, span's rows) of every graph that has a span, the most rows first."""
        graphs = [(*shape, rows) for shape in ((0, 0), *self.riding) for rows in self.span_rows(*shape)]
        return sorted(graphs, key=lambda graph: -graph[0] * graph[1] - graph[2])


def round_row_bytes(target: StackSpec) -> int:
    """The scratch and logits that one row of a round takes."""
    return Cache.size(target, torch.bfloat16, rows=1) + 4 * target.vocab_size


def _most_rows(target: StackSpec) -> int:
    """The largest power of two whose rows fit in a round's share of memory."""
    fitting = _ROUND_BYTES // round_row_bytes(target)
    return min(2 ** fitting.bit_length() // 2, _MOST_ROWS)


def _enough(sizes: tuple[int, ...], rows: int) -> tuple[int, ...]:
    """Up to the first that holds so many rows."""
    return sizes[: bisect_left(sizes, rows) + 1]


def _riding(rounds: Shapes, sequences: int) -> tuple[tuple[int, int], ...]:
    """One of the rounds' shapes for each power of two up to so many sequences."""
    shapes: dict[int, int] = {}
    least, most = _RIDING_NODES
    for power in range((sequences - 1).bit_length() + 1):
        count = min(2**power, sequences)
        possible = [nodes for nodes in rounds.choices if rounds.batches[nodes][-1] >= count] or [rounds.choices[0]]
        wanted = min(max(_RIDING_ROWS // count, least), most)
        nodes = max((nodes for nodes in possible if nodes <= wanted), default=possible[0])
        shapes[rounds.padded(count, nodes)] = nodes
    return tuple(shapes.items())


def round_shapes(
    target: StackSpec, speculation: Speculation, capacity: Capacity, arithmetic: Arithmetic, *, on_gpu: bool
) -> Shapes:
    sizes = speculation.tree_sizes
    size_is_fixed = len(sizes) == 1
    sequences = capacity.sequences
    rows = _most_rows(target)
    if not size_is_fixed and not on_gpu:
        rows = min(rows, _MOST_AUTO_ROWS_ON_CPU)
    batches = {}
    for nodes in sorted({1, *sizes}):
        largest = min(sequences, rows // nodes)
        if nodes == 1:
            largest = sequences  # plain decoding takes every sequence, whatever the cap on rows
        elif size_is_fixed:
            largest = max(largest, 1)  # a size that was asked for runs even if one tree passes the cap
        if largest:
            batches[nodes] = (*(batch for batch in _BATCHES if batch < largest), largest)
    rounds = Shapes(batches, choices=tuple(nodes for nodes in sizes if nodes in batches))
    if not on_gpu:
        return rounds
    longest = min(capacity.step_tokens, capacity.longest)
    shapes = replace(rounds, prefills=_enough(_PREFILL_ROWS, longest))
    if sequences == 1 or not arithmetic.mixes_steps:
        return shapes
    riding = _riding(rounds, sequences - 1)  # the span has a slot too
    tree_rows = max(batch * nodes for batch, nodes in riding)
    return replace(shapes, mixed=_enough(_MIXED_ROWS, tree_rows + longest), riding=riding)
