"""The engine under an agent's load, at the 27B's shapes with random weights and a forced path of 4.

    beside   a stream on a long context while another prompt, of half that length, is read; against each alone
    turns    the first token of a turn on that context, against a round there
    short    the first token of a prompt with no context
    streams  rounds of several streams, against one stream's
    packing  those rounds and a 512-token prefill, against --no-pack-weights

With --ranks 2 it runs rank 0's share, with the drafter and no link. Only the graphs that the chosen rows need are made.
"""

import random
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import pairwise
from statistics import median
from typing import NamedTuple

import torch

from coppice import Engine, EngineConfig, Request, SamplingParams
from coppice.bench.forced import LoneRank
from coppice.bench.probes import kernel_milliseconds
from coppice.engine import prefill_costs
from coppice.engine.executor import LocalExecutor
from coppice.pair import resolve
from coppice.workers.forced import ForcedTarget
from coppice.workers.group import Workers
from coppice_kernels.layouts import pages_for
from scripts.bench.harness import Parser, free_memory, report, shapes

ROWS = ("beside", "turns", "short", "streams", "packing")
NEW_TOKENS = (30, 100, 300, 600, 1000, 2000)
ROUND_SHAPES = ((1, 32), (4, 16), (8, 16), (16, 16))  # streams, nodes
ACCEPT = 4
REPEATS = 3
TIMED_ROUNDS = 30
STREAM_TOKENS = 4096  # the most that a stream writes


class Reading(NamedTuple):
    seconds: float  # to the prompt's first token
    stream: list[float]  # the times of the stream's rounds meanwhile


def milliseconds(seconds: float) -> float:
    return round(seconds * 1e3, 1)


class Load:
    def __init__(self, config: EngineConfig) -> None:
        free_memory()
        began = time.perf_counter()
        ranks = LoneRank(0, config.tensor_parallel_size)
        workers = Workers.load(resolve(config), ranks=ranks, make_target=partial(ForcedTarget, accept=ACCEPT))
        self.engine = Engine(config, _executor=LocalExecutor(workers))
        self._random = random.Random(0)
        self._streams: list[str] = []
        figures = {"run": "start", "seconds": round(time.perf_counter() - began, 1)}
        if workers.target.device.type == "cuda":
            free, total = torch.cuda.mem_get_info()
            figures["mib_outside_torch"] = (total - free - torch.cuda.memory_reserved()) >> 20
        report(**figures)

    def tokens(self, count: int) -> list[int]:
        return self._random.choices(range(self.engine.limits.vocab_size), k=count)

    def read(self, prompt: list[int]) -> Reading:
        began = time.perf_counter()
        self.engine.add(Request("prompt", prompt, SamplingParams(max_tokens=1)))
        times = []
        while True:
            served = {delta.request_id for delta in self.engine.step()}
            if not served.isdisjoint(self._streams):
                times.append(time.perf_counter())
            if "prompt" in served:
                return Reading(time.perf_counter() - began, times)

    def first_token(self, prompt: Callable[[], list[int]]) -> float:
        return median(self.read(prompt()).seconds for _ in range(REPEATS))

    def start_streams(self, prompts: list[list[int]], nodes: int) -> float:
        """Returns the time of a round of them all."""
        sampling = SamplingParams(
            max_tokens=STREAM_TOKENS, ignore_eos=True, tree_nodes=nodes, temperature=1, top_k=20, top_p=0.95
        )
        self._streams = [f"stream {number}" for number in range(len(prompts))]
        for name, prompt in zip(self._streams, prompts, strict=True):
            self.engine.add(Request(name, prompt, sampling))
        times: list[float] = []
        while len(times) <= TIMED_ROUNDS:
            deltas = self.engine.step()
            times += [time.perf_counter() for delta in deltas if delta.nodes and delta.request_id == self._streams[-1]]
        return median(later - earlier for earlier, later in pairwise(times))

    def stop_streams(self) -> None:
        for name in self._streams:
            self.engine.abort(name)
        while self.engine.busy:
            self.engine.step()

    def round_of(self, prompts: list[list[int]], nodes: int) -> float:
        seconds = self.start_streams(prompts, nodes)
        self.stop_streams()
        return seconds


