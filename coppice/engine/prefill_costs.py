"""What prefills were timed to take: whether short prompts should share a step, and how long a chunk may be."""

import math
from collections.abc import Iterable, Mapping
from itertools import accumulate
from typing import NamedTuple

_LONGEST_STALL = 0.4  # seconds that streams should wait for one chunk of another's prompt


class PrefillCosts(NamedTuple):
    """Only a lone span has a CUDA graph. Several are launched kernel by kernel, slowly even when short."""

    alone: Mapping[int, float]  # seconds for a lone span of up to so many tokens, rising
    together: float  # the least that a step of several takes

    def sooner_apart(self, lengths: Iterable[int]) -> bool:
        """Whether spans of these lengths end sooner with a step each. It reads no more of them than it must."""
        return all(seconds < self.together for seconds in accumulate(map(self._seconds_alone, lengths)))

    def brief_chunk(self, most: int) -> int:
        """The tokens of a step that others are waiting for. It is no shorter than the longest span that was timed."""
        if not self.alone:
            return most
        timed = max(self.alone)
        multiple = max(int(_LONGEST_STALL / self.alone[timed]), 1)
        return min(timed * multiple, most)

    def _seconds_alone(self, tokens: int) -> float:
        return next((seconds for rows, seconds in self.alone.items() if rows >= tokens), math.inf)
