"""The sizes that a round or a short prefill may have. On a GPU each one is a CUDA graph."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from ..models.cache import Cache
from ..pair import Pair

_SHORT_PREFILLS = (32, 64, 128, 192, 256, 384, 512)
_ROUND_BYTES = 2**30
_MOST_ROWS = 2048
_BATCHES = sorted({1, *(base << shift for base in (2, 3) for shift in range(12))})  # 1, 2, 3, 4, 6, 8, 12, ...
_MOST_AUTO_ROWS_ON_CPU = 32  # a CPU is bound by arithmetic well before this


@dataclass(frozen=True)
class Shapes:
    batches: dict[int, tuple[int, ...]]  # the batch sizes for each tree size; both rise
    choices: tuple[int, ...]  # the tree sizes that the engine picks from; a request can always ask for 1
    prefills: tuple[int, ...]  # a lone span is padded to one of these, since launching costs more than its work

    def __iter__(self) -> Iterator[tuple[int, int]]:
        """Every (batch, nodes), the most rows first."""
        pairs = [(batch, nodes) for nodes, batches in self.batches.items() for batch in batches]
        return iter(sorted(pairs, key=lambda pair: -pair[0] * pair[1]))

    @property
    def most_rows(self) -> int:
        return max(batch * nodes for batch, nodes in self)

    def padded(self, sequences: int, nodes: int) -> int:
        """The smallest batch that holds the sequences, or the largest there is."""
        return next((batch for batch in self.batches[nodes] if batch >= sequences), self.batches[nodes][-1])

    def padded_prefill(self, tokens: int) -> int | None:
        """The rows of the smallest graph that holds a lone span, if there is one."""
        return next((rows for rows in self.prefills if rows >= tokens), None)


def round_row_bytes(pair: Pair) -> int:
    """The scratch and logits that one row of a round takes."""
    return Cache.size(pair.target.stack, torch.bfloat16, rows=1) + 4 * pair.target.stack.vocab_size


def _most_rows(pair: Pair) -> int:
    """The largest power of two whose rows fit in a round's share of memory."""
    fitting = _ROUND_BYTES // round_row_bytes(pair)
    return min(2 ** fitting.bit_length() // 2, _MOST_ROWS)


def round_shapes(pair: Pair, on_gpu: bool) -> Shapes:
    sizes = pair.speculation.tree_sizes
    size_is_fixed = len(sizes) == 1
    sequences = pair.capacity.sequences
    rows = _most_rows(pair)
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
    choices = tuple(nodes for nodes in sizes if nodes in batches)
    return Shapes(batches, choices, _SHORT_PREFILLS if on_gpu else ())
