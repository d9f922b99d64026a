"""Device operations, each written twice with one signature: `reference` in torch and `fused` in Triton.

The docstrings in `reference` are the contracts. Index tensors are int32.
"""

from importlib import import_module
from types import ModuleType

import torch

Ops = ModuleType


def ops_for(device: torch.device) -> Ops:
    """Triton on a GPU and torch elsewhere. Neither stands in for the other."""
    return import_module("coppice_kernels.fused" if device.type == "cuda" else "coppice_kernels.reference")
