"""A target and its drafter, checked against each other before any weights are read."""

import logging
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any, TypeVar

import torch

from coppice_kernels.layouts import PAGE_SIZE
from coppice_kernels.orders import RECENT

from .capacity import Capacity, resolve_capacity
from .config import EngineConfig, ServerConfig
from .errors import ConfigError, RequestError
from .models.decoder import Target
from .models.dflash import DFlash
from .models.drafter_spec import DrafterSpec, misfit, mtp_spec, read_drafter, weaver_misfit, within_window
from .models.heads import ParentHead
from .models.mtp import Mtp
from .models.shards import Ranks, shard
from .models.spec import TargetSpec
from .models.target_spec import read_target
from .models.weaver import Weaver
from .models.weaver_spec import WEAVER_FILES, read_weaver, weaver_file
from .numerics import Numerics, resolve_numerics
from .request import SamplingParams
from .speculation import Speculation, copies_spec, method_of, obstacle_to_learning, resolve_speculation
from .vision.spec import VisionSpec, stored_prefix
from .weights.config_file import ConfigFile
from .weights.hub import (
    HEAD_FILE,
    SMALL_FILES,
    WEIGHT_FILES,
    at_revision,
    commit_of,
    fetch,
    is_hub_id,
    missing_config,
    tensor_names,
)
from .weights.schemes import Quantisation
from .weights.sources import Checkpoint, RandomMixtureWeights, RandomWeights, Shrinking, Weights
from .weights.tokenizer_files import has_tokenizer

BUNDLED_DRAFTER = Path(__file__).parent / "drafters" / "smollm2-135m-instruct"
_SAMPLING_DEFAULTS = (
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "presence_penalty",
    "frequency_penalty",
    "repetition_penalty",
)
log = logging.getLogger(__name__)
Config = TypeVar("Config", bound=EngineConfig)
Spec = TypeVar("Spec", TargetSpec, DrafterSpec)


def _with_cache_format(spec: Spec, config: EngineConfig) -> Spec:
    attention = replace(spec.stack.attention, int8_cache=config.kv_cache_dtype == "int8")
    return replace(spec, stack=replace(spec.stack, attention=attention))


