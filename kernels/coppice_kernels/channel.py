"""The memory through which two ranks swap tensors, and the order in which a message fills it.

Each rank has an *inbox*, which only its peer writes: on its own GPU, or in pinned host memory. An inbox has room for
two messages, used in turn. That is enough, since a rank sends message n + 2 only after it has received n + 1, which its
peer sent after reading n.

A message goes in *units* of 128 bytes, shared among a few *movers*. After each piece, a mover raises its *mark*: the
message's number, from 1, times 2**32, less a count of what is still to come. A matrix may go in *waves* of columns, so
that a product can send its first outputs while it computes the others. Waves depend on the product's shape alone,
because the ranks may differ in their cards and in how their weights are packed.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

UNIT_BYTES = 128
UNIT_WORDS = UNIT_BYTES // 4
MOVERS = 4  # each way
MOST_WAVES = 3
MESSAGE_BYTES = 8 * 2**20
MARK_STRIDE = UNIT_BYTES // 8  # a unit for each, so that polling one does not hold up the writing of another
_MARKS_BYTES = 4096
INBOX_BYTES = _MARKS_BYTES + 2 * MESSAGE_BYTES
_LEAST_BYTES_FOR_WAVES = 2**17
CUT_BYTES = 512  # waves end at multiples of this in a row, which are whole blocks of any product's outputs


class Inbox(NamedTuple):
    marks: Tensor  # [MOVERS, MARK_STRIDE] int64, of which the first column is used
    words: Tensor  # [2 * copies, MESSAGE_BYTES / 4] int32

    @classmethod
    def over(cls, memory: Tensor) -> "Inbox":
        """`memory` is INBOX_BYTES zeroed bytes."""
        marks = memory[: MOVERS * UNIT_BYTES].view(torch.int64).view(MOVERS, MARK_STRIDE)
        return cls(marks, memory[_MARKS_BYTES:INBOX_BYTES].view(torch.int32).view(2, -1))


class Channel(NamedTuple):
    """One rank's end. Both ranks must swap tensors of the same shapes in the same order."""

    incoming: Inbox
    outgoing: Inbox  # the peer's
    swapped: Tensor  # [2 * MOVERS] int64 on the device: the messages so far, as each sender and receiver counts them
    finished: Tensor  # [MOST_WAVES, MOVERS] int64 on the device: a product's stored blocks; 0 between launches
    seconds: float  # the longest wait for the peer

    @property
    def copies(self) -> int:
        """How often each byte crosses the link. More than once makes a fast link stand in for a slower one."""
        return len(self.incoming.words) // 2

    @classmethod
    def between(cls, incoming: Tensor, outgoing: Tensor, device: torch.device, seconds: float) -> "Channel":
        swapped = torch.zeros(2 * MOVERS, dtype=torch.int64, device=device)
        return cls(Inbox.over(incoming), Inbox.over(outgoing), swapped, swapped.new_zeros(MOST_WAVES, MOVERS), seconds)


def cuts_for(rows: int, outputs: int, inputs: int, itemsize: int) -> tuple[int, ...]:
    """Where in a row of this product's result each wave but the last ends, in CUT_BYTES.

    The last wave's journey adds to a round, so it should be small. But a wave must last while the one before travels,
    and each costs the product about as much as sending 128 KiB. A product with few inputs is over sooner than its
    message, so there the first wave should be small instead. The shares are the best of those timed.
    """
    width, size = outputs * itemsize // CUT_BYTES, rows * outputs * itemsize
    if size < _LEAST_BYTES_FOR_WAVES or width < 5 or outputs * itemsize % UNIT_BYTES:
        return ()
    tenths: tuple[int, ...]
    if size < 4 * _LEAST_BYTES_FOR_WAVES:
        tenths = (8,) if inputs > outputs else (6,)
    else:
        tenths = (4, 8) if inputs > outputs else (2, 5)
    return tuple(width * share // 10 for share in tenths)


def as_units(x: Tensor) -> Tensor:
    """The message as int32 [rows, whole units]."""
    x = x.contiguous()
    assert x.nbytes <= MESSAGE_BYTES
    if x.dim() == 2 and x[0].nbytes % UNIT_BYTES == 0:
        return x.view(torch.int32)
    flat = x.view(1, -1).view(torch.uint8)
    if spare := -x.nbytes % UNIT_BYTES:
        flat = F.pad(flat, (0, spare))
    return flat.view(torch.int32)


def from_units(message: Tensor, like: Tensor) -> Tensor:
    return message.view(-1).view(like.dtype)[: like.numel()].view(like.shape)
