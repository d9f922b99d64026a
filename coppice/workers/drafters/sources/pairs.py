"""What heads share that score each candidate after each candidate of the depth before."""

from abc import abstractmethod

import torch
from torch import Tensor

from coppice_kernels.layouts import Choices

from ....models.drafter_spec import HeadSpec
from .source import LEAF, Draft, Setting, Source


class PairSource(Source):
    """Each depth has a state for each candidate."""

    name = "the drafter's head"
    sees_parents = True

    def __init__(self, setting: Setting, spec: HeadSpec) -> None:
        super().__init__(setting)
        self.spec = spec
        self.ranked = spec.candidates
        next_depths = torch.arange(1, setting.spec.depths + 1, dtype=torch.int32, device=setting.device)
        self._first_states_below = (next_depths * spec.candidates)[:, None, None]
        self._first_states_below[-1] = LEAF

    @abstractmethod
    def edges(self, draft: Draft) -> tuple[Tensor, Tensor]:
        """The candidates [B, depths, K], and each one's log-probability after each parent, [B, depths, K, K]."""

    def choices(self, draft: Draft) -> Choices:
        candidates, edges = self.edges(draft)
        scores, order = edges.sort(descending=True)
        ids = candidates[:, :, None].expand_as(order).gather(3, order)
        children = None if self.setting.branches else 1
        tables = scores, ids, self._first_states_below + order.int()
        return Choices(*(table[..., :children].flatten(1, 2).contiguous() for table in tables))
