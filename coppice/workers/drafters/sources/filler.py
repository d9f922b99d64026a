"""The first source of a model that has no drafter, whose only real drafts are copies."""

import torch

from coppice_kernels.layouts import Choices

from ....models.cache import Cache
from ....steps.reports import CacheSize
from .source import LEAF, Draft, Source

_HOPELESS = -30.0  # as a log-probability; every copied token is likelier


class Filler(Source):
    """A chain of token 0, which fills the tree when there is nothing to copy. It has no weights and no context."""

    name = "the filler"

    def make_cache(self, size: CacheSize, device: torch.device) -> Cache:
        return Cache(self.setting.spec.stack, size.pages, self.setting.slots, 0, device, self.setting.dtype)

    def allocate(self, size: CacheSize) -> None:
        self.cache = self.make_cache(size, self.setting.device)

    def choices(self, draft: Draft) -> Choices:
        states = torch.arange(1, draft.nodes, dtype=torch.int32, device=self.setting.device)
        below = states.repeat(len(draft.history.slots), 1)[..., None]
        below[:, -1].fill_(LEAF)
        return Choices(torch.full_like(below, _HOPELESS, dtype=torch.float32), torch.zeros_like(below), below)
