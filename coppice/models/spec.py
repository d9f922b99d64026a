"""Model sizes, read strictly from config.json."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import ConfigError

_FAMILIES = ("llama", "qwen3", "qwen3_5_text")
_ROPE_FIELDS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
    "yarn": ("factor", "original_max_position_embeddings"),
}


@dataclass(frozen=True)
class AttentionSpec:
    heads: int
    kv_heads: int
    head_dim: int
    rotary_dim: int
    rope: dict[str, Any]
    head_norm: bool
    gated: bool


@dataclass(frozen=True)
class DeltaSpec:
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_width: int

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim


@dataclass(frozen=True)
class LayerSpec:
    recurrent: bool = False
    window: int = 0  # 0 sees everything
    causal: bool = True  # within a drafter's block


@dataclass(frozen=True)
class StackSpec:
    """A stack of layers: a target's or a drafter's."""

    vocab_size: int
    hidden_size: int
    mlp_size: int
    layers: tuple[LayerSpec, ...]
    attention: AttentionSpec
    delta: DeltaSpec | None
    eps: float
    norm_offset: float  # added to stored norm weights

    @property
    def recurrent_layers(self) -> int:
        return sum(layer.recurrent for layer in self.layers)

    @property
    def attention_layers(self) -> int:
        return len(self.layers) - self.recurrent_layers


@dataclass(frozen=True)
class TargetSpec:
    stack: StackSpec
    tied: bool
    max_positions: int
    eos_token_ids: tuple[int, ...]


class ConfigFile:
    """A JSON object whose missing or mistyped fields are reported by file and name."""

    def __init__(self, path: Path, values: dict[str, Any] | None = None, prefix: str = "") -> None:
        if values is None:
            try:
                values = json.loads(path.read_text(encoding="utf-8-sig"))
            except (OSError, ValueError) as error:
                raise ConfigError(f"{path} cannot be read: {error}") from None
        if not isinstance(values, dict):
            raise ConfigError(f"{path}: {prefix.rstrip('.') or 'the file'} must be a JSON object")
        self.path, self.values, self._prefix = path, values, prefix

    def refuse(self, name: str, problem: str) -> ConfigError:
        return ConfigError(f"{self.path}: {self._prefix}{name} {problem}")

    def get(self, name: str, default: Any = None) -> Any:
        value = self.values.get(name)
        return default if value is None else value

    def section(self, name: str) -> "ConfigFile":
        return ConfigFile(self.path, self.get(name, {}), f"{self._prefix}{name}.")

    def number(self, name: str, default: int | None = None, least: int = 1) -> int:
        value = self.get(name, default)
        if type(value) is not int or value < least:
            found = "missing" if value is None else repr(value)
            raise self.refuse(name, f"is {found}; set it to a whole number of at least {least}")
        return value

    def expect(self, name: str, *supported: Any) -> None:
        """The first supported value is also the default."""
        if self.get(name, supported[0]) not in supported:
            raise self.refuse(name, f"is {self.get(name)!r}; supported: {', '.join(map(repr, supported))}")


def _rope(config: ConfigFile, default_theta: float | None) -> dict[str, Any]:
    rope = {**config.section("rope_scaling").values, **config.section("rope_parameters").values}
    rope["rope_type"] = kind = rope.get("rope_type") or rope.get("type") or "default"
    rope.setdefault("rope_theta", config.get("rope_theta", default_theta))
    if kind not in _ROPE_FIELDS:
        raise config.refuse("rope_type", f"is {kind!r}; supported: {', '.join(_ROPE_FIELDS)}")
    for name in ("rope_theta", *_ROPE_FIELDS[kind]):
        if type(rope.get(name)) not in (int, float):
            raise config.refuse(name, "is missing from the RoPE settings; copy it from the model's release")
    return rope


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


def read_stack(config: ConfigFile, family: str, layers: list[LayerSpec], default_theta: float | None) -> StackSpec:
    config.expect("hidden_act", "silu")
    config.expect("attention_bias", False)
    config.expect("mlp_bias", False)
    hybrid = family == "qwen3_5_text"
    hidden, heads = config.number("hidden_size"), config.number("num_attention_heads")
    head_dim, kv_heads = config.number("head_dim", hidden // heads), config.number("num_key_value_heads", heads)
    if heads % kv_heads:
        raise config.refuse("num_key_value_heads", f"is {kv_heads}; it must divide num_attention_heads, {heads}")
    rope = _rope(config, default_theta)
    turned = rope.get("partial_rotary_factor", config.get("partial_rotary_factor", 0.25)) if hybrid else 1
    delta = None
    if any(layer.recurrent for layer in layers):
        names = ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim", "conv_kernel_dim")
        delta = DeltaSpec(*(config.number(f"linear_{name}") for name in names))
    return StackSpec(
        vocab_size=config.number("vocab_size"),
        hidden_size=hidden,
        mlp_size=config.number("intermediate_size"),
        layers=tuple(layers),
        attention=AttentionSpec(heads, kv_heads, head_dim, int(head_dim * turned), rope, family != "llama", hybrid),
        delta=delta,
        eps=float(config.get("rms_norm_eps", 1e-6)),
        norm_offset=float(hybrid),
    )


def refuse_quantised(config: ConfigFile) -> None:
    if config.get("quantization_config"):
        method = config.section("quantization_config").get("quant_method")
        raise config.refuse(
            "quantization_config", f"names {method!r}, which is not supported; use the unquantised checkpoint"
        )


def _end_tokens(folder: Path, config: ConfigFile) -> tuple[int, ...]:
    """A chat model's end-of-turn token is often named only in generation_config.json."""
    generation = folder / "generation_config.json"
    files = [config, ConfigFile(generation)] if generation.exists() else [config]
    values = [file.get("eos_token_id", []) for file in files]
    return tuple(sorted({token for value in values for token in (value if isinstance(value, list) else [value])}))


def read_target(folder: Path) -> TargetSpec:
    outer = ConfigFile(folder / "config.json")
    config = outer.section("text_config") if outer.get("text_config") else outer
    if outer.get("dflash_config"):
        raise outer.refuse("dflash_config", "shows that this is a drafter; pass it as drafter, and its target as model")
    family = config.get("model_type")
    if family not in _FAMILIES:
        raise config.refuse("model_type", f"is {family!r}; supported: {', '.join(_FAMILIES)}")
    refuse_quantised(outer)
    config.expect("use_sliding_window", False)
    config.expect("attn_output_gate", True)
    config.expect("output_gate_type", "swish", "silu")
    hybrid = family == "qwen3_5_text"
    interval = config.number("full_attention_interval", 4) if hybrid else 1
    default = [
        "linear_attention" if (i + 1) % interval else "full_attention"
        for i in range(config.number("num_hidden_layers"))
    ]
    kinds = layer_types(config, default, ("full_attention", "linear_attention") if hybrid else ("full_attention",))
    return TargetSpec(
        stack=read_stack(config, family, [LayerSpec(recurrent=kind == "linear_attention") for kind in kinds], 10000.0),
        tied=bool(outer.get("tie_word_embeddings", config.get("tie_word_embeddings", False))),
        max_positions=config.number("max_position_embeddings"),
        eos_token_ids=_end_tokens(folder, config),
    )
