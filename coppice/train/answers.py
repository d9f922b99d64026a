"""The target's greedy answers, which are what a drafter learns from."""

import hashlib
import json
import logging
import time
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from ..engine import Engine
from ..errors import ConfigError
from ..offline import generate
from ..request import SamplingParams
from .config import TrainConfig

_FORMAT_VERSION = "1"
log = logging.getLogger(__name__)


class Answer(NamedTuple):
    tokens: np.ndarray  # the prompt, then the answer
    prompt_length: int


def _generate(config: TrainConfig, prompts: list[list[int]], longest: int) -> list[Answer]:
    at_once = min(config.max_num_seqs, len(prompts))
    engine = Engine(
        config.engine(
            speculation="off",
            enable_prefix_caching=False,
            max_model_len=longest,
            max_num_seqs=at_once,
            max_num_batched_tokens=min(max(2048, 16 * at_once), 32768),
        )
    )
    answers: list[Answer] = []
    began = time.monotonic()
    # In waves: refilling each slot as it frees would put a small prefill between all rounds.
    for first in range(0, len(prompts), at_once):
        wave = prompts[first : first + at_once]
        sampling = [SamplingParams(max_tokens=min(config.max_tokens, longest - len(prompt))) for prompt in wave]
        for prompt, completion in zip(wave, generate(engine, wave, sampling, at_once), strict=True):
            answers.append(Answer(np.array(prompt + completion.token_ids, np.int32), len(prompt)))
        log.info("answered %d of %d prompts in %.0f s", len(answers), len(prompts), time.monotonic() - began)
    return answers


def _load(path: Path, fingerprint: str) -> list[Answer]:
    try:
        file = safe_open(path, "np")
    except (OSError, SafetensorError) as error:
        raise ConfigError(f"{path} cannot be read ({error}); delete it to answer the prompts again") from None
    metadata = file.metadata() or {}
    if metadata.get("format_version") != _FORMAT_VERSION:
        raise ConfigError(
            f"{path} has format_version {metadata.get('format_version')}; this release reads {_FORMAT_VERSION}"
        )
    if metadata["fingerprint"] != fingerprint:
        raise ConfigError(
            f"{path} holds answers for other prompts, lengths or another model; choose another output, or delete it"
        )
    tokens, bounds, prompt_lengths = (file.get_tensor(name) for name in ("tokens", "bounds", "prompt_lengths"))
    return [
        Answer(tokens[a:b], length) for (a, b), length in zip(pairwise(bounds), prompt_lengths.tolist(), strict=True)
    ]


def answer_prompts(config: TrainConfig, prompts: list[list[int]], longest: int, path: Path) -> list[Answer]:
    """The answers are kept at `path`, and a later run with the same inputs reads them from there."""
    fingerprint = hashlib.sha256(json.dumps([config.model, config.max_tokens, longest, prompts]).encode()).hexdigest()
    if path.exists():
        return _load(path, fingerprint)
    answers = _generate(config, prompts, longest)
    arrays = {
        "tokens": np.concatenate([answer.tokens for answer in answers]),
        "bounds": np.cumsum([0, *(len(answer.tokens) for answer in answers)]),
        "prompt_lengths": np.array([answer.prompt_length for answer in answers]),
    }
    partial = path.with_suffix(".partial")
    save_file(arrays, partial, {"format_version": _FORMAT_VERSION, "fingerprint": fingerprint})
    partial.replace(path)
    return answers
