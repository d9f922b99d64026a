"""The tiers below the device, host memory and the disk, and the moves that keep the workers in step with them."""

from collections.abc import Sequence

from ...steps.moves import Drop, Erase, Location, Move, Save, Trim
from ...workers.offload.files import HEADER_BYTES
from ...workers.offload.storage import Storage
from .folder import stored_entries
from .keys import Entry
from .tier import Tier


class LowerTiers:
    """An entry is saved as soon as it is computed, so that the device can drop it at any time without a copy."""

    def __init__(self, storage: Storage) -> None:
        self.moves: list[Move] = []  # for the next plan
        self._storage = storage
        self._page_bytes = sum(shard.page_bytes for shard in storage.shards)
        self._snapshot_bytes = sum(shard.snapshot_bytes for shard in storage.shards)
        self.host = Tier(storage.host_capacity(0))
        self.disk = Tier(storage.disk_capacity)
        self._trimming = False  # memory is on its way back to the system
        found, endings = stored_entries(storage.files())
        self._unowned_endings = frozenset(endings) - {shard.name for shard in storage.shards}
        for entry, stored in found.items():
            evicted = self.disk.make_room(entry, stored.worth, stored.size)
            if evicted is not None:
                self.disk.add(entry, stored.worth, stored.size)
            self._erase([entry] if evicted is None else evicted)

    def follow_free_memory(self) -> None:
        """The host tier stops growing when the container is nearly full, and shrinks if that gets fuller still."""
        if self._trimming:  # or the same shortage would be made good twice
            return
        if evicted := self.host.resize(self._storage.host_capacity(self.host.used)):
            self._discard(self.host, evicted)
            self.moves.append(Trim())
            self._trimming = True

    def follow_folder(self) -> None:
        """If the user has cleared the folder, all that the device still has can be written again."""
        if self._storage.was_cleared():
            self._empty(self.disk)  # files that were written since are of no use without the rest

    def clear(self) -> None:
        self._empty(self.host)
        self._empty(self.disk)
        self.moves.append(Trim())

    def moved(self, moves: Sequence[Move]) -> None:
        """The step that carried them has ended."""
        if self._trimming and any(isinstance(move, Trim) for move in moves):
            self._trimming = False

    def with_room_for(self, pages: int) -> list[Tier]:
        """Those that can hold a prefix of so many pages, and its snapshot."""
        return [tier for tier in (self.host, self.disk) if tier.capacity >= self._bytes(tier, pages, snapshots=1)]

    def save(self, entry: Entry, number: int, value: float, tiers: Sequence[Tier]) -> None:
        """From the device's page or slot `number`, to each of `tiers` that lacks it and holds something worth less."""
        takers = []
        for tier in tiers:
            size = self._bytes(tier, pages=not entry.is_snapshot, snapshots=entry.is_snapshot)
            if tier.sizes.get(entry) == size:
                continue
            was_cut_off = entry in tier.sizes  # a server was killed while it wrote the files
            if was_cut_off:
                tier.remove(entry)
            evicted = tier.make_room(entry, value, size)
            if evicted is not None:
                self._discard(tier, evicted)
                tier.add(entry, value, size)
                takers.append(tier)
            elif was_cut_off:
                self._discard(tier, [entry])
        if takers:
            location = Location(entry.is_snapshot, number)
            self.moves.append(Save(entry.name, location, to_host=self.host in takers, to_disk=self.disk in takers))

    def forget(self, entry: Entry) -> None:
        for tier in (self.host, self.disk):
            if entry in tier.sizes:
                tier.remove(entry)
                self._discard(tier, [entry])

    def _bytes(self, tier: Tier, pages: int, snapshots: int) -> int:
        header = HEADER_BYTES * len(self._storage.shards) if tier is self.disk else 0
        return pages * (self._page_bytes + header) + snapshots * (self._snapshot_bytes + header)

    def _empty(self, tier: Tier) -> None:
        entries = list(tier.sizes)
        for entry in entries:
            tier.remove(entry)
        self._discard(tier, entries)

    def _discard(self, tier: Tier, entries: Sequence[Entry]) -> None:
        if tier is self.host:
            self.moves += [Drop(entry.name) for entry in entries]
        else:
            self._erase(entries)

    def _erase(self, entries: Sequence[Entry]) -> None:
        if entries:
            self.moves.append(Erase(tuple(entry.name for entry in entries), self._unowned_endings))
