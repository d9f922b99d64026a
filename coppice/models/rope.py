"""Rotary position angles."""

import math
from typing import Any

import torch
from torch import Tensor

from .spec import AttentionSpec


def _yarn_share(rope: dict[str, Any], dim: int) -> Tensor:
    """How far each frequency moves to its stretched value: none for the fast ones, fully for the slow ones."""

    def index_with(turns: float) -> float:
        return dim * math.log(rope["original_max_position_embeddings"] / (2 * math.pi * turns), rope["rope_theta"]) / 2

    low, high = index_with(rope.get("beta_fast") or 32), index_with(rope.get("beta_slow") or 1)
    if rope.get("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, dim - 1)
    return ((torch.arange(dim // 2) - low) / max(high - low, 1e-3)).clamp(0, 1)


def yarn_gain(rope: dict[str, Any], strength: float) -> float:
    return 1 + 0.1 * strength * math.log(max(rope["factor"], 1)) if rope["rope_type"] == "yarn" else 1.0


class Rope:
    def __init__(self, spec: AttentionSpec, device: torch.device) -> None:
        rope, dim = spec.rope, spec.rotary_dim
        rates = 1.0 / rope["rope_theta"] ** (torch.arange(0, dim, 2).float() / dim)
        self._gain = 1.0
        match rope["rope_type"]:
            case "linear":
                rates = rates / rope["factor"]
            case "llama3":
                turns = rates * rope["original_max_position_embeddings"] / (2 * math.pi)
                share = (rope["high_freq_factor"] - turns) / (rope["high_freq_factor"] - rope["low_freq_factor"])
                rates = rates.lerp(rates / rope["factor"], share.clamp(0, 1))
            case "yarn":
                rates = rates.lerp(rates / rope["factor"], _yarn_share(rope, dim))
                strengths = rope.get("mscale") or 0, rope.get("mscale_all_dim") or 0
                own, common = strengths if all(strengths) else (1, 0)  # the common part is in the softmax's scale
                self._gain = rope.get("attention_factor") or yarn_gain(rope, own) / yarn_gain(rope, common)
        self._rates = rates.to(device)

    def at(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Cosines and sines, [rows, rotary_dim / 2]."""
        angles = positions[:, None] * self._rates
        cos, sin = angles.cos(), angles.sin()
        return (cos, sin) if self._gain == 1 else (cos * self._gain, sin * self._gain)