@dataclass(frozen=True)
class Pair:
    """It is for what loads or names the models. All else takes `speculation`, `numerics` or `capacity`."""

    config: EngineConfig
    target: TargetSpec
    drafter: DrafterSpec | None

    def with_config(self, config: EngineConfig) -> "Pair":
        """The same models under other settings. Their specs take the format of their caches from those."""
        drafter = self.drafter and _with_cache_format(self.drafter, config)
        return Pair(config, _with_cache_format(self.target, config), drafter)

    @property
    def taps(self) -> tuple[int, ...]:
        if self.drafter is None:
            return ()
        needs_last = self.drafter.weaver or self.speculation.method.mtp_helps
        return (*self.drafter.taps, len(self.target.stack.layers)) if needs_last else self.drafter.taps

    @cached_property
    def speculation(self) -> Speculation:
        return resolve_speculation(self.config, self.drafter)

    @cached_property
    def numerics(self) -> Numerics:
        return resolve_numerics(self.config)

    @cached_property
    def capacity(self) -> Capacity:
        return resolve_capacity(self.config, self.target)

    def vision(self) -> VisionSpec | None:
        """None unless images are served. That depends on the names of the stored tensors, so it needs the weights."""
        spec = self.target.vision
        if spec is None or self.config.load_format == "dummy":
            return spec
        prefix = stored_prefix(self.folder("model"))
        return replace(spec, prefix=prefix) if prefix else None

    def target_weights(self, device: torch.device, dtype: torch.dtype, *, serving: bool = False) -> Weights:
        numerics = self.numerics
        shrinking = Shrinking(numerics.quantization, serving and numerics.packs_twelve_bits(device, dtype))
        return self._weights("model", device, dtype, self.target.quantisation, shrinking)

    def _drafter_shrinking(self, device: torch.device, dtype: torch.dtype, serving: bool) -> Shrinking:
        numerics = self.numerics
        format = numerics.drafter_format(device, dtype) if serving else numerics.drafter_quantization
        return Shrinking(None if format == "none" else format, serving and numerics.packs_twelve_bits(device, dtype))

    def drafter_weights(self, device: torch.device, dtype: torch.dtype, *, serving: bool = False) -> Weights:
        assert self.drafter
        shrinking = self._drafter_shrinking(device, dtype, serving)
        return self._weights("drafter", device, dtype, self.drafter.quantisation, shrinking)

    def mtp_weights(self, device: torch.device, dtype: torch.dtype, *, serving: bool = False) -> Weights:
        if not _stores_mtp_head(self.config):
            raise ConfigError(
                f"speculation is {self.config.speculation}, and the weights of {self.config.model} leave out its MTP "
                "head; set speculation to tree, or use a release that keeps the head"
            )
        shrinking = self._drafter_shrinking(device, dtype, serving)
        return self._weights("model", device, dtype, self.target.quantisation, shrinking)

    def weaver(self, device: torch.device, dtype: torch.dtype) -> Weaver:
        assert self.drafter and self.drafter.weaver
        if self.config.load_format == "dummy":
            return Weaver.random(self.drafter.weaver, device, dtype)
        return Weaver.read(_weaver_file(self.config), device, dtype)

    def head_weights(self, device: torch.device, dtype: torch.dtype) -> Weights:
        if self.config.load_format == "dummy":
            return RandomWeights(device, dtype)
        return Checkpoint(self.folder("drafter") / HEAD_FILE, device, dtype)

    def folder(self, setting: str) -> Path:
        """Of the model or the drafter, with its weights."""
        source = self.config.model_source if setting == "model" else self.config.drafter_source
        return fetch(setting, source or str(BUNDLED_DRAFTER), WEIGHT_FILES)

    def _weights(
        self,
        setting: str,
        device: torch.device,
        dtype: torch.dtype,
        stored_as: Quantisation | None,
        shrinking: Shrinking,
    ) -> Weights:
        if self.config.load_format == "dummy":
            kind = RandomMixtureWeights if self.target.stack.experts else RandomWeights
            return kind(device, dtype, stored_as, shrinking)
        return Checkpoint(self.folder(setting), device, dtype, stored_as, shrinking)


def _folder(setting: str, name: str) -> Path:
    folder = fetch(setting, name, SMALL_FILES)
    if not (folder / "config.json").exists():
        raise ConfigError(f"{setting} is {name}, which has no config.json; {missing_config(setting)}")
    return folder


def _weaver_file(config: EngineConfig) -> Path:
    """`drafter_head`'s, or else the drafter's own."""
    if config.drafter_head and (file := Path(config.drafter_head).expanduser()).is_file():
        return file
    if config.drafter_head_source:
        return weaver_file("drafter_head", fetch("drafter_head", config.drafter_head_source, WEAVER_FILES))
    return weaver_file("drafter", fetch("drafter", config.drafter_source or str(BUNDLED_DRAFTER), WEAVER_FILES))


def _drafter(config: EngineConfig, target: TargetSpec) -> DrafterSpec:
    method = method_of(config)
    if config.drafter_head and not method.dflash:
        raise ConfigError(
            f"drafter_head is for a DFlash drafter, and speculation is {config.speculation}; "
            "set drafter with speculation tree, or leave drafter_head out"
        )
    if method.copies_alone:
        if config.copy_drafts is False:
            raise ConfigError("speculation is copy and copy_drafts is false; leave one of them out")
        return copies_spec(target)
    if method.runs_mtp and not target.has_mtp:
        raise ConfigError(
            f"speculation is {config.speculation}, and {config.model} has no MTP head (mtp_num_hidden_layers); "
            "use a drafter with speculation tree, or set it to off"
        )
    drafter = mtp_spec(target) if method.mtp else _dflash(config, target)
    return within_window(drafter, config.drafter_window) if config.drafter_window else drafter


