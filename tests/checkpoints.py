"""Tiny random checkpoints, and transformers as the oracle for them."""

import json
import os
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from coppice import Engine, EngineConfig
from coppice.config import DEFAULT_MODEL

ROOT = Path(__file__).parents[1]
PARITY = ROOT / "tests" / "data" / "parity"
PRESETS = ROOT / "scripts" / "shapes"
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SMOL = os.environ.get("COPPICE_TEST_MODEL", DEFAULT_MODEL)  # a folder, on a host with no network
VOCABULARY = 96
_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 1024,
    "initializer_range": 0.15,
}
IMAGE_START, IMAGE_TOKEN, IMAGE_END = 90, 91, 92
_VISION = {
    "vision_start_token_id": IMAGE_START,
    "image_token_id": IMAGE_TOKEN,
    "vision_end_token_id": IMAGE_END,
    "video_token_id": 93,
    "vision_config": {
        "depth": 2,
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_heads": 2,
        "patch_size": 4,
        "out_hidden_size": 64,
        "num_position_embeddings": 36,
        "initializer_range": 0.15,
    },
}
IMAGE_PROCESSOR = {
    "size": {"shortest_edge": 16 * 16, "longest_edge": 96 * 96},
    "patch_size": 4,
    "merge_size": 2,
    "temporal_patch_size": 2,
    "image_mean": [0.4, 0.5, 0.6],
    "image_std": [0.5, 0.3, 0.4],
}


def shared(name):
    """Other people's prompts and configs, which lie beside the checkout and not in it."""
    path = Path(os.environ.get("COPPICE_TEST_SHARED", ROOT.parent / "shared")) / name
    if not path.exists():
        pytest.skip(f"{path} is absent")
    return path


def _build(family):
    import transformers as hf

    ids = {"bos_token_id": None, "eos_token_id": None, "pad_token_id": None}
    experts = {"num_experts_per_tok": 2, "moe_intermediate_size": 128}
    if family.endswith("hybrid"):
        sizes = {
            "num_hidden_layers": 4,
            "layer_types": ["linear_attention", "full_attention"] * 2,
            "linear_num_key_heads": 4,
            "linear_num_value_heads": 8,
            "linear_key_head_dim": 16,
            "linear_value_head_dim": 32,
            "rope_parameters": {
                "rope_type": "default",
                "rope_theta": 1e4,
                "partial_rotary_factor": 0.5,
                "mrope_section": [2, 1, 1],
                "mrope_interleaved": True,
            },
            **_SIZES,
            **ids,
        }
        if family == "seeing-hybrid":
            # Uneven sections, so that time takes over the last turns of both height and width.
            sizes["rope_parameters"] |= {"partial_rotary_factor": 1.0, "mrope_section": [5, 2, 1], "rope_theta": 100.0}
            return hf.Qwen3_5ForConditionalGeneration(hf.Qwen3_5Config(text_config=sizes, **_VISION))
        if family == "next-hybrid":
            sizes["rope_parameters"] = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5}
            sizes |= {"num_experts": 8, "shared_expert_intermediate_size": 128, "mlp_only_layers": [2], **experts}
            return hf.Qwen3NextForCausalLM(hf.Qwen3NextConfig(**sizes | {"intermediate_size": 128}))
        if family == "hybrid":
            return hf.Qwen3_5ForCausalLM(hf.Qwen3_5TextConfig(**sizes))
        sizes |= {"num_experts": 6, "shared_expert_intermediate_size": 128, "num_attention_heads": 8, **experts}
        del sizes["intermediate_size"]
        return hf.Qwen3_5MoeForCausalLM(hf.Qwen3_5MoeTextConfig(**sizes))
    if family == "moe":
        sparse = {"num_experts": 6, "mlp_only_layers": [1], "norm_topk_prob": True, **experts}
        return hf.Qwen3MoeForCausalLM(hf.Qwen3MoeConfig(num_hidden_layers=4, **sparse, **_SIZES, **ids))
    if family == "kimi":
        rope = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 8.0, "original_max_position_embeddings": 128}
        sizes = _SIZES | {
            "num_hidden_layers": 4,
            "num_key_value_heads": 4,
            "q_lora_rank": 32,
            "kv_lora_rank": 32,
            "qk_nope_head_dim": 24,
            "qk_rope_head_dim": 16,
            "v_head_dim": 32,
            "n_routed_experts": 6,
            "n_group": 1,
            "topk_group": 1,
            "first_k_dense_replace": 1,
            "rms_norm_eps": 1e-3,
            "rope_parameters": rope | {"mscale": 1.0, "mscale_all_dim": 0.8},
        }
        return hf.DeepseekV3ForCausalLM(hf.DeepseekV3Config(**sizes, **experts, **ids))
    if family == "smollm3":
        return hf.SmolLM3ForCausalLM(hf.SmolLM3Config(num_hidden_layers=4, no_rope_layer_interval=2, **_SIZES, **ids))
    if family == "qwen3":
        rope = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 8.0, "original_max_position_embeddings": 128}
        return hf.Qwen3ForCausalLM(hf.Qwen3Config(num_hidden_layers=4, rope_parameters=rope, **_SIZES, **ids))
    rope = {
        "rope_type": "llama3",
        "rope_theta": 1e4,
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 128,
    }
    return hf.LlamaForCausalLM(
        hf.LlamaConfig(num_hidden_layers=4, tie_word_embeddings=True, rope_parameters=rope, **_SIZES, **ids)
    )


