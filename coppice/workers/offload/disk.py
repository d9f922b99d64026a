"""One worker's files in the disk tier: written and erased in order on a thread, and read from any."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from . import files
from .pool import Pool

_MOST_EXTRA_BYTES = 2**31


class Saved(NamedTuple):
    """An entry in host memory, or on its way there."""

    buffer: Tensor
    copied: Future[None]

    def data(self) -> Tensor:
        """Waits for the copy. Raises OSError if that failed."""
        self.copied.result()
        return self.buffer


@dataclass
class _Unwritten:
    saved: Saved | None  # None once it is given up
    extra_bytes: int = 0  # its size, once the host tier does not hold it and only this write keeps it in memory


class Disk:
    def __init__(self, folder: Path, ending: str, on_failure: Callable[[object], None]) -> None:
        self._folder = folder
        self._ending = ending
        self._on_failure = on_failure
        self._writer = ThreadPoolExecutor(1, "cache-write")
        self._lock = threading.Lock()
        self._unwritten: dict[str, _Unwritten] = {}  # by name
        self._extra_bytes = 0

    def write(self, name: str, saved: Saved) -> None:
        entry = _Unwritten(saved)
        with self._lock:
            self._unwritten[name] = entry
        self._writer.submit(self._write, name, entry)

    def left_host_tier(self, name: str) -> bool:
        """An entry that is still to be written now takes extra memory. If the disk is far behind, it is given up.

        Returns whether it is still to be written.
        """
        with self._lock:
            entry = self._unwritten.get(name)
            if entry is None or entry.saved is None:
                return False
            if not entry.extra_bytes:
                size = entry.saved.buffer.nbytes
                if self._extra_bytes + size > _MOST_EXTRA_BYTES:
                    entry.saved = None
                    return False
                entry.extra_bytes = size
                self._extra_bytes += size
            return True

    def erase(self, names: Sequence[str], unowned_endings: frozenset[str]) -> None:
        file_names = [f"{name}.{ending}" for name in names for ending in (self._ending, *unowned_endings)]
        self._writer.submit(self._erase, file_names)

    def read(self, name: str, pool: Pool) -> Tensor:
        entry = self._unwritten.get(name)
        if entry and (saved := entry.saved):
            return saved.data()
        buffer = pool.take()
        files.read(self._path(name), buffer)
        return buffer

    def after_writes(self, call: Callable[[], object]) -> Future[object]:
        """Call it when the writes and erasures so far have ended."""
        return self._writer.submit(call)

    def _path(self, name: str) -> Path:
        return self._folder / f"{name}.{self._ending}"

    def _write(self, name: str, entry: _Unwritten) -> None:
        try:
            saved = entry.saved
            if saved is None:
                raise OSError("the disk is slower than prefill")
            files.write(self._path(name), saved.data())
        except OSError as error:
            self._on_failure(error)
        with self._lock:
            if self._unwritten.get(name) is entry:
                del self._unwritten[name]
            self._extra_bytes -= entry.extra_bytes

    def _erase(self, file_names: Sequence[str]) -> None:
        for file_name in file_names:
            with suppress(OSError):
                (self._folder / file_name).unlink()
