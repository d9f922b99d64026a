"""The causal depthwise convolution of a Gated DeltaNet layer, along each row's ancestry."""

import triton
import triton.language as tl
from torch import Tensor

_ROWS = 2  # for each program, which one warp can norm with no barrier


@triton.jit
def _input(
    x_ptr: tl.tensor,
    tail_ptr: tl.tensor,
    source: tl.tensor,
    channel: tl.tensor,
    inside: tl.tensor,
    ROW_STRIDE: tl.constexpr,
    C: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """A row of x, or for a negative source an entry of the slot's tail."""
    fresh = tl.load(x_ptr + source.to(tl.int64) * ROW_STRIDE + channel, inside & (source >= 0), 0)
    old = tl.load(tail_ptr + (WIDTH - 1 + source) * C + channel, inside & (source < 0), 0)
    return tl.where(source >= 0, fresh, old)


@triton.jit(do_not_specialize=["rows"])
def _tree_conv(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    tails_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    history_ptr: tl.tensor,
    out_ptr: tl.tensor,
    stash_ptr: tl.tensor,
    rows: tl.tensor,
    ROW_STRIDE: tl.constexpr,
    C: tl.constexpr,
    WIDTH: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    DK: tl.constexpr,
    QUERY_SCALE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = (tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]).to(tl.int64)
    head = tl.program_id(1)
    channel = head * DK + tl.arange(0, DK)[None, :]
    inside = (row < rows) & (channel < C)
    tail_ptr = tails_ptr + tl.load(slots_ptr + row, row < rows, 0).to(tl.int64) * (WIDTH - 1) * C
    x = tl.load(x_ptr + row * ROW_STRIDE + channel, inside, 0)
    y = x.to(tl.float32) * tl.load(weight_ptr + (WIDTH - 1) * C + channel, channel < C, 0)
    for entry in tl.static_range(WIDTH - 1):
        source = tl.load(history_ptr + row * (WIDTH - 1) + entry, row < rows, 0)
        earlier = _input(x_ptr, tail_ptr, source, channel, inside, ROW_STRIDE, C, WIDTH)
        y += earlier.to(tl.float32) * tl.load(weight_ptr + entry * C + channel, channel < C, 0)
    y *= tl.sigmoid(y)
    if head < 2 * KEY_HEADS:
        y *= tl.rsqrt(tl.sum(y * y, 1) + 1e-6)[:, None] * tl.where(head < KEY_HEADS, QUERY_SCALE, 1.0)
    tl.store(out_ptr + row * C + channel, y, inside)
    if stash_ptr is not None:
        tl.store(stash_ptr + row * C + channel, x, inside)


def tree_conv(
    x: Tensor,
    weight: Tensor,
    tails: Tensor,
    slots: Tensor,
    history: Tensor,
    key_heads: int,
    key_dim: int,
    stash: Tensor | None,
) -> Tensor:
    rows, channels = x.shape
    out = x.new_empty(rows, channels)
    _tree_conv[(triton.cdiv(rows, _ROWS), triton.cdiv(channels, key_dim))](
        x,
        weight,
        tails,
        slots,
        history,
        out,
        stash,
        rows,
        x.stride(0),
        channels,
        len(weight),
        key_heads,
        key_dim,
        key_dim**-0.5,
        _ROWS,
        num_warps=1,
    )
    return out


@triton.jit(
    do_not_specialize=["slots_stride", "last_stride", "counts_stride"],
    do_not_specialize_on_alignment=["last_ptr", "counts_ptr"],
)
def _commit_conv(
    tails_ptr: tl.tensor,
    x_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    history_ptr: tl.tensor,
    last_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    tails_stride: tl.tensor,
    x_stride: tl.tensor,
    slots_stride: tl.tensor,
    last_stride: tl.tensor,
    counts_stride: tl.tensor,
    ROW_STRIDE: tl.constexpr,
    C: tl.constexpr,
    WIDTH: tl.constexpr,
    TAIL_BLOCK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    sequence = tl.program_id(2)
    layer = tl.program_id(1).to(tl.int64)
    if tl.load(counts_ptr + sequence * counts_stride) > 0:
        slot = tl.load(slots_ptr + sequence * slots_stride).to(tl.int64)
        last = tl.load(last_ptr + sequence * last_stride)
        entry = tl.arange(0, TAIL_BLOCK)[:, None]
        channel = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[None, :]
        inside = (entry < WIDTH - 1) & (channel < C)
        source = tl.where(
            entry < WIDTH - 2, tl.load(history_ptr + last * (WIDTH - 1) + entry + 1, entry < WIDTH - 2, 0), last
        )
        tail_ptr = tails_ptr + layer * tails_stride + slot * (WIDTH - 1) * C
        tail = _input(x_ptr + layer * x_stride, tail_ptr, source, channel, inside, ROW_STRIDE, C, WIDTH)
        tl.debug_barrier()  # the tail shifts in place
        tl.store(tail_ptr + entry * C + channel, tail, inside)


def commit_conv(tails: Tensor, x: Tensor, slots: Tensor, history: Tensor, last: Tensor, counts: Tensor) -> None:
    layers, _, tail_length, channels = tails.shape
    _commit_conv[(triton.cdiv(channels, 1024), layers, len(slots))](
        tails,
        x,
        slots,
        history,
        last,
        counts,
        tails.stride(0),
        x.stride(0) if layers > 1 else 0,
        slots.stride(0),
        last.stride(0),
        counts.stride(0),
        x.stride(1),
        channels,
        tail_length + 1,
        triton.next_power_of_2(tail_length),
        1024,
    )
