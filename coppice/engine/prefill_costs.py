"""What steps with spans were timed to take, and the choices that follow: how long a span is, and how it is launched."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import accumulate

import numpy as np

from ..workers.shapes import LAUNCH_BOUND_ROWS, Shapes

LEAST_SPAN = 128  # tokens; a prompt that is held back for the streams' sake still gets this many a step
STREAM_SHARE = 0.2  # of their speed alone, which streams keep while their trees ride with a prompt
_LONGEST_STALL = 0.4  # seconds that streams should wait for a step that they are not in


@dataclass(frozen=True)
class PrefillCosts:
    """Only a lone span has CUDA graphs. Several are launched kernel by kernel, slowly even when short.

    Nothing is timed on CPU. Spans there are as long as the settings allow, and share steps.
    """

    shapes: Shapes
    alone: Mapping[int, float] = field(default_factory=dict)  # seconds for a graph of so many rows, by rising rows
    launching: float = 0.0  # the least that a step with no graph takes
    attending: float = 0.0  # seconds for one token to attend to one earlier token

    def sooner_apart(self, lengths: Iterable[int]) -> bool:
        """Whether spans of these lengths end sooner with a step each. It reads no more of them than it must."""
        each = (self._seconds(self.shapes.padded_span(length) or length) for length in lengths)
        return bool(self.alone) and all(seconds < self.launching for seconds in accumulate(each))

    def sooner_unpadded(self, rows: int) -> bool:
        """Whether the device is so slow that launching keeps well ahead of it, so that a graph only adds padding."""
        if not self.alone or rows <= LAUNCH_BOUND_ROWS or rows in self.shapes.prefills:
            return False
        return self._seconds(rows) > 2 * self.launching

    def span_between_rounds(self, most: int, start: int) -> int:
        """The tokens from `start` on, up to `most`, for a step that streams must wait for."""
        return self._best_span(self.shapes.prefills, most, start, 0, _LONGEST_STALL)

    def span_beside_trees(self, most: int, start: int, tree_rows: int, round_seconds: float) -> int:
        """Likewise, for a step that they ride in. `round_seconds` is what those trees would take alone."""
        if not self.alone:
            return most
        unshared = max(round_seconds - self._seconds(tree_rows), 0)  # drafting, their attention, and their draw
        return self._best_span(self.shapes.mixed, most, start, tree_rows, round_seconds / STREAM_SHARE - unshared)

    def _best_span(self, graphs: tuple[int, ...], most: int, start: int, tree_rows: int, allowed: float) -> int:
        """Of those that fill a graph or several times the largest, the fastest one that takes no more than allowed."""
        if not self.alone or not graphs:
            return most
        sizes = (*graphs, *range(2 * graphs[-1], most + tree_rows + graphs[-1], graphs[-1]))
        lengths = [min(rows - tree_rows, most) for rows in sizes if rows - tree_rows >= LEAST_SPAN] or [most]

        def seconds(length: int) -> float:
            return self._seconds(tree_rows + length) + self.attending * length * (start + length / 2)

        fitting = (length for length in reversed(lengths) if seconds(length) <= allowed)
        # A prompt's attention takes the same time however it is split.
        return max(fitting, key=lambda length: length / self._seconds(tree_rows + length), default=lengths[0])

    def _seconds(self, rows: int) -> float:
        """With no context."""
        largest = max(self.alone)
        return float(np.interp(rows, list(self.alone), list(self.alone.values()))) * max(rows / largest, 1)
