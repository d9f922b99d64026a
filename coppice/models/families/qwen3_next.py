"""Qwen3-Next and Qwen3-Coder-Next: Gated DeltaNet and gated attention, with experts and a gated shared expert."""

from functools import partial

from ...weights.config_file import ConfigFile
from ..spec import DeltaTensor, ExpertSpec, LayerSpec, SharedExpert, StackSpec
from .family import Family, read_attention, read_delta, read_experts, read_stack, recurrent_layers
from .qwen3 import is_sparse

HYBRID_DEFAULTS = {"head_dim": 256, "num_key_value_heads": 2, "partial_rotary_factor": 0.25}
_DELTA_TENSORS = (
    DeltaTensor("in_proj_qkvz", "qkvz", by_key_head=True),
    DeltaTensor("in_proj_ba", "ba", by_key_head=True),
)


def _experts(config: ConfigFile, normalise: bool) -> ExpertSpec:
    shared = SharedExpert("shared_expert", config.number("shared_expert_intermediate_size"), "shared_expert_gate")
    return read_experts(config, normalise=normalise, shared=shared)


def hybrid_stack(
    config: ConfigFile, layers: list[LayerSpec], delta_tensors: tuple[DeltaTensor, ...], *, normalise: bool
) -> StackSpec:
    config.expect("attn_output_gate", True)
    config.expect("output_gate_type", "swish", "silu")
    return read_stack(
        config,
        layers,
        read_attention(config, head_norm=True, gated=True, partial_rope=True),
        delta=partial(read_delta, tensors=delta_tensors),
        experts=partial(_experts, normalise=normalise),
        norm_offset=1.0,
    )


def _read(config: ConfigFile) -> StackSpec:
    layers = [LayerSpec(recurs, sparse=is_sparse(config, i)) for i, recurs in enumerate(recurrent_layers(config))]
    return hybrid_stack(config, layers, _DELTA_TENSORS, normalise=config.flag("norm_topk_prob", True))


# The releases that have an MTP head do not say so in their config.
QWEN3_NEXT = Family(_read, HYBRID_DEFAULTS | {"mtp_num_hidden_layers": 1}, mtp=True)
