"""The gated delta rule over a tree, as one triangular solve per head (see docs/architecture.md)."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..layouts import DeltaGates, DeltaStash
from .fields import SPAN_FIELDS, SPAN_FIRST_ROW, SPAN_ROWS, SPAN_SLOT
from .hardware import hardware, precision, tile


def _largest_block(qkv: Tensor) -> int:
    """Nodes solved at once. A float32 product takes three passes and more shared memory."""
    return 32 if qkv.dtype == torch.float32 else 64


@triton.jit
def log_decay(a: tl.tensor, rate: tl.tensor, bias: tl.tensor) -> tl.tensor:
    x = a + bias
    small = tl.exp(-tl.abs(x))
    softplus = tl.maximum(x, 0) + tl.where(small < 1e-2, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))
    return -rate * softplus


@triton.jit
def _log_decay(a_ptr: tl.tensor, inside: tl.tensor, rate: tl.tensor, bias: tl.tensor) -> tl.tensor:
    return tl.where(inside, log_decay(tl.load(a_ptr, inside, 0).to(tl.float32), rate, bias), 0)


@triton.jit
def _between(later: tl.tensor, earlier: tl.tensor, related: tl.tensor) -> tl.tensor:
    """The decay from each ancestor to each node. Masking comes first, since other differences can overflow."""
    return tl.exp(tl.where(related, later[:, None] - earlier[None, :], -float("inf")))


@triton.jit
def _invert(
    a: tl.tensor, depth: tl.tensor, LEVELS: tl.constexpr, BT: tl.constexpr, PRECISION: tl.constexpr
) -> tl.tensor:
    """(I + a)^-1, where a links nodes to ancestors and depths are below 2**LEVELS; a's diagonal is ignored.

    Each step joins neighbouring depth ranges that are already inverted. Unlike a product of powers of a, this stays
    accurate when keys are nearly equal.
    """
    if PRECISION == "tf32":
        a = a.to(tl.float16)  # as exact as TF32 for entries of this size, and faster
    apart = depth[:, None] ^ depth[None, :]
    x = tl.where(tl.arange(0, BT)[:, None] == tl.arange(0, BT)[None, :], 1.0, tl.where(apart == 1, -a, 0.0)).to(
        tl.float32
    )
    for level in range(1, LEVELS):
        links = tl.where(apart >> level == 1, -a, 0.0).to(a.dtype)
        rounded = x.to(a.dtype)
        x = tl.dot(tl.dot(rounded, links, input_precision=PRECISION).to(a.dtype), rounded, x, input_precision=PRECISION)
    return x


@triton.jit
def _tree_delta(
    qkv_ptr: tl.tensor,
    a_ptr: tl.tensor,
    b_ptr: tl.tensor,
    a_log_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    states_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    mask_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    updates_ptr: tl.tensor,
    decays_ptr: tl.tensor,
    out_ptr: tl.tensor,
    N: tl.constexpr,
    GATE_STRIDE: tl.constexpr,
    HK: tl.constexpr,
    HV: tl.constexpr,
    DK: tl.constexpr,
    DV: tl.constexpr,
    BV: tl.constexpr,
    BT: tl.constexpr,
    BLOCKS: tl.constexpr,
    LEVELS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """Nodes are solved in blocks of BT. A later block reads the updates of earlier ones back from the stash."""
    C: tl.constexpr = 2 * HK * DK + HV * DV
    head = tl.program_id(1)
    root = tl.program_id(2) * N
    key_column = head // (HV // HK) * DK + tl.arange(0, DK)[None, :]
    value = tl.program_id(0) * BV + tl.arange(0, BV)[None, :]
    value_column = head * DV + value
    rate = tl.exp(tl.load(a_log_ptr + head))
    bias = tl.load(bias_ptr + head)
    state_ptr = states_ptr + (tl.load(slots_ptr + tl.program_id(2)).to(tl.int64) * HV + head) * DK * DV
    state = tl.load(state_ptr + tl.arange(0, DK)[:, None] * DV + value).to(qkv_ptr.dtype.element_ty)

    for block in tl.range(BLOCKS, num_stages=1):
        node = block * BT + tl.arange(0, BT)
        row = root + node
        inside = node < N
        q = tl.load(qkv_ptr + row[:, None] * C + key_column, inside[:, None], 0)
        k = tl.load(qkv_ptr + row[:, None] * C + HK * DK + key_column, inside[:, None], 0)
        v = tl.load(qkv_ptr + row[:, None] * C + 2 * HK * DK + value_column, inside[:, None], 0)
        beta = tl.sigmoid(tl.load(b_ptr + row * GATE_STRIDE + head, inside, 0).to(tl.float32))
        own = _log_decay(a_ptr + row * GATE_STRIDE + head, inside, rate, bias)
        related = tl.load(mask_ptr + row[:, None] * N + node[None, :], inside[:, None] & inside[None, :], 0) != 0
        total = tl.sum(tl.where(related, own[None, :], 0), 1)
        depth = tl.maximum(tl.sum(related.to(tl.int32), 1) - 1, 0)  # within this block
        if BLOCKS > 1:
            for before in tl.range(block, num_stages=1):
                other = before * BT + tl.arange(0, BT)
                linked = tl.load(mask_ptr + row[:, None] * N + other[None, :], inside[:, None], 0) != 0
                theirs = _log_decay(a_ptr + (root + other) * GATE_STRIDE + head, other < N, rate, bias)
                total += tl.sum(tl.where(linked, theirs[None, :], 0), 1)

        wanted = v.to(tl.float32) - tl.exp(total)[:, None] * tl.dot(k, state, input_precision=PRECISION)
        out = tl.exp(total)[:, None] * tl.dot(q, state, input_precision=PRECISION)
        if BLOCKS > 1:
            for before in tl.range(block, num_stages=1):
                other = before * BT + tl.arange(0, BT)
                linked = tl.load(mask_ptr + row[:, None] * N + other[None, :], inside[:, None], 0) != 0
                decay = _between(total, tl.load(decays_ptr + (root + other) * HV + head), linked)
                keys = tl.trans(tl.load(qkv_ptr + (root + other)[:, None] * C + HK * DK + key_column))
                solved = tl.load(updates_ptr + (root + other)[:, None] * HV * DV + value_column)
                wanted -= tl.dot(decay * tl.dot(k, keys, input_precision=PRECISION), solved, input_precision=PRECISION)
                out += tl.dot(decay * tl.dot(q, keys, input_precision=PRECISION), solved, input_precision=PRECISION)

        between = _between(total, total, related)
        reads = (between * tl.dot(q, tl.trans(k), input_precision=PRECISION)).to(k.dtype)
        updates = beta[:, None] * wanted
        if LEVELS > 0:
            a = beta[:, None] * between * tl.dot(k, tl.trans(k), input_precision=PRECISION)
            inverse = _invert(a, depth, LEVELS, BT, PRECISION)
            updates = tl.dot(inverse.to(k.dtype), updates.to(k.dtype), input_precision=PRECISION)
        out = tl.dot(reads, updates.to(k.dtype), out, input_precision=PRECISION)
        tl.store(out_ptr + row[:, None] * HV * DV + value_column, out, inside[:, None])
        tl.store(updates_ptr + row[:, None] * HV * DV + value_column, updates, inside[:, None])
        tl.store(decays_ptr + row * HV + head, total, inside)
        if (tl.program_id(0) == 0) & (head % (HV // HK) == 0):
            tl.store(keys_ptr + row[:, None] * HK * DK + key_column, k, inside[:, None])
        if BLOCKS > 1:
            tl.debug_barrier()


def tree_delta(
    qkv: Tensor, gates: DeltaGates, states: Tensor, slots: Tensor, mask: Tensor, max_depth: int, stash: DeltaStash
) -> Tensor:
    _, heads, key_dim, value_dim = states.shape
    batch, nodes, _ = mask.shape
    block = tile(nodes, _largest_block(qkv) if hardware(qkv.device).roomy else 32)  # Ampere's code for 64 spills
    values = min(value_dim, 64)
    out = qkv.new_empty(len(qkv), heads, value_dim)
    _tree_delta[(value_dim // values, heads, batch)](
        qkv,
        *gates,
        states,
        slots,
        mask,
        *stash,
        out,
        nodes,
        gates.a.stride(0),
        stash.keys.shape[1],
        heads,
        key_dim,
        value_dim,
        values,
        block,
        triton.cdiv(nodes, block),
        min(max_depth, nodes - 1).bit_length(),
        precision(qkv.dtype),
    )
    return out


@triton.jit(do_not_specialize=["width", "counts_stride"])
def _commit_delta(
    states_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    updates_ptr: tl.tensor,
    decays_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    path_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    layer_stride: tl.tensor,
    stash_rows: tl.tensor,
    width: tl.tensor,
    counts_stride: tl.tensor,
    HK: tl.constexpr,
    HV: tl.constexpr,
    DK: tl.constexpr,
    DV: tl.constexpr,
    BK: tl.constexpr,
    P: tl.constexpr,
) -> None:
    sequence = tl.program_id(2)
    count = tl.load(counts_ptr + sequence * counts_stride)
    if count > 0:
        layer = (tl.program_id(1) // HV).to(tl.int64)
        head = tl.program_id(1) % HV
        key = tl.program_id(0) * BK + tl.arange(0, BK)
        value = tl.arange(0, DV)
        step = tl.arange(0, P)
        slot = tl.load(slots_ptr + sequence).to(tl.int64)
        state_ptr = (
            states_ptr + layer * layer_stride + (slot * HV + head) * DK * DV + key[:, None] * DV + value[None, :]
        )
        state = tl.load(state_ptr)
        taken = step < count
        row = layer * stash_rows + tl.load(path_ptr + sequence * width + step, taken, 0)
        total = tl.load(decays_ptr + row * HV + head, taken, 0)
        end = tl.sum(tl.where(step == count - 1, total, 0))
        keys = tl.load(keys_ptr + (row[:, None] * HK + head // (HV // HK)) * DK + key[None, :], taken[:, None], 0)
        updates = tl.load(updates_ptr + (row[:, None] * HV + head) * DV + value[None, :], taken[:, None], 0)
        keys = keys.to(tl.float32) * tl.exp(end - total)[:, None]
        tl.store(state_ptr, tl.exp(end) * state + tl.dot(tl.trans(keys), updates, input_precision="tf32x3"))


def commit_delta(states: Tensor, stash: DeltaStash, slots: Tensor, path: Tensor, counts: Tensor) -> None:
    layers, _, heads, key_dim, value_dim = states.shape
    _, rows, key_heads, _ = stash.keys.shape
    batch, width = path.shape
    keys = min(key_dim, 32)
    _commit_delta[(key_dim // keys, layers * heads, batch)](
        states,
        *stash,
        slots,
        path,
        counts,
        states.stride(0),
        rows,
        width,
        counts.stride(0),
        key_heads,
        heads,
        key_dim,
        value_dim,
        keys,
        tile(width, 256),
    )


@triton.jit
def _solve_chunks(
    qkv_ptr: tl.tensor,
    a_ptr: tl.tensor,
    b_ptr: tl.tensor,
    a_log_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    spans_ptr: tl.tensor,
    writes_ptr: tl.tensor,
    reads_ptr: tl.tensor,
    decays_ptr: tl.tensor,
    GATE_STRIDE: tl.constexpr,
    HK: tl.constexpr,
    HV: tl.constexpr,
    DK: tl.constexpr,
    DV: tl.constexpr,
    BT: tl.constexpr,
    LEVELS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """The part of a prefill that needs no state, so all chunks run at once. A chunk is a tree with one branch."""
    C: tl.constexpr = 2 * HK * DK + HV * DV
    head = tl.program_id(1)
    span_ptr = spans_ptr + tl.program_id(2) * SPAN_FIELDS
    first = tl.program_id(0) * BT
    count = tl.load(span_ptr + SPAN_ROWS)
    if first < count:
        step = tl.arange(0, BT)
        row = (tl.load(span_ptr + SPAN_FIRST_ROW) + first + step).to(tl.int64)
        inside = first + step < count
        key_column = head // (HV // HK) * DK + tl.arange(0, DK)[None, :]
        q = tl.load(qkv_ptr + row[:, None] * C + key_column, inside[:, None], 0)
        k = tl.load(qkv_ptr + row[:, None] * C + HK * DK + key_column, inside[:, None], 0)
        beta = tl.sigmoid(tl.load(b_ptr + row * GATE_STRIDE + head, inside, 0).to(tl.float32))
        own = _log_decay(
            a_ptr + row * GATE_STRIDE + head, inside, tl.exp(tl.load(a_log_ptr + head)), tl.load(bias_ptr + head)
        )
        total = tl.cumsum(own, 0)
        between = _between(total, total, step[:, None] >= step[None, :])
        at = (row[:, None] * HV + head) * BT + step[None, :]
        tl.store(decays_ptr + row * HV + head, total, inside)
        tl.store(reads_ptr + at, between * tl.dot(q, tl.trans(k), input_precision=PRECISION), inside[:, None])
        a = beta[:, None] * between * tl.dot(k, tl.trans(k), input_precision=PRECISION)
        tl.store(writes_ptr + at, _invert(a, step, LEVELS, BT, PRECISION) * beta[None, :], inside[:, None])


@triton.jit(do_not_specialize=["first_silent"])
def _carry_state(
    qkv_ptr: tl.tensor,
    writes_ptr: tl.tensor,
    reads_ptr: tl.tensor,
    decays_ptr: tl.tensor,
    states_ptr: tl.tensor,
    spans_ptr: tl.tensor,
    out_ptr: tl.tensor,
    first_silent: tl.tensor,
    HK: tl.constexpr,
    HV: tl.constexpr,
    DK: tl.constexpr,
    DV: tl.constexpr,
    BV: tl.constexpr,
    BT: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    C: tl.constexpr = 2 * HK * DK + HV * DV
    head = tl.program_id(1)
    span_ptr = spans_ptr + tl.program_id(2) * SPAN_FIELDS
    first_row = tl.load(span_ptr + SPAN_FIRST_ROW).to(tl.int64)
    count = tl.load(span_ptr + SPAN_ROWS)
    if count == 0:
        return
    stored = tl.where(tl.program_id(2) < first_silent, count, 0)
    step = tl.arange(0, BT)
    key_column = head // (HV // HK) * DK + tl.arange(0, DK)[None, :]
    value = tl.program_id(0) * BV + tl.arange(0, BV)[None, :]
    slot = tl.load(span_ptr + SPAN_SLOT).to(tl.int64)
    state_ptr = states_ptr + (slot * HV + head) * DK * DV + tl.arange(0, DK)[:, None] * DV + value
    state = tl.load(state_ptr)
    for first in range(0, count, BT):
        row = (first_row + first + step)[:, None]
        inside = (first + step < count)[:, None]
        q = tl.load(qkv_ptr + row * C + key_column, inside, 0)
        k = tl.load(qkv_ptr + row * C + HK * DK + key_column, inside, 0)
        v = tl.load(qkv_ptr + row * C + 2 * HK * DK + head * DV + value, inside, 0)
        writes = tl.load(writes_ptr + (row * HV + head) * BT + step[None, :], inside, 0)
        reads = tl.load(reads_ptr + (row * HV + head) * BT + step[None, :], inside, 0)
        total = tl.load(decays_ptr + row * HV + head, inside, 0)
        end = tl.load(decays_ptr + (first_row + tl.minimum(first + BT, count) - 1) * HV + head)
        rounded = state.to(k.dtype)
        wanted = v.to(tl.float32) - tl.exp(total) * tl.dot(k, rounded, input_precision=PRECISION)
        updates = tl.dot(writes, wanted.to(k.dtype), input_precision=PRECISION)
        out = tl.exp(total) * tl.dot(q, rounded, input_precision=PRECISION)
        out = tl.dot(reads, updates.to(k.dtype), out, input_precision=PRECISION)
        tl.store(out_ptr + (row * HV + head) * DV + value, out, (first + step < stored)[:, None])
        state = tl.dot(
            tl.trans(k), (updates * tl.exp(end - total)).to(k.dtype), tl.exp(end) * state, input_precision=PRECISION
        )
    tl.store(state_ptr, state)


def prefill_delta(
    qkv: Tensor, gates: DeltaGates, states: Tensor, spans: Tensor, longest: int, silent: int = 0
) -> Tensor:
    rows, channels = qkv.shape
    _, heads, key_dim, value_dim = states.shape
    sizes = (channels - heads * value_dim) // (2 * key_dim), heads, key_dim, value_dim
    chunk = _largest_block(qkv)
    # Programs go through a span in series, so there should be one for every multiprocessor.
    values = min(value_dim, 64 if value_dim // 64 * heads >= hardware(qkv.device).multiprocessors else 32)
    writes, reads = qkv.new_empty(2, rows, heads, chunk)
    decays = qkv.new_empty(rows, heads, dtype=torch.float32)
    out = qkv.new_empty(rows, heads, value_dim)
    _solve_chunks[(triton.cdiv(longest, chunk), heads, len(spans) - silent)](
        qkv,
        *gates,
        spans,
        writes,
        reads,
        decays,
        gates.a.stride(0),
        *sizes,
        chunk,
        (chunk - 1).bit_length(),
        precision(qkv.dtype),
    )
    _carry_state[(value_dim // values, heads, len(spans))](
        qkv,
        writes,
        reads,
        decays,
        states,
        spans,
        out,
        len(spans) - silent,
        *sizes,
        values,
        chunk,
        precision(qkv.dtype),
        num_stages=1 if qkv.dtype == torch.float32 else 2,
    )
    return out
