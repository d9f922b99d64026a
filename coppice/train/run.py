"""`coppice train`, from prompt files to a drafter folder."""

import gc
import logging
import random
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import numpy as np

from ..devices import choose_device, choose_dtype
from ..engine import Engine
from ..errors import ConfigError
from ..models.decoder import Target
from ..models.drafter_spec import misfit, read_drafter
from ..models.shards import Ranks
from ..offline import generate
from ..pair import Pair, resolve
from ..prompts import read_prompts
from ..request import SamplingParams
from ..text import Tokenizer, has_tokenizer
from .answers import Answer, answer_prompts
from .config import TrainConfig
from .export import drafter_config, write_config, write_weights
from .trainer import Trainer

_MOST_HELD_OUT = 128
_EVALUATION_NODES = 64
log = logging.getLogger(__name__)


def _distinct_prompts(config: TrainConfig, files: Sequence[Path], longest: int) -> list[list[int]]:
    tokenizer = cache(lambda: Tokenizer(config.model))
    read = [tuple(prompt.token_ids) for file in files for prompt in read_prompts(file, tokenizer)]
    prompts = [list(tokens) for tokens in dict.fromkeys(read) if len(tokens) + 2 <= longest]
    if not prompts:
        raise ConfigError(
            f"max_model_len is {longest}, and no prompt leaves room for an answer; raise it, or shorten the prompts"
        )
    if len(prompts) < len(read):
        log.info("left out %d prompts that repeat or do not fit in %d tokens", len(read) - len(prompts), longest)
    random.Random(0).shuffle(prompts)
    return prompts


def _unused_token(config: TrainConfig, answers: Sequence[Answer], vocab_size: int) -> int:
    """The rarest token in the data; among those, a special one if possible, and then the last."""
    counts = np.bincount(np.concatenate([answer.tokens for answer in answers]), minlength=vocab_size)
    special = set(Tokenizer(config.model).special_ids if has_tokenizer(config.model) else ())
    return max(np.flatnonzero(counts == counts.min()).tolist(), key=lambda token: (token in special, token))


def _prepare(config: TrainConfig, pair: Pair, output: Path) -> None:
    """Fail before any slow work."""
    if (output / "model.safetensors").exists():
        raise ConfigError(
            f"output {output} already holds model.safetensors; choose another folder, or delete that file"
        )
    if (output / "config.json").exists() and not (output / "training").is_dir():
        raise ConfigError(f"output {output} holds a config.json that training did not write; choose another folder")
    try:
        (output / "training").mkdir(parents=True, exist_ok=True)
        write_config(output, drafter_config(config, pair.target, config.mask_token_id or 0))
    except OSError as error:
        raise ConfigError(f"output {output} cannot be written: {error}") from None
    if problem := misfit(read_drafter(output), pair.target):
        raise ConfigError(f"the drafter would not fit {config.model}: {problem}; change taps or mask_token_id")


def _tokens_per_round(config: TrainConfig, output: Path, answers: Sequence[Answer], longest: int) -> float:
    engine = Engine(
        config.engine(drafter=str(output), tree_nodes=_EVALUATION_NODES, max_model_len=longest, max_num_seqs=4)
    )
    prompts = [answer.tokens[: answer.prompt_length].tolist() for answer in answers]
    sampling = [SamplingParams(max_tokens=len(answer.tokens) - answer.prompt_length) for answer in answers]
    rounds = [count for done in generate(engine, prompts, sampling, 4) for count in done.tokens_per_round]
    return sum(rounds) / max(len(rounds), 1)


def train(config: TrainConfig, files: Sequence[Path], output: Path) -> None:
    pair = resolve(config.engine(speculation="off"))
    longest = min(config.max_model_len, pair.target.max_positions)
    prompts = _distinct_prompts(config, files, longest)
    longest = min(longest, max(map(len, prompts)) + config.max_tokens)
    _prepare(config, pair, output)

    answers = answer_prompts(config, prompts, longest, output / "training" / "answers.safetensors")
    answers = [answer for answer in answers if len(answer.tokens) - answer.prompt_length > 1]
    if not answers:
        raise ConfigError(
            "prompts: the target ended every answer at its first token; give prompts that call for longer ones"
        )
    split = min(len(answers) // 20, _MOST_HELD_OUT)
    held_out, seen = answers[:split], answers[split:]
    log.info(
        "training on %d answer tokens; %d answers are held out",
        sum(len(a.tokens) - a.prompt_length for a in seen),
        split,
    )
    if config.mask_token_id is None:
        write_config(
            output, drafter_config(config, pair.target, _unused_token(config, answers, pair.target.stack.vocab_size))
        )

    gc.collect()  # frees the answering engine's weights and cache
    device = choose_device(pair.config)
    target = Target(pair.target_weights(device, choose_dtype(pair.config, device)), pair.target, Ranks())
    trainer = Trainer(config, target, read_drafter(output), seen)
    steps = trainer.run(held_out)
    write_weights(output, trainer.tensors(), config.storage)
    log.info("wrote %s after %d steps", output, steps)
    del trainer, target
    if held_out:
        log.info(
            "held out: %.2f tokens a round with %d nodes",
            _tokens_per_round(config, output, held_out, longest),
            _EVALUATION_NODES,
        )
