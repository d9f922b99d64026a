"""What this machine has for the prefix cache's lower tiers: free memory, and a folder."""

import logging
import os
import secrets
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from ...config import EngineConfig
from ...errors import ConfigError
from ...host_memory import check_fits, container_memory
from ...steps.moves import Shard
from .files import make_folder
from .origin import identity

_GIB = 2**30
_AUTO_SHARE = 0.5  # of the container's memory
_MARKER = "in-use"  # an empty file, whose loss shows that the folder was cleared
log = logging.getLogger(__name__)


class _Margin(NamedTuple):
    """Shares of the container's memory. They lie apart, so that the tier does not grow and shrink by turns."""

    left_free: float  # the host tier grows no further than this, and shrinks back to it
    pressure: float  # it shrinks when less is free


_AUTO_MARGIN = _Margin(0.2, 0.15)
_SET_MARGIN = _Margin(0.125, 0.1)  # for a size that the user chose; Ray kills actors once only 5% is free


class StoredFile(NamedTuple):
    name: str
    size: int
    written_at: float


def prepare_tiers(config: EngineConfig) -> None:
    """Make the disk tier's folder. Raises ConfigError if a tier cannot be had on this machine."""
    check_fits("host_cache_gb", config.host_cache_gb)
    if folder := config.disk_cache_folder:
        try:
            make_folder(folder)
        except OSError as error:
            raise ConfigError(
                f"disk_cache_dir is {config.disk_cache_dir}, which cannot be used ({error.strerror}); "
                "give a folder that this user can write"
            ) from None


class Storage:
    """It answers the engine, whose process is on the same node as the workers."""

    def __init__(self, config: EngineConfig, shards: Sequence[Shard]) -> None:
        prepare_tiers(config)
        self.shards = shards
        self._folder = config.disk_cache_folder
        self._marked = self._mark()
        self.identity = self._identity(config) if self._folder else b""
        self.disk_capacity = int(config.disk_cache_gb * _GIB) if self._folder else 0
        is_auto = config.host_cache_gb == "auto"
        self._margin = _AUTO_MARGIN if is_auto else _SET_MARGIN
        most = _AUTO_SHARE * container_memory().limit if is_auto else float(config.host_cache_gb) * _GIB
        self._most_on_host = int(most) if config.enable_prefix_caching else 0
        if self._most_on_host or self.disk_capacity:
            sizes = self._most_on_host / _GIB, self.disk_capacity / _GIB
            log.info("the prefix cache may take %.1f GiB of host memory and %.1f GiB of disk", *sizes)

    def host_capacity(self, used: int) -> int:
        """What the host tier may hold now. Other replicas and programs share the container."""
        if not self._most_on_host:
            return 0
        limit, available = container_memory()
        spare = int(available - self._margin.left_free * limit)
        if available >= self._margin.pressure * limit:
            spare = max(spare, 0)
        return min(max(used + spare, 0), self._most_on_host)

    def files(self) -> Iterator[StoredFile]:
        for file in os.scandir(self._folder) if self._folder else ():
            with suppress(FileNotFoundError):  # another replica has just erased it
                status = file.stat(follow_symlinks=False)
                yield StoredFile(file.name, status.st_size, status.st_mtime)

    def was_cleared(self) -> bool:
        """Whether the folder has been deleted or emptied since this was last asked."""
        before, self._marked = self._marked, self._mark()
        return self._marked != before

    def _mark(self) -> tuple[int, int] | None:
        """What tells the marker from an earlier one; another replica may have been the first to make it again."""
        if self._folder is None:
            return None
        marker = self._folder / _MARKER
        try:
            if not marker.exists():
                make_folder(self._folder)
                marker.touch(0o600)
            status = marker.stat()
        except OSError:  # the entries' own writes will fail too, and say why
            return None
        return status.st_ino, status.st_mtime_ns

    def _identity(self, config: EngineConfig) -> bytes:
        if known := identity(config, self.shards):
            return known
        log.warning("the model's files changed while they were loaded, so this start shares no cache files with others")
        return secrets.token_bytes(32)
