"""What a run learns from, and what it holds out.

A *group* is one prompt's answers, or one conversation's turns. It is held out whole or not at all.
"""

import logging
import random
from collections.abc import Sequence
from datetime import datetime
from functools import cache, partial
from itertools import chain
from pathlib import Path

import numpy as np

from ..errors import ConfigError
from ..models.spec import TargetSpec
from ..text.prompts import read_prompts
from ..text.tokenizer import Tokenizer, has_tokenizer
from .answers import FEWEST_ANSWER_TOKENS, Answer, answer_prompts
from .cards import free_memory
from .config import LONGEST_CONVERSATION, LONGEST_PROMPTED, TrainConfig
from .conversations import read_conversations

_MOST_HELD_OUT = 128
_FEW_HELD_OUT = 16
log = logging.getLogger(__name__)


def distinct_prompts(config: TrainConfig, files: Sequence[Path], longest: int) -> list[list[int]]:
    tokenizer = cache(lambda: Tokenizer(config.model))

    def as_of(file: Path) -> Tokenizer:
        """Some templates write the date, and a run that resumes on another day must find the same prompts."""
        tokenizer().chat.date = datetime.fromtimestamp(file.stat().st_mtime)
        return tokenizer()

    distinct: dict[tuple[int, ...], None] = {}
    for file in files:
        read = [tuple(prompt.token_ids) for prompt in read_prompts(file, partial(as_of, file))]
        fitting = [tokens for tokens in read if len(tokens) + FEWEST_ANSWER_TOKENS <= longest]
        before = len(distinct)
        distinct |= dict.fromkeys(fitting)
        used = len(distinct) - before
        text = f"{file}: using {used} of {len(read)} prompts"
        if used < len(fitting):
            text += f"; {len(fitting) - used} repeat others"
        if len(fitting) < len(read):
            text += f"; {len(read) - len(fitting)} leave no room in {longest} tokens (max_model_len)"
        log.info("%s", text)
    prompts = [list(tokens) for tokens in distinct]
    random.Random(0).shuffle(prompts)
    return prompts


def unused_token(config: TrainConfig, answers: Sequence[Answer], vocab_size: int) -> int:
    """The rarest token in the data; among those, a special one if possible, and then the last."""
    counts = np.zeros(vocab_size, np.int64)
    for answer in answers:
        np.add.at(counts, answer.tokens, 1)
    special = set(Tokenizer(config.model).special_ids if has_tokenizer(config.model) else ())
    return max(np.flatnonzero(counts == counts.min()).tolist(), key=lambda token: (token in special, token))


def _longest(config: TrainConfig, target: TargetSpec, default: int) -> int:
    return min(config.max_model_len or default, target.max_positions)


def read_files(
    config: TrainConfig,
    target: TargetSpec,
    prompt_files: Sequence[Path],
    logs: Sequence[Path],
    log_sizes: Sequence[int | None],
) -> tuple[list[list[int]], list[list[Answer]]]:
    """The prompts, and the conversations."""
    longest = _longest(config, target, LONGEST_PROMPTED)
    longest_logged = _longest(config, target, LONGEST_CONVERSATION)
    prompts = distinct_prompts(config, prompt_files, longest)
    groups = read_conversations(config.model, logs, longest_logged, target.max_positions, log_sizes)
    if not prompts and not groups:
        longest = longest if prompt_files else longest_logged
        problem = "no prompt leaves room for an answer of two tokens or more"
        if longest == target.max_positions:
            raise ConfigError(f"the model's limit is {longest} tokens, and {problem}; give shorter ones")
        raise ConfigError(f"max_model_len is {longest}, and {problem}; raise it, or shorten them")
    vocab_size = target.stack.vocab_size
    for tokens in chain(map(np.array, prompts), (answer.tokens for answer in chain(*groups))):
        if not len(tokens) or not 0 <= np.min(tokens) <= np.max(tokens) < vocab_size:
            raise ConfigError(f"a prompt is empty or has token ids outside 0 to {vocab_size - 1}; use {config.model}'s")
    return prompts, groups


def answered(config: TrainConfig, target: TargetSpec, prompts: list[list[int]], folder: Path) -> list[list[Answer]]:
    """A group for each prompt that gets an answer to learn from."""
    if not prompts:
        return []
    longest = min(_longest(config, target, LONGEST_PROMPTED), max(map(len, prompts)) + config.max_tokens)
    by_temperature = []
    for temperature in config.temperatures:
        by_temperature.append(answer_prompts(config, prompts, longest, temperature, folder))
        free_memory()
    groups = (
        [answer for answer in answers if answer.output_length >= FEWEST_ANSWER_TOKENS]
        for answers in zip(*by_temperature, strict=True)
    )
    return [group for group in groups if group]


def split(config: TrainConfig, groups: list[list[Answer]]) -> tuple[list[list[Answer]], list[list[Answer]]]:
    """Those that are learnt, and those that are held out."""
    if not groups:
        raise ConfigError("prompts: every answer ends at its first token; give prompts that call for longer ones")
    groups = list(groups)
    random.Random(0).shuffle(groups)
    count = min(len(groups) // 20, _MOST_HELD_OUT)
    if config.drafter:  # it must not come out worse, which only unseen answers can show
        if len(groups) < 2:
            raise ConfigError("there is only one prompt or conversation, and one must be held out; give more")
        count = max(count, min(len(groups) // 5, _FEW_HELD_OUT), 1)
    return groups[count:], groups[:count]
