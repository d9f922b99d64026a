"""The head that comes inside a DFlash2 or DSpark drafter."""

from torch import Tensor

from ....models.drafter_spec import HeadSpec
from ....models.heads import of_parents
from .dflash import DFlashSource
from .pairs import PairSource
from .source import Draft, Setting


class ProductSource(PairSource):
    def __init__(self, setting: Setting, spec: HeadSpec, drafter: DFlashSource) -> None:
        super().__init__(setting, spec)
        self._drafter = drafter

    def edges(self, draft: Draft) -> tuple[Tensor, Tensor]:
        head = self._drafter.model.product_head
        assert head
        logits, columns, _ = draft.block.best(self.ranked)
        ids = self._drafter.model.tokens(columns)
        return ids, head(draft.ops, draft.block.hidden, logits, columns, of_parents(ids, draft.history.anchors))
