"""The settings of `coppice train`."""

from dataclasses import dataclass
from typing import Any

from ..config import DEFAULT_MODEL, EngineConfig
from ..errors import ConfigError
from ..settings import POSITIVE, SWITCH, TEXT, Kind, Settings, one_of, setting, whole

LONGEST_PROMPTED = 3072
LONGEST_CONVERSATION = 81_920

_LAYERS = Kind(
    "layer numbers joined by commas",
    lambda text: tuple(int(part) for part in text.split(",")),
    lambda value: isinstance(value, tuple) and bool(value),
)
_TEMPERATURES = Kind(
    "different numbers from 0 to 1, joined by commas",
    lambda text: tuple(float(part) for part in text.split(",")),
    lambda value: isinstance(value, tuple) and 0 < len(set(value)) == len(value) and all(0 <= t <= 1 for t in value),
)


@dataclass(frozen=True, kw_only=True)
class TrainConfig(Settings):
    model: str = setting(DEFAULT_MODEL, TEXT, "the target: a hub id or a folder")
    device: str = setting("auto", one_of("auto", "cuda", "cpu"), "auto takes a GPU where there is one")
    load_format: str = setting("auto", one_of("auto", "dummy"), "dummy makes a random target, for timing")
    quantization: str | None = setting(None, one_of("fp8"), "quantise an unquantised target as it loads")
    tensor_parallel_size: int | None = setting(None, whole(1, 64), "GPUs that share the target; by default the fewest")
    features: str = setting(
        "auto",
        one_of("auto", "recorded", "live"),
        "the target's states are recorded on disk first, or computed at each step",
    )
    drafter: str | None = setting(None, TEXT, "a DFlash drafter to start from, with its head; its shape then applies")
    drafter_revision: str | None = setting(None, TEXT, "that drafter's branch, tag or commit on the hub")
    drafter_head: str | None = setting(None, TEXT, "a Weaver head to start from: a hub id, or a folder with one .pth")
    drafter_head_revision: str | None = setting(None, TEXT, "that head's branch, tag or commit on the hub")
    freeze_drafter: bool = setting(False, SWITCH, "train only the head")
    head: str | None = setting(
        None,
        one_of("none", "parent", "copy", "full", "weaver"),
        "it sees the parent token, copies too, noise too, or all ancestors; by default the drafter's own, or full",
    )
    head_rank: int | None = setting(
        None, whole(8), "the head's width; by default that of the drafter's own, or 384, or 768 for weaver"
    )
    temperatures: tuple[float, ...] = setting((0.0, 0.7), _TEMPERATURES, "each prompt is answered once at each")
    max_tokens: int = setting(256, whole(2), "in each answer")
    max_model_len: int | None = setting(
        None,
        whole(4),
        f"prompt plus answer; by default {LONGEST_PROMPTED} for prompts and {LONGEST_CONVERSATION} for conversations",
    )
    max_num_seqs: int = setting(256, whole(1, 4096), "prompts answered at once")
    layers: int = setting(4, whole(1), "in the drafter, each of the target's sizes")
    sliding_window: int | None = setting(None, whole(2), "positions that all layers but the last see; by default all")
    taps: tuple[int, ...] | None = setting(None, _LAYERS, "the target layers read; by default five, evenly spaced")
    block_size: int = setting(16, whole(2, 64), "the anchor and the tokens drafted after it")
    mask_token_id: int | None = setting(None, whole(0), "by default a token that the data never uses")
    steps: int = setting(5000, whole(1), "optimiser steps, at most")
    patience: int = setting(200, whole(1), "steps with no gain on the held-out answers, after which training stops")
    max_minutes: float | None = setting(None, POSITIVE, "compress the schedule to end within this time")
    batch_size: int = setting(48, whole(1), "answers a step")
    anchors: int = setting(32, whole(1), "blocks for each answer")
    learning_rate: float | None = setting(
        None, POSITIVE, "at its peak; by default 0.003, or 0.0001 for weights that start trained"
    )
    gamma: float = setting(5.0, POSITIVE, "the loss at depth k has weight exp(-(k - 1) / gamma)")
    accumulate: int = setting(1, whole(1), "the fewest passes that each worker takes for its part of a batch")
    workers: int = setting(1, whole(1, 64), "GPUs that share each batch, through Ray Train")
    checkpoint_minutes: float = setting(10, POSITIVE, "between checkpoints, from which the same command resumes")
    seed: int = setting(0, whole(0), "for the order of the data")
    storage: str = setting("bfloat16", one_of("bfloat16", "int8"), "int8 halves the file, but only Coppice loads it")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.freeze_drafter and (not self.drafter or self.head == "none"):
            raise ConfigError(
                "freeze_drafter trains a head on an existing drafter; set drafter, and a head other than none"
            )
        if self.drafter_head and not self.drafter:
            raise ConfigError("drafter_head is set and drafter is not; give the drafter that the head was trained for")
        if self.drafter_head and (self.head not in (None, "weaver") or self.head_rank):
            raise ConfigError("drafter_head is trained on as it is; leave it out, or leave head and head_rank out")
        if self.sliding_window and self.drafter:
            raise ConfigError("sliding_window is for a new drafter, and drafter keeps its own layers; leave one out")
        if self.sliding_window and self.layers < 2:
            raise ConfigError("sliding_window is set, but the last layer sees everything; set layers to 2 or more")
        if self.features == "live" and (self.tensor_parallel_size or 1) > 1:
            raise ConfigError(
                "features is live, so each worker holds the whole target, but that takes "
                f"{self.tensor_parallel_size} GPUs (tensor_parallel_size); leave features out"
            )
        if self.head == "weaver" and (self.head_rank or 0) % 8:
            raise ConfigError(f"head_rank is {self.head_rank}; for a Weaver head, give a multiple of 8")
        if self.batch_size < self.workers * self.accumulate:
            raise ConfigError(f"batch_size is {self.batch_size}; it must be at least workers times accumulate")

    @property
    def start(self) -> dict[str, Any]:
        """An engine's settings for the drafter that training starts from."""
        names = ("drafter", "drafter_revision", "drafter_head", "drafter_head_revision")
        return {name: getattr(self, name) for name in names}

    def engine(self, **settings: Any) -> EngineConfig:
        own = {name: getattr(self, name) for name in ("model", "device", "load_format", "quantization")}
        own["tensor_parallel_size"] = self.tensor_parallel_size or 1
        return EngineConfig(**own, drafter_quantization="none", language_model_only=True, **settings)
