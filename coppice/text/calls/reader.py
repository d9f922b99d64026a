"""Reading text that is still arriving. Each method is a generator that yields when it needs more.

No more than the start of a mark is ever looked at twice, so reading takes linear time.
"""

import re
from collections.abc import Callable, Generator
from functools import lru_cache
from typing import TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]
Sink = Callable[[str], object]
_SPACE = re.compile(r"\s*")


@lru_cache(maxsize=256)  # some marks hold a parameter's name
def _patterns(marks: tuple[str, ...]) -> tuple[re.Pattern[str], re.Pattern[str], int]:
    """A pattern for a whole mark, one for the start of a mark at the end of the text, and the longest mark's length."""
    starts = "|".join(re.escape(mark[:end]) for mark in marks for end in range(len(mark)))
    whole = "|".join(map(re.escape, marks))
    return re.compile(whole), re.compile(rf"(?:{starts})\Z"), max(map(len, marks))


class Reader:
    def __init__(self) -> None:
        self._text = ""
        self._at = 0
        self.ended = False
        self.cut = False  # it ended at the token limit, so the start of a mark is dropped and not taken for text
        self.dropped = ""  # that start of a mark, if `until` met one
        self.record: list[str] | None = None  # while this is a list, all that is read is added to it

    def add(self, text: str) -> None:
        self._text = self._text[self._at :] + text
        self._at = 0

    def _advance(self, end: int) -> str:
        piece = self._text[self._at : end]
        self._at = end
        if self.record is not None:
            self.record.append(piece)
        return piece

    def until(self, sink: Sink, *marks: str) -> Reading[str | None]:
        """Pass on the text before the next mark, and return the mark, or None at the end."""
        whole, start, longest = _patterns(marks)
        while not (found := whole.search(self._text, self._at)):
            held = start.search(self._text, max(self._at, len(self._text) - longest))
            assert held  # the empty start always matches
            ended_by_itself = self.ended and not self.cut  # so what looks like the start of a mark is only text
            sink(self._advance(len(self._text) if ended_by_itself else held.start()))
            if self.ended:
                self.dropped = self.rest()
                return None
            yield
        sink(self._advance(found.start()))
        return self._advance(found.end())

    def sees(self, *marks: str) -> Reading[str | None]:
        """The mark that comes next, if one does."""
        whole, start, _ = _patterns(marks)
        while not (found := whole.match(self._text, self._at)):
            if not start.match(self._text, self._at):
                return None
            if self.ended:
                if self.cut:
                    self.rest()
                return None
            yield
        return found[0]

    def take(self, *marks: str) -> Reading[str | None]:
        """As `sees`, and the mark is read."""
        mark = yield from self.sees(*marks)
        return mark and self._advance(self._at + len(mark))

    def span(self, characters: re.Pattern[str] = _SPACE) -> Reading[str]:
        """The run that comes next, of a pattern like `[abc]*`."""
        pieces = []
        while True:
            found = characters.match(self._text, self._at)
            assert found
            pieces.append(self._advance(found.end()))
            if self._at < len(self._text) or self.ended:
                return "".join(pieces)
            yield

    def peek(self) -> Reading[str]:
        """The next character, or nothing at the end."""
        while self._at == len(self._text) and not self.ended:
            yield
        return self._text[self._at : self._at + 1]

    def character(self) -> Reading[str]:
        """Takes the next character, or nothing at the end."""
        character = yield from self.peek()
        return self._advance(self._at + len(character))

    def rest(self) -> str:
        """All that has arrived."""
        return self._advance(len(self._text))
