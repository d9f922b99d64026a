"""Carrying out the engine's moves for one worker, on threads beside its steps."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial
from itertools import count
from pathlib import Path
from queue import SimpleQueue

import torch
from torch import Tensor

from ...devices import mark_queued_work
from ...steps.moves import Drop, Erase, Move, Part, Restore, Save, Snapshot, Spot
from .disk import Disk
from .lane import BUFFER_BYTES, Lane

_READERS = 8  # one thread cannot checksum as fast as an SSD reads
log = logging.getLogger(__name__)


def _warn(failures: Iterator[int], verb: str, error: object) -> None:
    """A full or damaged disk fails for every entry, so only the 1st, 2nd, 4th, 8th and so on are logged."""
    if next(failures).bit_count() == 1:
        log.warning("a prefix cache entry could not be %s, so it may be prefilled again: %s", verb, error)


class Mover:
    """Moves take effect in order, after all of the steps before them.

    A save reads the device while later steps run, so a step must first `wait_for` the spots that it will write.
    """

    def __init__(
        self, name: str, pages: Sequence[Tensor], slots: Sequence[Tensor], device: torch.device, folder: Path | None
    ) -> None:
        """The first axis of each of `pages` is the page's number, and that of each of `slots` the slot's."""
        self._pages = [tensor for tensor in pages if tensor.numel()]
        self._slots = list(slots)
        self._device = device
        self._disk = Disk(folder, name, partial(_warn, count(1), "written")) if folder else None
        self.part = Part(
            name,
            page_bytes=sum(tensor[0].nbytes for tensor in self._pages),
            snapshot_bytes=sum(tensor[0].nbytes for tensor in self._slots),
            layout=str([(str(tensor.dtype), *tensor.shape[1:]) for tensor in (*self._pages, *self._slots)]),
        )
        self._saver = ThreadPoolExecutor(1, "cache-save")
        saving, restoring = (torch.cuda.Stream(device) if device.type == "cuda" else None for _ in range(2))
        self._saving_lane = Lane(saving)
        self._restorer = ThreadPoolExecutor(_READERS, "cache-restore")
        self._restoring_lanes = [Lane(restoring) for _ in range(_READERS)]
        self._on_host: dict[str, Future[Tensor]] = {}  # by name
        self._last_saves: dict[Spot, Future[None]] = {}
        self._restore: tuple[int, list[Future[list[str]]]] | None = None  # the latest: its number, and its tasks
        self._failed_reads = count(1)

    def copy_to_snapshot(self, slot: int, snapshot_slot: int) -> None:
        self.wait_for([Spot(is_snapshot=True, number=snapshot_slot)])
        self.copy_slot(slot, snapshot_slot)

    def copy_slot(self, source: int, destination: int) -> None:
        for tensor in self._slots:
            tensor[destination] = tensor[source]

    def wait_for(self, spots: Iterable[Spot]) -> None:
        """Until no save is reading them."""
        wait(self._take_saves(spots))

    def run(self, moves: Sequence[Move]) -> None:
        if not moves:
            return
        after_queued_work = mark_queued_work(self._device)
        for move in moves:
            match move:
                case Snapshot():
                    self.copy_to_snapshot(move.slot, move.snapshot_slot)
                    after_queued_work = mark_queued_work(self._device)
                case Save():
                    self._start_save(move, after_queued_work)
                case Drop():
                    self._drop(move.name)
                case Erase():
                    assert self._disk
                    self._disk.erase(move.files)
                case Restore():
                    self._start_restore(move, after_queued_work)

    def restored(self, number: int) -> list[str] | None:
        """The names of the entries that this restore could not bring back, or None until it has ended."""
        if self._restore is None or self._restore[0] != number:
            return None
        _, tasks = self._restore
        if not all(task.done() for task in tasks):
            return None
        return [name for task in tasks for name in task.result()]

    def flush(self) -> None:
        """Wait until all that has been saved is in host memory, and on the disk."""
        self._saver.submit(lambda: None).result()
        if self._disk:
            self._disk.flush()

    def _tensors(self, spot: Spot) -> list[Tensor]:
        return [tensor[spot.number] for tensor in (self._slots if spot.is_snapshot else self._pages)]

    def _size(self, spot: Spot) -> int:
        return self.part.snapshot_bytes if spot.is_snapshot else self.part.page_bytes

    def _take_saves(self, spots: Iterable[Spot]) -> list[Future[None]]:
        return [self._last_saves.pop(spot) for spot in spots if spot in self._last_saves]

    def _start_save(self, save: Save, after_queued_work: Callable[[], None]) -> None:
        def download() -> Tensor:
            after_queued_work()
            return self._saving_lane.download(self._tensors(save.spot))

        data = self._saver.submit(download)
        self._last_saves[save.spot] = self._saver.submit(lambda: None)  # `data` itself would keep the bytes alive
        if save.to_host:
            self._on_host[save.name] = data
        if save.to_disk:
            assert self._disk
            self._disk.write(save.name, data, self._size(save.spot))
            if not save.to_host:
                self._disk.left_host_tier(save.name)

    def _drop(self, name: str) -> None:
        del self._on_host[name]
        if self._disk:
            self._disk.left_host_tier(name)

    def _start_restore(self, restore: Restore, after_queued_work: Callable[[], None]) -> None:
        saves = self._take_saves(restore.spots.values())
        on_host = {name: self._on_host.get(name) for name in restore.spots}
        snapshots = [[name] for name, spot in restore.spots.items() if spot.is_snapshot]
        pages = [name for name, spot in restore.spots.items() if not spot.is_snapshot]
        at_once = max(BUFFER_BYTES // max(self.part.page_bytes, 1), 1)
        batches = SimpleQueue[list[str]]()
        for batch in (*snapshots, *(pages[i : i + at_once] for i in range(0, len(pages), at_once)), *[[]] * _READERS):
            batches.put(batch)

        def load_share(reader: int) -> list[str]:
            after_queued_work()
            wait(saves)
            failed = []
            while names := batches.get():  # an empty batch ends each reader
                spots = {name: restore.spots[name] for name in names}
                fetched = {name: self._fetch(name, spot, on_host[name]) for name, spot in spots.items()}
                failed += [name for name, data in fetched.items() if data is None]
                entries = {spots[name].number: data for name, data in fetched.items() if data is not None}
                tensors = self._slots if spots[names[0]].is_snapshot else self._pages
                if entries and tensors:
                    self._restoring_lanes[reader].upload(tensors, entries)
            return failed

        self._restore = restore.number, [self._restorer.submit(load_share, reader) for reader in range(_READERS)]

    def _fetch(self, name: str, spot: Spot, on_host: Future[Tensor] | None) -> Tensor | None:
        try:
            if on_host:
                return on_host.result()
            assert self._disk
            return self._disk.read(name, self._size(spot))
        except (OSError, RuntimeError) as error:  # torch raises the second when memory runs out
            _warn(self._failed_reads, "read", error)
            return None
