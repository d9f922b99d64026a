"""The prefix cache's host and disk tiers: a returning turn against a cold one, and the cost to another stream.

Conversations take turns on a device cache that has room for two of them. Each returning turn starts once all that came
before it has been saved. The defaults are the 27B's shapes with random weights, which needs a GPU with 80 GB, 64 GiB of
host memory, and 44 GiB of disk in --folder.
"""

import os
import random
import statistics
import tempfile
import time
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import psutil

from coppice import Engine, EngineConfig, Request, SamplingParams
from coppice.engine.executor import LocalExecutor
from coppice.pair import resolve
from coppice.workers.group import Workers
from coppice.workers.offload.storage import Storage
from coppice_kernels.layouts import pages_for
from scripts.bench.harness import SHAPES, Parser, report

NEW_TOKENS = 100  # in a returning turn
STREAM_TOKENS = 4096  # the most that the other stream writes
TIMED_ROUNDS = 30


class Turn(NamedTuple):
    seconds: float  # to the first token
    from_host: int
    from_disk: int
    round_seconds: float | None  # the other stream's median meanwhile, if there is one


class Squeezable(Storage):
    is_squeezed = False

    def host_capacity(self, used: int) -> int:
        return 0 if self.is_squeezed else super().host_capacity(used)


class Server:
    """A new prefix cache, with the tiers of `config`, on workers that are loaded already."""

    def __init__(self, executor: LocalExecutor, config: EngineConfig) -> None:
        self.workers = executor.workers
        self._storage = executor.storage = Squeezable(config, self.workers.shards())
        self._engine = Engine(config, _executor=executor)

    def empty_host_tier(self) -> None:
        """As another program's need for memory would."""
        began, resident = time.perf_counter(), psutil.Process().memory_info().rss
        self._storage.is_squeezed = True
        while self._engine.counts()["host_cache_bytes"] or self._engine.busy:
            self._engine.step()
        self._storage.is_squeezed = False
        freed = (resident - psutil.Process().memory_info().rss) / 2**30
        report(run="emptying the host tier", seconds=round(time.perf_counter() - began, 2), freed_gib=round(freed, 1))

    def start_stream(self) -> None:
        self._engine.add(Request("stream", [1, 2, 3], SamplingParams(max_tokens=STREAM_TOKENS, ignore_eos=True)))

    def time_stream(self) -> float:
        """Its median round."""
        times: list[float] = []
        while len(times) < TIMED_ROUNDS:
            times += [time.perf_counter() for _ in self._engine.step()]
        return statistics.median(later - earlier for earlier, later in pairwise(times))

    def settle(self) -> None:
        self._engine.abort("stream")
        while self._engine.busy:
            self._engine.step()
        self.workers.flush()

    def take_turn(self, prompt: list[int]) -> Turn:
        began = time.perf_counter()
        self._engine.add(Request("turn", prompt, SamplingParams(max_tokens=1)))
        times = []
        first = None
        while first is None:
            for delta in self._engine.step():
                if delta.request_id == "turn":
                    first = delta
                else:
                    times.append(time.perf_counter())
        seconds = time.perf_counter() - began
        gaps = [later - earlier for earlier, later in pairwise(times)]
        assert first.reuse
        return Turn(seconds, first.reuse.from_host, first.reuse.from_disk, statistics.median(gaps) if gaps else None)


def drop_from_page_cache(folder: Path) -> None:
    """Or the disk's figure would be that of host memory."""
    os.sync()
    for path in folder.glob("*/*"):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def report_turns(name: str, turns: list[Turn], cold: Turn) -> None:
    seconds = statistics.median(turn.seconds for turn in turns)
    figures = {"first_token_seconds": round(seconds, 3), "times_sooner": round(cold.seconds / seconds, 2)}
    least = {tier: min(getattr(turn, tier) for turn in turns) for tier in ("from_host", "from_disk")}
    report(run=name, **figures, **least, each=[round(turn.seconds, 2) for turn in turns])


def report_stream(name: str, seconds: float | None, alone: float) -> None:
    ratio = seconds and round(seconds / alone, 3)
    report(run=f"a stream beside {name}, against alone", round_ratio=ratio)


def measure(config: EngineConfig, conversations: int, tokens: int, folder: Path) -> None:
    rng = random.Random(0)
    vocabulary = range(resolve(config).target.stack.vocab_size)
    histories = [rng.choices(vocabulary, k=tokens) for _ in range(conversations)]

    def come_back(history: list[int], *, beside_a_stream: bool = False) -> Turn:
        history += rng.choices(vocabulary, k=NEW_TOKENS)
        if not beside_a_stream:
            server.settle()
        return server.take_turn(history)

    with_disk = replace(config, disk_cache_dir=str(folder))
    executor = LocalExecutor(Workers.load(resolve(with_disk)))
    server = Server(executor, replace(config, host_cache_gb=0))
    server.take_turn(rng.choices(vocabulary, k=min(tokens, 2 * config.max_num_batched_tokens)))  # a warm-up
    cold = server.take_turn(histories[0])
    report_turns("cold, with no lower tier", [cold], cold)
    server.settle()

    server = Server(executor, with_disk)
    report_turns("cold, saved to both tiers", [server.take_turn(history) for history in histories], cold)
    report_turns("from host memory", [come_back(history) for history in histories], cold)
    server.settle()
    server.start_stream()
    alone = server.time_stream()
    report_stream("a restore", come_back(histories[0], beside_a_stream=True).round_seconds, alone)
    server.settle()

    server.empty_host_tier()
    drop_from_page_cache(folder)
    report_turns("from disk", [come_back(history) for history in histories[1:]], cold)
    server.settle()
    server.start_stream()
    alone = server.time_stream()
    report_stream("a restore from disk", come_back(histories[0], beside_a_stream=True).round_seconds, alone)
    report_stream("the saving of that prefix to host memory", server.time_stream(), alone)
    server.settle()


def main() -> None:
    parser = Parser(__doc__)
    parser.add_argument("--model", default=str(SHAPES / "qwen3.6-27b"), help="only its config.json is read")
    parser.add_argument("--drafter", default=str(SHAPES / "qwen3.6-27b-dflash"))
    parser.add_argument("--conversations", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=65_536, help="in each conversation")
    parser.add_argument("--folder", help="on the disk to measure; by default the system's temporary one")
    parser.add_argument("--disk-cache-gb", type=float, default=44)
    flags = parser.parse_for_gpu()
    longest = flags.tokens + 4 * NEW_TOKENS
    config = EngineConfig(
        model=flags.model,
        drafter=flags.drafter,
        load_format="dummy",
        language_model_only=True,
        tree_nodes=32,
        max_num_seqs=2,
        disk_cache_gb=flags.disk_cache_gb,
        max_model_len=max(longest, STREAM_TOKENS + 3),
        num_gpu_blocks_override=2 * pages_for(longest),
    )
    with tempfile.TemporaryDirectory(dir=flags.folder) as folder:
        measure(config, flags.conversations, flags.tokens, Path(folder))


if __name__ == "__main__":
    main()
