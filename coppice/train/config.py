"""The settings of `coppice train`."""

from dataclasses import dataclass
from typing import Any

from ..config import DEFAULT_MODEL, EngineConfig
from ..settings import POSITIVE, TEXT, Kind, Settings, one_of, setting, whole

_LAYERS = Kind(
    "layer numbers joined by commas",
    lambda text: tuple(int(part) for part in text.split(",")),
    lambda value: isinstance(value, tuple) and bool(value),
)


@dataclass(frozen=True, kw_only=True)
class TrainConfig(Settings):
    model: str = setting(DEFAULT_MODEL, TEXT, "the target: a hub id or a folder")
    device: str = setting("auto", one_of("auto", "cuda", "cpu"), "auto takes a GPU where there is one")
    max_tokens: int = setting(256, whole(2), "in each answer")
    max_model_len: int = setting(3072, whole(4), "prompt plus answer; longer prompts are left out")
    max_num_seqs: int = setting(256, whole(1, 4096), "prompts answered at once")
    layers: int = setting(4, whole(1), "in the drafter, each of the target's sizes")
    taps: tuple[int, ...] | None = setting(None, _LAYERS, "the target layers read; by default five, evenly spaced")
    block_size: int = setting(16, whole(2, 64), "the anchor and the tokens drafted after it")
    mask_token_id: int | None = setting(None, whole(0), "by default a token that the data never uses")
    steps: int = setting(5000, whole(1), "optimiser steps")
    max_minutes: float | None = setting(None, POSITIVE, "compress the schedule to end within this time")
    batch_size: int = setting(48, whole(1), "sequences a step")
    anchors: int = setting(32, whole(1), "blocks for each sequence")
    learning_rate: float = setting(3e-3, POSITIVE, "at its peak")
    gamma: float = setting(5.0, POSITIVE, "the loss at depth k has weight exp(-(k - 1) / gamma)")
    seed: int = setting(0, whole(0), "for the order of the data")
    storage: str = setting("bfloat16", one_of("bfloat16", "int8"), "int8 halves the file, but only Coppice loads it")

    def engine(self, **settings: Any) -> EngineConfig:
        return EngineConfig(model=self.model, device=self.device, **settings)
