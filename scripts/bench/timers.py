"""What a round's timers cost: one engine runs short stretches of rounds with and without them, in turn.

It is rank 0's share of the 27B on random weights. Fewer layers make a round shorter, and so the test harder.
"""

import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from statistics import median, quantiles
from unittest.mock import patch

from coppice import Engine, Request, SamplingParams
from coppice.bench.forced import LoneRank
from coppice.engine.executor import LocalExecutor
from coppice.workers.drafters.audit import Audit
from coppice.workers.group import Workers
from scripts.bench.harness import Parser, report
from scripts.bench.tuning import shortened

_STRETCH = Audit.ROUNDS_APART  # so that each has one round that the drafter audits
_ACCEPTED = 2


def _stretch_seconds(engine: Engine, *, timed: bool) -> float:
    with ExitStack() as patches:
        if not timed:
            patches.enter_context(patch("coppice.workers.target.stopwatch", lambda _: None))
            for name, nothing in (("submitted", lambda: None), ("ended", lambda _, __, deltas: deltas)):
                patches.enter_context(patch.object(engine._timekeeper, name, nothing))
        for _ in range(2):  # those that were queued the other way
            engine.step()
        began = time.perf_counter()
        for _ in range(_STRETCH):
            engine.step()
        return time.perf_counter() - began


def main() -> None:
    parser = Parser(__doc__)
    parser.add_argument("--layers", type=int, default=64)
    parser.add_argument("--pairs", type=int, default=60, help="of stretches")
    flags = parser.parse_for_gpu()
    length = (2 * flags.pairs + 1) * (_STRETCH + 2) * _ACCEPTED + 1024
    limits = {"max_model_len": length, "num_gpu_blocks_override": length // 64 + 1, "max_num_batched_tokens": 64}
    rounds = {"max_num_seqs": 1, "tree_nodes": 32, "forced_path": _ACCEPTED}
    with tempfile.TemporaryDirectory() as folder:
        pair = shortened("qwen3.6-27b", flags.layers, Path(folder), tensor_parallel_size=2, **rounds, **limits)
        workers = Workers.load(pair, ranks=LoneRank(0, 2))
        engine = Engine(pair.config, _executor=LocalExecutor(workers))
    engine.add(Request("stream", list(range(64)), SamplingParams(temperature=0, ignore_eos=True)))
    _stretch_seconds(engine, timed=True)
    pairs = [[_stretch_seconds(engine, timed=timed) for timed in (True, False)] for _ in range(flags.pairs)]
    ratios = quantiles((timed / bare for timed, bare in pairs), n=4)
    round_ms = median(bare for _, bare in pairs) / _STRETCH * 1e3
    report(round_ms=round(round_ms, 3), quartiles_with_timers_over_without=[round(ratio, 4) for ratio in ratios])


if __name__ == "__main__":
    main()