def _dflash(config: EngineConfig, target: TargetSpec) -> DrafterSpec:
    drafter = read_drafter(_folder("drafter", config.drafter_source) if config.drafter_source else BUNDLED_DRAFTER)
    if problem := misfit(drafter, target):
        raise ConfigError(
            f"drafter {config.drafter} does not fit {config.model}: {problem}; use a drafter trained for this target"
        )
    if not (config.drafter_head or drafter.own_weaver):
        return drafter
    weaver, _ = read_weaver(file := _weaver_file(config))
    if problem := weaver_misfit(weaver, drafter):
        raise ConfigError(f"{file} does not fit the drafter: {problem}; give a drafter_head that was trained for it")
    return replace(drafter, head=None, weaver=weaver)


def _stores_mtp_head(config: EngineConfig) -> bool:
    """Many quantised releases drop the head, and leave its field in their config."""
    if config.load_format == "dummy":
        return True
    return any("mtp.fc." in name for name in tensor_names("model", config.model_source))


@cache
def _advise_a_drafter(drafts: str) -> None:
    """Once, though settings are resolved many times."""
    log.warning(
        "drafter is not set, so the model drafts with %s. A DFlash drafter would be faster: set drafter to a "
        "released one, or make one with `coppice train`",
        drafts,
    )


def _speculation_with_no_drafter(config: EngineConfig) -> str:
    """The bundled drafter if it fits, or else the best that the model can do alone."""
    target = read_target(_folder("model", config.model_source), config.hf_overrides)
    if not misfit(read_drafter(BUNDLED_DRAFTER), target):
        return config.speculation
    if target.has_mtp and _stores_mtp_head(config):
        _advise_a_drafter("its own MTP head")
        return "mtp"
    _advise_a_drafter("nothing" if config.copy_drafts is False else "copies from each request's text")
    return "off" if config.copy_drafts is False else "copy"


def pinned(config: Config) -> Config:
    """With each revision replaced by its commit, and speculation settled, so that every process loads the same."""
    for field, name in (
        ("revision", config.model),
        ("drafter_revision", config.drafter),
        ("drafter_head_revision", config.drafter_head),
    ):
        if getattr(config, field) and not (name and is_hub_id(name)):
            given = f"{name} is a folder" if name else f"{field.removesuffix('_revision')} is not set"
            raise ConfigError(f"{field} is for a hub id, and {given}; leave it out")
    config = replace(config, revision=commit_of("model", config.model_source))
    if config.tokenizer:
        config = replace(config, tokenizer=at_revision(config.tokenizer, commit_of("tokenizer", config.tokenizer)))
    if config.drafter_source and method_of(config).dflash:
        config = replace(config, drafter_revision=commit_of("drafter", config.drafter_source))
    if config.drafter_head_source and method_of(config).dflash:
        config = replace(config, drafter_head_revision=commit_of("drafter_head", config.drafter_head_source))
    if not config.drafter and method_of(config).dflash:
        config = replace(config, speculation=_speculation_with_no_drafter(config))
    if method_of(config).copies_alone:  # an actor would cost a hop in each round, and perhaps a GPU
        config = replace(config, placement="fused")
    return config


def _tokenizer_folder(config: EngineConfig) -> Path | None:
    """None for the model's own."""
    if not config.tokenizer:
        return None
    folder = fetch("tokenizer", config.tokenizer, SMALL_FILES)
    if not has_tokenizer(config.tokenizer):
        raise ConfigError(f"tokenizer is {config.tokenizer}, which has no tokenizer.json; give the model's release")
    return folder


def resolve(config: EngineConfig) -> Pair:
    image_tokens = 0 if config.language_model_only else config.max_image_tokens
    target = read_target(
        _folder("model", config.model_source), config.hf_overrides, image_tokens, _tokenizer_folder(config)
    )
    shard(target.stack, config.tensor_parallel_size)
    if (config.max_model_len or 0) > target.max_positions:
        raise ConfigError(
            f"max_model_len is {config.max_model_len} and the model's limit (max_position_embeddings) is "
            f"{target.max_positions}; lower it, or add YaRN with hf_overrides"
        )
    config = pinned(config)
    drafter = _drafter(config, target) if method_of(config).drafts else None
    pair = Pair(config, target, drafter).with_config(config)
    for name in ("learn", "learned_dir"):
        if getattr(config, name) and (obstacle := obstacle_to_learning(config, drafter)):
            raise ConfigError(f"{name} is set, but {obstacle}; leave {name} out")
    if config.exact:
        _check_exact(pair)
    if config.forced_path:
        _check_forced_path(pair, config.forced_path)
    return pair


