"""Bringing a prefix back to the device while steps go on. Its request is then admitted as for any other hit."""

import time
from dataclasses import dataclass

from ...steps.moves import Location, Restore
from .keys import Entry
from .lower import LowerTiers
from .pages import Pages, Snapshots
from .search import Hit


@dataclass
class _Running:
    number: int
    deadline: float
    held: list[int]  # all of the prefix's pages, in order
    coming: dict[Entry, int]  # each with its page or snapshot slot
    is_wanted: bool = True


class Restorer:
    """One prefix at a time."""

    def __init__(self, pages: Pages, snapshots: Snapshots, lower: LowerTiers, seconds: float) -> None:
        self._pages = pages
        self._snapshots = snapshots
        self._lower = lower
        self._seconds = seconds
        self._started = 0
        self._running: _Running | None = None

    @property
    def number(self) -> int | None:
        """Of the restore that is running, if one is."""
        return self._running.number if self._running else None

    def start(self, hit: Hit) -> None:
        on_device = self._pages.by_entry
        missing = [entry for entry in hit.pages if entry not in on_device]
        self._pages.hold(on_device[entry] for entry in hit.pages if entry in on_device)
        coming = dict(zip(missing, self._pages.take(len(missing)), strict=True))
        held = [coming[entry] if entry in coming else on_device[entry] for entry in hit.pages]
        if hit.snapshot and not self._snapshots.use(hit.snapshot):
            slot = self._snapshots.take()
            assert slot is not None
            coming[hit.snapshot] = slot
        self._started += 1
        self._running = _Running(self._started, time.monotonic() + self._seconds, held, coming)
        locations = {entry.name: Location(entry.is_snapshot, number) for entry, number in coming.items()}
        self._lower.moves.append(Restore(self._started, locations))

    def disown(self) -> None:
        """What the running restore brings will not be used."""
        if self._running:
            self._running.is_wanted = False

    def report(self, failed: set[str] | None) -> None:
        """`failed` names the entries that could not be read, or is None while the workers are still reading."""
        assert self._running
        if failed is None:
            if time.monotonic() > self._running.deadline:
                raise TimeoutError(
                    f"a cached prefix was not read within step_timeout ({self._seconds:g} s); "
                    "check the disk of disk_cache_dir, or leave that setting out"
                )
            return
        for entry, number in self._running.coming.items():
            if entry.name in failed:
                self._lower.forget(entry)
            if entry.name in failed or not self._running.is_wanted:
                if entry.is_snapshot:
                    self._snapshots.give_back(number)
            elif entry.is_snapshot:
                self._snapshots.publish(entry, number)
            else:
                self._pages.publish([entry], [number])
        self._pages.release(self._running.held)
        self._running = None
