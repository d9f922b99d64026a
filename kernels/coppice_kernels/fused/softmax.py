"""What the attention kernels share: a running softmax over paged keys and values, and how it is tiled.

The query heads that share a key head share a tile, so keys are read once.

Workstation cards have Ampere's tensor cores, on which two things decide the speed. Both are about what Triton makes of
the code. It gives each warp queries of its own only if no product is wider than the tile of queries is tall, and
otherwise the warps meet at every step; so a head's dimensions are cut into *pieces*. And it reads the queries from
shared memory at every step, which takes room that the keys need, unless they are *pinned* in registers.

Keys in 8 bits are multiplied as integers, and values are decoded in registers. Their scales multiply the far fewer
scores and weights. `scales` is then a pair of pointers, to the keys' and to the values'. Otherwise it is None.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..layouts import PAGE_SIZE
from .hardware import hardware, tile
from .int8_kv import load_coded_queries, load_decoded, load_key_codes, load_scales

_PAGE = tl.constexpr(PAGE_SIZE)


class Tiling(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int
    pieces: int = 1
    resident: int = 1  # programs for each multiprocessor
    pinned: int = 0  # pieces


def choose_tiling(q: Tensor, rows: int, *, prefill: bool, int8: bool) -> Tiling:
    """`rows` are the queries that share a key head and a sequence."""
    dim = q.shape[2]
    least_pieces = 2 if int8 and dim > 16 else 1  # a tile of words decodes into two
    if q.dtype == torch.float32:
        edge = 32 if dim <= 128 else 16
        return Tiling(tile(rows, edge), edge, 4, 1, least_pieces)
    if dim <= 64:
        return Tiling(tile(rows, 64), 64, 4, 3, least_pieces)
    if hardware(q.device).roomy:
        if dim == 128:
            return Tiling(tile(rows, 64), 64, 4, 3, least_pieces)
        if int8:
            return Tiling(tile(rows, 64), 64, 4, 2, pieces=2, resident=2)
        queries = tile(rows, 128)
        return Tiling(queries, 64, 8 if queries == 128 else 4, 2)
    if dim == 128:
        return Tiling(64, 32, 4, 4, pieces=2, resident=2, pinned=2)
    if prefill:
        return Tiling(128, 32, 8, 3, pieces=4, pinned=2)
    if int8:
        return Tiling(64, 32, 4, 3, pieces=4, resident=2)
    return Tiling(64, 16, 4, 4, pieces=4, resident=2, pinned=4)


def likely_tilings(tiling: Tiling, q: Tensor, rows: int) -> Iterator[Tiling]:
    """Those worth timing against it: its neighbours, and those that have won on some card."""
    if q.dtype == torch.float32:
        return
    yield from (tiling._replace(resident=resident) for resident in (1, 2, 3, 4))
    yield from (tiling._replace(stages=stages) for stages in (tiling.stages - 1, tiling.stages + 1) if stages > 1)
    yield from (tiling._replace(keys=keys) for keys in (tiling.keys // 2, 2 * tiling.keys) if 16 <= keys <= PAGE_SIZE)
    if (pieces := q.shape[2] // 64) < 2:
        return
    yield Tiling(tile(rows, 64), 64, 4, 2, pieces=2, resident=2)
    yield Tiling(64, 32, 4, 3, pieces, resident=2)
    for keys in (16, 32):
        yield Tiling(64, keys, 4, 4, pieces, resident=2, pinned=pieces)
    if rows > 64:
        yield Tiling(128, 32, 8, 3, pieces, pinned=2)


@triton.jit
def _load_pieces(rows_ptr: tl.tensor, present: tl.tensor, D: tl.constexpr, PIECES: tl.constexpr) -> tl.tensor:
    pieces: tl.tuple = ()
    for piece in tl.static_range(PIECES):
        at = rows_ptr[:, None] + piece * (D // PIECES) + tl.arange(0, D // PIECES)[None, :]
        if present is None:
            pieces += (tl.load(at),)
        else:
            pieces += (tl.load(at, present[:, None], 0),)
    return pieces


@triton.jit
def head_scales(scales_ptr: tl.tensor, kv_head: tl.tensor, locations: tl.tensor, KV_HEADS: tl.constexpr) -> tl.tensor:
    return scales_ptr + kv_head * locations, scales_ptr + (KV_HEADS + kv_head) * locations


@triton.jit
def load_queries(
    rows_ptr: tl.tensor, D: tl.constexpr, PIECES: tl.constexpr, PINNED: tl.constexpr, INT8: tl.constexpr
) -> tl.tensor:
    """In pieces, or for INT8 as codes and factors."""
    if INT8:
        return load_coded_queries(rows_ptr, D)
    else:
        loaded = _load_pieces(rows_ptr, None, D, PIECES)
        q: tl.tuple = ()
        for piece in tl.static_range(PIECES):
            one = loaded[piece]
            if piece < PINNED:  # times the identity, since the result of a product stays in registers
                dim = tl.arange(0, D // PIECES)
                one = tl.dot(one, (dim[:, None] == dim[None, :]).to(one.dtype)).to(one.dtype)
            q += (one,)
        return q


@triton.jit
def empty_softmax(BM: tl.constexpr, D: tl.constexpr, PIECES: tl.constexpr) -> tl.tensor:
    """The state of a softmax over no keys: the sum in pieces, the top score, and the total."""
    acc: tl.tuple = ()
    for _ in tl.static_range(PIECES):
        acc += (tl.zeros((BM, D // PIECES), tl.float32),)
    return acc, tl.full((BM,), -1e30, tl.float32), tl.zeros((BM,), tl.float32)


@triton.jit
def fold_tile(
    state: tl.tensor,
    q: tl.tensor,
    keys_ptr: tl.tensor,
    values_ptr: tl.tensor,
    scales: tl.tensor,
    present: tl.tensor,
    visible: tl.tensor,
    SCALE: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """One step of the running softmax, in base 2. Keys that are not `present` are not read; None stands for all.

    A mask that hides nothing changes no bit, and nor does a tile that is all hidden. So that the compiler cannot round
    the masked form differently, each fused multiply-add is spelt out.
    """
    acc, top, total = state
    PIECES: tl.constexpr = len(acc)
    D: tl.constexpr = PIECES * acc[0].shape[1]
    PRECISION: tl.constexpr = "tf32x3" if DTYPE == tl.float32 else "tf32"  # noqa: SIM300
    if scales is None:
        k, v = _load_pieces(keys_ptr, present, D, PIECES), _load_pieces(values_ptr, present, D, PIECES)
        scores = tl.zeros((top.shape[0], keys_ptr.shape[0]), tl.float32)
        for piece in tl.static_range(PIECES):
            scores = tl.dot(q[piece], tl.trans(k[piece]), scores, input_precision=PRECISION)
    else:
        k, v = load_key_codes(keys_ptr, present, D), load_decoded(values_ptr, present, D, PIECES, DTYPE)
        key_scales, value_scales = load_scales(scales[0], present), load_scales(scales[1], present)
        scores = tl.dot(q[0], tl.trans(k), out_dtype=tl.int32).to(tl.float32) * (q[1] * key_scales)
    if visible is not None:
        scores = tl.where(visible, scores, -float("inf"))
    new_top = tl.maximum(top, tl.max(scores, 1) * SCALE)
    weights = tl.exp2(tl.fma(scores, SCALE, -new_top[:, None]))
    kept = tl.exp2(top - new_top)
    total = tl.fma(total, kept, tl.sum(weights, 1))
    if scales is not None:
        weights *= value_scales
    weights = weights.to(DTYPE)
    folded: tl.tuple = ()
    for piece in tl.static_range(PIECES):
        folded += (tl.dot(weights, v[piece], acc[piece] * kept[:, None], input_precision=PRECISION),)
    return folded, new_top, total


@triton.jit
def _scales_at(scales_ptr: tl.tensor, location: tl.tensor, key: tl.tensor) -> tl.tensor:
    """A tile's scales start on a multiple of 16 bytes, which lets them be read four at a time."""
    return tl.multiple_of(scales_ptr + location + key, 16)


