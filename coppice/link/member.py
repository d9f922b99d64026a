"""One rank's side of the trial: opening each way to the other ranks, checking its sums and timing them."""

import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from coppice_kernels import ops_for
from coppice_kernels.channel import INBOX_BYTES, Channel

from ..models.shards import Ranks
from . import memory
from .direct import SHARED_BYTES, DirectRanks

_WIDTH = 5120  # the 27B's
_ROWS = (32, 128, 2048)
_REPEATS = (16, 8, 2)
_PERIOD = 61  # of the values sent: a prime, so that a misplaced block shows, and small, so that bfloat16 holds the sums
OUR_WAYS = ("peer", "host")
TRIAL_SECONDS = 15  # NCCL's own start takes a few


class Timing(NamedTuple):
    """Seconds for one sum of the 27B's rows, with nothing to hide behind."""

    round: float  # of one stream
    full_round: float  # of several
    prefill: float

    @property
    def bytes_per_second(self) -> float:
        return _ROWS[2] * _WIDTH * torch.bfloat16.itemsize / self.prefill

    def __str__(self) -> str:
        return (
            f"a sum of {_ROWS[0]} rows takes {self.round * 1e6:.0f} µs, one of {_ROWS[1]} rows "
            f"{self.full_round * 1e6:.0f} µs, and a prefill's go at {self.bytes_per_second / 1e9:.1f} GB/s"
        )


class _RefusedError(Exception):
    """The driver does not allow this way. Every rank raises it, so they stay in step."""


class Member:
    """Every rank must make the same calls."""

    def __init__(self, rank: int, size: int, device: torch.device, meeting_file: str, seconds: float) -> None:
        """`seconds` is the longest that a rank waits for another. This does all that is slow but needs no link."""
        self.device = device
        self.ranks = self._library = Ranks.join(rank, size, device, meeting_file, seconds)
        self._seconds = seconds
        self._opened: dict[str, DirectRanks] = {}
        if size > 1 and device.type == "cuda":  # make the context, and compile the kernel
            own = torch.zeros(INBOX_BYTES, dtype=torch.uint8, device=device)
            ops_for(device).exchange(own.new_zeros(4), Channel.between(own, own, device, seconds)).cpu()

    def use_way(self, way: str) -> None:
        """Set `ranks` for serving, and give back the memory of the other ways."""
        self.ranks = self._library
        if way in OUR_WAYS:
            ranks = self._open(way)
            self.ranks = replace(ranks, channel=ranks.channel._replace(seconds=self._seconds))
        self._opened = {}
        self.ranks.sum(torch.zeros(1, device=self.device)).item()  # in new processes, this is where NCCL starts

    def try_way(self, way: str) -> Timing | str:
        """Its speed, or what is wrong with it. It may also hang, raise or crash."""
        try:
            ranks = self._open(way) if way in OUR_WAYS else self._library
        except _RefusedError as error:
            return str(error)
        repeats = _REPEATS if self.device.type == "cuda" else (1, 1, 1)
        outcomes = [self._time_sums(ranks, *size) for size in zip(_ROWS, repeats, strict=True)]
        if wrong := sum(wrong for _, wrong in outcomes):
            return f"its sums gave rank {ranks.rank} {wrong} wrong values"
        return Timing(*(seconds for seconds, _ in outcomes))

    def _open(self, way: str) -> DirectRanks:
        if way not in self._opened:
            own: list[Tensor] = []

            def make() -> Any:
                made, handle = (
                    memory.make_on_gpu(SHARED_BYTES, self.device)
                    if way == "peer"
                    else memory.make_on_host(SHARED_BYTES)
                )
                own.append(made)
                return handle

            def open_peers() -> None:
                if way == "peer":
                    own.append(memory.open_on_gpu(handle, SHARED_BYTES, self.device))
                    return
                own.append(memory.open_on_host(handle, SHARED_BYTES))
                for inbox in own if self.device.type == "cuda" else ():
                    memory.pin(inbox, self.device)

            rank = self._library.rank
            handle = self._on_both(make)[1 - rank]
            self._on_both(open_peers)
            self._opened[way] = DirectRanks.over(own[0], own[1], rank, self.device, TRIAL_SECONDS)
        return self._opened[way]

    def _on_both(self, action: Callable[[], Any]) -> list[Any]:
        """Each rank's result."""
        try:
            result = action()
        except (RuntimeError, OSError) as error:
            result = _RefusedError(str(error))
        results: list[Any] = [None, None]
        dist.all_gather_object(results, result)
        for result in results:
            if isinstance(result, _RefusedError):
                raise result
        return results

    def _time_sums(self, ranks: Ranks, rows: int, repeats: int) -> tuple[float, int]:
        """Seconds for each, and the wrong values. No two send the same, so stale data shows too."""
        count = repeats * rows * _WIDTH
        pattern = torch.arange(_PERIOD, dtype=torch.bfloat16, device=self.device).repeat(count // _PERIOD + 2)
        messages = pattern.new_empty(repeats, rows, _WIDTH)
        is_a_prefill = rows == _ROWS[-1]

        def add_up() -> None:
            for message in messages:
                ours, theirs = ranks.start_sum(message)() if is_a_prefill else (ranks.sum(message), None)
                if theirs is not None:
                    ours.add_(theirs)

        run = add_up
        wrong = 0
        for turn in range(3):
            if turn == 1 and self.device.type == "cuda" and not is_a_prefill:  # as in a round
                graph = torch.cuda.CUDAGraph()
                with torch.cuda.graph(graph, capture_error_mode="thread_local"):
                    add_up()
                run = graph.replay
            values = pattern[turn : turn + count].view_as(messages)
            messages.copy_(values if ranks.rank == 0 else 2 * values * (ranks.rank == 1) + 1)
            ranks.sum(messages.new_zeros(8))[0].item()  # lines the ranks up
            began = time.perf_counter()
            run()
            messages[-1, 0, 0].item()
            seconds = (time.perf_counter() - began) / repeats
            wrong += int((messages != 3 * values + (ranks.size - 1)).sum())
        return seconds, wrong
