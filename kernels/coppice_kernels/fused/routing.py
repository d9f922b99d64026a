"""Choosing experts, and adding up what they give. No count is read on the host."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..layouts import Routes

_TAKEN = tl.constexpr(-(2**31) + 1)  # below the key of any merit


@triton.jit(do_not_specialize_on_alignment=["gate_ptr"])
def _route(
    logits_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    gate_ptr: tl.tensor,
    experts_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    STRIDE: tl.constexpr,
    GATE_STRIDE: tl.constexpr,
    E: tl.constexpr,
    K: tl.constexpr,
    NORMALISE: tl.constexpr,
    GAIN: tl.constexpr,
    BE: tl.constexpr,
    BK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    expert = tl.arange(0, BE)
    choice = tl.arange(0, BK)
    logits_ptr += row * STRIDE
    x = tl.load(logits_ptr + expert, expert < E, -float("inf"))
    merits = x if bias_ptr is None else tl.sigmoid(x) + tl.load(bias_ptr + expert, expert < E, 0)
    # A warp finds its largest integer in one instruction, so the merits become integers in the same order. That also
    # lets a padding row, which can hold NaN, name real experts.
    bits = merits.to(tl.int32, bitcast=True)
    keys = tl.where(expert < E, tl.maximum(bits ^ (bits >> 31 & 0x7FFFFFFF), _TAKEN + 1), _TAKEN)
    experts = tl.zeros((BK,), tl.int32)
    for i in tl.static_range(K):
        best = tl.min(tl.where(keys == tl.max(keys), expert, BE))
        experts = tl.where(choice == i, best, experts)
        keys = tl.where(expert == best, _TAKEN, keys)
    chosen = tl.load(logits_ptr + experts, choice < K, -float("inf"))
    if bias_ptr is None:
        largest = tl.max(x)
        weights = tl.exp(chosen - largest) / tl.sum(tl.exp(x - largest))
    else:
        weights = tl.sigmoid(chosen)
    if NORMALISE:
        weights /= tl.sum(weights) + 1e-20
    weights *= GAIN
    ALL: tl.constexpr = K if gate_ptr is None else K + 1
    if gate_ptr is not None:
        experts = tl.where(choice == K, E, experts)
        weights = tl.where(choice == K, tl.sigmoid(tl.load(gate_ptr + row * GATE_STRIDE)), weights)
    tl.store(experts_ptr + row * ALL + choice, experts, choice < ALL)
    tl.store(weights_ptr + row * ALL + choice, weights, choice < ALL)


@triton.jit(do_not_specialize=["choices"])
def _sort_choices(
    experts_ptr: tl.tensor,
    tiles_ptr: tl.tensor,
    owners_ptr: tl.tensor,
    choices: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Each expert counts the choices of those before it, and then fills its own tiles."""
    expert = tl.program_id(0)
    lane = tl.arange(0, BLOCK)
    earlier = tl.zeros((BLOCK,), tl.int32)
    for first in range(0, choices, BLOCK):
        earlier += (tl.load(experts_ptr + first + lane, first + lane < choices, expert) < expert).to(tl.int32)
    before = tl.sum(earlier)
    first_tile = tl.minimum(before, expert + before // WIDTH)
    at = first_tile * WIDTH
    for first in range(0, choices, BLOCK):
        mine = (tl.load(experts_ptr + first + lane, first + lane < choices, -1) == expert).to(tl.int32)
        tl.store(tiles_ptr + at + tl.cumsum(mine, 0) - 1, first + lane, mine > 0)
        at += tl.sum(mine)
    before += at - first_tile * WIDTH
    end_tile = tl.minimum(before, expert + 1 + before // WIDTH)
    for first in range(at, end_tile * WIDTH, BLOCK):
        tl.store(tiles_ptr + first + lane, -1, first + lane < end_tile * WIDTH)
    for first in range(first_tile, end_tile, BLOCK):
        tl.store(owners_ptr + first + lane, expert, first + lane < end_tile)


def route(
    logits: Tensor, bias: Tensor | None, k: int, normalise: bool, gain: float, gate: Tensor | None = None
) -> Routes:
    (rows, count), more = logits.shape, int(gate is not None)
    experts = logits.new_empty(rows, k + more, dtype=torch.int32)
    length, width = Routes.tiles_shape(experts.numel(), count + more)
    routes = Routes(
        experts, logits.new_empty(experts.shape), experts.new_empty(length, width), experts.new_empty(length)
    )
    strides = logits.stride(0), 0 if gate is None else gate.stride(0)
    blocks = triton.next_power_of_2(count), triton.next_power_of_2(k + more)
    _route[(rows,)](logits, bias, gate, *routes[:2], *strides, count, k, normalise, gain, *blocks, num_warps=1)
    _sort_choices[(count + more,)](experts, *routes[2:], experts.numel(), width, 512)
    return routes


@triton.jit(do_not_specialize_on_alignment=["gate_ptr"])
def _combine(
    outputs_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    shared_ptr: tl.tensor,
    gate_ptr: tl.tensor,
    out_ptr: tl.tensor,
    GATE_STRIDE: tl.constexpr,
    K: tl.constexpr,
    H: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    if shared_ptr is not None:
        total += tl.load(shared_ptr + row * H + column, column < H, 0)
    if gate_ptr is not None:
        total *= tl.sigmoid(tl.load(gate_ptr + row * GATE_STRIDE))
    for i in tl.static_range(K):
        total += tl.load(outputs_ptr + (row * K + i) * H + column, column < H, 0) * tl.load(weights_ptr + row * K + i)
    tl.store(out_ptr + row * H + column, total, column < H)


def combine(outputs: Tensor, weights: Tensor, shared: Tensor | None, gate: Tensor | None) -> Tensor:
    (rows, k) = weights.shape
    width = outputs.shape[1]
    out = outputs.new_empty(rows, width)
    stride = 0 if gate is None else gate.stride(0)
    _combine[(rows, triton.cdiv(width, 512))](outputs, weights, shared, gate, out, stride, k, width, 512)
    return out
