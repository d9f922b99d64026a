"""Attention for trees. Each context is split among several programs, whose results are then merged."""

import math
from functools import partial

import triton
import triton.language as tl
from torch import Tensor

from ..int8_kv import Kv, numbers_and_scales
from ..layouts import PAGE_SIZE
from ..tuning import tuned
from .hardware import hardware
from .merge import MOST_SPLITS, merge, room_for_parts, store_no_part
from .softmax import (
    choose_tiling,
    empty_softmax,
    fold_pages,
    fold_tile,
    head_scales,
    likely_tilings,
    load_queries,
    store_gated,
    store_part,
)

_PAGE = tl.constexpr(PAGE_SIZE)


@triton.jit
def _shares(length: tl.tensor, splits: tl.tensor, WINDOW: tl.constexpr) -> tl.tensor:
    """How a context is dealt to programs: its first position, the positions each takes, and how many have work.

    The last of those also takes the tree's own nodes. If there is a program to spare, it takes nothing else.
    """
    first = length * 0
    if WINDOW > 0:
        first = tl.maximum(length - WINDOW + 1, 0) // _PAGE * _PAGE
    share = tl.maximum(tl.cdiv(length - first, splits * _PAGE), 1) * _PAGE
    return first, share, tl.minimum(tl.cdiv(length - first, share) + 1, splits)


@triton.jit(do_not_specialize=["nodes", "splits", "pages_stride"])
def _tree_attention(
    q_ptr: tl.tensor,
    gate_ptr: tl.tensor,
    kv_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    scratch_ptr: tl.tensor,
    scratch_scales_ptr: tl.tensor,
    pages_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    mask_ptr: tl.tensor,
    out_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    kv_stride: tl.tensor,
    scratch_stride: tl.tensor,
    pages_stride: tl.tensor,
    nodes: tl.tensor,
    splits: tl.tensor,
    SCALE: tl.constexpr,
    WINDOW: tl.constexpr,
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
    kv_head, split = (tl.program_id(1) % KV_HEADS).to(tl.int64), tl.program_id(1) // KV_HEADS
    root = tl.program_id(2) * nodes
    length = tl.load(positions_ptr + root)
    pages_ptr += tl.load(slots_ptr + tl.program_id(2)) * pages_stride
    first, share, used = _shares(length, splits, WINDOW)
    query = tl.program_id(0) * BM + tl.arange(0, BM)
    inside = query < nodes * GROUP
    row = root + tl.minimum(query // GROUP, nodes - 1)
    head = (tl.program_id(1) % KV_HEADS) * GROUP + query % GROUP
    if split >= used:
        if sums_ptr is not None:
            store_no_part(sums_ptr, (row * KV_HEADS * GROUP + head) * splits + split, inside)
        return
    q = load_queries(q_ptr + (row * KV_HEADS * GROUP + head) * D, D, PIECES, PINNED, scales_ptr is not None)
    state = empty_softmax(BM, D, PIECES)
    DTYPE: tl.constexpr = q_ptr.dtype.element_ty

    k_ptr, v_ptr = kv_ptr + kv_head * kv_stride, kv_ptr + (KV_HEADS + kv_head) * kv_stride
    WIDTH: tl.constexpr = D if scales_ptr is None else D // 2
    scales = None if scales_ptr is None else head_scales(scales_ptr, kv_head, kv_stride // WIDTH, KV_HEADS)
    begin = first + split * share
    end = tl.minimum(begin + share, length)
    oldest = tl.zeros((BM,), tl.int32)
    newest = oldest + end - 1
    if WINDOW > 0:
        oldest = tl.load(positions_ptr + row) - WINDOW + 1
    else:
        whole = tl.maximum(end // BN * BN, begin)
        state = fold_pages(
            state, q, k_ptr, v_ptr, scales, pages_ptr, begin, whole, oldest, newest, SCALE, False, WIDTH, BN, DTYPE
        )
        begin = whole
    state = fold_pages(
        state, q, k_ptr, v_ptr, scales, pages_ptr, begin, end, oldest, newest, SCALE, True, WIDTH, BN, DTYPE
    )

    if split == used - 1:
        for start in tl.range(0, nodes, BN, num_stages=1):
            node = start + tl.arange(0, BN)
            keys_ptr = scratch_ptr + kv_head * scratch_stride + (root + node) * WIDTH
            values_ptr = scratch_ptr + (KV_HEADS + kv_head) * scratch_stride + (root + node) * WIDTH
            own_scales = None
            if scales_ptr is not None:
                own_scales = head_scales(scratch_scales_ptr + root + node, kv_head, scratch_stride // WIDTH, KV_HEADS)
            visible = tl.load(mask_ptr + row[:, None] * nodes + node[None, :], node[None, :] < nodes, 0) != 0
            state = fold_tile(state, q, keys_ptr, values_ptr, own_scales, node < nodes, visible, SCALE, DTYPE)

    if sums_ptr is not None:
        store_part(out_ptr, sums_ptr, state, (row * KV_HEADS * GROUP + head) * splits + split, inside)
    else:
        acc, _, total = state
        total = tl.maximum(total, 1e-30)
        for piece in tl.static_range(PIECES):
            column = head[:, None] * D + piece * (D // PIECES) + tl.arange(0, D // PIECES)[None, :]
            out = acc[piece] * (1 / total)[:, None]
            store_gated(
                out_ptr, gate_ptr, out, row[:, None], column, inside[:, None], KV_HEADS * GROUP * D, GATE_STRIDE
            )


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
    _, heads, dim = q.shape
    batch, nodes, _ = mask.shape
    numbers, scales = numbers_and_scales(kv)
    own, own_scales = numbers_and_scales(scratch)
    kv_heads = numbers.shape[1]
    group = heads // kv_heads
    tiling = tuned(
        f"attention of {q.dtype} on {numbers.dtype}, {heads}/{kv_heads} heads of {dim}, window {window}",
        f"{batch} x {nodes} nodes",
        choose_tiling(q, nodes * group, prefill=False, int8=scales is not None),
        partial(likely_tilings, q=q, rows=nodes * group),
    )
    tiles = triton.cdiv(nodes * group, tiling.queries)
    # The grid is fixed when a graph is captured, so it is sized for a long context; idle programs return at once.
    programs = tiling.resident * hardware(q.device).multiprocessors
    splits = min(max(programs // (tiles * kv_heads * batch), 1), MOST_SPLITS)
    gate_stride = 0 if gate is None else gate.stride(0)
    parts, sums = room_for_parts(q, splits)
    _tree_attention[(tiles, kv_heads * splits, batch)](
        q,
        gate,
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
        splits,
        math.log2(math.e) / dim**0.5,
        window,
        gate_stride,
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
    return parts if sums is None else merge(parts, sums, gate)
