"""Each sequence's tokens, on the device, for drafting from its own text."""

import torch
from torch import Tensor

from coppice_kernels.layouts import CURSOR, PAGE_SIZE, PLACE, History


class Texts:
    """Tokens lie by cache location, so a cached prefix brings its own, and a slot reaches only those of its pages.

    They are kept whether or not anything reads them, since a page on disk may be loaded under other settings.
    """

    PAGE_BYTES = PAGE_SIZE * torch.int32.itemsize

    def __init__(self, pages: int, cursor: Tensor) -> None:
        self._tokens = cursor.new_zeros(pages * PAGE_SIZE + 1)  # padding writes the last
        self._ends = cursor[:, CURSOR.LENGTH_AND_ANCHOR]

    def by_page(self) -> Tensor:
        return self._tokens[:-1].view(-1, PAGE_SIZE)

    def record(self, places: Tensor) -> None:
        self._tokens[places[PLACE.LOCATION]] = places[PLACE.TOKEN]

    def of(self, slots: Tensor, pages: Tensor) -> History:
        lengths, anchors = self._ends.index_select(0, slots).T.contiguous()
        return History(self._tokens, pages, slots, lengths, anchors)
