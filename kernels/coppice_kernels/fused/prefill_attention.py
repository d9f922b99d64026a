"""Causal attention for the pieces of prompts in a prefill."""

import math

import triton
import triton.language as tl
from torch import Tensor

from ..int8_kv import Kv, numbers_and_scales
from .fields import SPAN_FIELDS, SPAN_FIRST_ROW, SPAN_ROWS, SPAN_SLOT, SPAN_START
from .softmax import choose_tiling, empty_softmax, fold_pages, head_scales, load_queries, store_gated


@triton.jit(do_not_specialize=["pages_stride"])
def _prefill_attention(
    q_ptr: tl.tensor,
    gate_ptr: tl.tensor,
    kv_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    pages_ptr: tl.tensor,
    spans_ptr: tl.tensor,
    out_ptr: tl.tensor,
    kv_stride: tl.tensor,
    pages_stride: tl.tensor,
    SCALE: tl.constexpr,
    GATE_STRIDE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    D: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    PIECES: tl.constexpr,
    PINNED: tl.constexpr,
) -> None:
    span_ptr = spans_ptr + tl.program_id(2) * SPAN_FIELDS
    start, count = tl.load(span_ptr + SPAN_START), tl.load(span_ptr + SPAN_ROWS)
    first = (tl.num_programs(0) - 1 - tl.program_id(0)) * BM  # the longest rows go first
    if first >= count * GROUP:
        return
    pages_ptr += tl.load(span_ptr + SPAN_SLOT) * pages_stride
    kv_head = tl.program_id(1).to(tl.int64)
    query = first + tl.arange(0, BM)
    token = tl.minimum(query // GROUP, count - 1)
    row = (tl.load(span_ptr + SPAN_FIRST_ROW) + token).to(tl.int64)
    head = tl.program_id(1) * GROUP + query % GROUP
    q = load_queries(q_ptr + (row * KV_HEADS * GROUP + head) * D, D, PIECES, PINNED, scales_ptr is not None)
    state = empty_softmax(BM, D, PIECES)
    DTYPE: tl.constexpr = q_ptr.dtype.element_ty

    k_ptr, v_ptr = kv_ptr + kv_head * kv_stride, kv_ptr + (KV_HEADS + kv_head) * kv_stride
    WIDTH: tl.constexpr = D if scales_ptr is None else D // 2
    scales = None if scales_ptr is None else head_scales(scales_ptr, kv_head, kv_stride // WIDTH, KV_HEADS)
    whole = (start + first // GROUP) // BN * BN
    end = start + tl.minimum((first + BM - 1) // GROUP + 1, count)
    oldest, newest = tl.zeros((BM,), tl.int32), start + token
    state = fold_pages(
        state, q, k_ptr, v_ptr, scales, pages_ptr, 0, whole, oldest, newest, SCALE, False, WIDTH, BN, DTYPE
    )
    state = fold_pages(
        state, q, k_ptr, v_ptr, scales, pages_ptr, whole, end, oldest, newest, SCALE, True, WIDTH, BN, DTYPE
    )
    acc, _, total = state
    inside = query[:, None] < count * GROUP
    for piece in tl.static_range(PIECES):
        column = head[:, None] * D + piece * (D // PIECES) + tl.arange(0, D // PIECES)[None, :]
        out = acc[piece] * (1 / total)[:, None]
        store_gated(out_ptr, gate_ptr, out, row[:, None], column, inside, KV_HEADS * GROUP * D, GATE_STRIDE)


def prefill_attention(q: Tensor, gate: Tensor | None, kv: Kv, pages: Tensor, spans: Tensor, longest: int) -> Tensor:
    rows, heads, dim = q.shape
    numbers, scales = numbers_and_scales(kv)
    kv_heads = numbers.shape[1]
    group = heads // kv_heads
    # One tiling for every prompt, so no prompt waits for the compiler.
    tiling = choose_tiling(q, 128, prefill=True, int8=scales is not None)
    out = q.new_empty(rows, heads * dim)
    _prefill_attention[(triton.cdiv(longest * group, tiling.queries), kv_heads, len(spans))](
        q,
        gate,
        numbers,
        scales,
        pages,
        spans,
        out,
        numbers.stride(1),
        pages.stride(0),
        math.log2(math.e) / dim**0.5,
        0 if gate is None else gate.stride(0),
        kv_heads,
        group,
        dim,
        tiling.queries,
        tiling.keys,
        tiling.pieces,
        tiling.pinned,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )
    return out
