"""What host memory or the disk holds, and what gives way when it is full."""

import heapq
import math
from typing import NamedTuple

from .keys import Entry

HALF_LIFE_SECONDS = 600


def worth(tokens: int, used_at: float) -> float:
    """The tokens that would be prefilled again without an entry, halved for each half-life that it lies unused.

    This is the logarithm of that, offset so that it stays the same as time passes.
    """
    return math.log2(tokens) + used_at / HALF_LIFE_SECONDS


class _Rank(NamedTuple):
    """The lowest goes first. Within one prefix that is its end, since its start is of use without that."""

    worth: float
    shallowness: int
    is_page: bool
    entry: Entry


def _rank(entry: Entry, value: float) -> _Rank:
    return _Rank(value, -entry.tokens, not entry.is_snapshot, entry)


class Tier:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.used = 0
        self.sizes: dict[Entry, int] = {}  # in bytes, of all that it holds
        self._ranks: dict[Entry, _Rank] = {}
        self._heap: list[_Rank] = []  # also has outdated ranks, which are skipped

    def make_room(self, entry: Entry, value: float, size: int) -> list[Entry] | None:
        """Remove entries that are worth less than this one. If that would not be enough, remove none and give None."""
        rank = _rank(entry, value)
        lowest: list[_Rank] = []
        lacking = self.used + size - self.capacity
        while lacking > 0 and self._heap and self._heap[0] < rank:
            candidate = heapq.heappop(self._heap)
            if self._ranks.get(candidate.entry) is candidate:
                lowest.append(candidate)
                lacking -= self.sizes[candidate.entry]
        if lacking > 0:
            for candidate in lowest:
                heapq.heappush(self._heap, candidate)
            return None
        for candidate in lowest:
            self.remove(candidate.entry)
        return [candidate.entry for candidate in lowest]

    def resize(self, capacity: int) -> list[Entry]:
        """Returns the entries that had to go."""
        self.capacity = capacity
        evicted = []
        while self.used > capacity:
            lowest = heapq.heappop(self._heap)
            if self._ranks.get(lowest.entry) is lowest:
                self.remove(lowest.entry)
                evicted.append(lowest.entry)
        return evicted

    def add(self, entry: Entry, value: float, size: int) -> None:
        self.sizes[entry] = size
        self.used += size
        self.set_worth(entry, value)

    def remove(self, entry: Entry) -> None:
        self.used -= self.sizes.pop(entry)
        del self._ranks[entry]

    def raise_worth(self, entry: Entry, value: float) -> None:
        if entry in self._ranks and self._ranks[entry].worth < value:
            self.set_worth(entry, value)

    def set_worth(self, entry: Entry, value: float) -> None:
        rank = self._ranks[entry] = _rank(entry, value)
        heapq.heappush(self._heap, rank)
        if len(self._heap) > 2 * len(self._ranks):
            self._heap = list(self._ranks.values())
            heapq.heapify(self._heap)