def _check_forced_path(pair: Pair, length: int) -> None:
    config = pair.config
    if config.load_format != "dummy":
        raise ConfigError("forced_path makes the text wrong, so it needs load_format dummy; leave it out")
    if pair.drafter is None:
        return
    if config.tree_nodes == "auto":
        raise ConfigError("with forced_path, tree_nodes auto would learn that small trees suffice; set it to a number")
    if length > (longest := pair.speculation.path_width(int(config.tree_nodes))):
        raise ConfigError(f"forced_path is {length}, and these trees' longest path is {longest}; lower it")


def _check_exact(pair: Pair) -> None:
    config = pair.config
    if pair.target.stack.attention.latent:
        raise ConfigError(
            f"exact is set, and {config.model} has latent attention, which has no exact form; leave it out"
        )
    if config.max_num_batched_tokens < PAGE_SIZE:
        raise ConfigError(
            f"max_num_batched_tokens is {config.max_num_batched_tokens}, and with exact a prompt is read in whole "
            f"pages; raise it to {PAGE_SIZE} or more"
        )
    if pair.speculation.path_width(max(pair.speculation.tree_sizes)) > RECENT:
        raise ConfigError(
            f"tree_nodes is {config.tree_nodes}, with which this drafter's paths can pass the {RECENT} tokens that "
            f"exact allows; set it to {RECENT} or fewer"
        )


def check_weights(pair: Pair) -> None:
    """Download the checkpoints if need be, and check every tensor's name and shape without reading it."""
    meta = torch.device("meta")
    size = pair.config.tensor_parallel_size
    # The second rank's share starts where it may split a group of quantised inputs.
    Target(pair.target_weights(meta, torch.bfloat16), pair.target, Ranks(min(1, size - 1), size))
    if pair.speculation.method.runs_mtp:
        Mtp(pair.mtp_weights(meta, torch.bfloat16), mtp_spec(pair.target).stack)
    if pair.drafter and pair.speculation.method.dflash:
        drafter = DFlash(pair.drafter_weights(meta, torch.bfloat16), pair.drafter)
        if pair.drafter.weaver:
            pair.weaver(meta, torch.bfloat16)
            if drafter.output:
                raise ConfigError("drafter_head corrects the target's output head, and the drafter has its own")
        if pair.drafter.head and pair.drafter.head.kind == "parent":
            ParentHead(pair.head_weights(meta, torch.bfloat16), pair.drafter, pair.drafter.head)


def default_sampling(config: ServerConfig) -> SamplingParams:
    """What the model's generation_config.json recommends; otherwise its own distribution, as in OpenAI's API."""
    file = ConfigFile.if_present(_folder("model", config.model_source) / "generation_config.json")
    overrides = config.override_generation_config or {}
    for name in overrides:
        if name not in _SAMPLING_DEFAULTS:
            raise ConfigError(f"override_generation_config holds {name}; it takes {', '.join(_SAMPLING_DEFAULTS)}")

    def refuse(name: str, problem: str) -> ConfigError:
        if name in overrides:
            return ConfigError(f"override_generation_config: {name} {problem}")
        return file.refuse(name, problem)

    values: dict[str, Any] = {"temperature": 1.0}
    values |= {name: file.get(name) for name in _SAMPLING_DEFAULTS if file.get(name) is not None}
    if file.get("do_sample") is not None and not file.flag("do_sample"):
        values["temperature"] = 0.0
    values |= overrides
    for name, value in values.items():
        if type(value) not in (int, float):
            raise refuse(name, f"is {value!r}; set it to a number")
    if values.get("top_k", 0) < 0:  # vLLM's way to say no limit
        values["top_k"] = 0
    try:
        return SamplingParams(**values)
    except RequestError as error:
        raise refuse(error.field, error.message) from None
