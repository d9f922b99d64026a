"""The head that comes inside a DFlash2 or DSpark drafter."""

import torch
from torch import Tensor

from ....models.drafter_spec import HeadSpec
from ....models.heads import NOISE_WEIGHT, of_parents
from .dflash import DFlashSource
from .pairs import PairSource
from .source import Draft, Setting


class ProductSource(PairSource):
    def __init__(self, setting: Setting, spec: HeadSpec, drafter: DFlashSource) -> None:
        super().__init__(setting, spec)
        self._drafter = drafter
        self._depths = torch.arange(setting.spec.depths, dtype=torch.int32, device=setting.device)

    def edges(self, draft: Draft) -> tuple[Tensor, Tensor]:
        head = self._drafter.model.product_head
        assert head
        logits, columns, _ = draft.block.best(self.ranked)
        ids = self._drafter.model.tokens(columns)
        depths = self._depths.expand(ids.shape[:2])
        logits = draft.ops.add_noise(logits.contiguous(), ids, depths, draft.noise, NOISE_WEIGHT)
        return ids, head(draft.ops, draft.block.hidden, logits, columns, of_parents(ids, draft.history.anchors))
