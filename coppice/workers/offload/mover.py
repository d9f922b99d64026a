"""Carrying out the engine's moves for one worker, on threads beside its steps."""

import logging
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial
from itertools import count, groupby
from pathlib import Path
from typing import NamedTuple
from weakref import WeakSet

import numpy as np
import torch
from torch import Tensor

from ...devices import mark_queued_work
from ...steps.moves import Drop, Erase, Location, Move, Origin, Restore, Save, Shard, Snapshot, Trim
from .disk import Disk, Saved
from .lane import Lane, in_batches
from .pool import Pool

_READERS = 8  # one thread cannot checksum as fast as an SSD reads
_SPARE_BYTES = 2**28  # that each pool keeps for later entries, since pinning is slow
_FAILURES = (OSError, MemoryError, torch.OutOfMemoryError)  # these cost an entry, and not the server
log = logging.getLogger(__name__)


def _warn(failures: Iterator[int], verb: str, error: object) -> None:
    """A full or damaged disk fails for every entry, so only the 1st, 2nd, 4th, 8th and so on are logged."""
    if next(failures).bit_count() == 1:
        log.warning("a prefix cache entry could not be %s, so it may be prefilled again: %s", verb, error)


def _finish_saves() -> None:
    """The last moves need thread pools, which take no more work once `atexit`'s functions run."""
    for mover in list(_movers):
        mover.flush()


_movers: WeakSet["Mover"] = WeakSet()
threading._register_atexit(_finish_saves)  # type: ignore[attr-defined]


class _Kind(NamedTuple):
    """Pages, or snapshots."""

    tensors: list[Tensor]
    pool: Pool


