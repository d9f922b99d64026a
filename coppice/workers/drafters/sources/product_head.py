"""The head that comes inside a DFlash2 or DSpark drafter."""

from torch import Tensor

from ....models.dflash import DFlash
from ....models.drafter_spec import HeadSpec
from ....models.heads import of_parents
from .pairs import PairSource
from .source import Draft, Setting


class ProductSource(PairSource):
    def __init__(self, setting: Setting, spec: HeadSpec, drafter: DFlash) -> None:
        super().__init__(setting, spec)
        self._drafter = drafter

    def edges(self, draft: Draft) -> tuple[Tensor, Tensor]:
        head = self._drafter.product_head
        assert head
        logits, columns, _ = draft.block.best(self.ranked)
        ids = self._drafter.tokens(columns)
        return ids, head(draft.ops, draft.block.hidden, logits, columns, of_parents(ids, draft.history.anchors))
