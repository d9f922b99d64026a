"""Norms and activations."""

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _add_norm(
    x_ptr: tl.tensor,
    theirs_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    out_ptr: tl.tensor,
    stream_ptr: tl.tensor,
    EPS: tl.constexpr,
    H: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    column = tl.arange(0, BLOCK)
    inside = column < H
    at = tl.program_id(0).to(tl.int64) * H + column
    weight = tl.load(weight_ptr + column, inside)
    x = tl.load(x_ptr + at, inside, 0).to(tl.float32)
    if theirs_ptr is not None:
        x = (x + tl.load(theirs_ptr + at, inside, 0)).to(x_ptr.dtype.element_ty).to(tl.float32)
    if residual_ptr is not None:
        x += tl.load(residual_ptr + at, inside, 0)
    tl.store(stream_ptr + at, x, inside)
    tl.store(out_ptr + at, x * tl.rsqrt(tl.sum(x * x) / H + EPS) * weight, inside)


def add_norm(
    x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, theirs: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    rows, width = x.shape
    out, stream = torch.empty_like(x), torch.empty_like(x, dtype=torch.float32)
    block = triton.next_power_of_2(width)
    warps = min(max(block // 512, 4), 16)
    _add_norm[(rows,)](x, theirs, residual, weight, out, stream, eps, width, block, num_warps=warps)
    return out, stream


@triton.jit
def _silu_mul(x_ptr: tl.tensor, out_ptr: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = column < WIDTH
    gate = tl.load(x_ptr + row * 2 * WIDTH + column, inside, 0).to(tl.float32)
    up = tl.load(x_ptr + row * 2 * WIDTH + WIDTH + column, inside, 0).to(tl.float32)
    tl.store(out_ptr + row * WIDTH + column, gate * tl.sigmoid(gate) * up, inside)


def silu_mul(x: Tensor) -> Tensor:
    rows, width = len(x), x.shape[1] // 2
    out = x.new_empty(rows, width)
    _silu_mul[(rows, triton.cdiv(width, 1024))](x, out, width, 1024)
    return out


@triton.jit
def _gated_norm(
    x_ptr: tl.tensor,
    gate_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    out_ptr: tl.tensor,
    EPS: tl.constexpr,
    GATE_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    D: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[:, None]
    dim = tl.arange(0, D)[None, :]
    column, inside = head * D + dim, head < HEADS
    x = tl.load(x_ptr + row * HEADS * D + column, inside, 0).to(tl.float32)
    gate = tl.load(gate_ptr + row * GATE_STRIDE + column, inside, 0).to(tl.float32)
    x *= tl.rsqrt(tl.sum(x * x, 1) / D + EPS)[:, None] * tl.load(weight_ptr + dim)
    tl.store(out_ptr + row * HEADS * D + column, x * gate * tl.sigmoid(gate), inside)


def gated_norm(x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
    rows, heads, dim = x.shape
    out = x.new_empty(rows, heads * dim)
    _gated_norm[(rows, triton.cdiv(heads, 8))](x, gate, weight, out, eps, gate.stride(0), heads, dim, 8)
    return out
