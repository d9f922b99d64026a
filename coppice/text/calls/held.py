"""Holding back output that may yet become a stop string, or a tag spelt in ordinary tokens."""

import re
from collections.abc import Collection, Sequence

from .form import as_spelt, unspelt


def _possible_start(text: str, strings: Collection[str], firsts: Collection[str]) -> int:
    """The first place from which the rest of the text is the start of one of `strings`, or else its length."""
    for at, character in enumerate(text):
        if character in firsts and any(string.startswith(text[at:]) for string in strings):
            return at
    return len(text)


class Stops:
    """A place that cannot start a stop string is never looked at again."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._firsts = {stop[0] for stop in stops}
        self.held = ""
        self.found: str | None = None

    def release(self, piece: str, may_stop: bool, is_last: bool = False) -> str:
        """Takes more text, and returns what is now known to come before any stop string."""
        if self.found:
            return ""
        text = self.held + piece
        shown = unspelt(text)
        if may_stop and (match := self._earliest(shown, searched=len(self.held))):
            at, self.found = match
            self.held = ""
            return text[:at]
        end = len(text) if is_last else _possible_start(shown, self._stops, self._firsts)
        self.held = text[end:]
        return text[:end]

    def _earliest(self, text: str, searched: int) -> tuple[int, str] | None:
        """The first stop string that ends after the `searched` characters, and where it starts."""
        matches = []
        for stop in self._stops:
            at = text.find(stop, max(searched - len(stop) + 1, 0))
            if at >= 0:
                matches.append((at, stop))
        return min(matches, default=None)


class Quotations:
    """Tells a tag that is markup, which is its own token, from the same text in ordinary tokens, which quotes it."""

    def __init__(self, tags: dict[int, str]) -> None:
        """`tags` are those that have a token, by its id."""
        self._tags = tags
        self._whole = re.compile("|".join(map(re.escape, tags.values())) or "(?!)")
        self._held = ""

    def release(self, token: int, piece: str) -> str:
        """Takes a token and its text. In what it returns, each quoted tag is `as_spelt`."""
        if token in self._tags:
            return self.rest() + piece
        text = self._whole.sub(lambda found: as_spelt(found[0]), self._held + piece)
        end = _possible_start(text, self._tags.values(), "<")
        self._held = text[end:]
        return text[:end]

    def rest(self) -> str:
        held, self._held = self._held, ""
        return held
