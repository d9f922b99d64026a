"""The config.json of a drafter, in z-lab's released format."""

import math
from typing import Any

from ..models.drafter_spec import LEARNT_FIELD, WEAVER_FIELD, DrafterSpec, own_head
from ..models.spec import TargetSpec
from ..models.weaver_spec import WeaverSpec
from ..pair import Pair
from ..weights.config_file import ConfigFile
from ..weights.hub import SMALL_FILES, fetch
from .config import TrainConfig

_WEAVER_WIDTH = 768


def even_taps(layers: int, count: int) -> list[int]:
    """From layer 1 to the third from last, as the released drafters have. In a shallow target some repeat."""
    first = min(1, layers - 1)
    last = max(layers - 3, first)
    return [round(first + i * (last - first) / max(count - 1, 1)) for i in range(count)]


def fixed_fields(target: TargetSpec) -> dict[str, Any]:
    """The part of config.json that is the same for every plain drafter of this target."""
    return {
        "architectures": ["DFlashDraftModel"],
        "model_type": "qwen3",
        "coppice_format_version": 1,
        "num_target_layers": len(target.stack.layers),
        "vocab_size": target.stack.vocab_size,
        "hidden_size": target.stack.hidden_size,
        "hidden_act": "silu",
        "attention_bias": False,
        "rms_norm_eps": 1e-6,
        "max_position_embeddings": target.max_positions,
        "tie_word_embeddings": False,
    }


def drafter_config(config: TrainConfig, target: TargetSpec, mask_token_id: int) -> dict[str, Any]:
    stack = target.stack
    attention = target.stack.attention
    sliding = config.layers - 1 if config.sliding_window else 0
    window = {"use_sliding_window": True, "sliding_window": config.sliding_window} if sliding else {}
    return fixed_fields(target) | {
        "dflash_config": {
            "mask_token_id": mask_token_id,
            "target_layer_ids": list(config.taps or sorted(set(even_taps(len(stack.layers), 5)))),
        },
        "block_size": config.block_size,
        "num_hidden_layers": config.layers,
        "layer_types": ["sliding_attention"] * sliding + ["full_attention"] * (config.layers - sliding),
        **window,
        "intermediate_size": stack.mlp_size or 3 * stack.hidden_size,
        "num_attention_heads": attention.heads,
        "num_key_value_heads": math.gcd(attention.heads, 8) if attention.latent else attention.kv_heads,
        "head_dim": attention.latent.value_dim if attention.latent else attention.head_dim,
        "rope_theta": attention.rope["rope_theta"],
        "dtype": "bfloat16",
    }


def head_fields(kind: str, rank: int) -> dict[str, Any]:
    return {"coppice_head": own_head(kind, rank).fields()}


def weaver_spec(config: TrainConfig, drafter: DrafterSpec) -> WeaverSpec:
    width = config.head_rank or _WEAVER_WIDTH
    return WeaverSpec(
        hidden_size=drafter.stack.hidden_size,
        width=width,
        layers=2,
        heads=width // math.gcd(width, 64),
        mlp_size=2 * width,
        depths=drafter.depths,
        candidates=512,
        rope_base=10_000.0,
    )


def with_head(config: TrainConfig, values: dict[str, Any]) -> dict[str, Any]:
    """The head that `values` have stays, but for what the settings change."""
    head = dict(values.get("coppice_head") or own_head().fields())
    is_learnt = values.get(LEARNT_FIELD)
    is_weaver = config.head == "weaver" if config.head else config.drafter_head or values.get(WEAVER_FIELD)
    values = {name: value for name, value in values.items() if name not in ("coppice_head", WEAVER_FIELD, LEARNT_FIELD)}
    values["coppice_format_version"] = 1
    if config.head == "none":
        return values
    if is_weaver:
        return values | {WEAVER_FIELD: True}
    if is_learnt:  # it is still from a server's traffic, but the folder is no drafter's `learned_dir`
        values[LEARNT_FIELD] = "coppice train"
    if config.head:
        asked = own_head(config.head)
        head |= {"copies": asked.copies, "noise": asked.noise}
    return values | {"coppice_head": head | {"rank": config.head_rank or head["rank"]}}


def described(config: TrainConfig, pair: Pair, mask_token_id: int) -> dict[str, Any]:
    """The config.json of the drafter that training writes. Only a new one takes `mask_token_id`."""
    if source := pair.config.drafter_source:
        return with_head(config, ConfigFile(fetch("drafter", source, SMALL_FILES) / "config.json").values)
    return with_head(config, drafter_config(config, pair.target, mask_token_id))
