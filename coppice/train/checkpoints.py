"""A checkpoint's file, and what a run must have in common with the one that wrote it."""

import hashlib
import pickle
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from ..errors import ConfigError
from ..weights.writing import replacing
from .answers import Answer
from .config import TrainConfig
from .saving import saving

_FORMAT_VERSION = 1


def refusal(path: Path, reason: object) -> ConfigError:
    return ConfigError(
        f"{path} cannot be resumed ({' '.join(str(reason).split())[:300]}); "
        "repeat the settings of the run that wrote it, or delete it to start again"
    )


def read_checkpoint(path: Path) -> dict[str, Any]:
    """Its tensors are mapped rather than read."""
    try:
        saved: dict[str, Any] = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except (OSError, RuntimeError, ValueError, EOFError, pickle.UnpicklingError) as error:
        raise refusal(path, error) from None
    version = saved.get("format_version") if isinstance(saved, dict) else None
    if version != _FORMAT_VERSION:
        raise refusal(path, f"format_version is {version}, and this release reads {_FORMAT_VERSION}")
    return saved


def write_checkpoint(path: Path, state: dict[str, Any]) -> None:
    with saving(path), replacing(path) as partial:
        torch.save({"format_version": _FORMAT_VERSION} | state, partial)


class Origin(NamedTuple):
    """What a run began with. With other answers, some that it has learnt would be held out, and would flatter it."""

    settings: dict[str, Any]  # those that name the models, and the fields of the drafter's config
    answers: str  # a digest
    log_sizes: list[int | None]  # the bytes that were read of each file of conversations

    def require(self, now: "Origin", checkpoint: Path) -> None:
        if (self.answers, self.log_sizes) != (now.answers, now.log_sizes):
            raise refusal(checkpoint, "it has learnt from other files, lengths or temperatures")
        for name in self.settings | now.settings:
            if self.settings.get(name) != now.settings.get(name):
                raise refusal(checkpoint, f"{name} was {self.settings.get(name)}, and is now {now.settings.get(name)}")


def origin_of(
    config: TrainConfig, drafter_config: dict[str, Any], answers: Sequence[Answer], log_sizes: list[int | None]
) -> Origin:
    digest = hashlib.sha256()
    for answer in answers:  # but not their prompts, into which some templates write the date
        digest.update(answer.tokens[answer.prompt_length :].astype(np.int32).tobytes() + b";")
    names = {name: getattr(config, name) for name in ("model", "drafter", "drafter_head", "freeze_drafter")}
    return Origin(names | drafter_config, digest.hexdigest(), log_sizes)


def saved_origin(checkpoint: Path) -> Origin | None:
    """None also if release 0.1.0 wrote it."""
    fields = read_checkpoint(checkpoint).get("origin") if checkpoint.exists() else None
    return Origin(**fields) if fields else None


def sizes_to_read(logs: Sequence[Path], saved: Origin | None) -> list[int | None]:
    """A server may still be adding to a log, and a resumed run needs just the answers that it began with."""
    if saved and len(saved.log_sizes) == len(logs):
        return saved.log_sizes
    return [path.stat().st_size if path.is_file() else None for path in logs]
