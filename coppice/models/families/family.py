"""What a family is, and the readers of the fields that several families spell alike."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ...weights.config_file import ConfigFile
from ..rope_spec import read_rope
from ..spec import AttentionSpec, DeltaSpec, DeltaTensor, ExpertSpec, LayerSpec, StackSpec


@dataclass(frozen=True)
class Family:
    read: Callable[[ConfigFile], StackSpec]  # it gets the config with `defaults` filled in
    defaults: Mapping[str, Any] = field(default_factory=dict)  # what transformers assumes for an absent field
    mtp: bool = False  # `mtp_num_hidden_layers` says whether it has a head that models/mtp.py can run


def layer_types(config: ConfigFile, default: list[str], supported: tuple[str, ...]) -> list[str]:
    kinds = config.get("layer_types", default)
    if not isinstance(kinds, list) or len(kinds) != len(default):
        raise config.refuse(
            "layer_types", f"is {kinds!r}, but num_hidden_layers is {len(default)}; give one for each layer"
        )
    for kind in kinds:
        if kind not in supported:
            raise config.refuse("layer_types", f"holds {kind!r}; supported: {', '.join(supported)}")
    return kinds


def full_layers(config: ConfigFile) -> range:
    """The layers' numbers, in a family where all have full attention."""
    count = config.number("num_hidden_layers")
    return range(len(layer_types(config, ["full_attention"] * count, ("full_attention",))))


def recurrent_layers(config: ConfigFile) -> list[bool]:
    """For each layer of a hybrid, whether it is Gated DeltaNet."""
    interval = config.number("full_attention_interval", 4)
    numbers = range(1, config.number("num_hidden_layers") + 1)
    default = ["linear_attention" if number % interval else "full_attention" for number in numbers]
    return [kind == "linear_attention" for kind in layer_types(config, default, ("full_attention", "linear_attention"))]


def read_attention(
    config: ConfigFile, *, head_norm: bool = False, gated: bool = False, partial_rope: bool = False
) -> AttentionSpec:
    heads = config.number("num_attention_heads")
    head_dim = config.number("head_dim", config.number("hidden_size") // heads)
    kv_heads = config.number("num_key_value_heads", heads)
    if heads % kv_heads:
        raise config.refuse("num_key_value_heads", f"is {kv_heads}; it must divide num_attention_heads, {heads}")
    rope = read_rope(config, partial=partial_rope)
    rotary_dim = int(head_dim * rope["partial_rotary_factor"]) if partial_rope else head_dim
    return AttentionSpec(heads, kv_heads, head_dim, rotary_dim, rope, head_norm, gated)


def read_delta(config: ConfigFile, tensors: tuple[DeltaTensor, ...]) -> DeltaSpec:
    key_heads = config.number("linear_num_key_heads")
    value_heads = config.number("linear_num_value_heads")
    if value_heads % key_heads:
        raise config.refuse(
            "linear_num_value_heads", f"is {value_heads}; it must be a multiple of linear_num_key_heads, {key_heads}"
        )
    return DeltaSpec(
        key_heads=key_heads,
        value_heads=value_heads,
        key_dim=config.number("linear_key_head_dim"),
        value_dim=config.number("linear_value_head_dim"),
        conv_width=config.number("linear_conv_kernel_dim"),
        tensors=tensors,
    )


def read_experts(config: ConfigFile, count_name: str = "num_experts", **rest: Any) -> ExpertSpec:
    """`rest` are the fields of ExpertSpec in which families differ."""
    other = config.get("num_local_experts")  # transformers' second name for the count
    count = config.number(count_name, other)
    if other not in (None, count):
        raise config.refuse(count_name, f"is {count} and num_local_experts is {other!r}; remove the wrong one")
    active = config.number("num_experts_per_tok")
    if active > count:
        raise config.refuse("num_experts_per_tok", f"is {active}, and there are {count} experts; lower it")
    return ExpertSpec(count, active, config.number("moe_intermediate_size"), **rest)


def read_stack(
    config: ConfigFile,
    layers: Sequence[LayerSpec],
    attention: AttentionSpec,
    *,
    delta: Callable[[ConfigFile], DeltaSpec] | None = None,
    experts: Callable[[ConfigFile], ExpertSpec] | None = None,
    norm_offset: float = 0.0,
) -> StackSpec:
    """`delta` and `experts` are called only if some layer is of their kind."""
    config.expect("hidden_act", "silu")
    config.expect("attention_bias", False)
    config.expect("mlp_bias", False)
    config.expect("per_layer_config", {})
    return StackSpec(
        vocab_size=config.number("vocab_size"),
        hidden_size=config.number("hidden_size"),
        mlp_size=0 if all(layer.sparse for layer in layers) else config.number("intermediate_size"),
        layers=tuple(layers),
        attention=attention,
        delta=delta(config) if delta and any(layer.recurrent for layer in layers) else None,
        eps=float(config.positive("rms_norm_eps", 1e-6)),
        norm_offset=norm_offset,
        experts=experts(config) if experts and any(layer.sparse for layer in layers) else None,
    )