@torch.no_grad()
def randomise_vectors(model):
    """Norms start at exactly 0 or 1, which hides mix-ups, and the default decays forget within a few tokens."""
    for name, parameter in (*model.named_parameters(), *((n, b) for n, b in model.named_buffers() if "e_score" in n)):
        if name.endswith("A_log"):
            parameter.uniform_(-5, 0.5)
        elif parameter.ndim == 1:
            parameter.add_(0.2 * torch.randn_like(parameter))


def save_drafter(folder, extra_shapes=None, **overrides):
    """Written tensor by tensor from the released layout, with none of the product's code."""
    config = {
        "architectures": ["DFlashDraftModel"],
        "model_type": "qwen3",
        "block_size": 16,
        "num_hidden_layers": 2,
        "num_target_layers": 4,
        "dflash_config": {"mask_token_id": VOCABULARY - 1, "target_layer_ids": [0, 2]},
        "layer_types": ["sliding_attention", "full_attention"],
        "sliding_window": 24,
        "rope_theta": 1e4,
        **_SIZES,
        **overrides,
    }
    shapes = {"fc": (64, 128), "hidden_norm": (64,), "norm": (64,)}
    for i in range(config["num_hidden_layers"]):
        layer = {
            "input_layernorm": (64,),
            "post_attention_layernorm": (64,),
            "self_attn.q_norm": (16,),
            "self_attn.k_norm": (16,),
            "self_attn.q_proj": (64, 64),
            "self_attn.k_proj": (32, 64),
            "self_attn.v_proj": (32, 64),
            "self_attn.o_proj": (64, 64),
            "mlp.gate_proj": (96, 64),
            "mlp.up_proj": (96, 64),
            "mlp.down_proj": (64, 96),
        }
        shapes |= {f"layers.{i}.{name}": shape for name, shape in layer.items()}
    generator = torch.Generator().manual_seed(1)
    folder.mkdir(exist_ok=True)
    tensors = {
        f"{name}.weight": 0.2 * torch.randn(shape, generator=generator) + (len(shape) == 1)
        for name, shape in shapes.items()
    }
    tensors |= {name: 0.3 * torch.randn(shape, generator=generator) for name, shape in (extra_shapes or {}).items()}
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@torch.no_grad()
def greedy(model, prompt, count):
    ids = torch.tensor([prompt], device=model.device)
    return model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False)[
        0, len(prompt) :
    ].tolist()


def random_prompt(length, seed=0):
    return torch.randint(VOCABULARY, (length,), generator=torch.Generator().manual_seed(seed + length)).tolist()


@dataclass
class Tiny:
    folder: Path
    drafter: Path
    oracle: torch.nn.Module

    def config(self, **settings):
        defaults = {
            "model": str(self.folder),
            "drafter": str(self.drafter),
            "dtype": "float32",
            "max_num_seqs": 4,
            "tree_nodes": 24,
        }
        return EngineConfig(**defaults | settings)

    def engine(self, **settings):
        return Engine(self.config(**settings))


def make_tiny(family, folder):
    torch.manual_seed(0)
    model = _build(family).eval()
    randomise_vectors(model)
    model.save_pretrained(folder / "target")
    if family == "seeing-hybrid":
        (folder / "target" / "preprocessor_config.json").write_text(json.dumps(IMAGE_PROCESSOR))
    return Tiny(folder / "target", save_drafter(folder / "drafter"), model)
