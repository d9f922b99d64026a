"""The families of targets, by the `model_type` of their text model."""

from . import deepseek_v3, llama, qwen3, qwen3_5, qwen3_next, smollm3
from .family import Family

FAMILIES: dict[str, Family] = {
    "llama": llama.LLAMA,
    "smollm3": smollm3.SMOLLM3,
    "qwen3": qwen3.DENSE,
    "qwen3_moe": qwen3.SPARSE,
    "qwen3_next": qwen3_next.QWEN3_NEXT,
    "qwen3_5_text": qwen3_5.DENSE,
    "qwen3_5_moe_text": qwen3_5.SPARSE,
    "deepseek_v3": deepseek_v3.DEEPSEEK_V3,
    "kimi_k2": deepseek_v3.KIMI_K2,
}
