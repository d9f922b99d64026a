"""Which answers a step learns from, and in which passes. That depends only on the seed and the step."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from .answers import Answer
from .config import LONGEST_CONVERSATION
from .features import LONGEST_SHORT, is_long
from .prefixes import common_length

_FEWEST_CONVERSATIONS = 4  # in a batch, however long they are


class Batch(NamedTuple):
    answers: list[Answer]
    anchors: np.ndarray  # [answers, anchors] positions in each
    draws: list[range]  # the answers that came from one conversation together

    def passes(self, part: int, parts: int) -> Iterator[list[int]]:
        """The answers of one of `parts` shares, in groups whose features fit in memory together."""
        group: list[int] = []
        rows = 0
        for draw in self.draws[part::parts]:
            whole = sum(self._new_rows(number, range(draw.start, number)) for number in draw)
            for number in draw:
                new = self._new_rows(number, group)
                if group and rows + (whole if number == draw.start else new) > LONGEST_CONVERSATION:
                    yield group
                    group, rows, new = [], 0, len(self.answers[number].tokens)
                group.append(number)
                rows += new
        if group:
            yield group

    def _new_rows(self, number: int, others: Sequence[int]) -> int:
        """That an answer adds to those of the others. Only a long one is sure to share its prefix."""
        answer = self.answers[number]
        shared = [common_length(answer.tokens, self.answers[other].tokens) for other in others if is_long(answer)]
        return len(answer.tokens) - max(shared, default=0)


class Pool:
    """Answers are drawn in proportion to their length, and give one anchor from each equal stretch.

    A long conversation's context costs as much as many short answers do. So it gives several answers at once, which
    share a pass over it, and it is drawn that many times less often.
    """

    def __init__(self, conversations: Sequence[Sequence[Answer]], batch_size: int, anchors: int, seed: int) -> None:
        self.batch_size = batch_size
        self.anchors = anchors
        self._seed = seed
        self._answers = [answer for answers in conversations for answer in answers]
        counts = np.array([len(answers) for answers in conversations])
        longest = np.array([max(len(answer.tokens) for answer in answers) for answers in conversations])
        most_at_once = max(batch_size // _FEWEST_CONVERSATIONS, 1)
        # For each answer: its conversation's answers, and how many of them are drawn at once.
        self._firsts = (counts.cumsum() - counts).repeat(counts)
        self._counts = counts.repeat(counts)
        self._at_once = np.minimum(-(-longest // LONGEST_SHORT), most_at_once).repeat(counts)
        # Any token of an answer but its last can be an anchor.
        self._choices = np.array([answer.output_length - 1 for answer in self._answers])
        self._ends = (-(-self._choices // self._at_once)).cumsum()

    def __len__(self) -> int:
        return len(self._answers)

    def draw(self, step: int) -> Batch:
        random = np.random.default_rng([self._seed, step])
        picked = np.searchsorted(self._ends, random.integers(self._ends[-1], size=self.batch_size), side="right")
        draws = []
        first = 0
        while first < len(picked):
            drawn = picked[first]
            end = min(first + self._at_once[drawn], len(picked))
            if end > first + 1:
                turns = self._firsts[drawn] + np.arange(self._counts[drawn])
                chances = self._choices[turns] / self._choices[turns].sum()
                picked[first + 1 : end] = random.choice(turns, end - first - 1, p=chances)
            draws.append(range(first, end))
            first = end
        answers = [self._answers[i] for i in picked]
        spread = (np.arange(self.anchors) + random.random((len(answers), self.anchors))) / self.anchors
        starts = np.array([[answer.prompt_length] for answer in answers])
        return Batch(answers, starts + (spread * self._choices[picked, None]).astype(int), draws)
