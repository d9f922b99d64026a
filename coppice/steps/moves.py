"""What the engine tells every worker to do with its own part of the cache's entries."""

from collections.abc import Collection, Sequence
from typing import NamedTuple


class Spot(NamedTuple):
    """Where an entry lies on the device."""

    is_snapshot: bool
    number: int  # of the page, or of the snapshot's slot


class Snapshot(NamedTuple):
    """Copy the recurrent state of a sequence that has ended, before its slot is used again."""

    slot: int
    snapshot_slot: int


class Save(NamedTuple):
    name: str
    spot: Spot
    to_host: bool
    to_disk: bool


class Drop(NamedTuple):
    """Free an entry's host memory."""

    name: str


class Erase(NamedTuple):
    files: tuple[str, ...]


class Restore(NamedTuple):
    """Bring entries back, from host memory if they are there and else from disk. One restore runs at a time."""

    number: int
    spots: dict[str, Spot]  # by name


Move = Snapshot | Save | Drop | Erase | Restore


def all_restored(reports: Sequence[Collection[str] | None]) -> set[str] | None:
    """The names that some worker could not bring back, or None while one is still at it."""
    if any(report is None for report in reports):
        return None
    return {name for report in reports for name in report or ()}


class Part(NamedTuple):
    """A worker's share of every entry."""

    name: str  # the ending of its files
    page_bytes: int
    snapshot_bytes: int
    layout: str  # its tensors' types and shapes
