"""What a sequence's own text suggests for its next block. Each thread follows one source at a time."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..layouts import MOST_MATCHED, PAGE_SIZE, Copy, History
from .hardware import hardware, tile

_PAGE = tl.constexpr(PAGE_SIZE)
_MATCHED = tl.constexpr(MOST_MATCHED)
_BLOCK = 128


@triton.jit
def open_sequence(
    pages_ptr: tl.tensor, slots_ptr: tl.tensor, lengths_ptr: tl.tensor, anchors_ptr: tl.tensor, stride: tl.tensor
) -> tl.tensor:
    """This program's `sequence`: its page table, its length and its anchor."""
    b = tl.program_id(0)
    return pages_ptr + tl.load(slots_ptr + b) * stride, tl.load(lengths_ptr + b), tl.load(anchors_ptr + b)


@triton.jit
def token_at(tokens_ptr: tl.tensor, sequence: tl.tensor, position: tl.tensor) -> tl.tensor:
    """-1 before the start."""
    table_ptr, length, anchor = sequence
    held = (position >= 0) & (position < length)
    at = tl.load(table_ptr + position // _PAGE, held, 0).to(tl.int64) * _PAGE + position % _PAGE
    return tl.where(position == length, anchor, tl.load(tokens_ptr + at, held, -1))


@triton.jit
def _run(tokens_ptr: tl.tensor, sequence: tl.tensor, source: tl.tensor) -> tl.tensor:
    back = tl.arange(0, _MATCHED)[None, :]
    theirs = token_at(tokens_ptr, sequence, source[:, None] - back)
    ours = token_at(tokens_ptr, sequence, sequence[1] - back)
    return tl.min(tl.where((theirs == ours) & (source[:, None] < sequence[1]), _MATCHED, back), 1)


@triton.jit
def _proposal(tokens_ptr: tl.tensor, sequence: tl.tensor, source: tl.tensor, depth: tl.tensor) -> tl.tensor:
    return token_at(tokens_ptr, sequence, source + 1 + depth % tl.maximum(sequence[1] - source, 1))


@triton.jit(do_not_specialize=["stride"], do_not_specialize_on_alignment=["slots_ptr", "lengths_ptr", "anchors_ptr"])
def _best_source(
    tokens_ptr: tl.tensor,
    pages_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    anchors_ptr: tl.tensor,
    stride: tl.tensor,
    best_ptr: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """The run is in the high bits and the position in the low 24, so the maximum is the latest longest run."""
    sequence = open_sequence(pages_ptr, slots_ptr, lengths_ptr, anchors_ptr, stride)
    for first in range(tl.program_id(1) * BLOCK, sequence[1], tl.num_programs(1) * BLOCK):
        source = first + tl.arange(0, BLOCK)
        tl.atomic_max(
            best_ptr + tl.program_id(0), tl.max(_run(tokens_ptr, sequence, source) << 24 | source), sem="relaxed"
        )


@triton.jit(
    do_not_specialize=["stride", "depths"], do_not_specialize_on_alignment=["slots_ptr", "lengths_ptr", "anchors_ptr"]
)
def _read_copy(
    tokens_ptr: tl.tensor,
    pages_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    anchors_ptr: tl.tensor,
    stride: tl.tensor,
    best_ptr: tl.tensor,
    runs_ptr: tl.tensor,
    copied_ptr: tl.tensor,
    depths: tl.tensor,
    D: tl.constexpr,
) -> None:
    sequence = open_sequence(pages_ptr, slots_ptr, lengths_ptr, anchors_ptr, stride)
    best = tl.load(best_ptr + tl.program_id(0))
    depth = tl.arange(0, D)
    tokens = _proposal(tokens_ptr, sequence, best & 0xFFFFFF, depth)
    tl.store(runs_ptr + tl.program_id(0), best >> 24)
    tl.store(copied_ptr + tl.program_id(0) * depths + depth, tl.where(best >> 24 > 0, tokens, -1), depth < depths)


@triton.jit(do_not_specialize=["stride"], do_not_specialize_on_alignment=["slots_ptr", "lengths_ptr", "anchors_ptr"])
def _copy_runs(
    tokens_ptr: tl.tensor,
    pages_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    anchors_ptr: tl.tensor,
    stride: tl.tensor,
    candidates_ptr: tl.tensor,
    out_ptr: tl.tensor,
    DEPTHS: tl.constexpr,
    K: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    sequence = open_sequence(pages_ptr, slots_ptr, lengths_ptr, anchors_ptr, stride)
    index = tl.arange(0, K)[None, :]
    row = tl.program_id(0).to(tl.int64) * DEPTHS
    for first in range(tl.program_id(1) * BLOCK, sequence[1], tl.num_programs(1) * BLOCK):
        source = first + tl.arange(0, BLOCK)
        run = _run(tokens_ptr, sequence, source)
        parent = tl.zeros((BLOCK,), tl.int32)
        for depth in tl.range(DEPTHS, loop_unroll_factor=5):
            token = _proposal(tokens_ptr, sequence, source, depth)
            child = tl.min(tl.where(tl.load(candidates_ptr + (row + depth) * K + index) == token[:, None], index, K), 1)
            found = (child < K) & (source < sequence[1])
            tl.atomic_max(out_ptr + ((row + depth) * K + parent) * K + child, run, found & (run > 0), sem="relaxed")
            run = tl.where(found, run + 1, 0)
            parent = child


def _grid(history: History) -> tuple[int, int]:
    """Sized for a long text; idle programs return at once."""
    batch = len(history.slots)
    return batch, max(4 * hardware(history.tokens.device).multiprocessors // batch, 1)


def find_copy(history: History, depths: int) -> Copy:
    batch = len(history.slots)
    stride = history.pages.stride(0)
    best = history.tokens.new_zeros(batch)
    _best_source[_grid(history)](*history, stride, best, _BLOCK)
    copy = Copy(torch.empty_like(best), best.new_empty(batch, depths))
    _read_copy[(batch,)](*history, stride, best, *copy, depths, tile(depths, 1024), num_warps=1)
    return copy


def copy_runs(candidates: Tensor, history: History) -> Tensor:
    _, depths, count = candidates.shape
    out = torch.zeros(*candidates.shape, count, dtype=torch.int32, device=candidates.device)
    _copy_runs[_grid(history)](*history, history.pages.stride(0), candidates, out, depths, count, _BLOCK)
    return out
