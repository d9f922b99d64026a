"""Operations that give each row the same bits whatever the other rows are, by computing it alone.

torch picks a product's order by its shape, and rounds a sigmoid differently at the end of a vector.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..int8_kv import Kv
from ..layouts import PAGE_SIZE, DeltaGates, Routes
from ..packing import Packed
from . import attention, conv, delta, dense, experts, pointwise, products, routing
from .exact_delta import commit_walk


def _alone(x: Tensor, row: int) -> Tensor:
    """A copy, since BLAS also goes by alignment."""
    return x[row, None].clone()


def _dense_product(x: Tensor, weight: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    return torch.cat([dense.dense_product(_alone(x, row), weight, dtype) for row in range(len(x))])


def _packed_product(x: Tensor, weight: Packed, dtype: torch.dtype | None = None) -> Tensor:
    dtype = dtype or x.dtype
    return _dense_product(x.to(dtype), products.unpack(weight, x.dtype).to(dtype))


def _packed_silu_mul(x: Tensor, weight: Packed) -> Tensor:
    return _silu_mul(_packed_product(x, weight))


def _silu_mul(x: Tensor) -> Tensor:
    return torch.cat([pointwise.silu_mul(_alone(x, row)) for row in range(len(x))])


def _gated_norm(x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
    return torch.cat([pointwise.gated_norm(_alone(x, row), _alone(gate, row), weight, eps) for row in range(len(x))])


def _expert_product(x: Tensor, weights: Tensor | Packed, routes: Routes, gated: bool = False) -> Tensor:
    def one_row(row: int, inputs: Tensor) -> Tensor:
        return experts.expert_product(inputs.clone(), weights, routes._replace(experts=routes.experts[row, None]))

    out = torch.cat([one_row(row, inputs) for row, inputs in enumerate(x.chunk(len(routes.experts)))])
    return _silu_mul(out) if gated else out


def _combine(outputs: Tensor, weights: Tensor, shared: Tensor | None, gate: Tensor | None) -> Tensor:
    def one_row(row: int, own: Tensor) -> Tensor:
        own_shared, own_gate = (None if x is None else _alone(x, row) for x in (shared, gate))
        return routing.combine(own, _alone(weights, row), own_shared, own_gate)

    return torch.cat([one_row(row, own) for row, own in enumerate(outputs.chunk(len(weights)))])


def _tree_conv(
    x: Tensor,
    weight: Tensor,
    tails: Tensor,
    slots: Tensor,
    history: Tensor,
    key_heads: int,
    key_dim: int,
    stash: Tensor | None,
) -> Tensor:
    if stash is not None:
        stash[: len(x)] = x
    earlier = conv.inputs_at(x, tails, slots, history)
    return torch.cat(
        [conv.convolve(_alone(earlier, i), _alone(x, i), weight, key_heads, key_dim) for i in range(len(x))]
    )


def _prefill_delta(
    qkv: Tensor, gates: DeltaGates, states: Tensor, spans: Tensor, longest: int, silent: int = 0
) -> Tensor:
    """A page at a time. Spans must start on pages."""
    parts = []
    for number, (slot, start, first_row, count) in enumerate(spans.tolist()):
        for done in range(0, count, PAGE_SIZE):
            size = min(PAGE_SIZE, count - done)
            own, a, b = (x[first_row + done :][:size].clone() for x in (qkv, gates.a, gates.b))
            span = spans.new_tensor([[slot, start + done, 0, size]])
            out = delta.prefill_delta(own, gates._replace(a=a, b=b), states, span, size)
            if number < len(spans) - silent:
                parts.append(out)
    return torch.cat(parts)


def _prefill_attention(q: Tensor, gate: Tensor | None, kv: Kv, pages: Tensor, spans: Tensor, longest: int) -> Tensor:
    parts = []
    for slot, start, first_row, count in spans.tolist():
        for position, row in enumerate(range(first_row, first_row + count), start):
            own_gate = None if gate is None else _alone(gate, row)
            span = spans.new_tensor([[slot, position, 0, 1]])
            parts.append(attention.prefill_attention(_alone(q, row), own_gate, kv, pages, span, 1))
    return torch.cat(parts)


def _tree_attention(
    q: Tensor,
    gate: Tensor | None,
    kv: Kv,
    scratch: Kv,
    pages: Tensor,
    slots: Tensor,
    positions: Tensor,
    mask: Tensor,
    window: int,
) -> Tensor:
    """Each row attends to one run of keys: the cache's, and then its ancestors'."""
    assert not window, "only drafters have windows"
    nodes = mask.shape[1]
    own = attention.read_kv(scratch, lambda held: held[:, :, : len(q)], q.dtype)
    q = attention.as_multiplied(q, kv)
    parts = []
    for b, slot in enumerate(slots.tolist()):
        root = b * nodes
        cached = attention.gather_kv(kv, pages[slot], int(positions[root]), q.dtype)
        for row, related in enumerate(mask[b], root):
            both = torch.cat([cached, own[:, :, root + related.nonzero()[:, 0]]], dim=2)
            out = attention.attend(_alone(q, row), both, None)
            parts.append(attention.gated([out], None if gate is None else _alone(gate, row)))
    return torch.cat(parts)


def exact_replacements(prefill: bool) -> dict[str, Callable[..., Any]]:
    """By name, what must stand in for an operation so that no bit of a row depends on the rows beside it.

    With those for rounds, a node gets the bits that it would get in plain decoding. `commit_delta` then follows
    `walk_delta`, and no path may be longer than `RECENT`. With those for a `prefill`, a prompt gets the same bits
    wherever it is cut into spans, as long as that is between pages. The two sets need not agree with each other.
    """
    shared: dict[str, Callable[..., Any]] = {
        "dense_product": _dense_product,
        "thin_product": _dense_product,
        "packed_product": _packed_product,
        "packed_silu_mul": _packed_silu_mul,
        "silu_mul": _silu_mul,
        "gated_norm": _gated_norm,
        "expert_product": _expert_product,
        "combine": _combine,
        "tree_conv": _tree_conv,
    }
    if prefill:
        return shared | {"prefill_attention": _prefill_attention, "prefill_delta": _prefill_delta}
    return shared | {"tree_attention": _tree_attention, "commit_delta": commit_walk}
