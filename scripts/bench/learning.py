"""Tokens per round against requests served, for a plain drafter that learns its head. A CPU will do for a short run.

    python -m scripts.bench.learning --traffic train_*.jsonl --evaluate eval_*.jsonl --plot docs/learning.png

An engine answers the shuffled traffic, and learns whenever a group of requests has ended. At each of --points, what it
has saved is replayed at 32 nodes over the target's answers to other prompts, cut where they begin to loop. If the
drafter has a head, that is left out. Engine flags pass through.
"""

import argparse
import random
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from itertools import chain
from pathlib import Path
from statistics import mean

import torch

from coppice import Engine, EngineConfig, SamplingParams, generate
from coppice.bench.replay import read, replay
from coppice.engine.executor import LocalExecutor
from coppice.pair import resolve
from coppice.train.config import TrainConfig
from coppice.train.export import with_head
from coppice.train.run import train
from coppice.weights.config_file import ConfigFile
from coppice.weights.hub import HEAD_FILE
from coppice.weights.sources import Checkpoint
from coppice.weights.writing import write_config, write_weights
from coppice.workers.group import Workers
from scripts.bench.copies import Answered, answer
from scripts.bench.harness import Parser, free_memory, prompts_of, report, write_prompts

NODES = 32
GROUP = 50  # requests between idle times


def without_head(config: EngineConfig, folder: Path) -> str:
    """The drafter as any server can load it: plain, and in bfloat16."""
    source = resolve(config).folder("drafter")
    stored = Checkpoint(source, torch.device("cpu"), torch.bfloat16)
    tensors = {name: stored.read(name, tuple(shape)) for name, shape in stored.shapes().items() if "_scale" not in name}
    write_weights(folder / "model.safetensors", tensors, "bfloat16")
    write_config(folder, with_head(TrainConfig(head="none"), ConfigFile(source / "config.json").values))
    return str(folder)


def answer_files(
    config: EngineConfig, files: list[Path], each: int | None, sampling: SamplingParams
) -> dict[str, list[Answered]]:
    return {path.stem: answer(config, prompts_of(path, config)[:each], sampling) for path in files}


class Exam:
    """Sets of answers, which the target reads once for all the drafters that are replayed over them."""

    def __init__(self, config: EngineConfig, sets: Mapping[str, list[Answered]]) -> None:
        self._config = replace(config, tree_nodes=NODES)
        target = self._workers(self._config).target
        self._readings = {name: [read(target, *one) for one in answers] for name, answers in sets.items()}

    @staticmethod
    def _workers(config: EngineConfig) -> Workers:
        free_memory()
        return LocalExecutor(Workers.load(resolve(config))).workers

    def tokens_per_round(self, drafter: str, copies: bool) -> dict[str, float]:
        worker = self._workers(replace(self._config, drafter=drafter, copy_drafts=copies)).drafter
        assert worker
        return {name: mean(chain(*replay(worker, readings, NODES))) for name, readings in self._readings.items()}


def plot(curves: dict[str, dict[int, float]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 3.5), layout="constrained")
    axes = figure.subplots()
    for name, curve in curves.items():
        axes.plot(list(curve), list(curve.values()), marker="o", label=name)
    axes.set(xlabel="requests served", ylabel=f"tokens a round, at {NODES} nodes")
    axes.legend()
    figure.savefig(path, dpi=110)


def train_offline(config: EngineConfig, traffic: list[list[int]], max_tokens: int, steps: int, folder: Path) -> str:
    """The head that `coppice train` makes of the same requests."""
    prompts = write_prompts(folder / "traffic.jsonl", traffic)
    settings = TrainConfig(
        model=config.model,
        drafter=config.drafter,
        freeze_drafter=True,
        temperatures=(0.0,),
        max_tokens=max_tokens,
        max_num_seqs=128,
        steps=steps,
    )
    (folder / "offline" / "model.safetensors").unlink(missing_ok=True)  # the answers of an earlier run stay
    train(settings, [prompts], [], folder / "offline")
    return str(folder / "offline")


def measure(flags: argparse.Namespace, config: EngineConfig, folder: Path) -> dict[str, dict[int, float]]:
    plain = without_head(config, folder / "plain")
    learned = Path(config.learned_dir or folder / "learned")
    config = replace(config, drafter=plain, learned_dir=None)
    sampling = SamplingParams(max_tokens=flags.max_tokens)
    exam = Exam(config, answer_files(config, flags.evaluate, flags.each, sampling))

    def examine(name: str, drafter: str, copies: bool, **facts: int) -> float:
        by_set = exam.tokens_per_round(drafter, copies)
        figures = {key: round(value, 3) for key, value in (by_set | {"mean": mean(by_set.values())}).items()}
        report(variant=name, **facts, **figures)
        return figures["mean"]

    traffic = [prompt for path in flags.traffic for prompt in prompts_of(path, config)]
    traffic = [prompt for prompt in traffic if len(prompt) + flags.max_tokens <= (config.max_model_len or 0)]
    if len(traffic) < max(flags.points):
        raise SystemExit(f"--traffic has {len(traffic)} prompts that fit; give more, or lower --points")
    random.Random(0).shuffle(traffic)
    engine = Engine(replace(config, learned_dir=str(learned)))
    curves: dict[str, dict[int, float]] = {"without copies": {}, "with copies": {}}
    served = 0
    for point in sorted(flags.points):
        while served < point:
            group = traffic[served : min(served + GROUP, point)]
            served += len(list(generate(engine, group, sampling, config.max_num_seqs)))
            while engine.learn():
                pass
        drafter = str(learned) if (learned / HEAD_FILE).exists() else plain
        facts = {"requests": served, **{name: engine.counts()[f"learning_{name}"] for name in ("rounds", "heads")}}
        for name, curve in curves.items():
            curve[served] = examine(name, drafter, name == "with copies", **facts)
    del engine
    free_memory()
    for steps in flags.offline_steps:
        offline = train_offline(config, traffic[:served], flags.max_tokens, steps, folder)
        for name in curves:
            examine(f"trained offline, {name}", offline, name == "with copies", requests=served, steps=steps)
    return curves


def main() -> None:
    parser = Parser(__doc__)
    parser.add_argument("--traffic", nargs="+", type=Path, required=True)
    parser.add_argument("--evaluate", nargs="+", type=Path, required=True)
    parser.add_argument("--each", type=int, help="prompts to take from each file of --evaluate; by default all")
    parser.add_argument("--points", nargs="+", type=int, default=[0, 100, 250, 500, 1000, 2000])
    parser.add_argument("--max-tokens", type=int, default=256)
    parser.add_argument(
        "--offline-steps", nargs="+", type=int, default=[], help="also train heads on the traffic with `coppice train`"
    )
    parser.add_argument("--plot", type=Path)
    flags, config = parser.parse_with_engine(tree_nodes=NODES, max_model_len=1024)
    with tempfile.TemporaryDirectory() as folder:
        curves = measure(flags, config, Path(folder))
    if flags.plot:
        plot(curves, flags.plot)


if __name__ == "__main__":
    main()
