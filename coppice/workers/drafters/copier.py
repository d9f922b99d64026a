"""Drafts copied from a sequence's own text, scored by how such copies have fared so far."""

import numpy as np
import torch

from coppice_kernels import Ops
from coppice_kernels.layouts import OFFER, TALLY, Choices, History

from ...devices import upload_together
from ...models.drafter_spec import HeadSpec
from ...speculation import Speculation

_MEMORY = 512  # tries of one kind, beyond which its counts are halved so that they follow the traffic


class Copier:
    """It learns on the device, inside the draft's graph: each draft first counts how the slot's last copy fared.

    Requests share only the tally, which holds no tokens.
    """

    def __init__(self, speculation: Speculation, slots: int, device: torch.device) -> None:
        self._is_mtp = speculation.method.mtp
        self.tally = torch.zeros(TALLY.KINDS, TALLY.FIELDS, dtype=torch.int32, device=device)
        self._offers = torch.zeros(slots, OFFER.FIELDS, speculation.deepest, dtype=torch.int32, device=device)

    def admit(self, slots: list[int]) -> None:
        """What a slot's last sequence was offered must not be judged by the next one's text."""
        (on_device,) = upload_together(self._offers.device, np.array(slots))
        self._offers.index_fill_(0, on_device.long(), 0)

    def graft(self, ops: Ops, choices: Choices, history: History, head: HeadSpec | None) -> Choices:
        """`head` is the one that scored the `choices`."""
        sees_parents = head is not None or self._is_mtp
        sees_copies = head is not None and head.copies
        ops.tally_copies(self.tally, self._offers, history)
        self.tally >>= (self.tally[:, TALLY.TRIES, None] > _MEMORY).int()
        return ops.add_copy_path(choices, history, self.tally, self._offers, sees_parents, sees_copies)
