"""A Weaver head against our `parent` head, trained on the same answers over the same frozen drafter. It needs a GPU.

    python -m scripts.bench.weaver --train train_*.jsonl --evaluate eval_*.jsonl

Trees of 32 nodes, with no copies, are replayed over the target's answers to the evaluation prompts, greedy and at
temperature 1. Weaver's trees are also grown in as many waves as there are depths, which settles them best first.
If the drafter has a head, that is left out. Engine flags pass through.
"""

import json
import random
import shutil
import tempfile
from dataclasses import replace
from itertools import chain
from pathlib import Path
from statistics import mean
from unittest.mock import patch

from coppice import SamplingParams
from coppice.bench.replay import read, replay
from coppice.engine.executor import LocalExecutor
from coppice.pair import resolve
from coppice.train.config import TrainConfig
from coppice.train.run import train
from coppice.workers.drafters import waves
from coppice.workers.group import Workers
from scripts.bench.copies import answer
from scripts.bench.harness import Parser, free_memory, prompts_of, report
from scripts.bench.learning import without_head

NODES = 32


def train_heads(settings: TrainConfig, prompts: list[list[int]], folder: Path) -> dict[str, str]:
    file = folder / "prompts.jsonl"
    file.write_text("".join(json.dumps({"prompt_token_ids": prompt}) + "\n" for prompt in prompts))
    train(replace(settings, head="parent"), [file], [], folder / "parent")
    shutil.copytree(folder / "parent" / "training", folder / "weaver" / "training")  # the answers
    train(replace(settings, head="weaver"), [file], [], folder / "weaver")
    return {head: str(folder / head) for head in ("parent", "weaver")}


def main() -> None:
    parser = Parser(__doc__)
    parser.add_argument("--train", nargs="+", type=Path, required=True)
    parser.add_argument("--evaluate", nargs="+", type=Path, required=True)
    parser.add_argument("--prompts", type=int, default=8000, help="to train on")
    parser.add_argument("--each", type=int, default=20, help="prompts of each file to evaluate on")
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--max-tokens", type=int, default=192)
    flags, config = parser.parse_with_engine(
        tree_nodes=NODES, drafter_quantization="none", max_num_seqs=16, max_model_len=1024
    )
    prompts = [prompt for path in flags.train for prompt in prompts_of(path, config)]
    random.Random(0).shuffle(prompts)
    unseen = [prompt for path in flags.evaluate for prompt in prompts_of(path, config)[: flags.each]]
    with tempfile.TemporaryDirectory() as scratch:
        plain = without_head(config, Path(scratch, "plain"))
        settings = TrainConfig(
            model=config.model,
            drafter=plain,
            freeze_drafter=True,
            temperatures=(0.0, 1.0),
            max_tokens=flags.max_tokens,
            max_model_len=640,
            max_num_seqs=1024,
            steps=flags.steps,
        )
        drafters = {"plain": plain} | train_heads(settings, prompts[: flags.prompts], Path(scratch))
        samplings = [SamplingParams(max_tokens=flags.max_tokens, temperature=heat) for heat in (0, 1)]
        answers = {sampling.temperature: answer(config, unseen, sampling) for sampling in samplings}

        def measure(drafter: str) -> dict[float, float]:
            free_memory()
            workers = LocalExecutor(Workers.load(resolve(replace(config, drafter=drafter)))).workers
            assert workers.drafter
            readings = {heat: [read(workers.target, *one) for one in answered] for heat, answered in answers.items()}
            return {heat: mean(chain(*replay(workers.drafter, own, NODES))) for heat, own in readings.items()}

        tokens = {name: measure(drafter) for name, drafter in drafters.items()}
        with patch.object(waves, "_WAVES", NODES):
            tokens["best first"] = measure(drafters["weaver"])
    for heat in answers:
        own = {name: by_heat[heat] for name, by_heat in tokens.items()}
        report(
            temperature=heat,
            tokens_per_round={name: round(value, 3) for name, value in own.items()},
            weaver_over_parent=round(own["weaver"] / own["parent"], 3),
            waves_over_best_first=round(own["weaver"] / own["best first"], 3),
        )


if __name__ == "__main__":
    main()
