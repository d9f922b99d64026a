"""DeepSeek-V3's layers, as Kimi-K2.5 has them: latent attention, and experts chosen by sigmoid scores."""

from ...weights.config_file import ConfigFile
from ..rope_spec import read_rope
from ..spec import AttentionSpec, ExpertSpec, LatentSpec, LayerSpec, SharedExpert, StackSpec
from .family import Family, full_layers, read_experts, read_stack


def _attention(config: ConfigFile) -> AttentionSpec:
    rotated = config.number("qk_rope_head_dim")
    latent = LatentSpec(
        q_rank=config.number("q_lora_rank"),
        kv_rank=config.number("kv_lora_rank"),
        plain_dim=config.number("qk_nope_head_dim"),
        value_dim=config.number("v_head_dim"),
        interleaved=config.flag("rope_interleave", True),
    )
    if latent.kv_rank % rotated:
        raise config.refuse(
            "kv_lora_rank", f"is {latent.kv_rank}; it must be a multiple of qk_rope_head_dim, {rotated}"
        )
    heads = config.number("num_attention_heads")
    return AttentionSpec(heads, 1, rotated, rotated, read_rope(config), head_norm=False, gated=False, latent=latent)


def _experts(config: ConfigFile) -> ExpertSpec:
    config.expect("scoring_func", "sigmoid")
    config.expect("topk_method", "noaux_tc")
    config.expect("moe_layer_freq", 1)
    config.number("n_group")  # transformers takes an absent one as 8
    config.expect("n_group", 1)
    shared_size = config.number("moe_intermediate_size") * config.number("n_shared_experts", least=0)
    return read_experts(
        config,
        "n_routed_experts",
        normalise=config.flag("norm_topk_prob", True),
        shared=SharedExpert("shared_experts", shared_size) if shared_size else None,
        sigmoid=True,
        gain=float(config.positive("routed_scaling_factor", 2.5)),
    )


def _read(config: ConfigFile) -> StackSpec:
    config.expect("sliding_window", None)
    first_sparse = config.number("first_k_dense_replace", least=0)
    layers = [LayerSpec(sparse=layer >= first_sparse) for layer in full_layers(config)]
    return read_stack(config, layers, _attention(config), experts=_experts)


DEEPSEEK_V3 = Family(_read, {"eos_token_id": 1})
KIMI_K2 = Family(_read)