def turns(load: Load, history: list[int], profile: bool) -> None:
    def turn(count: int) -> list[int]:
        history.extend(load.tokens(count))
        return history

    one_round = load.round_of([turn(1)], 32)
    times = {count: load.first_token(partial(turn, count)) for count in NEW_TOKENS}
    report(
        run="a turn's first token",
        round_ms=milliseconds(one_round),
        ms={count: milliseconds(seconds) for count, seconds in times.items()},
        shortest_over_round=round(times[NEW_TOKENS[0]] / one_round, 2),
    )
    if profile:
        report(run="the shortest turn's kernels", ms=kernel_milliseconds(lambda: load.read(turn(NEW_TOKENS[0]))))


def beside(load: Load, history: list[int], length: int, shares: list[float]) -> None:
    alone = load.read(load.tokens(length)).seconds
    for share in shares:
        prefill_costs.STREAM_SHARE = share
        one_round = load.start_streams([history + load.tokens(1)], 32)
        seconds, times = load.read(load.tokens(length))
        load.stop_streams()
        report(
            run="a stream beside a prompt",
            share_aimed_at=share,
            stream_over_alone=round(len(times) * one_round / seconds, 3),
            prefill_over_alone=round(seconds / alone, 2),
            tokens_a_step=length // len(times),
            round_alone_ms=milliseconds(one_round),
            prefill_alone_ms=milliseconds(alone),
            longest_pause_ms=milliseconds(
                max((later - earlier for earlier, later in pairwise(times)), default=seconds)
            ),
        )


def many_rows(load: Load, context: int) -> dict[str, float]:
    times = {
        f"{streams} x {nodes}": load.round_of([load.tokens(context) for _ in range(streams)], nodes)
        for streams, nodes in ROUND_SHAPES
    }
    return times | {"prefill of 512": load.first_token(partial(load.tokens, 512))}


def main() -> None:
    parser = Parser(__doc__)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=ROWS)
    parser.add_argument("--shapes", default="qwen3.6-27b", help="a folder of scripts/shapes")
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--context", type=int, default=65_536)
    parser.add_argument("--no-pack-weights", action="store_true")
    parser.add_argument("--profile", action="store_true", help="also list the kernels of the shortest turn")
    parser.add_argument(
        "--shares", nargs="+", type=float, default=[prefill_costs.STREAM_SHARE], help="for steps to be sized for"
    )
    flags = parser.parse_for_gpu()
    rows = set(flags.rows)
    has_history = bool(rows & {"beside", "turns"})
    has_streams = bool(rows & {"streams", "packing"})
    longest = flags.context * has_history + (REPEATS + 1) * sum(NEW_TOKENS) + STREAM_TOKENS
    config = shapes(
        flags.shapes,
        tensor_parallel_size=flags.ranks,
        pack_weights=not flags.no_pack_weights,
        language_model_only=True,
        host_cache_gb=0,
        max_model_len=longest,
        num_gpu_blocks_override=pages_for(longest + max(flags.context // 2 * has_history, 2**15 * has_streams)),
    )
    if not has_streams:
        config = replace(config, tree_nodes=32, copy_drafts=True, max_num_seqs=1 + ("beside" in rows))
    load = Load(config)

    if "short" in rows:
        times = {count: milliseconds(load.first_token(partial(load.tokens, count))) for count in NEW_TOKENS}
        report(run="a first token with no context", ms=times)
    if has_history:
        history = load.tokens(flags.context)
        report(run="a cold context", ms=milliseconds(load.read(history).seconds))
        if "turns" in rows:
            turns(load, history, flags.profile)
        if "beside" in rows:
            beside(load, history, flags.context // 2, flags.shares)
    if has_streams:
        measure = partial(many_rows, context=min(flags.context, 1024))
        default = measure(load)
        in_ms = {name: milliseconds(seconds) for name, seconds in default.items()}
        report(run="many rows", ms=in_ms, eight_streams_over_one=round(default["8 x 16"] / default["1 x 32"], 2))
    if "packing" in rows:
        del load
        unpacked = measure(Load(replace(config, pack_weights=False)))
        report(run="over --no-pack-weights", **{name: round(default[name] / unpacked[name], 2) for name in default})


if __name__ == "__main__":
    main()