class Mover:
    """Moves take effect in order, after all of the steps before them.

    A save reads the device while later steps run, so a step must first `wait_for` the locations that it will write.
    One thread takes each plan's moves in turn, and it alone touches the host tier.
    """

    def __init__(
        self,
        name: str,
        pages: Sequence[Tensor],
        slots: Sequence[Tensor],
        device: torch.device,
        folder: Path | None,
        origin: Origin | None = None,
    ) -> None:
        """The first axis of each of `pages` is the page's number, and that of each of `slots` the slot's."""
        self._pages, self._snapshots = (
            _Kind(tensors, Pool(sum(tensor[0].nbytes for tensor in tensors), device))
            for tensors in ([tensor for tensor in pages if tensor.numel()], list(slots))
        )
        layout = [(str(tensor.dtype), *tensor.shape[1:]) for tensor in (*self._pages.tensors, *slots)]
        self.shard = Shard(name, self._pages.pool.size, self._snapshots.pool.size, str(layout), origin)
        self._device = device
        self._not_written = partial(_warn, count(1), "written")
        self._not_read = partial(_warn, count(1), "read")
        self._disk = Disk(folder, name, self._not_written) if folder else None
        self._thread = ThreadPoolExecutor(1, "cache-move")
        self._readers = ThreadPoolExecutor(_READERS, "cache-restore")
        self._saving_lane = Lane(device, to_device=False)
        self._restoring_lane = Lane(device, to_device=True)
        self._on_host: dict[str, Saved] = {}  # by name
        self._tasks: deque[Future[None]] = deque()  # the thread's, whose outcome has not been looked at
        self._last_saves: dict[Location, Future[None]] = {}
        self._restore: tuple[int, list[Future[list[str]]]] | None = None  # the latest: its number, and its tasks
        _movers.add(self)

    def copy_to_snapshot(self, slot: int, snapshot_slot: int) -> None:
        self.wait_for([Location(is_snapshot=True, number=snapshot_slot)])
        self.copy_slot(slot, snapshot_slot)

    def copy_slot(self, source: int, destination: int) -> None:
        for tensor in self._snapshots.tensors:
            tensor[destination] = tensor[source]

    def wait_for(self, locations: Iterable[Location]) -> None:
        """Until no save is reading them."""
        wait({self._last_saves.pop(location) for location in locations if location in self._last_saves})

    def run(self, moves: Sequence[Move]) -> None:
        self._raise_faults()
        for on_device, group in groupby(moves, lambda move: isinstance(move, Snapshot)):
            if on_device:
                for move in group:
                    assert isinstance(move, Snapshot)
                    self.copy_to_snapshot(move.slot, move.snapshot_slot)
            else:
                self._hand_over(list(group))
        if any(isinstance(move, Trim) for move in moves):
            # The engine looks at the free memory again when this step ends, so the memory must be back by then.
            self._thread.submit(self._tidy, 0).result()

    def restored(self, number: int) -> list[str] | None:
        """The names of the entries that this restore could not bring back, or None until it has ended."""
        self._raise_faults()
        if self._restore is None or self._restore[0] != number:
            return None
        _, tasks = self._restore
        if not all(task.done() for task in tasks):
            return None
        return [name for task in tasks for name in task.result()]

    def flush(self) -> None:
        """Wait until all that has been saved is in host memory, and on the disk."""
        wait(self._tasks)
        self._raise_faults()
        if self._disk:
            self._disk.after_writes(lambda: None).result()

    def _kind(self, location: Location) -> _Kind:
        return self._snapshots if location.is_snapshot else self._pages

    def _raise_faults(self) -> None:
        while self._tasks and self._tasks[0].done():
            self._tasks.popleft().result()

    def _hand_over(self, moves: Sequence[Move]) -> None:
        task = self._thread.submit(self._carry_out, moves, mark_queued_work(self._device))
        saved = [move.location for move in moves if isinstance(move, Save)]
        self._last_saves |= dict.fromkeys(saved, task)
        self._tasks += task, self._thread.submit(self._tidy, _SPARE_BYTES)
        for pool in {self._kind(location).pool for location in saved}:
            # A conversation's next turn waits for the save of its last answer, which should not have to pin memory.
            self._tasks.append(self._thread.submit(pool.reserve))

    def _carry_out(self, moves: Sequence[Move], after_queued_work: Callable[[], None]) -> None:
        """Memory is found for every save first, while the device is still computing what they will copy."""
        copied: Future[None] = Future()
        saves: list[tuple[Location, Tensor]] = []
        try:
            for move in moves:
                match move:
                    case Save():
                        if (buffer := self._make_room(move, copied)) is not None:
                            saves.append((move.location, buffer))
                    case Drop():
                        self._drop(move.name)
                    case Erase():
                        assert self._disk
                        self._disk.erase(move.names, move.unowned_endings)
                    case Restore():
                        self._start_restore(move, after_queued_work, copied)
            if saves:
                after_queued_work()
            for kind in (self._pages, self._snapshots):
                entries = [(location.number, buffer) for location, buffer in saves if self._kind(location) is kind]
                self._saving_lane.copy(kind.tensors, entries)
        except Exception as error:
            copied.set_exception(OSError(f"its copy to host memory failed: {error}"))
            if not isinstance(error, _FAILURES):
                raise
            self._not_written(error)
        else:
            copied.set_result(None)
        if self._disk and saves:  # what only waited to be written is free then
            self._disk.after_writes(partial(self._thread.submit, self._tidy, _SPARE_BYTES))

    def _make_room(self, save: Save, copied: Future[None]) -> Tensor | None:
        """The buffer to copy an entry to. None if it is given up."""
        try:
            saved = Saved(self._kind(save.location).pool.take(), copied)
        except MemoryError as error:
            self._not_written(error)
            return None
        if save.to_host:
            self._on_host[save.name] = saved
        if save.to_disk:
            assert self._disk
            self._disk.write(save.name, saved)
            if not save.to_host and not self._disk.left_host_tier(save.name):
                return None
        return saved.buffer

    def _drop(self, name: str) -> None:
        self._on_host.pop(name, None)
        if self._disk:
            self._disk.left_host_tier(name)

    def _tidy(self, spare_bytes: int) -> None:
        """Give memory back to the system, by moving the host tier's entries into fewer slabs."""
        for pool in (self._pages.pool, self._snapshots.pool):
            retired = pool.retire(spare_bytes)
            for name, saved in self._on_host.items() if retired else ():
                if saved.buffer.data_ptr() in retired:
                    buffer = pool.take()
                    np.copyto(buffer.numpy(), saved.buffer.numpy())  # torch's copy would start threads of its own
                    self._on_host[name] = Saved(buffer, saved.copied)

    def _start_restore(self, restore: Restore, after_queued_work: Callable[[], None], copied: Future[None]) -> None:
        def load(kind: _Kind, batch: Sequence[tuple[str, int, Saved | None]]) -> list[str]:
            fetched = [(name, number, self._fetch(name, on_host, kind.pool)) for name, number, on_host in batch]
            after_queued_work()
            wait([copied])  # those saves may read the locations that this writes
            self._restoring_lane.copy(kind.tensors, [(number, data) for _, number, data in fetched if data is not None])
            return [name for name, _, data in fetched if data is None]

        tasks = []
        for kind in (self._snapshots, self._pages):
            wanted = [
                (name, location.number, self._on_host.get(name))
                for name, location in restore.locations.items()
                if self._kind(location) is kind
            ]
            tasks += [self._readers.submit(load, kind, batch) for batch in in_batches(wanted, kind.pool.size)]
        self._restore = restore.number, tasks

    def _fetch(self, name: str, on_host: Saved | None, pool: Pool) -> Tensor | None:
        try:
            if on_host:
                return on_host.data()
            if self._disk:
                return self._disk.read(name, pool)
        except _FAILURES as error:
            self._not_read(error)
        return None
