"""Qwen3, dense or with experts: each head's queries and keys are normed."""

from ...weights.config_file import ConfigFile
from ..spec import ExpertSpec, LayerSpec, StackSpec
from .family import Family, full_layers, read_attention, read_experts, read_stack


def is_sparse(config: ConfigFile, layer: int) -> bool:
    on_step = (layer + 1) % config.number("decoder_sparse_step", 1) == 0
    return on_step and layer not in config.numbers("mlp_only_layers")


def _experts(config: ConfigFile) -> ExpertSpec:
    return read_experts(config, normalise=config.flag("norm_topk_prob"))


def stack_of(config: ConfigFile, layers: list[LayerSpec]) -> StackSpec:
    """A DFlash drafter is such a stack too."""
    return read_stack(config, layers, read_attention(config, head_norm=True), experts=_experts)


def _read_dense(config: ConfigFile) -> StackSpec:
    return stack_of(config, [LayerSpec() for _ in full_layers(config)])


def _read_sparse(config: ConfigFile) -> StackSpec:
    return stack_of(config, [LayerSpec(sparse=is_sparse(config, layer)) for layer in full_layers(config)])


DENSE = Family(_read_dense, {"head_dim": 128, "num_key_value_heads": 32})
SPARSE = Family(_read_sparse, {"num_key_value_heads": 4})
