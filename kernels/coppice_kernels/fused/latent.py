"""Attention over a latent cache. A program takes some heads of one row, which share every key."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..int8_kv import UNIT, Int8Kv, Kv
from ..layouts import PAGE_SIZE
from .hardware import hardware, precision, tile

_PAGE = tl.constexpr(PAGE_SIZE)
_UNIT = tl.constexpr(UNIT)


@triton.jit
def _fold(
    acc: tl.tensor, top: tl.tensor, total: tl.tensor, scores: tl.tensor, v: tl.tensor, PRECISION: tl.constexpr
) -> tl.tensor:
    """One step of the running softmax, in base 2."""
    new_top = tl.maximum(top, tl.max(scores, 1))
    weights = tl.exp2(scores - new_top[:, None])
    kept = tl.exp2(top - new_top)
    acc = tl.dot(weights.to(v.dtype), v, acc * kept[:, None], input_precision=PRECISION)
    return acc, new_top, total * kept + tl.sum(weights, 1)


@triton.jit
def _load_planes(
    numbers_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    plane_stride: tl.tensor,
    locations: tl.tensor,
    visible: tl.tensor,
    FIRST: tl.constexpr,
    PLANES: tl.constexpr,
    D: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """[keys, PLANES * D]. An int8 cache's numbers come in the order of its bytes."""
    dim = tl.arange(0, PLANES * D)[None, :]
    at = locations[:, None] * D + (FIRST + dim // D) * plane_stride.to(tl.int64) + dim % D
    x = tl.load(numbers_ptr + at, visible[:, None], 0)
    if scales_ptr is not None:
        plane = FIRST + tl.arange(0, PLANES)[None, :]
        scales = tl.load(scales_ptr + locations[:, None] + plane * (plane_stride // D), visible[:, None], 0)
        codes = x.to(tl.float32).reshape(locations.shape[0], PLANES, D)
        x = (codes * (scales / _UNIT)[:, :, None]).reshape(locations.shape[0], PLANES * D).to(DTYPE)
    return x


@triton.jit
def _stored_dims(WIDTH: tl.constexpr, D: tl.constexpr, INT8: tl.constexpr) -> tl.tensor:
    """[1, WIDTH]: the dimension that each of `_load_planes`' columns stands for."""
    column = tl.arange(0, WIDTH)[None, :]
    if INT8:
        column = column // D * D + column % 2 * (D // 2) + column % D // 2
    return column


@triton.jit
def _over_keys(
    acc: tl.tensor,
    top: tl.tensor,
    total: tl.tensor,
    q: tl.tensor,
    q_turned: tl.tensor,
    numbers_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    plane_stride: tl.tensor,
    locations: tl.tensor,
    visible: tl.tensor,
    scale: tl.tensor,
    RANK: tl.constexpr,
    D: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    latent = _load_planes(numbers_ptr, scales_ptr, plane_stride, locations, visible, 0, RANK // D, D, q.dtype)
    turned = _load_planes(numbers_ptr, scales_ptr, plane_stride, locations, visible, RANK // D, 1, D, q.dtype)
    scores = tl.dot(q, tl.trans(latent), input_precision=PRECISION)
    scores = tl.dot(q_turned, tl.trans(turned), scores, input_precision=PRECISION) * scale
    return _fold(acc, top, total, tl.where(visible[None, :], scores, -float("inf")), latent, PRECISION)


@triton.jit(do_not_specialize=["nodes", "pages_stride"], do_not_specialize_on_alignment=["slots_ptr", "lengths_ptr"])
def _latent_attention(
    q_ptr: tl.tensor,
    kv_ptr: tl.tensor,
    kv_scales_ptr: tl.tensor,
    scratch_ptr: tl.tensor,
    scratch_scales_ptr: tl.tensor,
    pages_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    mask_ptr: tl.tensor,
    out_ptr: tl.tensor,
    kv_stride: tl.tensor,
    scratch_stride: tl.tensor,
    pages_stride: tl.tensor,
    nodes: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    RANK: tl.constexpr,
    D: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * BM + tl.arange(0, BM)[:, None]
    INT8: tl.constexpr = kv_scales_ptr is not None
    dim = _stored_dims(RANK, D, INT8)
    key = tl.arange(0, BN)
    length = tl.load(lengths_ptr + row)
    pages_ptr += tl.load(slots_ptr + row) * pages_stride
    q_ptr += (row * HEADS + head) * (RANK + D)
    q = tl.load(q_ptr + dim, head < HEADS, 0)
    q_turned = tl.load(q_ptr + RANK + _stored_dims(D, D, INT8), head < HEADS, 0)
    acc = tl.zeros((BM, RANK), tl.float32)
    top = tl.full((BM,), -1e30, tl.float32)
    total = tl.zeros((BM,), tl.float32)
    for first in range(0, length, BN):
        at = tl.load(pages_ptr + first // _PAGE).to(tl.int64) * _PAGE + first % _PAGE.value + key
        visible = first + key < length
        acc, top, total = _over_keys(
            acc, top, total, q, q_turned, kv_ptr, kv_scales_ptr, kv_stride, at, visible, scale, RANK, D, PRECISION
        )
    if mask_ptr is not None:
        for start in range(0, nodes, BN):
            visible = tl.load(mask_ptr + row * nodes + start + key, start + key < nodes, 0) != 0
            at = row // nodes * nodes + start + key
            acc, top, total = _over_keys(
                acc,
                top,
                total,
                q,
                q_turned,
                scratch_ptr,
                scratch_scales_ptr,
                scratch_stride,
                at,
                visible,
                scale,
                RANK,
                D,
                PRECISION,
            )
    tl.store(out_ptr + (row * HEADS + head) * RANK + dim, acc / total[:, None], head < HEADS)


def _bytes_and_scales(kv: Kv) -> tuple[Tensor, Tensor | None]:
    return (kv.words.view(torch.int8), kv.scales) if isinstance(kv, Int8Kv) else (kv, None)


def latent_attention(
    q: Tensor,
    kv: Kv,
    scratch: Kv,
    pages: Tensor,
    slots: Tensor,
    lengths: Tensor,
    mask: Tensor | None,
    scale: float,
) -> Tensor:
    (rows, heads, width) = q.shape
    kv, kv_scales = _bytes_and_scales(kv)
    scratch, scratch_scales = _bytes_and_scales(scratch)
    dim = kv.shape[3]
    edge = 32 if q.dtype != torch.float32 and hardware(q.device).roomy else 16
    out = q.new_empty(rows, heads, width - dim)
    block = tile(heads, edge)
    _latent_attention[(rows, triton.cdiv(heads, block))](
        *(q, kv, kv_scales, scratch, scratch_scales, pages, slots, lengths, mask, out),
        *(kv.stride(1), scratch.stride(1), pages.stride(0), 1 if mask is None else mask.shape[1]),
        *(scale * math.log2(math.e), heads, width - dim, dim, block, edge, precision(q.dtype)),
        num_warps=8,
        num_stages=1,
    )
    return out
