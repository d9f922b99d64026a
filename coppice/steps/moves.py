"""What the engine tells every worker to do with its own shard of the cache's entries."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple


class Location(NamedTuple):
    """Where an entry lies on the device."""

    is_snapshot: bool
    number: int  # of the page, or of the snapshot's slot


class Snapshot(NamedTuple):
    """Copy the recurrent state of a sequence that has ended, before its slot is used again."""

    slot: int
    snapshot_slot: int


class Save(NamedTuple):
    name: str
    location: Location
    to_host: bool
    to_disk: bool


class Drop(NamedTuple):
    """Free an entry's host memory."""

    name: str


class Trim(NamedTuple):
    """Give the system back all host memory that holds no entry, before this step ends."""


class Erase(NamedTuple):
    """Each worker erases its own files of these entries, and not another's, which may have been written again."""

    names: tuple[str, ...]
    unowned_endings: frozenset[str]  # of files that no worker writes, as from another number of ranks; all erase those


class Restore(NamedTuple):
    """Bring entries back, from host memory if they are there and else from disk. One restore runs at a time."""

    number: int
    locations: dict[str, Location]  # by name


Move = Snapshot | Save | Drop | Trim | Erase | Restore


def all_restored(reports: Sequence[Collection[str] | None]) -> set[str] | None:
    """The names that some worker could not bring back, or None while one is still at it."""
    if any(report is None for report in reports):
        return None
    return {name for report in reports for name in report or ()}


class Origin(NamedTuple):
    """What a worker computes its entries with."""

    checkpoints: dict[str, Any]  # the files that it loaded, by setting
    on_gpu: bool
    rounding: list[object]  # with `exact`, all else that can change a last bit


class Shard(NamedTuple):
    """A worker's share of every entry."""

    name: str  # the ending of its files
    page_bytes: int
    snapshot_bytes: int
    layout: str  # its tensors' types and shapes
    origin: Origin | None = None  # None if it is not known
