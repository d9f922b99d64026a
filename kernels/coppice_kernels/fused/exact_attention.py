"""Attention for trees, in which the order of a row's sums depends on its position alone.

A row's last `RECENT` keys, its own included, are gathered from the cache and from its ancestors, each to the place that
it has in plain decoding. All older keys are in the cache, and are summed in *segments* with fixed bounds. The parts are
then merged, the recent one first.
"""

import math
from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..int8_kv import Kv, numbers_and_scales
from ..layouts import PAGE_SIZE
from ..orders import RECENT, segment_bounds
from .hardware import hardware, tile
from .softmax import (
    choose_tiling,
    empty_softmax,
    fold_pages,
    fold_tile,
    head_scales,
    load_queries,
    store_gated,
    store_part,
)

_PAGE = tl.constexpr(PAGE_SIZE)
_RECENT = tl.constexpr(RECENT)
_MERGED_AT_ONCE = tl.constexpr(16)
_WAVES = 3  # of programs, so that the GPU has short segments left to give to whichever multiprocessor ends first


@triton.jit
def _segments_before(bounds_ptr: tl.tensor, segments: tl.tensor, end: tl.tensor, MOST: tl.constexpr) -> tl.tensor:
    """How many begin before position `end`."""
    segment = tl.arange(0, MOST)
    return tl.sum(((segment < segments) & (tl.load(bounds_ptr + segment, segment < segments) < end)).to(tl.int32))


