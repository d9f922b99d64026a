"""The target's answers, which are what a drafter learns from."""

import hashlib
import json
import logging
import time
import zlib
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from ..errors import ConfigError
from ..offline import generate
from ..pair import resolve
from ..request import SamplingParams
from ..weights.writing import replacing
from .cards import running_engine
from .config import TrainConfig
from .saving import saving

FEWEST_ANSWER_TOKENS = 2  # an anchor, and a token to predict from it
_FORMAT_VERSION = "1"
log = logging.getLogger(__name__)


class Answer(NamedTuple):
    tokens: np.ndarray  # the prompt, then the answer
    prompt_length: int
    temperature: float = 0.0  # 0 also where the noise is unknown
    seed: int = 0

    @property
    def output_length(self) -> int:
        return len(self.tokens) - self.prompt_length


def _load(path: Path, fingerprint: str) -> list[np.ndarray]:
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
    tokens = file.get_tensor("tokens")
    return [tokens[start:end] for start, end in pairwise(file.get_tensor("bounds"))]


def _save(path: Path, fingerprint: str, outputs: list[np.ndarray]) -> None:
    arrays = {"tokens": np.concatenate(outputs), "bounds": np.cumsum([0, *map(len, outputs)])}
    with saving(path), replacing(path) as partial:
        save_file(arrays, partial, {"format_version": _FORMAT_VERSION, "fingerprint": fingerprint})


def answer_prompts(
    config: TrainConfig, prompts: list[list[int]], longest: int, temperature: float, folder: Path
) -> list[Answer]:
    """Each wave of answers is kept in `folder`, and a later run with the same inputs goes on from there."""
    path = folder / f"answers-{temperature:g}.safetensors"
    fingerprint = hashlib.sha256(json.dumps([config.model, config.max_tokens, longest, prompts]).encode()).hexdigest()
    outputs = _load(path, fingerprint) if path.exists() else []
    # Seeds are not stored: each temperature has a range of its own, and a prompt's seed is its place in that range.
    first_seed = zlib.crc32(path.name.encode()) << 30
    at_once = min(config.max_num_seqs, len(prompts))
    began = time.monotonic()
    if len(outputs) < len(prompts):
        settings = config.engine(speculation="off", enable_prefix_caching=False, max_model_len=longest)
        prefill_tokens = min(max(2048, 16 * at_once), 32768)
        settings = replace(settings, max_num_seqs=at_once, max_num_batched_tokens=prefill_tokens)
        with running_engine(resolve(settings)) as engine:
            # In waves: refilling each slot as it frees would put a small prefill between all rounds.
            while wave := prompts[len(outputs) : len(outputs) + at_once]:
                samplings = [
                    SamplingParams(
                        temperature=temperature, max_tokens=min(config.max_tokens, longest - len(prompt)), seed=seed
                    )
                    for seed, prompt in enumerate(wave, first_seed + len(outputs))
                ]
                outputs += [np.array(done.token_ids, np.int32) for done in generate(engine, wave, samplings, at_once)]
                _save(path, fingerprint, outputs)
                progress = len(outputs), len(prompts), temperature, time.monotonic() - began
                log.info("answered %d of %d prompts at temperature %g in %.0f s", *progress)
    return [
        Answer(np.concatenate([prompt, output]), len(prompt), temperature, first_seed + i)
        for i, (prompt, output) in enumerate(zip(prompts, outputs, strict=True))
    ]
