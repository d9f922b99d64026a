"""Swapping a tensor with the other of two ranks, by a few programs that write its inbox and read ours.

`channel` describes the memory. The programs can be a kernel of their own, or run among those of a product.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..channel import (
    CUT_BYTES,
    MARK_STRIDE,
    MESSAGE_BYTES,
    MOVERS,
    UNIT_BYTES,
    UNIT_WORDS,
    Channel,
    as_units,
    from_units,
)

_MOVERS = tl.constexpr(MOVERS)
_UNIT_WORDS = tl.constexpr(UNIT_WORDS)
_MARK_STRIDE = tl.constexpr(MARK_STRIDE)
_MESSAGE_WORDS = tl.constexpr(MESSAGE_BYTES // 4)
_UNIT_BYTES = tl.constexpr(UNIT_BYTES)
_CUT_BYTES = tl.constexpr(CUT_BYTES)
_CUT_BITS = tl.constexpr(10)
_CUT_MASK = tl.constexpr(2**10 - 1)
_PIECE = tl.constexpr(256)  # units that a mover has in flight
# The interpreter has no PTX, and runs one program after another, so there a wait must never be needed.
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.constexpr_function
def _await_ptx(scope: str) -> str:
    """One thread polls $1 until it reaches $2, for at most $3 nanoseconds, unless $4 has already."""
    return f"""{{
    .reg .pred done; .reg .u32 thread; .reg .s64 now, deadline;
    mov.s64 $0, $4; mov.u32 thread, %tid.x; setp.ne.u32 done, thread, 0; @done bra END;
    setp.ge.s64 done, $0, $2; @done bra END;
    ld.acquire.{scope}.global.s64 $0, [$1]; setp.ge.s64 done, $0, $2; @done bra END;
    mov.u64 deadline, %globaltimer; add.s64 deadline, deadline, $3;
    POLL:
    ld.acquire.{scope}.global.s64 $0, [$1]; setp.ge.s64 done, $0, $2; @done bra END;
    mov.u64 now, %globaltimer; setp.lt.s64 done, now, deadline; @done bra POLL;
    trap;
    END:
    }}"""


@triton.jit
def await_mark(
    mark_ptr: tl.tensor, least: tl.tensor, nanoseconds: tl.tensor, SCOPE: tl.constexpr, seen: tl.tensor = 0
) -> tl.tensor:
    """A wait that runs out ends the CUDA context, so that no result made without the peer's part can be read.

    The result is only of use as the next wait's `seen`, which may spare that a trip across the link.
    """
    if INTERPRETED:
        seen = tl.load(mark_ptr)
        assert seen >= least
    else:
        PTX: tl.constexpr = _await_ptx(SCOPE)
        operands = [mark_ptr, least.to(tl.int64), nanoseconds.to(tl.int64), tl.cast(seen, tl.int64)]
        seen = tl.inline_asm_elementwise(PTX, "=&l,l,l,l,l", operands, tl.int64, is_pure=False, pack=1)
        tl.debug_barrier()
    return seen


@triton.jit
def _raise_mark(mark_ptr: tl.tensor, value: tl.tensor) -> None:
    """After all that the program has stored. It is a plain store, since PCIe may have no atomics."""
    if INTERPRETED:
        tl.store(mark_ptr, value)
    else:
        tl.debug_barrier()
        tl.inline_asm_elementwise(
            """{.reg .pred first; mov.u32 $0, %tid.x; setp.eq.u32 first, $0, 0;
            @first st.release.sys.global.s64 [$1], $2;}""",
            "=&r,l,l",
            [mark_ptr, value],
            tl.int32,
            is_pure=False,
            pack=1,
        )


@triton.jit
def _carry(
    source_ptr: tl.tensor,
    target_ptr: tl.tensor,
    mark_ptr: tl.tensor,
    last_mark: tl.tensor,
    mover: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    first: tl.tensor,
    span: tl.tensor,
    nanoseconds: tl.tensor,
    COPIES: tl.constexpr,
    SENDS: tl.constexpr,
) -> None:
    """One mover's share of a wave, which is `span` units from `first` on, of each row's `width`."""
    share = tl.cdiv(rows * span, _MOVERS)
    word = tl.arange(0, _PIECE * _UNIT_WORDS)
    done, seen = 0, tl.cast(0, tl.int64)
    # Unequal first pieces keep the movers out of step, so that some use the link while others wait for a mark.
    size = tl.where(share > _PIECE, _PIECE * (mover + 1) // _MOVERS, _PIECE)
    while done < share:
        end = tl.minimum(done + size, share)
        unit = mover * share + done + word // _UNIT_WORDS
        inside = unit < tl.minimum(mover * share + end, rows * span)
        inside = tl.max_constancy(inside, _UNIT_WORDS)
        at = (unit // span * width + first + unit % span) * _UNIT_WORDS + word % _UNIT_WORDS
        at = tl.max_contiguous(tl.multiple_of(at, _UNIT_WORDS), _UNIT_WORDS)
        mark = last_mark - (share - end)
        if SENDS:
            words = tl.load(source_ptr + at, inside, volatile=True)
            for copy in tl.static_range(COPIES):
                tl.store(target_ptr + copy * 2 * _MESSAGE_WORDS + at, words, inside)
            _raise_mark(mark_ptr, mark)
        else:
            seen = await_mark(mark_ptr, mark, nanoseconds, "sys", seen)
            words = tl.load(source_ptr + at, inside, volatile=True)
            for copy in tl.static_range(1, COPIES):
                words &= tl.load(source_ptr + copy * 2 * _MESSAGE_WORDS + at, inside, volatile=True)
            tl.store(target_ptr + at, words, inside)
        done, size = end, _PIECE


@triton.jit
def wave_bytes(cuts: tl.tensor, wave: tl.tensor, row_bytes: tl.tensor) -> tl.tensor:
    """Where in a row the wave begins and ends. `cuts` are packed by `pack_cuts`."""
    both = cuts.to(tl.int64) << _CUT_BITS >> wave * _CUT_BITS.value
    begin, end = (both & _CUT_MASK).to(tl.int32), (both >> _CUT_BITS & _CUT_MASK).to(tl.int32)
    return begin * _CUT_BYTES, tl.where(end > 0, end * _CUT_BYTES, row_bytes)


@triton.jit
def move(
    program: tl.tensor,
    ours_ptr: tl.tensor,
    link: tl.tensor,
    rows: tl.tensor,
    row_bytes: tl.tensor,
    waves: tl.tensor,
    cuts: tl.tensor,
    lanes: tl.tensor,
    COPIES: tl.constexpr,
) -> None:
    """The first MOVERS programs send, and the next receive.

    With `lanes`, a wave is sent once that many have told the movers of all its bytes in a row.
    """
    theirs_ptr, in_marks_ptr, in_ptr, out_marks_ptr, out_ptr, swapped_ptr, finished_ptr, seconds = link
    nanoseconds = seconds * 1e9
    ours_ptr = ours_ptr.to(tl.pointer_type(tl.int32))
    mover, width = program % _MOVERS, row_bytes // _UNIT_BYTES
    number = tl.load(swapped_ptr + program)
    half = tl.multiple_of(number % 2 * _MESSAGE_WORDS, _UNIT_WORDS)
    for wave in tl.range(waves, num_stages=1):
        begin, end = wave_bytes(cuts, wave, row_bytes)
        first, span = begin // _UNIT_BYTES, (end - begin) // _UNIT_BYTES
        mark = (number + 1 << 32) - rows * (width - first - span)
        if program < _MOVERS:
            if lanes is not None:
                await_mark(finished_ptr + wave * _MOVERS + mover, lanes * (end - begin), nanoseconds, "gpu")
                tl.store(finished_ptr + wave * _MOVERS + mover, 0)
            mark_ptr = out_marks_ptr + mover * _MARK_STRIDE
            _carry(ours_ptr, out_ptr + half, mark_ptr, mark, mover, rows, width, first, span, None, COPIES, True)
        else:
            mark_ptr = in_marks_ptr + mover * _MARK_STRIDE
            _carry(
                in_ptr + half, theirs_ptr, mark_ptr, mark, mover, rows, width, first, span, nanoseconds, COPIES, False
            )
    tl.debug_barrier()
    tl.store(swapped_ptr + program, number + 1)


@triton.jit
def tell_movers(link: tl.tensor, wave: tl.tensor, stored_bytes: tl.tensor) -> None:
    """That this program has stored so much of each of its rows. Each sender has a count of its own, to reset."""
    tl.debug_barrier()
    tl.atomic_add(link[6] + wave * _MOVERS + tl.arange(0, _MOVERS), stored_bytes, sem="release")


def pack_cuts(cuts: tuple[int, ...]) -> tuple[int, int]:
    """The `waves` and `cuts` that `move` takes."""
    return len(cuts) + 1, sum(cut << wave * _CUT_BITS.value for wave, cut in enumerate(cuts))


def link_arguments(theirs: Tensor, channel: Channel) -> tuple[Any, ...]:
    """The `link` that `move` takes. The peer's message will be in `theirs`."""
    ends = (*channel.incoming, *channel.outgoing, channel.swapped, channel.finished)
    return theirs.view(torch.int32), *ends, float(channel.seconds)


@triton.jit(do_not_specialize=["rows", "row_bytes", "waves", "cuts"])
def _exchange(
    ours_ptr: tl.tensor,
    link: tl.tensor,
    rows: tl.tensor,
    row_bytes: tl.tensor,
    waves: tl.tensor,
    cuts: tl.tensor,
    COPIES: tl.constexpr,
) -> None:
    move(tl.program_id(0), ours_ptr, link, rows, row_bytes, waves, cuts, None, COPIES)


def exchange(x: Tensor, channel: Channel, cuts: tuple[int, ...] = ()) -> Tensor:
    ours = as_units(x)
    if ours.data_ptr() % 16:  # it would be another kernel, which start-up has not compiled
        ours = ours.clone()
    theirs = torch.empty_like(ours)
    link = link_arguments(theirs, channel)
    _exchange[(2 * MOVERS,)](ours, link, len(ours), ours[0].nbytes, *pack_cuts(cuts), channel.copies)
    return from_units(theirs, x)
