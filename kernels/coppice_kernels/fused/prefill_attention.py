"""Causal attention for the pieces of prompts in a prefill.

A short piece of a long prompt has too few tiles of queries to fill a GPU, so its keys are split among programs too.
"""

import math

import triton
import triton.language as tl
from torch import Tensor

from ..int8_kv import Kv, numbers_and_scales
from ..layouts import PAGE_SIZE
from .fields import SPAN_FIELDS, SPAN_FIRST_ROW, SPAN_ROWS, SPAN_SLOT, SPAN_START
from .hardware import hardware
from .merge import MOST_SPLITS, merge, room_for_parts, store_no_part
from .softmax import choose_tiling, empty_softmax, fold_pages, head_scales, load_queries, store_gated, store_part

_PAGE = tl.constexpr(PAGE_SIZE)
_LEAST_PAGES = tl.constexpr(2)  # of a split
_MOST_WAVES = 4  # of programs, which bounds the memory of their parts
_COST_OF_A_SPLIT = 0.01  # as a share of the time, in writing parts and merging them


@triton.jit(do_not_specialize=["pages_stride", "splits"])
def _prefill_attention(
    q_ptr: tl.tensor,
    gate_ptr: tl.tensor,
    kv_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    pages_ptr: tl.tensor,
    spans_ptr: tl.tensor,
    out_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    kv_stride: tl.tensor,
    pages_stride: tl.tensor,
    splits: tl.tensor,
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
    """With `sums_ptr`, writes one partial result per split for `merge`; without, the final result."""
    span_ptr = spans_ptr + tl.program_id(2) * SPAN_FIELDS
    start, count = tl.load(span_ptr + SPAN_START), tl.load(span_ptr + SPAN_ROWS)
    first = (tl.num_programs(0) - 1 - tl.program_id(0)) * BM  # the longest rows go first
    if first >= count * GROUP:
        return
    pages_ptr += tl.load(span_ptr + SPAN_SLOT) * pages_stride
    kv_head, split = (tl.program_id(1) % KV_HEADS).to(tl.int64), tl.program_id(1) // KV_HEADS
    query = first + tl.arange(0, BM)
    token = tl.minimum(query // GROUP, count - 1)
    row = (tl.load(span_ptr + SPAN_FIRST_ROW) + token).to(tl.int64)
    head = tl.program_id(1) % KV_HEADS * GROUP + query % GROUP
    inside = query < count * GROUP
    begin, end = 0, start + tl.minimum((first + BM - 1) // GROUP + 1, count)
    whole = (start + first // GROUP) // BN * BN  # every query sees the keys before this
    if sums_ptr is not None:
        share = tl.maximum(tl.cdiv(end, splits * _PAGE), _LEAST_PAGES) * _PAGE
        begin = split * share
        if begin >= end:
            store_no_part(sums_ptr, (row * KV_HEADS * GROUP + head) * splits + split, inside)
            return
        end = tl.minimum(begin + share, end)
        whole = tl.minimum(tl.maximum(whole, begin), end)
    q = load_queries(q_ptr + (row * KV_HEADS * GROUP + head) * D, D, PIECES, PINNED, scales_ptr is not None)
    state = empty_softmax(BM, D, PIECES)
    DTYPE: tl.constexpr = q_ptr.dtype.element_ty

    k_ptr, v_ptr = kv_ptr + kv_head * kv_stride, kv_ptr + (KV_HEADS + kv_head) * kv_stride
    WIDTH: tl.constexpr = D if scales_ptr is None else D // 2
    scales = None if scales_ptr is None else head_scales(scales_ptr, kv_head, kv_stride // WIDTH, KV_HEADS)
    oldest, newest = tl.zeros((BM,), tl.int32), start + token
    state = fold_pages(
        state, q, k_ptr, v_ptr, scales, pages_ptr, begin, whole, oldest, newest, SCALE, False, WIDTH, BN, DTYPE
    )
    state = fold_pages(
        state, q, k_ptr, v_ptr, scales, pages_ptr, whole, end, oldest, newest, SCALE, True, WIDTH, BN, DTYPE
    )
    if sums_ptr is not None:
        store_part(out_ptr, sums_ptr, state, (row * KV_HEADS * GROUP + head) * splits + split, inside)
    else:
        acc, _, total = state
        for piece in tl.static_range(PIECES):
            column = head[:, None] * D + piece * (D // PIECES) + tl.arange(0, D // PIECES)[None, :]
            out = acc[piece] * (1 / total)[:, None]
            store_gated(
                out_ptr, gate_ptr, out, row[:, None], column, inside[:, None], KV_HEADS * GROUP * D, GATE_STRIDE
            )


def _best_splits(programs: int, at_once: int) -> int:
    """For a long context, since a graph cannot know its length. A fuller last wave of programs is what splits gain."""
    most = min(max(_MOST_WAVES * at_once // programs, 1), MOST_SPLITS)
    return min(range(1, most + 1), key=lambda n: triton.cdiv(programs * n, at_once) / n * (1 + _COST_OF_A_SPLIT * n))


def attend_spans(
    q: Tensor, gate: Tensor | None, kv: Kv, pages: Tensor, spans: Tensor, longest: int, *, may_split: bool
) -> Tensor:
    """Splits make a row's bits depend on how many rows there are."""
    rows, heads, dim = q.shape
    numbers, scales = numbers_and_scales(kv)
    kv_heads = numbers.shape[1]
    group = heads // kv_heads
    # One tiling for every prompt, so no prompt waits for the compiler.
    tiling = choose_tiling(q, 128, prefill=True, int8=scales is not None)
    busy = triton.cdiv(rows * group, tiling.queries) * kv_heads
    splits = _best_splits(busy, tiling.resident * hardware(q.device).multiprocessors) if may_split else 1
    parts, sums = room_for_parts(q, splits)
    _prefill_attention[(triton.cdiv(longest * group, tiling.queries), kv_heads * splits, len(spans))](
        q,
        gate,
        numbers,
        scales,
        pages,
        spans,
        parts,
        sums,
        numbers.stride(1),
        pages.stride(0),
        splits,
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
    return parts if sums is None else merge(parts, sums, gate, MOST_SPLITS)


def prefill_attention(q: Tensor, gate: Tensor | None, kv: Kv, pages: Tensor, spans: Tensor, longest: int) -> Tensor:
    return attend_spans(q, gate, kv, pages, spans, longest, may_split=True)