@triton.jit
def fold_pages(
    state: tl.tensor,
    q: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    scales: tl.tensor,
    pages_ptr: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    oldest: tl.tensor,
    newest: tl.tensor,
    SCALE: tl.constexpr,
    MASKED: tl.constexpr,
    WIDTH: tl.constexpr,
    BN: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """Fold in positions [begin, end). When MASKED, the last tile may be partial and each row sees [oldest, newest].

    WIDTH counts what a location holds: numbers, or with scales, words.
    """
    key = tl.arange(0, BN)
    page = tl.load(pages_ptr + begin // _PAGE, begin < end, 0)
    for first in range(begin, end, BN):
        location = page.to(tl.int64) * _PAGE + first % _PAGE.value
        at = location * WIDTH
        tile_scales = (
            None if scales is None else (_scales_at(scales[0], location, key), _scales_at(scales[1], location, key))
        )
        page = tl.load(pages_ptr + (first + BN) // _PAGE, first + BN < end, 0)  # a turn early, so nothing waits for it
        if MASKED:
            position = first + key
            visible = (position[None, :] >= oldest[:, None]) & (position[None, :] <= newest[:, None])
            state = fold_tile(
                state,
                q,
                k_ptr + at + key * WIDTH,
                v_ptr + at + key * WIDTH,
                tile_scales,
                position < end,
                visible,
                SCALE,
                DTYPE,
            )
        else:
            state = fold_tile(
                state, q, k_ptr + at + key * WIDTH, v_ptr + at + key * WIDTH, tile_scales, None, None, SCALE, DTYPE
            )
    return state


@triton.jit
def store_part(parts_ptr: tl.tensor, sums_ptr: tl.tensor, state: tl.tensor, part: tl.tensor, inside: tl.tensor) -> None:
    """Store a softmax over some of the keys, with the logarithm of its weight among the parts."""
    acc, top, total = state
    WIDTH: tl.constexpr = acc[0].shape[1]
    total = tl.maximum(total, 1e-30)  # all of its keys can be hidden from a row
    rows_ptr = parts_ptr + part.to(tl.int64)[:, None] * (len(acc) * WIDTH) + tl.arange(0, WIDTH)[None, :]
    for piece in tl.static_range(len(acc)):
        tl.store(rows_ptr + piece * WIDTH, acc[piece] * (1 / total)[:, None], inside[:, None])
    tl.store(sums_ptr + part, top + tl.log2(total), inside)


@triton.jit
def store_gated(
    out_ptr: tl.tensor,
    gate_ptr: tl.tensor,
    out: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    inside: tl.tensor,
    WIDTH: tl.constexpr,
    GATE_STRIDE: tl.constexpr,
) -> None:
    """Store the result, times the sigmoid of its gate if there is one."""
    if gate_ptr is not None:
        out *= tl.sigmoid(tl.load(gate_ptr + row * GATE_STRIDE + column, inside, 0).to(tl.float32))
    tl.store(out_ptr + row * WIDTH + column, out, inside)
