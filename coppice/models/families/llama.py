"""Llama and SmolLM2."""

from ...weights.config_file import ConfigFile
from ..spec import LayerSpec, StackSpec
from .family import Family, full_layers, read_attention, read_stack


def _read(config: ConfigFile) -> StackSpec:
    config.expect("sliding_window", None)
    return read_stack(config, [LayerSpec() for _ in full_layers(config)], read_attention(config))


LLAMA = Family(_read, {"eos_token_id": 2})
