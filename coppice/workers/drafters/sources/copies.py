"""Drafts copied from a sequence's own text, scored by how such copies have fared so far."""

from collections.abc import Sequence

import numpy as np
import torch

from coppice_kernels.layouts import OFFER, TALLY, Choices

from ....devices import upload_together
from ....steps.plan import Admission
from .source import Draft, Setting, Source

_MEMORY = 512  # tries of one kind, beyond which its counts are halved so that they follow the traffic


class CopySource(Source):
    """It learns on the device, inside the draft's graph: each draft first counts how the slot's last copy fared.

    Requests share only the tally, which holds no tokens.
    """

    name = "copying"

    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        self.tally = setting.integers(TALLY.KINDS, TALLY.FIELDS)
        self._offers = setting.integers(setting.slots, OFFER.FIELDS, setting.pair.speculation.deepest)

    def admit(self, admissions: Sequence[Admission]) -> None:
        """What a slot's last sequence was offered must not be judged by the next one's text."""
        (slots,) = upload_together(self._offers.device, np.array([admission.slot for admission in admissions]))
        self._offers.index_fill_(0, slots.long(), 0)

    def choices(self, draft: Draft) -> Choices:
        sees_parents = any(source.sees_parents for source in draft.sources)
        sees_copies = any(source.sees_copies for source in draft.sources)
        draft.ops.tally_copies(self.tally, self._offers, draft.history)
        self.tally >>= (self.tally[:, TALLY.TRIES, None] > _MEMORY).to(torch.int32)
        return draft.ops.add_copy_path(
            draft.stages[-1], draft.copy, draft.history, self.tally, self._offers, sees_parents, sees_copies
        )
