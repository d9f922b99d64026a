"""The gated delta rule one token at a time, in float32, so that no bit depends on how tokens are grouped."""

import triton
import triton.language as tl
from torch import Tensor

from ..layouts import DeltaGates, DeltaStash
from ..orders import WALK
from .delta import log_decay

_RESTORE = tl.constexpr(WALK.RESTORE)
_SAVE = tl.constexpr(WALK.SAVE)
_VALUES_FOR_A_WARP = 16  # columns of a state are independent, and within one warp a sum needs no barrier


@triton.jit
def _load_node(
    qkv_ptr: tl.tensor,
    a_ptr: tl.tensor,
    b_ptr: tl.tensor,
    row: tl.tensor,
    key_column: tl.tensor,
    value_column: tl.tensor,
    GATE_STRIDE: tl.constexpr,
    KEYS: tl.constexpr,
    C: tl.constexpr,
) -> tl.tensor:
    qkv_ptr += row * C
    q, k = tl.load(qkv_ptr + key_column), tl.load(qkv_ptr + KEYS + key_column)
    v = tl.load(qkv_ptr + 2 * KEYS + value_column)
    return q, k, v, tl.load(a_ptr + row * GATE_STRIDE), tl.load(b_ptr + row * GATE_STRIDE)


@triton.jit(do_not_specialize=["nodes", "walk_stride"])
def _walk_delta(
    qkv_ptr: tl.tensor,
    a_ptr: tl.tensor,
    b_ptr: tl.tensor,
    a_log_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    states_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    walk_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    updates_ptr: tl.tensor,
    decays_ptr: tl.tensor,
    out_ptr: tl.tensor,
    nodes: tl.tensor,
    walk_stride: tl.tensor,
    GATE_STRIDE: tl.constexpr,
    HK: tl.constexpr,
    HV: tl.constexpr,
    DK: tl.constexpr,
    DV: tl.constexpr,
    BV: tl.constexpr,
) -> None:
    """Each step's inputs are asked for one step early, so that nothing waits for them."""
    C: tl.constexpr = 2 * HK * DK + HV * DV
    head, sequence = tl.program_id(1), tl.program_id(2)
    root = sequence * nodes
    key, value = tl.arange(0, DK), tl.program_id(0) * BV + tl.arange(0, BV)
    key_column, value_column = head // (HV // HK) * DK + key, head * DV + value
    rate, bias = tl.exp(tl.load(a_log_ptr + head)), tl.load(bias_ptr + head)
    state_ptr = states_ptr + (tl.load(slots_ptr + sequence).to(tl.int64) * HV + head) * DK * DV
    state = tl.load(state_ptr + key[:, None] * DV + value[None, :])
    saved = state
    a_ptr += head
    b_ptr += head
    walk_ptr += sequence * walk_stride
    count = tl.load(walk_ptr)
    step, next_step = tl.load(walk_ptr + 1), tl.load(walk_ptr + tl.minimum(2, count))
    inputs = _load_node(qkv_ptr, a_ptr, b_ptr, root, key_column, value_column, GATE_STRIDE, HK * DK, C)
    for number in tl.range(1, count + 1, num_stages=1):
        q, k, v, a, b = inputs
        row, next_row = root + step % _RESTORE.value, root + next_step % _RESTORE.value
        inputs = _load_node(qkv_ptr, a_ptr, b_ptr, next_row, key_column, value_column, GATE_STRIDE, HK * DK, C)
        step_after = tl.load(walk_ptr + tl.minimum(number + 2, count))

        decay = tl.exp(log_decay(a.to(tl.float32), rate, bias))
        wide_k = k.to(tl.float32)[:, None]
        decayed = tl.where(step & _RESTORE != 0, saved, state) * decay
        update = tl.sigmoid(b.to(tl.float32)) * (v.to(tl.float32) - tl.sum(wide_k * decayed, 0))
        state = tl.fma(wide_k, update[None, :], decayed)
        saved = tl.where(step & _SAVE != 0, state, saved)

        tl.store(out_ptr + row * HV * DV + value_column, tl.sum(q.to(tl.float32)[:, None] * state, 0))
        tl.store(updates_ptr + row * HV * DV + value_column, update)
        if tl.program_id(0) == 0:  # heads that share their keys write the same
            tl.store(decays_ptr + row * HV + head, decay)
            tl.store(keys_ptr + row * HK * DK + key_column, k)
        step, next_step = next_step, step_after


def walk_delta(
    qkv: Tensor, gates: DeltaGates, states: Tensor, slots: Tensor, walk: Tensor, stash: DeltaStash
) -> Tensor:
    _, heads, key_dim, value_dim = states.shape
    out = qkv.new_empty(len(qkv), heads, value_dim)
    _walk_delta[(value_dim // _VALUES_FOR_A_WARP, heads, len(slots))](
        qkv,
        *gates,
        states,
        slots,
        walk,
        *stash,
        out,
        len(qkv) // len(slots),
        walk.stride(0),
        gates.a.stride(0),
        stash.keys.shape[1],
        heads,
        key_dim,
        value_dim,
        _VALUES_FOR_A_WARP,
        num_warps=1,
        enable_fp_fusion=key_dim > 32,  # a lone product would be fused into a shuffled sum, and threads would disagree
    )
    return out


@triton.jit(do_not_specialize=["width", "counts_stride"])
def _commit_walk(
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
) -> None:
    """It repeats the walk's two roundings of each number for each token."""
    sequence = tl.program_id(2)
    count = tl.load(counts_ptr + sequence * counts_stride)
    if count > 0:
        layer, head = (tl.program_id(1) // HV).to(tl.int64), tl.program_id(1) % HV
        key, value = tl.program_id(0) * BK + tl.arange(0, BK)[:, None], tl.arange(0, DV)[None, :]
        slot = tl.load(slots_ptr + sequence).to(tl.int64)
        state_ptr = states_ptr + layer * layer_stride + (slot * HV + head) * DK * DV + key * DV + value
        state = tl.load(state_ptr)
        for step in tl.range(count, num_stages=1):
            row = layer * stash_rows + tl.load(path_ptr + sequence * width + step)
            k = tl.load(keys_ptr + (row * HK + head // (HV // HK)) * DK + key).to(tl.float32)
            update = tl.load(updates_ptr + (row * HV + head) * DV + value)
            state = tl.fma(k, update, state * tl.load(decays_ptr + row * HV + head))
        tl.store(state_ptr, state)


def commit_walk(states: Tensor, stash: DeltaStash, slots: Tensor, path: Tensor, counts: Tensor) -> None:
    layers, _, heads, key_dim, value_dim = states.shape
    _, rows, key_heads, _ = stash.keys.shape
    batch, width = path.shape
    keys = min(key_dim, 64)
    _commit_walk[(key_dim // keys, layers * heads, batch)](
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
    )
