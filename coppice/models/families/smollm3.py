"""SmolLM3: Llama, with some layers that have no RoPE."""

from ...weights.config_file import ConfigFile
from ..spec import LayerSpec, StackSpec
from .family import Family, full_layers, read_attention, read_stack


def _read(config: ConfigFile) -> StackSpec:
    layers = full_layers(config)
    if config.get("no_rope_layers") is None:
        interval = config.number("no_rope_layer_interval", 4)
        has_rope = [(layer + 1) % interval for layer in layers]
    else:
        has_rope = config.numbers("no_rope_layers")  # despite the name, 1 stands for a layer with RoPE
    if len(has_rope) < len(layers):
        raise config.refuse(
            "no_rope_layers", f"is {has_rope}, but num_hidden_layers is {len(layers)}; give a 1 or 0 for each layer"
        )
    return read_stack(config, [LayerSpec(rope=bool(has_rope[layer])) for layer in layers], read_attention(config))


SMOLLM3 = Family(
    _read, {"num_key_value_heads": 4, "rope_theta": 2e6, "tie_word_embeddings": True, "eos_token_id": 128001}
)
