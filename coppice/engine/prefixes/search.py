"""The longest prefix of a prompt that needs no prefill."""

from collections.abc import Container, Iterable
from itertools import filterfalse
from typing import NamedTuple

from coppice_kernels.layouts import PAGE_SIZE

from .keys import Entry, Keys


class Hit(NamedTuple):
    pages: list[Entry]  # those that need no prefill
    snapshot: Entry | None  # the recurrent state at their end
    matched: int  # whole pages found, which for a hybrid can be more
    ends_in_tail: bool = False

    @property
    def tokens(self) -> int:
        return self.pages[-1].tokens if self.pages else 0

    @property
    def entries(self) -> list[Entry]:
        return [*self.pages, self.snapshot] if self.snapshot else self.pages


class Holdings:
    """A view of all that some tiers hold."""

    def __init__(self, *tiers: Container[Entry]) -> None:
        self.tiers = tiers

    def __contains__(self, entry: Entry) -> bool:
        return self.first_missing((entry,)) is None

    def first_missing(self, entries: Iterable[Entry]) -> Entry | None:
        """No line of Python runs for an entry that is there, of which a long conversation has a thousand."""
        for tier in self.tiers:
            entries = filterfalse(tier.__contains__, entries)
        return next(iter(entries), None)


def search(keys: Keys, length: int, held: Holdings, recurrent: bool) -> Hit:
    """Within the first `length` tokens. A model with `recurrent` state can resume only from a snapshot."""
    pages = keys.upto(length)
    missing = held.first_missing(pages)
    matched = missing.tokens // PAGE_SIZE - 1 if missing else len(pages)
    if not recurrent:
        return Hit(pages[:matched], None, matched)

    usable = next((count for count in range(matched, 0, -1) if pages[count - 1].snapshot in held), 0)
    # An earlier answer ended in the first page that was not found or, if a later turn has filled that, the one before.
    first = max(usable, matched - 1) * PAGE_SIZE
    for end in range(min(length, (matched + 1) * PAGE_SIZE), first, -1):
        tail = keys.tail(end)
        if tail in held and tail.snapshot in held:
            return Hit([*keys.upto(end - 1), tail], tail.snapshot, matched, ends_in_tail=True)
    return Hit(pages[:usable], pages[usable - 1].snapshot if usable else None, matched)
