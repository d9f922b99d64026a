"""Following the Markdown of an answer, to tell a call that the model shows from one that it makes."""

import re

_HEAD_LENGTH = 200  # the start of a line says what kind of line it is, so no more is kept
_PIECES = re.compile(r"\n|`+|[^\n`]+")
_FENCE_OPENS = re.compile(r"(?P<margin>(?:[ \t>]|[-*+] |\d+[.)] )*)(?P<run>~{3,}|`{3,}(?=[^`]*$))")
_FENCE_CLOSES = re.compile(r"(?P<margin>[ \t>]*)(?P<run>~{3,}|`{3,})\s*$")
_QUOTED_OR_INDENTED = re.compile(r" {0,3}>|(?: {4}|\t)\s*$")
_SENTENCE_ENDS = ".!?…。\uff01\uff1f"


class Markdown:
    """Takes text in any pieces, and says what kind of place its end is."""

    def __init__(self) -> None:
        self._fence: re.Match[str] | None = None  # the line that opened the code block that we are in
        self._span = 0  # how many backticks opened the inline code that we are in
        self._span_shows_a_call = False
        self._backticks = 0  # the length of the run that the text ends in
        self._begin_line()

    def _begin_line(self) -> None:
        self._head = ""
        self._last_character = ""  # of this line, blank space aside
        self._span_carried_over = self._span

    def add(self, text: str) -> None:
        for piece in _PIECES.findall(text):
            if piece[0] == "`":
                self._backticks += len(piece)
            else:
                self._end_backticks()
            if piece == "\n":
                self._end_line()
                self._begin_line()
            else:
                self._head += piece[: _HEAD_LENGTH - len(self._head)]
                self._last_character = piece.rstrip()[-1:] or self._last_character

    def _end_backticks(self) -> None:
        if self._backticks and not self._fence and self._span in (0, self._backticks):
            self._span = 0 if self._span else self._backticks
            self._span_shows_a_call = False
        self._backticks = 0

    def _opening_fence(self) -> re.Match[str] | None:
        found = _FENCE_OPENS.match(self._head)
        closes_inline_code = found and found["run"] == "`" * self._span_carried_over
        return None if closes_inline_code else found

    def _closes(self, fence: re.Match[str]) -> bool:
        found = _FENCE_CLOSES.match(self._head)
        if not found:
            return False
        is_part_of_the_code = len(found["margin"]) >= len(fence["margin"]) + 4
        return found["run"].startswith(fence["run"]) and not is_part_of_the_code

    def _end_line(self) -> None:
        if self._fence:
            if self._closes(self._fence):
                self._fence = None
            return
        self._fence = None if self._span_shows_a_call else self._opening_fence()
        # A stray backtick must not hide a call on the next line, so inline code seldom outlasts its own.
        span_goes_on = self._last_character and (self._span >= 3 or self._span_shows_a_call)
        if self._fence or not span_goes_on:
            self._span = 0
            self._span_shows_a_call = False

    def shows_next_tag(self) -> bool:
        """Whether a tag that comes next is in a code block, in inline code or in a block quote."""
        self._end_backticks()
        if self._fence:
            return not self._closes(self._fence)
        self._span_shows_a_call = bool(self._span)
        return bool(self._span or self._opening_fence() or _QUOTED_OR_INDENTED.match(self._head))

    @property
    def in_a_sentence(self) -> bool:
        return bool(self._last_character) and self._last_character not in _SENTENCE_ENDS
