"""The prefix cache's host and disk tiers: a returning turn against a cold one, and the cost to another stream.

Conversations take turns on a device cache that has room for two of them. The defaults are the 27B's shapes with random
weights, which needs a GPU with 80 GB, 64 GiB of host memory, and 44 GiB of disk in --folder.
"""

import argparse
import gc
import json
import os
import random
import statistics
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import torch

from coppice import Engine, EngineConfig, Request, SamplingParams
from coppice.engine.executor import LocalExecutor
from coppice.pair import resolve
from coppice.workers.group import Workers
from coppice_kernels.fused.as_sm86 import run_as_sm86
from coppice_kernels.layouts import pages_for

SHAPES = Path(__file__).parent / "shapes"
NEW_TOKENS = 100  # in a returning turn
STREAM_TOKENS = 4096  # the most that the other stream writes
QUIET_ROUNDS = 30


class Turn(NamedTuple):
    seconds: float  # to the first token
    from_host: int
    from_disk: int
    round_seconds: float | None  # the other stream's median meanwhile, if there is one


@contextmanager
def started(config: EngineConfig) -> Iterator[Engine]:
    gc.collect()  # the engine before
    torch.cuda.empty_cache()
    workers = Workers.load(resolve(config))
    yield Engine(config, _executor=LocalExecutor(workers))
    workers.flush()


def start_stream(engine: Engine) -> float:
    """Returns its median round, with nothing else going on."""
    engine.add(Request("stream", [1, 2, 3], SamplingParams(max_tokens=STREAM_TOKENS, ignore_eos=True)))
    times: list[float] = []
    while len(times) < QUIET_ROUNDS:
        times += [time.perf_counter() for _ in engine.step()]
    return statistics.median(later - earlier for earlier, later in pairwise(times))


def take_turn(engine: Engine, prompt: list[int]) -> Turn:
    began = time.perf_counter()
    engine.add(Request("turn", prompt, SamplingParams(max_tokens=1)))
    times = []
    first = None
    while first is None:
        for delta in engine.step():
            if delta.request_id == "turn":
                first = delta
            else:
                times.append(time.perf_counter())
    seconds = time.perf_counter() - began
    engine.abort("stream")
    while engine.busy:
        engine.step()
    gaps = [later - earlier for earlier, later in pairwise(times)]
    assert first.reuse
    return Turn(seconds, first.reuse.from_host, first.reuse.from_disk, statistics.median(gaps) if gaps else None)


def drop_from_page_cache(folder: Path) -> None:
    """Or the disk's figure would be that of host memory."""
    os.sync()
    for path in folder.glob("*/*"):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def report(name: str, turns: list[Turn], cold: list[Turn]) -> None:
    seconds, cold_seconds = (statistics.median(turn.seconds for turn in some) for some in (turns, cold))
    figures = {"first_token_seconds": round(seconds, 3), "times_sooner": round(cold_seconds / seconds, 1)}
    least = {tier: min(getattr(turn, tier) for turn in turns) for tier in ("from_host", "from_disk")}
    print(json.dumps({"run": name, **figures, **least}), flush=True)


def report_stream(name: str, turn: Turn, usual: float | None) -> None:
    ratio = round(turn.round_seconds / usual, 3) if turn.round_seconds and usual else None
    print(json.dumps({"run": name, "round_ratio": ratio}), flush=True)


def measure(config: EngineConfig, conversations: int, tokens: int, folder: Path) -> None:
    rng = random.Random(0)
    vocabulary = range(resolve(config).target.stack.vocab_size)
    histories = [rng.choices(vocabulary, k=tokens) for _ in range(conversations)]
    beside_a_stream = rng.choices(vocabulary, k=tokens)

    def next_turn(history: list[int]) -> list[int]:
        history += rng.choices(vocabulary, k=NEW_TOKENS)
        return history

    with started(replace(config, host_cache_gb=0)) as engine:
        cold = [take_turn(engine, history) for history in histories[:2]]
        report("cold, with no lower tier", cold, cold)
        start_stream(engine)
        unsaved = take_turn(engine, beside_a_stream)
    del engine

    config = replace(config, disk_cache_dir=str(folder))
    with started(config) as engine:
        report("cold, saved to both tiers", [take_turn(engine, history) for history in histories], cold)
        report("from host memory", [take_turn(engine, next_turn(history)) for history in histories], cold)
        quiet = start_stream(engine)
        report_stream("a stream beside a restore, against alone", take_turn(engine, next_turn(histories[0])), quiet)
        start_stream(engine)
        saved = take_turn(engine, beside_a_stream)
        report_stream("a stream beside a prefill that is saved, against one that is not", saved, unsaved.round_seconds)
    del engine

    drop_from_page_cache(folder)
    with started(config) as engine:
        report("from disk, after a restart", [take_turn(engine, next_turn(history)) for history in histories], cold)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=str(SHAPES / "qwen3.6-27b"), help="only its config.json is read")
    parser.add_argument("--drafter", default=str(SHAPES / "qwen3.6-27b-dflash"))
    parser.add_argument("--conversations", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=65_536, help="in each conversation")
    parser.add_argument("--folder", help="on the disk to measure; by default the system's temporary one")
    parser.add_argument("--disk-cache-gb", type=float, default=44)
    parser.add_argument("--as-sm86", action="store_true")
    flags = parser.parse_args()
    if flags.as_sm86:
        run_as_sm86(whole_gpu=True)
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