@triton.jit(do_not_specialize=["nodes", "segments", "pages_stride"])
def _attend_segments(
    q_ptr: tl.tensor,
    kv_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    pages_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    bounds_ptr: tl.tensor,
    parts_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    kv_stride: tl.tensor,
    pages_stride: tl.tensor,
    nodes: tl.tensor,
    segments: tl.tensor,
    SCALE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    D: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    PIECES: tl.constexpr,
    PINNED: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    """A key head's programs take the segments in turns, the last and longest first.

    Segment s gives each row's part number s + 1.
    """
    DTYPE: tl.constexpr = q_ptr.dtype.element_ty
    WIDTH: tl.constexpr = D if scales_ptr is None else D // 2
    kv_head, turn = tl.program_id(1) % KV_HEADS, tl.program_id(1) // KV_HEADS
    query = tl.program_id(0) * BM + tl.arange(0, BM)
    row = tl.program_id(2) * nodes + tl.minimum(query // GROUP, nodes - 1)
    row_head = (row * KV_HEADS + kv_head) * GROUP + query % GROUP
    newest = tl.load(positions_ptr + row) - _RECENT
    seen_by_all, seen_by_any = tl.min(newest) + 1, tl.max(newest) + 1
    segment = _segments_before(bounds_ptr, segments, seen_by_any, PARTS) - 1 - turn
    if segment < 0:
        return
    q = load_queries(q_ptr + row_head * D, D, PIECES, PINNED, scales_ptr is not None)
    pages_ptr += tl.load(slots_ptr + tl.program_id(2)) * pages_stride
    plane = kv_head.to(tl.int64)
    k_ptr, v_ptr = kv_ptr + plane * kv_stride, kv_ptr + (KV_HEADS + plane) * kv_stride
    scales = None if scales_ptr is None else head_scales(scales_ptr, plane, kv_stride // WIDTH, KV_HEADS)
    oldest = tl.zeros((BM,), tl.int32)
    while segment >= 0:
        first = tl.load(bounds_ptr + segment) // _PAGE * _PAGE  # which it is; this lets the compiler align the loads
        end = tl.minimum(tl.load(bounds_ptr + segment + 1), seen_by_any)
        whole = tl.maximum(tl.minimum(end, seen_by_all) // BN * BN, first)
        state = empty_softmax(BM, D, PIECES)
        state = fold_pages(
            state, q, k_ptr, v_ptr, scales, pages_ptr, first, whole, oldest, newest, SCALE, False, WIDTH, BN, DTYPE
        )
        state = fold_pages(
            state, q, k_ptr, v_ptr, scales, pages_ptr, whole, end, oldest, newest, SCALE, True, WIDTH, BN, DTYPE
        )
        store_part(parts_ptr, sums_ptr, state, row_head * (segments + 1) + segment + 1, query < nodes * GROUP)
        segment -= tl.num_programs(1) // KV_HEADS


@triton.jit(do_not_specialize=["nodes", "segments", "pages_stride"])
def _attend_recent(
    q_ptr: tl.tensor,
    kv_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    scratch_ptr: tl.tensor,
    scratch_scales_ptr: tl.tensor,
    pages_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    mask_ptr: tl.tensor,
    parts_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    kv_stride: tl.tensor,
    scratch_stride: tl.tensor,
    pages_stride: tl.tensor,
    nodes: tl.tensor,
    segments: tl.tensor,
    SCALE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    D: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    PIECES: tl.constexpr,
) -> None:
    """Each row's part number 0."""
    WIDTH: tl.constexpr = D if scales_ptr is None else D // 2
    row, kv_head = tl.program_id(0), tl.program_id(1)
    root = row // nodes * nodes
    length = tl.load(positions_ptr + root)
    pages_ptr += tl.load(slots_ptr + row // nodes) * pages_stride
    member = tl.arange(0, BM)
    row_head = (row * KV_HEADS + kv_head) * GROUP + tl.minimum(member, GROUP - 1)
    q = load_queries(q_ptr + row_head * D, D, PIECES, 0, scales_ptr is not None)
    state = empty_softmax(BM, D, PIECES)
    key_plane, value_plane = kv_head.to(tl.int64), (KV_HEADS + kv_head).to(tl.int64)
    for first in tl.range(0, _RECENT, BN, num_stages=1):
        position = tl.load(positions_ptr + row) + 1 - _RECENT + first + tl.arange(0, BN)
        ancestor = tl.zeros((BN,), tl.int32)
        for start in tl.range(0, nodes, 32, num_stages=1):
            node = start + tl.arange(0, 32)
            related = tl.load(mask_ptr + row * nodes + node, node < nodes, 0) != 0
            theirs = tl.where(related, tl.load(positions_ptr + root + node, node < nodes, 0), -_RECENT)
            ancestor += tl.sum(tl.where(theirs[None, :] == position[:, None], node[None, :], 0), 1)
        exists, cached = position >= 0, position < length
        page = tl.load(pages_ptr + position // _PAGE, exists & cached, 0)
        location, own = page.to(tl.int64) * _PAGE + position % _PAGE.value, root + ancestor
        in_cache, in_scratch = kv_ptr + location * WIDTH, scratch_ptr + own * WIDTH
        keys_ptr = tl.where(cached, in_cache + key_plane * kv_stride, in_scratch + key_plane * scratch_stride)
        values_ptr = tl.where(cached, in_cache + value_plane * kv_stride, in_scratch + value_plane * scratch_stride)
        scales = None
        if scales_ptr is not None:
            old = head_scales(scales_ptr + location, key_plane, kv_stride // WIDTH, KV_HEADS)
            new = head_scales(scratch_scales_ptr + own, key_plane, scratch_stride // WIDTH, KV_HEADS)
            scales = tl.where(cached, old[0], new[0]), tl.where(cached, old[1], new[1])
        state = fold_tile(
            state, q, keys_ptr, values_ptr, scales, exists, exists[None, :], SCALE, q_ptr.dtype.element_ty
        )
    store_part(parts_ptr, sums_ptr, state, row_head * (segments + 1), member < GROUP)


@triton.jit(do_not_specialize=["segments"])
def _merge_in_order(
    parts_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    bounds_ptr: tl.tensor,
    gate_ptr: tl.tensor,
    out_ptr: tl.tensor,
    segments: tl.tensor,
    GATE_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    D: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    row, head = tl.program_id(0), tl.program_id(1)
    segment, dim = tl.arange(0, PARTS), tl.arange(0, D)
    used = 1 + _segments_before(bounds_ptr, segments, tl.load(positions_ptr + row) + 1 - _RECENT, PARTS)
    own = (row * HEADS + head).to(tl.int64) * (segments + 1)
    top = tl.max(tl.load(sums_ptr + own + segment, segment < used, -float("inf")))
    out = tl.zeros((D,), tl.float32)
    total = tl.zeros((), tl.float32)
    for first in tl.range(0, used, _MERGED_AT_ONCE, num_stages=1):
        part = first + tl.arange(0, _MERGED_AT_ONCE)
        weights = tl.exp2(tl.load(sums_ptr + own + part, part < used, -float("inf")) - top)
        parts = tl.load(parts_ptr + (own + part[:, None]) * D + dim[None, :], part[:, None] < used, 0)
        out += tl.sum(parts.to(tl.float32) * weights[:, None], 0)
        total += tl.sum(weights)
    store_gated(out_ptr, gate_ptr, out / total, row, head * D + dim, dim < D, HEADS * D, GATE_STRIDE)


@cache
def _bounds(longest: int, device: torch.device) -> Tensor:
    return torch.tensor(segment_bounds(longest), dtype=torch.int32, device=device)


def tree_attention(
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
    assert not window, "only drafters have windows"
    rows, heads, dim = q.shape
    batch, nodes, _ = mask.shape
    numbers, scales = numbers_and_scales(kv)
    own, own_scales = numbers_and_scales(scratch)
    kv_heads = numbers.shape[1]
    group = heads // kv_heads
    bounds = _bounds(pages.shape[1] * PAGE_SIZE, q.device)
    segments = len(bounds) - 1
    most_parts = triton.next_power_of_2(max(segments + 1, 256))
    parts = q.new_empty(rows, heads, segments + 1, dim)
    sums = q.new_empty(rows, heads, segments + 1, dtype=torch.float32)
    out = q.new_empty(rows, heads * dim)
    sizes = math.log2(math.e) / dim**0.5, kv_heads, group, dim

    tiling = choose_tiling(q, 128, prefill=False, int8=scales is not None)  # one for every tree, or sums would differ
    tiles = triton.cdiv(nodes * group, tiling.queries)
    programs = tiling.resident * hardware(q.device).multiprocessors
    turns = min(_WAVES * max(programs // (tiles * kv_heads * batch), 1), segments)
    _attend_segments[(tiles, kv_heads * turns, batch)](
        q,
        numbers,
        scales,
        pages,
        slots,
        positions,
        bounds,
        parts,
        sums,
        numbers.stride(1),
        pages.stride(0),
        nodes,
        segments,
        *sizes,
        tiling.queries,
        tiling.keys,
        tiling.pieces,
        tiling.pinned,
        most_parts,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )
    _attend_recent[(rows, kv_heads)](
        q,
        numbers,
        scales,
        own,
        own_scales,
        pages,
        slots,
        positions,
        mask,
        parts,
        sums,
        numbers.stride(1),
        own.stride(1),
        pages.stride(0),
        nodes,
        segments,
        *sizes,
        tile(group, 256),
        16 if q.dtype == torch.float32 else RECENT,
        tiling.pieces,
    )
    _merge_in_order[(rows, heads)](
        parts,
        sums,
        positions,
        bounds,
        gate,
        out,
        segments,
        0 if gate is None else gate.stride(0),
        heads,
        dim,
        most_parts,
        num_warps=2 if dim > 64 else 1,
    )
    return out
