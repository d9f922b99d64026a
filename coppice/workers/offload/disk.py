"""One worker's files in the disk tier: written and erased in order on a thread, and read from any."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from . import files

_MOST_EXTRA_BYTES = 2**31


@dataclass
class _Unwritten:
    data: Future[Tensor] | None  # None once it is given up
    size: int
    is_extra: bool = False  # the host tier does not hold it, so only this write keeps it in memory


class Disk:
    def __init__(self, folder: Path, part: str, on_failure: Callable[[object], None]) -> None:
        self._folder = folder
        self._part = part
        self._on_failure = on_failure
        self._writer = ThreadPoolExecutor(1, "cache-write")
        self._lock = threading.Lock()
        self._unwritten: dict[str, _Unwritten] = {}  # by name
        self._extra_bytes = 0

    def write(self, name: str, data: Future[Tensor], size: int) -> None:
        entry = _Unwritten(data, size)
        with self._lock:
            self._unwritten[name] = entry
        self._writer.submit(self._write, name, entry)

    def left_host_tier(self, name: str) -> None:
        """An entry that is still to be written now takes extra memory. If the disk is far behind, it is given up."""
        with self._lock:
            entry = self._unwritten.get(name)
            if entry is None or entry.is_extra:
                return
            if self._extra_bytes + entry.size > _MOST_EXTRA_BYTES:
                entry.data = None
                return
            entry.is_extra = True
            self._extra_bytes += entry.size

    def erase(self, file_names: Sequence[str]) -> None:
        """Every worker erases all parts, since some may be from another number of ranks."""
        self._writer.submit(self._erase, file_names)

    def read(self, name: str, size: int) -> Tensor:
        entry = self._unwritten.get(name)
        if entry and (data := entry.data):
            return data.result()
        return files.read(self._path(name), size)

    def flush(self) -> None:
        """Wait for the writes and erasures so far."""
        self._writer.submit(lambda: None).result()

    def _path(self, name: str) -> Path:
        return self._folder / f"{name}.{self._part}"

    def _write(self, name: str, entry: _Unwritten) -> None:
        try:
            data = entry.data
            if data is None:
                raise OSError("the disk is slower than prefill")
            files.write(self._path(name), data.result())
        except (OSError, RuntimeError) as error:  # torch raises the second when memory runs out
            self._on_failure(error)
        with self._lock:
            if self._unwritten.get(name) is entry:
                del self._unwritten[name]
            if entry.is_extra:
                self._extra_bytes -= entry.size

    def _erase(self, file_names: Sequence[str]) -> None:
        for file_name in file_names:
            with suppress(OSError):
                (self._folder / file_name).unlink()
