"""Adding up the parts of a product's block that several programs have shared.

Each stores its part and counts itself among the block's arrivals. Parts are added in a fixed order, so timing cannot
change a bit.
"""

import triton
import triton.language as tl

from .exchange import await_mark


@triton.jit
def store_part(part_ptr: tl.tensor, acc: tl.tensor) -> None:
    """Eight rows after eight, in the order in which tensor cores leave them, so that threads need swap nothing."""
    BN: tl.constexpr = acc.shape[0]
    BM: tl.constexpr = acc.shape[1]
    part = acc.reshape(BN // 16, 2, 8, BM // 8, 4, 2).permute(3, 0, 2, 4, 1, 5).reshape(BN * BM)
    tl.store(part_ptr + tl.arange(0, BN * BM), part)


@triton.jit
def sum_parts(
    parts_ptr: tl.tensor,
    count: tl.tensor,
    BN: tl.constexpr,
    BM: tl.constexpr,
    ROWS: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> tl.tensor:
    """[outputs, ROWS], where `parts_ptr` is at the first of those rows. The loads of AT_ONCE parts overlap."""
    at = parts_ptr + tl.arange(0, ROWS * BN)
    total = tl.zeros(at.shape, tl.float32)
    for start in tl.range(0, count, AT_ONCE, num_stages=1):
        for i in tl.static_range(AT_ONCE):
            exists = tl.zeros(at.shape, tl.int32) + (start + i) < count
            total += tl.load(at + (start + i) * BN * BM, exists, 0, cache_modifier=".cg")
    return total.reshape(ROWS // 8, BN // 16, 8, 4, 2, 2).permute(1, 4, 2, 0, 3, 5).reshape(BN, ROWS)


@triton.jit
def arrive(
    arrivals_ptr: tl.tensor, sharer: tl.tensor, sharers: tl.tensor, adders: tl.tensor, seconds: tl.tensor
) -> tl.tensor:
    """This program's number among the `adders`, if it is one. All parts are then in memory.

    A lone adder is the last sharer to arrive. Several are the first sharers, and wait for the rest, so all of those
    must be running at once. With no `seconds` to wait for, there must be one.
    """
    tl.debug_barrier()
    is_last = tl.atomic_add(arrivals_ptr, 1) == sharers - 1
    adder = tl.where(is_last, 0, 1)
    if seconds is not None:  # noqa: SIM102
        if adders > 1:
            adder = sharer
            if (adder < adders) & ~is_last:
                await_mark(arrivals_ptr, sharers, seconds * 1e9, "gpu")
    return adder


@triton.jit
def leave(arrivals_ptr: tl.tensor, sharers: tl.tensor, adders: tl.tensor) -> tl.tensor:
    """Whether this adder is the last to have stored its sums. That one leaves the count at 0."""
    is_last = True
    if adders > 1:
        tl.debug_barrier()
        is_last = tl.atomic_add(arrivals_ptr, 1) == sharers + adders - 1
    if is_last:
        tl.store(arrivals_ptr, 0)
    return is_last
