"""A Weaver head against our `parent` head, trained on the same answers over the same frozen drafter. It needs a GPU.

    python -m scripts.bench.weaver --train train_*.jsonl --evaluate eval_*.jsonl

Trees of 32 nodes, with no copies, are replayed over the target's answers to the evaluation prompts, greedy and at
temperature 1. Weaver's trees are also grown in as many waves as there are depths, which settles them best first.
They and the drafter's own are also grown without the sampler's noise, which `parent` does not see.
If the drafter has a head, that is left out. Engine flags pass through.
"""

import argparse
import shutil
from dataclasses import replace
from itertools import chain
from pathlib import Path
from statistics import mean
from unittest.mock import patch

from coppice import EngineConfig, SamplingParams
from coppice.bench.replay import read, replay
from coppice.engine.executor import LocalExecutor
from coppice.pair import resolve
from coppice.train.config import TrainConfig
from coppice.train.run import train
from coppice.workers.drafters import draws, waves
from coppice.workers.group import Workers
from scripts.bench.copies import Answered, answer
from scripts.bench.harness import Parser, free_memory, prompts_of, report, training_prompts, working_folder
from scripts.bench.learning import without_head

TEMPERATURES = (0.0, 1.0)
TRAINING_TEMPERATURES = (0.0, 0.5, 1.0)


def with_head(head: str, flags: argparse.Namespace, config: EngineConfig, prompts: Path, folder: Path) -> str:
    """The target answers for the first head alone."""
    output = folder / head
    if not (output / "model.safetensors").exists():
        (output / "training").mkdir(parents=True, exist_ok=True)
        for answers in folder.glob("*/training/answers-*.safetensors"):
            if not (output / "training" / answers.name).exists():
                shutil.copy(answers, output / "training")
        settings = TrainConfig(
            model=config.model,
            drafter=config.drafter,
            freeze_drafter=True,
            head=head,
            temperatures=TRAINING_TEMPERATURES,
            max_tokens=flags.max_tokens,
            max_num_seqs=768,
            batch_size=64,
            patience=flags.steps,
            steps=flags.steps,
            max_minutes=flags.max_minutes,
        )
        train(settings, [prompts], [], output)
    return str(output)


def tokens_per_round(config: EngineConfig, answers: dict[float, list[Answered]]) -> dict[float, float]:
    """At each temperature."""
    free_memory()
    workers = LocalExecutor(Workers.load(resolve(config))).workers
    assert workers.drafter
    readings = {heat: [read(workers.target, *one) for one in answered] for heat, answered in answers.items()}
    return {heat: mean(chain(*replay(workers.drafter, own, int(config.tree_nodes)))) for heat, own in readings.items()}


def main() -> None:
    flags, config = Parser(__doc__).parse_for_training(steps=2200, max_num_seqs=64, max_model_len=1024)
    unseen = [prompt for path in flags.evaluate for prompt in prompts_of(path, config)[: flags.each]]
    samplings = [SamplingParams(max_tokens=flags.max_tokens, temperature=heat) for heat in TEMPERATURES]
    answers = {sampling.temperature: answer(config, unseen, sampling) for sampling in samplings}
    with working_folder(flags.folder) as folder:
        config = replace(config, drafter=without_head(config, folder / "plain"))
        prompts = training_prompts(flags, config, folder)
        tokens = {"plain": tokens_per_round(config, answers)}
        for head in ("parent", "weaver"):
            headed = replace(config, drafter=with_head(head, flags, config, prompts, folder))
            tokens[head] = tokens_per_round(headed, answers)
        with patch.object(waves, "_WAVES", config.tree_nodes):
            tokens["best first"] = tokens_per_round(headed, answers)
        with patch.object(draws, "_HOTTEST", 0.0):
            tokens["plain, with no noise"] = tokens_per_round(config, answers)
            tokens["weaver, with no noise"] = tokens_per_round(headed, answers)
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
