"""Choosing each round's tree size from measured costs, load and recent acceptance."""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from itertools import accumulate

from .shapes import Shapes

_MEMORY = 96  # sequence-rounds that an estimate spans
_PRIOR_WEIGHT = 2
_PRIOR_FIRST_GAIN, _PRIOR_GAIN = 1.2, 0.35
_TRIAL_SHARE = 0.015  # of the time, spent on trying the next size up


class TreeSizer:
    """Picks the size with the most tokens per second.

    A leading part of a tree is the best tree of its size, so one round shows what every smaller size would have
    accepted. Larger sizes are tried now and then, within a fixed share of the time.
    """

    def __init__(self, shapes: Shapes, seconds: Mapping[tuple[int, int], float]) -> None:
        self._shapes, self._seconds, self._sizes = shapes, seconds, list(shapes.batches)
        # Tokens that each size adds to the one below it. The smallest always yields its one token.
        self._gains = [1.0, _PRIOR_FIRST_GAIN, *[_PRIOR_GAIN] * len(self._sizes)][: len(self._sizes)]
        self._weights = [_PRIOR_WEIGHT] * len(self._sizes)
        self._credit = 0.0

    def choose(self, sequences: int) -> int:
        sizes = [nodes for nodes in self._sizes if self._shapes.batches[nodes][-1] >= sequences]
        if len(sizes) < 2:
            return self._sizes[0]
        costs = [self._seconds[self._shapes.padded(sequences, nodes), nodes] for nodes in sizes]
        tokens = list(accumulate(self._gains))
        best = max(range(len(sizes)), key=lambda i: tokens[i] / costs[i])
        if best + 1 < len(sizes):
            self._credit += _TRIAL_SHARE * costs[best]
            loss = costs[best + 1] - costs[best] * tokens[best + 1] / tokens[best]
            if self._credit >= loss:
                self._credit = 0.0
                return sizes[best + 1]
        return sizes[best]

    def observe(self, nodes: int, paths: Sequence[Sequence[int]]) -> None:
        """Take the accepted nodes of each sequence in a round of this size."""
        if len(self._sizes) < 2 or not paths:
            return
        counts = [0] * len(self._sizes)
        for path in paths:
            for node in path:
                counts[bisect_right(self._sizes, node)] += 1
        for i in range(1, self._sizes.index(nodes) + 1):
            weight = self._weights[i] + len(paths)
            self._gains[i] = (self._gains[i] * self._weights[i] + counts[i]) / weight
            self._weights[i] = min(weight, _MEMORY)
