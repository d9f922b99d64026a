"""The tiers below the device, host memory and the disk, and the moves that keep the workers in step with them."""

import logging
import os
from collections.abc import Sequence

from ...config import EngineConfig
from ...errors import ConfigError
from ...host_memory import check_fits, container_memory
from ...pair import Pair
from ...steps.moves import Drop, Erase, Move, Part, Save, Spot
from ...workers.offload.files import HEADER_BYTES
from .folder import scan
from .keys import Entry
from .tier import Tier

_GIB = 2**30
_AUTO_SHARE = 0.5  # of the container's memory
_LEFT_FREE = 0.2
log = logging.getLogger(__name__)


def prepare_tiers(config: EngineConfig) -> None:
    """Make the disk tier's folder. Raises ConfigError if a tier cannot be had on this machine."""
    check_fits("host_cache_gb", config.host_cache_gb)
    if folder := config.disk_cache_folder:
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            if folder.stat().st_uid != os.geteuid() or not os.access(folder, os.R_OK | os.W_OK):
                raise PermissionError(0, f"{folder} is read-only, or belongs to another user")
        except OSError as error:
            raise ConfigError(
                f"disk_cache_dir is {config.disk_cache_dir}, which cannot be used ({error.strerror}); "
                "give a folder that this user can write"
            ) from None


class LowerTiers:
    """An entry is saved as soon as it is computed, so that the device can drop it at any time without a copy."""

    def __init__(self, pair: Pair, parts: Sequence[Part]) -> None:
        config = pair.config
        prepare_tiers(config)
        self.moves: list[Move] = []  # for the next plan
        self._parts = parts
        self._page_bytes = sum(part.page_bytes for part in parts)
        self._snapshot_bytes = sum(part.snapshot_bytes for part in parts)
        self._follows_free_memory = config.enable_prefix_caching and config.host_cache_gb == "auto"
        if self._follows_free_memory:
            self.host = Tier(int(_AUTO_SHARE * container_memory().limit))
        else:
            self.host = Tier(int(float(config.host_cache_gb) * _GIB) if config.enable_prefix_caching else 0)
        folder = config.disk_cache_folder
        self.disk = Tier(int(config.disk_cache_gb * _GIB) if folder else 0)
        self._endings = {part.name for part in parts}
        if self.host.capacity or self.disk.capacity:
            sizes = [tier.capacity / _GIB for tier in (self.host, self.disk)]
            log.info("the prefix cache may take %.1f GiB of host memory and %.1f GiB of disk", *sizes)
        if folder:
            found, endings = scan(folder)
            self._endings |= endings
            for entry, stored in found.items():
                evicted = self.disk.make_room(entry, stored.worth, stored.size)
                if evicted is not None:
                    self.disk.add(entry, stored.worth, stored.size)
                self._erase([entry] if evicted is None else evicted)

    def follow_free_memory(self) -> None:
        """Other replicas and programs share the container, so the host tier stops growing when that is nearly full."""
        if self._follows_free_memory:
            limit, available = container_memory()
            spare = max(available - _LEFT_FREE * limit, 0)
            self.host.capacity = int(min(_AUTO_SHARE * limit, self.host.used + spare))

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
            spot = Spot(entry.is_snapshot, number)
            self.moves.append(Save(entry.name, spot, to_host=self.host in takers, to_disk=self.disk in takers))

    def forget(self, entry: Entry) -> None:
        for tier in (self.host, self.disk):
            if entry in tier.sizes:
                tier.remove(entry)
                self._discard(tier, [entry])

    def _bytes(self, tier: Tier, pages: int, snapshots: int) -> int:
        header = HEADER_BYTES * len(self._parts) if tier is self.disk else 0
        return pages * (self._page_bytes + header) + snapshots * (self._snapshot_bytes + header)

    def _discard(self, tier: Tier, entries: Sequence[Entry]) -> None:
        if tier is self.host:
            self.moves += [Drop(entry.name) for entry in entries]
        else:
            self._erase(entries)

    def _erase(self, entries: Sequence[Entry]) -> None:
        if entries:
            self.moves.append(Erase(tuple(f"{entry.name}.{ending}" for entry in entries for ending in self._endings)))
