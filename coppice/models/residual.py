"""The residual stream of one pass through the layers."""

from collections import deque
from functools import partial

import torch
from torch import Tensor

from coppice_kernels import Ops
from coppice_kernels.packing import TILE

from .layers import Norm
from .linear import Linear
from .shards import PendingTerms, Ranks, Terms


def _joined(pieces: list[Tensor]) -> Tensor:
    return torch.cat(pieces) if pieces[1:] else pieces[0]


class Residual:
    """Each sublayer's result is summed over the ranks, and added to the stream by the next norm.

    A long step's rows go in *pieces*, so that one piece's sum travels while the others compute. The pieces take their
    turns in order, both in `add` and in `normed`.
    """

    def __init__(self, ops: Ops, ranks: Ranks, x: Tensor, most_pieces: int) -> None:
        self._ops = ops
        self._ranks = ranks
        wanted = min(ranks.pieces(len(x)), most_pieces)
        self._piece_rows = -(-len(x) // (wanted * TILE)) * TILE  # whole tiles of any product
        self._pending: deque[PendingTerms] = deque(partial(Terms, piece) for piece in self.in_pieces(x))
        self.pieces = len(self._pending)
        self._streams: deque[Tensor] = deque()

    def in_pieces(self, x: Tensor) -> tuple[Tensor, ...]:
        return x.split(self._piece_rows) if len(x) > self._piece_rows else (x,)

    def add(self, x: Tensor, last: Linear | None = None) -> None:
        """The next piece's result on this rank: x, or its product with the sublayer's `last` matrix."""
        if self.pieces > 1:
            self._pending.append(self._ranks.start_sum(last(self._ops, x) if last else x))
        else:
            self._pending.append(partial(Terms, *self._ranks.terms(self._ops, x, last)))

    def normed(self, norm: Norm) -> Tensor:
        """The next piece."""
        ours, theirs = self._pending.popleft()()
        before = self._streams.popleft() if len(self._streams) == self.pieces else None
        x, after = norm(self._ops, ours, before, theirs)
        self._streams.append(after)
        return x

    def all_normed(self, norm: Norm) -> Tensor:
        return _joined([self.normed(norm) for _ in range(self.pieces)])

    def value(self) -> Tensor:
        """In float32, as `all_normed` left it."""
        return _joined(list(self._streams))
