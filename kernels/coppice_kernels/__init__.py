"""Device operations, each written twice with one signature: `reference` in torch and `fused` in Triton.

The docstrings in `reference` are the contracts. Index tensors are int32.
"""

from types import SimpleNamespace
from typing import cast

import torch

from .ops import Ops

__all__ = ["Ops", "exact_ops", "ops_for"]


def ops_for(device: torch.device) -> Ops:
    """Triton on a GPU and torch elsewhere. Neither stands in for the other.

    Each `return` is where mypy checks a twin against `Ops`. The imports wait until here, so a CPU needs no Triton.
    """
    if device.type == "cuda":
        from . import fused

        return fused
    from . import reference

    return reference


def exact_ops(ops: Ops, *, prefill: bool) -> Ops:
    """The same operations, but no bit of a row depends on the rows beside it."""
    return cast(Ops, SimpleNamespace(**vars(ops) | ops.exact_replacements(prefill) | {"is_exact": True}))
