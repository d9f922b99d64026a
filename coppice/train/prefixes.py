"""Sequences as a tree, in which the tokens that several begin with stand once."""

from collections.abc import Iterable
from itertools import groupby, pairwise
from typing import NamedTuple

import numpy as np


def common_length(one: np.ndarray, other: np.ndarray) -> int:
    """Of the prefix that the two share."""
    shorter = min(len(one), len(other))
    differs = one[:shorter] != other[:shorter]
    return int(differs.argmax()) if differs.any() else shorter


class Branch(NamedTuple):
    """Tokens in which no sequence parts from another. The target reads them together, though sequences end there."""

    parent: int  # its number, or -1
    start: int  # the first token's position
    tokens: np.ndarray
    first_row: int

    @property
    def end_row(self) -> int:
        return self.first_row + len(self.tokens)


class PrefixTree:
    """Each token has a row. Branches and rows are numbered depth first.

    The child with most sequences comes last, so a walk needs to remember few forks at a time.
    """

    def __init__(self, sequences: Iterable[np.ndarray]) -> None:
        self.branches: list[Branch] = []
        self.rows = 0
        self._children: dict[tuple[int, int], int] = {}  # by parent and first token
        ordered = sorted((tokens.astype(np.int32, copy=False) for tokens in sequences), key=np.ndarray.tobytes)
        ordered = [one for one, after in pairwise(ordered) if common_length(one, after) < len(one)] + ordered[-1:]
        self.longest = max(map(len, ordered))
        waiting = [(-1, 0, group) for group in self._parted(ordered, 0)]
        while waiting:
            parent, start, group = waiting.pop()
            end = start + common_length(group[0][start:], group[-1][start:])
            number = len(self.branches)
            self.branches.append(Branch(parent, start, group[0][start:end], self.rows))
            self._children[parent, int(group[0][start])] = number
            self.rows += end - start
            waiting += [(number, end, child) for child in self._parted(group, end)]

    @staticmethod
    def _parted(ordered: list[np.ndarray], position: int) -> list[list[np.ndarray]]:
        """Those that go on, by their token at this position; the largest group first."""
        longer = (tokens for tokens in ordered if len(tokens) > position)
        groups = [list(group) for _, group in groupby(longer, lambda tokens: tokens[position])]
        return sorted(groups, key=len, reverse=True)

    def rows_of(self, tokens: np.ndarray) -> np.ndarray:
        """The row of each token of one of the sequences."""
        rows = np.empty(len(tokens), np.int64)
        number = -1
        position = 0
        while position < len(tokens):
            number = self._children[number, int(tokens[position])]
            branch = self.branches[number]
            own = rows[position : position + len(branch.tokens)]
            own[:] = np.arange(branch.first_row, branch.first_row + len(own))
            position += len(branch.tokens)
        return rows

    def needed_after(self, rows: int) -> list[int]:
        """The branches that a walk must go through to reach all but the first `rows` rows."""
        needed = set()
        for number in reversed(range(len(self.branches))):
            if number in needed or self.branches[number].end_row > rows:
                needed |= {number, self.branches[number].parent}
        return sorted(needed - {-1})
