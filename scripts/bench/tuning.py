"""What `coppice doctor --tune` gains from the rules' tilings, and how much it recovers from spoilt ones.

Rank 0's share of the 27B and its drafter have random weights. A round is both workers' steps, without the draw. The
spoilt tilings have one program for each multiprocessor and read nothing ahead. Nothing is stored.
"""

import json
import math
import os
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import torch

from coppice.doctor.tune import Job, rehearse_drafter, rehearse_target, round_job
from coppice.doctor.tuner import Tuner
from coppice.pair import Pair, resolve
from coppice_kernels import ops_for, tuning
from scripts.bench.harness import Parser, report, shapes


def shortened(name: str, layers: int, folder: Path, **settings: Any) -> Pair:
    """Released shapes with only the first layers. Their configs are written to the folder."""
    config = shapes(name, **settings)
    for setting in ("model", "drafter"):
        values = json.loads(Path(getattr(config, setting), "config.json").read_text())
        if setting == "model":
            values["num_hidden_layers"] = layers
        else:
            taps = values["dflash_config"]["target_layer_ids"]
            values["num_target_layers"], taps[:] = layers, range(len(taps))
        (folder / setting).mkdir()
        (folder / setting / "config.json").write_text(json.dumps(values))
    return resolve(replace(config, model=str(folder / "model"), drafter=str(folder / "drafter")))


def spoilt(tiling: tuning.Fields) -> tuning.Fields:
    return tiling | {"stages": 1, "resident": 1}


@torch.no_grad()
def main() -> None:
    parser = Parser(__doc__)
    parser.add_argument("--shapes", default="qwen3.6-27b")
    parser.add_argument("--layers", type=int, default=64)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--rounds", nargs="+", default=["1x32", "8x16"], metavar="STREAMSxNODES")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--seconds", type=float, default=math.inf, help="for compiling")
    flags = parser.parse_for_gpu()
    began, device = time.monotonic(), torch.device("cuda", 0)
    kernels = ops_for(device)
    with tempfile.TemporaryDirectory() as folder:
        pair = shortened(flags.shapes, flags.layers, Path(folder), tensor_parallel_size=flags.ranks, max_num_seqs=8)
        rehearsals = rehearse_target(pair, device), rehearse_drafter(pair, device)
    rounds = {shape: [round_job(one, *map(int, shape.split("x"))) for one in rehearsals] for shape in flags.rounds}

    def prepared(job: Job) -> Callable[[], object]:
        job.settings[0]()
        return partial(job.make_step(), kernels)

    tuning.winners = {}
    with tuning.trying() as cases:
        for job in chain(*rounds.values()):
            prepared(job)()
    starts = {"rules": {}, "spoilt": {case.name: spoilt(case.tiling) for case in cases}}
    tuners = {name: Tuner(kernels, device, flags.threads, began + flags.seconds) for name in starts}
    for job in chain(*rounds.values()):
        for name, start in starts.items():
            tuning.winners = start
            job.settings[0]()
            tuners[name].prepare(job.make_step())
        report(compiled=job.name, seconds=round(time.monotonic() - began))

    began = time.monotonic()
    for shape, jobs in rounds.items():
        tables = dict(starts)
        for name, tuner in tuners.items():
            tuning.winners = starts[name]
            for job in jobs:
                job.settings[0]()
                tuner.improve(job.make_step(), job.settings)
            tables[f"tuned from {name}"] = tuning.winners
        graphs = []
        for table in tables.values():
            tuning.winners = table
            graphs += [tuner.clock.captured(prepared(job)) for job in jobs]
        for number, context in enumerate(("long", "short")):
            for job in jobs:
                job.settings[number]()
            times = [round(seconds * 1e3, 3) for seconds in tuner.clock.seconds(graphs)]
            parts = {name: times[2 * row : 2 * row + 2] for row, name in enumerate(tables)}
            speeds = {name: round(sum(parts["rules"]) / sum(both), 3) for name, both in parts.items()}
            report(round=shape, context=context, target_and_drafter_ms=parts, speed_over_rules=speeds)
        report(winners=tables["tuned from rules"], seconds=round(time.monotonic() - began, 1))


if __name__ == "__main__":
    main()
