"""Which kernels give way, and to which, when a row's bits must not depend on the other rows.

All the others already treat each row alone. A prefill has products of its own, since its rows never meet a round's.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..packing import Packed
from .dense import ordered_product
from .exact_attention import tree_attention
from .exact_delta import commit_walk
from .pointwise import silu_mul
from .prefill_attention import attend_spans
from .products import can_gate, multiply_packed
from .thin import multiply_thin
from .unpack import unpack


def _round_product(x: Tensor, weight: Packed, dtype: torch.dtype | None = None) -> Tensor:
    return multiply_packed(x, weight, dtype or x.dtype, exact=True)


def _round_silu_mul(x: Tensor, weight: Packed) -> Tensor:
    multiply = partial(multiply_packed, x, weight, x.dtype, exact=True)
    return multiply(gated=True) if can_gate(weight) else silu_mul(multiply())


def _prefill_product(x: Tensor, weight: Packed, dtype: torch.dtype | None = None) -> Tensor:
    return ordered_product(x, unpack(weight, x.dtype), dtype)


def _prefill_silu_mul(x: Tensor, weight: Packed) -> Tensor:
    multiply = partial(ordered_product, x, unpack(weight, x.dtype))
    return multiply(gated=True) if can_gate(weight) else silu_mul(multiply())


def exact_replacements(prefill: bool) -> dict[str, Callable[..., Any]]:
    if prefill:
        return {
            "dense_product": ordered_product,
            "thin_product": ordered_product,
            "packed_product": _prefill_product,
            "packed_silu_mul": _prefill_silu_mul,
            "prefill_attention": partial(attend_spans, may_split=False),
        }
    return {
        "dense_product": ordered_product,
        "thin_product": multiply_thin,
        "packed_product": _round_product,
        "packed_silu_mul": _round_silu_mul,
        "tree_attention": tree_attention,
        "commit_delta": commit_walk,
    }
