"""The device's pages and snapshots. Target and drafter share their numbers, so one hit restores both."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence
from enum import IntEnum

from .keys import Entry


class Pages:
    """A page that nobody holds keeps its content, and counts as free, until it is the least recently used."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._holders = [0] * count  # how many sequences use each page
        self._empty = list(reversed(range(count)))
        self._idle: OrderedDict[int, None] = OrderedDict()  # cached pages that nobody holds, the oldest first
        self.by_entry: dict[Entry, int] = {}
        self._entry_of: dict[int, Entry] = {}

    @property
    def free(self) -> int:
        return len(self._empty) + len(self._idle)

    def in_use(self, entries: Iterable[Entry]) -> int:
        """How many of them are in pages that somebody holds."""
        return sum(page is not None and self._holders[page] > 0 for page in map(self.by_entry.get, entries))

    def hold(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._idle.pop(page, None)
            self._holders[page] += 1

    def take(self, count: int) -> list[int]:
        while len(self._empty) < count:
            self._evict(next(iter(self._idle)))
        pages = [self._empty.pop() for _ in range(count)]
        self.hold(pages)
        return pages

    def release(self, pages: Sequence[int]) -> None:
        """A sequence's last pages will be evicted first, since its first ones are of use without them."""
        for page in reversed(pages):
            self._holders[page] -= 1
            if self._holders[page]:
                continue
            if page in self._entry_of:
                self._idle[page] = None
            else:
                self._empty.append(page)

    def publish(self, entries: Iterable[Entry], pages: Iterable[int]) -> None:
        """Offer held pages for reuse. Each replaces an idle page of the same content, if there is one.

        They need not be filled yet. It is enough that the steps which fill them are planned, since steps run in order.
        """
        for entry, page in zip(entries, pages, strict=False):
            if self.by_entry.get(entry) in self._idle:
                self._evict(self.by_entry[entry])
            if entry not in self.by_entry:
                self.by_entry[entry] = page
                self._entry_of[page] = entry

    def withdraw(self, page: int) -> None:
        del self.by_entry[self._entry_of.pop(page)]

    def withdraw_all(self) -> None:
        for page in list(self._entry_of):
            if page in self._idle:
                self._evict(page)
            else:
                self.withdraw(page)

    def _evict(self, page: int) -> None:
        self.withdraw(page)
        del self._idle[page]
        self._empty.append(page)


class Need(IntEnum):
    """How likely a snapshot is to be used soon. One that is not counts as older, by so many uses for each slot."""

    NONE = -(2**20)  # it is only on its way to a lower tier
    UNLIKELY = -6
    LIKELY = 0


class Snapshots:
    """Slots for recurrent states. When none is empty, the least recently used gives way, each aged by its `Need`."""

    def __init__(self, slots: Sequence[int]) -> None:
        self._count = len(slots)
        self._empty = list(slots)
        self.by_entry: dict[Entry, int] = {}
        self._last_use: dict[Entry, int] = {}
        self._now = 0  # counts uses

    def use(self, entry: Entry, need: Need = Need.LIKELY) -> bool:
        """Whether it is here; it then counts as just used."""
        if entry in self.by_entry:
            self._now += 1
            self._last_use[entry] = self._now + need * self._count
        return entry in self.by_entry

    def take(self) -> int | None:
        """None if the only slot has been taken already."""
        if not self._empty and self.by_entry:
            self.forget(min(self._last_use, key=self._last_use.__getitem__))
        return self._empty.pop() if self._empty else None

    def give_back(self, slot: int) -> None:
        self._empty.append(slot)

    def publish(self, entry: Entry, slot: int, need: Need = Need.LIKELY) -> None:
        self.forget(entry)
        self.by_entry[entry] = slot
        self.use(entry, need)

    def forget(self, entry: Entry) -> None:
        if entry in self.by_entry:
            del self._last_use[entry]
            self.give_back(self.by_entry.pop(entry))
