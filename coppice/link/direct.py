"""Two ranks that write to each other's memory, with no library between them."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from coppice_kernels import Ops, ops_for
from coppice_kernels.channel import INBOX_BYTES, MESSAGE_BYTES, Channel, cuts_for
from coppice_kernels.packing import MOST_FEW_ROWS

from ..models.linear import Linear
from ..models.shards import PendingTerms, Ranks, Terms
from .copy_engines import COPY_INBOX_BYTES, CopyEngines

SHARED_BYTES = INBOX_BYTES + COPY_INBOX_BYTES  # that each rank's peer writes to
_PIECE_ROWS = 1024  # fewer would slow the products down


@dataclass(frozen=True, kw_only=True)
class DirectRanks(Ranks):
    """Each collective is a swap. Two numbers have one sum, so both ranks get the same bits, which are also NCCL's."""

    channel: Channel
    copy_engines: CopyEngines | None  # on a GPU

    @classmethod
    def over(cls, incoming: Tensor, outgoing: Tensor, rank: int, device: torch.device, seconds: float) -> "DirectRanks":
        """Each of the two is SHARED_BYTES, and zeroed."""
        engines = CopyEngines(incoming[INBOX_BYTES:], outgoing[INBOX_BYTES:], device) if device.type == "cuda" else None
        return cls(rank, 2, channel=Channel.between(incoming, outgoing, device, seconds), copy_engines=engines)

    def _swap(self, x: Tensor) -> Tensor:
        exchange = ops_for(x.device).exchange
        if x.nbytes <= MESSAGE_BYTES:
            return exchange(x, self.channel)
        messages = x.flatten().split(MESSAGE_BYTES // x.element_size())
        return torch.cat([exchange(message, self.channel) for message in messages]).view(x.shape)

    def sum(self, x: Tensor) -> Tensor:
        return x.add_(self._swap(x))

    def broadcast(self, x: Tensor) -> Tensor:
        theirs = self._swap(x)
        return x.copy_(theirs) if self.rank else x

    def gather(self, x: Tensor) -> Tensor:
        theirs = self._swap(x)
        return torch.cat([theirs, x] if self.rank else [x, theirs], dim=-1)

    def terms(self, ops: Ops, x: Tensor, last: Linear | None) -> Terms:
        """`exact` fixes how a product is dealt to programs, which leaves no room for waves."""
        if last is None or ops.is_exact or len(x) * last.outputs * x.element_size() > MESSAGE_BYTES:
            ours = last(ops, x) if last else x
            return Terms(ours, self._swap(ours))
        if last.packed:
            return Terms(*ops.packed_exchange(x, last.packed, self.channel))
        ours = last(ops, x)
        cuts = cuts_for(len(x), last.outputs, x.shape[1], x.element_size())  # the peer's may be packed
        return Terms(ours, ops.exchange(ours, self.channel, cuts))

    def pieces(self, rows: int) -> int:
        return 1 if rows <= MOST_FEW_ROWS else max(rows // _PIECE_ROWS, 2)

    def start_sum(self, x: Tensor) -> PendingTerms:
        ours = x.contiguous()
        theirs = self.copy_engines.start(ours) if self.copy_engines else partial(self._swap, ours)
        return lambda: Terms(ours, theirs())
