"""Choosing each round's tree size from measured costs, load and recent acceptance."""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from itertools import accumulate

from ..workers.shapes import Shapes

_MEMORY = 96  # sequence-rounds that an estimate spans
_PRIOR_WEIGHT = 0.75  # light, so that a useless drafter is dropped within ten rounds
_PRIOR_FIRST_GAIN = 1.2
_PRIOR_GAIN = 0.35
_TRIAL_SHARE = 0.01  # of the time, spent on trying the next size up or down
_LEAST_ROUNDS_BETWEEN_TRIALS = 6
_EXTRA_RATE = 0.3
_OWN_RATE = 0.4
_LARGEST_SURPRISE = 0.25  # a stall of the host says little about the next round


class TreeSizer:
    """Picks the size with the most tokens per second.

    A leading part of a tree is the best tree of its size, so one round shows what every smaller size would have
    accepted. Neighbouring sizes are tried now and then, within a fixed share of the time, which keeps both their
    acceptance and their cost current.
    """

    def __init__(self, shapes: Shapes, seconds: Mapping[tuple[int, int], float]) -> None:
        self._shapes = shapes
        self._seconds = dict(seconds)
        self._sizes = list(shapes.choices)
        self._at_start = seconds
        self._extra = 0.0  # what all rounds now take beyond `_seconds`: long contexts, a busy host
        self._last_shape = (0, 0)
        # Tokens that each size adds to the one below it. The smallest always yields its one token.
        self._gains = [1.0, _PRIOR_FIRST_GAIN, *[_PRIOR_GAIN] * len(self._sizes)][: len(self._sizes)]
        self._weights = [_PRIOR_WEIGHT] * len(self._sizes)
        self._credit = 0.0  # seconds saved up for the next trial
        self._direction = 1  # whether that trial is of the next size up or down

    def choose(self, sequences: int) -> int:
        sizes = [nodes for nodes in self._sizes if self._shapes.batches[nodes][-1] >= sequences]
        if len(sizes) < 2:
            return self._sizes[0]
        costs = [self._cost((self._shapes.padded(sequences, nodes), nodes)) for nodes in sizes]
        tokens = list(accumulate(self._gains))
        best = max(range(len(sizes)), key=lambda i: tokens[i] / costs[i])
        trial = best + self._direction
        if not 0 <= trial < len(sizes):
            trial = best - self._direction
        self._credit += _TRIAL_SHARE * costs[best]
        loss = costs[trial] - costs[best] * tokens[trial] / tokens[best]  # the seconds that the trial would waste
        # Even a trial that wastes nothing has a price, because only repeats of one size show `_extra`.
        least_price = _LEAST_ROUNDS_BETWEEN_TRIALS * _TRIAL_SHARE * costs[best]
        if self._credit < max(loss, least_price):
            return sizes[best]
        self._credit = 0.0
        self._direction = -self._direction
        return sizes[trial]

    def seconds(self, batch: int, nodes: int) -> float:
        """What such a round takes now, or 0 if rounds were not timed."""
        return self._cost((batch, nodes)) if self._seconds else 0.0

    def _cost(self, shape: tuple[int, int]) -> float:
        return max(self._seconds[shape] + self._extra, self._at_start[shape] / 4)

    def observe_time(self, batch: int, nodes: int, seconds: float) -> None:
        """Repeats of a shape show what all rounds cost extra; a change of size shows that size's own cost."""
        shape = (batch, nodes)
        last = self._last_shape
        self._last_shape = shape
        if shape in self._seconds:
            most = _LARGEST_SURPRISE * self._cost(shape)
            error = min(max(seconds - self._cost(shape), -most), most)
            if shape == last:
                self._extra += _EXTRA_RATE * error
            elif batch == last[0]:
                self._seconds[shape] += _OWN_RATE * error

    def observe(self, nodes: int, paths: Sequence[Sequence[int]]) -> None:
        """Take the accepted nodes of each sequence in a round of this size."""
        if len(self._sizes) < 2 or not paths:
            return
        counts = [0] * len(self._sizes)  # for each size, the accepted nodes that the size below it lacks
        for path in paths:
            for node in path:
                counts[bisect_right(self._sizes, node)] += 1
        for i in range(1, self._sizes.index(nodes) + 1):
            weight = self._weights[i] + len(paths)
            self._gains[i] = (self._gains[i] * self._weights[i] + counts[i]) / weight
            self._weights[i] = min(weight, _MEMORY)
