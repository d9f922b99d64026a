"""Rotary position angles."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .spec import AttentionSpec, LayerSpec

_DEFAULT_SECTIONS = (11, 11, 10)  # as in transformers


def _rates_and_gain(rope: dict[str, Any], dim: int) -> tuple[Tensor, float]:
    """transformers has an initialiser for each kind of scaling, and none for plain RoPE."""
    if rope["rope_type"] == "default":
        return 1.0 / rope["rope_theta"] ** (torch.arange(0, dim, 2).float() / dim), 1.0

    from transformers import ROPE_INIT_FUNCTIONS, PreTrainedConfig

    config = PreTrainedConfig(head_dim=dim, hidden_size=dim, num_attention_heads=1)
    config.max_position_embeddings = rope.get("original_max_position_embeddings")
    config.rope_parameters = rope | {"partial_rotary_factor": 1.0}  # `dim` is the rotated part already
    return ROPE_INIT_FUNCTIONS[rope["rope_type"]](config)


def yarn_gain(rope: dict[str, Any], strength: float) -> float:
    """Latent attention applies this to its softmax under any kind of scaling, not YaRN alone."""
    if rope["rope_type"] == "default":
        return 1.0
    return 1 + 0.1 * strength * math.log(max(rope["factor"], 1))


def _axis_of_each_rate(rope: dict[str, Any], count: int) -> Tensor:
    """The rates go to time, height and width in turn. Once an axis has had its section, time takes its turns."""
    index = torch.arange(count)
    axis = index % 3
    sections = torch.tensor(rope.get("mrope_section") or _DEFAULT_SECTIONS)
    return torch.where(index // 3 < sections[axis], axis, 0)


class Turns(NamedTuple):
    """Each is [rows, rotary_dim / 2]."""

    cos: Tensor
    sin: Tensor

    def of(self, layer: LayerSpec) -> "Turns":
        """A layer with no RoPE turns by an angle of zero."""
        return self if layer.rope else Turns(torch.ones_like(self.cos), torch.zeros_like(self.sin))


class Rope:
    def __init__(self, spec: AttentionSpec, device: torch.device) -> None:
        rates, self._gain = _rates_and_gain(spec.rope, spec.rotary_dim)
        self._rates = rates.to(device)
        self._axes = _axis_of_each_rate(spec.rope, len(rates)).to(device)

    def at(self, positions: Tensor) -> Turns:
        """Among images, `positions` is [3, rows]: time, height and width."""
        by_rate = positions[:, None] if positions.ndim == 1 else positions.T.index_select(1, self._axes)
        angles = by_rate * self._rates
        cos = angles.cos()
        sin = angles.sin()
        return Turns(cos, sin) if self._gain == 1 else Turns(cos * self._gain, sin * self._gain)
