"""Features that are computed once and kept on disk, so that training needs no target."""

import hashlib
import json
import logging
import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from datetime import timedelta
from pathlib import Path

import numpy as np
import torch

from ..devices import choose_device, choose_dtype, upload
from ..errors import ConfigError
from ..link.member import Member
from ..models.decoder import Target
from ..models.shards import Ranks
from ..pair import Pair
from .answers import Answer
from .cards import RANK_SECONDS, connected_ranks
from .features import Features, walk
from .prefixes import PrefixTree

_FORMAT_VERSION = 1
_ROWS_READ_AT_ONCE = 2048
_REPORT_SECONDS = 15
log = logging.getLogger(__name__)


class Recording:
    """A file of raw rows, in the order of the answers' `PrefixTree`. It only grows, so a kill spoils at most a row.

    Its name holds a hash of all that the rows depend on. Any other file in its folder is stale.
    """

    def __init__(self, folder: Path, pair: Pair, taps: tuple[int, ...], answers: Sequence[Answer]) -> None:
        config = pair.config
        self.pair = pair
        self.tree = PrefixTree(answer.tokens for answer in answers)
        self._taps = taps
        self._dtype = choose_dtype(config, choose_device(config))
        self._row_bytes = len(taps) * pair.target.stack.hidden_size * self._dtype.itemsize
        source = [config.model, config.revision, config.load_format, config.quantization, str(self._dtype), taps]
        digest = hashlib.sha256(json.dumps(source).encode())
        for branch in self.tree.branches:
            digest.update(f"{branch.parent},{len(branch.tokens)};".encode() + branch.tokens.tobytes())
        self.path = folder / f"v{_FORMAT_VERSION}-{digest.hexdigest()[:32]}.bin"

    @property
    def nbytes(self) -> int:
        """When it is whole."""
        return self.tree.rows * self._row_bytes

    def known_rows(self) -> int:
        return self.path.stat().st_size // self._row_bytes if self.path.exists() else 0

    def room(self) -> int:
        """The bytes that it could have, with those of its own file and of stale ones."""
        held = sum(file.stat().st_size for file in self.path.parent.glob("*.bin"))
        return shutil.disk_usage(self.path.parent.parent).free + held

    def write(self, device: torch.device, ranks: Ranks, known_rows: int) -> Iterator[None]:
        """One rank's part, a span at a time. Every rank has all the taps, and rank 0 writes them."""
        target = Target(self.pair.target_weights(device, self._dtype), self.pair.target, ranks)
        for tapped in walk(target, self.tree, self._taps, known_rows):
            if ranks.rank == 0:
                with self.path.open("ab") as file:
                    file.write(tapped.cpu().view(torch.uint8).numpy().data)
            yield

    def read(self, device: torch.device, answers: Sequence[Answer]) -> Features:
        file = np.memmap(self.path, np.uint8, "r", shape=(self.tree.rows, self._row_bytes))
        rows = [self.tree.rows_of(answer.tokens) for answer in answers]
        wanted = np.unique(np.concatenate(rows))
        tapped = torch.empty(len(wanted), self._row_bytes, dtype=torch.uint8, device=device)
        for first in range(0, len(wanted), _ROWS_READ_AT_ONCE):
            some = slice(first, first + _ROWS_READ_AT_ONCE)
            tapped[some] = upload(device, torch.from_numpy(file[wanted[some]]))
        return Features(tapped.view(self._dtype), [np.searchsorted(wanted, own) for own in rows])

    def trim(self) -> None:
        """To whole rows, in a folder of its own. Only its owner may read it, since text can be had from the states."""
        self.path.parent.mkdir(exist_ok=True)
        for stale in set(self.path.parent.glob("*.bin")) - {self.path}:
            log.info("deleting %s, which was recorded for other data, taps or another model", stale)
            stale.unlink()
        self.path.touch(0o600)
        with self.path.open("r+b") as file:
            file.truncate(self.known_rows() * self._row_bytes)


class _Recorder(Member):
    """It is asked for one span at a time, so that it stops writing when the command is killed."""

    def begin(self, recording: Recording, known_rows: int) -> None:
        self._spans = recording.write(self.device, self.ranks, known_rows)

    def advance(self) -> OSError | None:
        try:
            return next(self._spans)
        except OSError as error:
            return error


def record(recording: Recording) -> None:
    """The rows that its file still lacks."""
    config = recording.pair.config
    total = recording.tree.rows
    try:
        recording.trim()
        known = recording.known_rows()
        if known == total:
            return
        log.info("recording features of %d tokens in %s: %.1f GiB", total, recording.path, recording.nbytes / 2**30)
        with ExitStack() as stack:
            if config.tensor_parallel_size == 1:
                spans = recording.write(choose_device(config), Ranks(), known)
            else:
                spans = _on_ranks(stack, recording, known)
            began = reported = time.monotonic()
            for _ in spans:
                now = time.monotonic()
                done = recording.known_rows()
                if now - reported > _REPORT_SECONDS and done > known:
                    reported = now
                    left = timedelta(seconds=round((total - done) * (now - began) / (done - known)))
                    log.info("recorded %d of %d tokens (%s left)", done, total, left)
    except OSError as error:
        raise ConfigError(f"{recording.path} cannot be written ({error}); make room, and repeat the command") from None


def _on_ranks(stack: ExitStack, recording: Recording, known_rows: int) -> Iterator[None]:
    ranks = stack.enter_context(connected_ranks(recording.pair.config, _Recorder))
    ranks.call("begin", recording, known_rows, seconds=RANK_SECONDS)
    while recording.known_rows() < recording.tree.rows:
        if error := ranks.call("advance", seconds=RANK_SECONDS)[0]:
            raise error
        yield
