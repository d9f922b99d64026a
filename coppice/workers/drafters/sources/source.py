"""The seam between the drafter's worker and the sources of drafts."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor, nn

from coppice_kernels import Ops
from coppice_kernels.layouts import Choices, Copy, History, Noise

from ....models.cache import Cache
from ....models.drafter_spec import DrafterSpec
from ....models.heads import NOISE_WEIGHT, Evidence, Ranked
from ....models.vocabulary import Vocabulary
from ....pair import Pair
from ....steps.plan import Admission
from ....steps.reports import CacheSize
from ...shapes import Shapes
from ..draws import Draws

LEAF = -(2**30)  # a state with no children; it stays negative when a number of states is added


class Setting(NamedTuple):
    """What sources are built from."""

    pair: Pair
    spec: DrafterSpec
    device: torch.device
    dtype: torch.dtype
    vocabulary: Vocabulary
    shapes: Shapes

    @property
    def slots(self) -> int:
        return self.pair.capacity.null_slot + 1

    @property
    def branches(self) -> bool:
        return self.pair.speculation.method.branches

    def integers(self, *shape: int) -> Tensor:
        return torch.zeros(shape, dtype=torch.int32, device=self.device)


def in_order(choices: Choices) -> Choices:
    """Each state's children, from the likeliest down."""
    scores, order = choices.scores.sort(descending=True, stable=True)
    return Choices(scores, choices.ids.gather(2, order), choices.below.gather(2, order))


class Block:
    """What a DFlash pass predicts at each depth."""

    def __init__(self, ops: Ops, hidden: Tensor, logits: Tensor) -> None:
        self._ops = ops
        self.hidden = hidden  # [B, depths, hidden_size]
        self.logits = logits  # [B, depths, V]; the last source that needs them deletes them, to work in their memory
        self._ranked: Ranked | None = None

    def best(self, count: int) -> Ranked:
        if self._ranked is None or self._ranked.logits.shape[2] < count:
            self._ranked = Ranked.of(self._ops, self.logits, count)
        logits, columns, normalisers = self._ranked
        return Ranked(logits[..., :count], columns[..., :count].contiguous(), normalisers)


@dataclass
class Draft:
    """One round's drafting, as far as it has come."""

    ops: Ops
    cursor: Tensor
    history: History
    draws: Draws
    nodes: int  # of each tree
    deepest: int
    sources: Sequence["Source"]  # all that take part
    stages: list[Choices] = field(default_factory=list)  # what each has offered so far
    block: Block = field(init=False)  # once a DFlash drafter has run
    evidence: Evidence | None = None  # once our own kind of head has looked for it

    @cached_property
    def copy(self) -> Copy:
        return self.ops.find_copy(self.history, self.deepest)

    @cached_property
    def noise(self) -> Noise:
        return Noise(self.history.lengths, *self.draws.of(self.history.slots))

    def with_noise(self, choices: Choices, depths: Tensor) -> Choices:
        """Scored and ordered again by the noise that the target will draw with, at the states' `depths` [B, S]."""
        if choices.scores.shape[2] == 1:
            return choices
        scores = self.ops.add_noise(choices.scores, choices.ids, depths, self.noise, NOISE_WEIGHT)
        return in_order(choices._replace(scores=scores))


class Source(ABC):
    """The first source is a model that drafts. Each later one improves on the choices before it, or is dropped.

    `absorb` and `choices` are captured in CUDA graphs: their shapes are fixed, and they read nothing on the host.
    """

    name: str  # for the log
    model: nn.Module | None = None
    cache: Cache  # of the first, once allocated
    sees_parents = False
    sees_copies = False
    price = 0.0  # the share that it adds to a round's time, where that is too much to ignore
    ranked = 0  # of a head: how many of each depth's best tokens it needs, and no more

    def __init__(self, setting: Setting) -> None:
        self.setting = setting

    def weights(self) -> list[nn.Module]:
        """All that it loads or makes from what it loads."""
        return [self.model] if self.model else []

    def make_cache(self, size: CacheSize, device: torch.device) -> Cache:
        raise AssertionError(f"{self.name} has no context, so it cannot be the first source")

    def allocate(self, size: CacheSize) -> None:  # noqa: B027
        """Make what depends on the size of the cache."""

    def working_bytes(self) -> int:
        """What its part of a round takes beyond the first source's."""
        return 0

    def by_page(self) -> list[Tensor]:
        """What it keeps for a page beside the first source's cache, with the page's number as the first axis."""
        return []

    def page_bytes(self) -> int:
        """Of those."""
        return 0

    def passes(self, nodes: int) -> int:
        """How often a round reads its weights."""
        return 1

    def admit(self, admissions: Sequence[Admission]) -> None:  # noqa: B027
        """Sequences take slots."""

    def absorb(self, ops: Ops, pages: Tensor, places: Tensor, tapped: Tensor) -> None:  # noqa: B027
        """Rows that were committed, even while it takes no part. Padding is at position 0 of the null slot."""

    @abstractmethod
    def choices(self, draft: Draft) -> Choices:
        """What may follow each anchor: enough for a tree of `draft.nodes` nodes."""
