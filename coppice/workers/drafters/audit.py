"""Whether each source earns its place: sampled rounds' trees, with and without it, against the text that followed."""

import math
from collections import deque
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from coppice_kernels import Ops
from coppice_kernels.layouts import TREE, Choices

from ...devices import download
from .sources.source import Source
from .texts import Texts

SAMPLED_TREES = 4  # the first of a batch
_MEMORY = 512  # samples
_LEAST_SAMPLES = 48
_STANDARD_ERRORS = 3
_LEAST_LOSS = 0.01


def accepted_drafts(tree: Sequence[Sequence[int]], truth: Sequence[int]) -> int:
    """How many tokens of `truth` one tree [FIELDS, N] holds as a path."""
    tip = 0
    count = 0
    for node, (token, parent) in enumerate(zip(tree[TREE.TOKEN], tree[TREE.PARENT], strict=True)):
        if node and parent == tip and count < len(truth) and token == truth[count]:
            tip = node
            count += 1
    return count


class Drafted(NamedTuple):
    """What a round's drafting leaves. All but `trees` is of the sampled sequences alone."""

    trees: Tensor
    lengths: Tensor
    stages: list[Choices]  # after each source but the last


class _Sample(NamedTuple):
    sources: Sequence[Source]
    slots: list[int | None]  # None once a sequence has left its slot
    ends: Tensor  # [2, B] the slots, and their lengths at the time
    trees: Tensor  # [B, sources, FIELDS, N]


class Audit:
    """It queues a few small kernels and one copy every few rounds, and never waits for the device."""

    ROUNDS_APART = 8  # a sample's text is copied when the next is taken, and read at the one after that

    def __init__(self, deepest: int, device: torch.device) -> None:
        self._deepest = deepest
        self._steps = torch.arange(1, deepest + 1, dtype=torch.int32, device=device)
        self._sample: _Sample | None = None
        self._copied: tuple[_Sample, Callable[[], Tensor]] | None = None
        self._tokens: dict[Source, deque[tuple[int, int]]] = {}  # of a round, before the source and after it
        self._totals: deque[tuple[int, int]] = deque(maxlen=_MEMORY)  # before all but the first, and after all

    @property
    def totals(self) -> tuple[int, int]:
        """Of recent samples: the tokens of the first source's own trees, and of those that were served."""
        return sum(plain for plain, _ in self._totals), sum(served for _, served in self._totals)

    def forget_slots(self, slots: Collection[int]) -> None:
        if self._sample:
            self._sample.slots[:] = [None if slot in slots else slot for slot in self._sample.slots]

    def forget(self, source: Source) -> None:
        self._tokens.pop(source, None)

    def sample(
        self,
        ops: Ops,
        texts: Texts,
        pages: Tensor,
        sources: Sequence[Source],
        slots: Sequence[int],
        on_device: Tensor,
        drafted: Drafted,
    ) -> None:
        """`slots` are those of the round that was just `drafted`."""
        self.settle()
        if earlier := self._sample:
            self.forget_slots({slot for slot in earlier.slots if slot is not None} - set(slots))  # pages may be reused
            slots_then, lengths = earlier.ends
            following = texts.of(slots_then, pages).at(lengths[:, None] + self._steps)
            self._copied = earlier, download(torch.cat([following, earlier.trees.flatten(1)], dim=1))
        served = drafted.trees[:SAMPLED_TREES]
        trees = [*(ops.build_tree(*stage, served.shape[2]) for stage in drafted.stages), served]
        ends = torch.stack([on_device[:SAMPLED_TREES], drafted.lengths])
        self._sample = _Sample(sources, list(slots[:SAMPLED_TREES]), ends, torch.stack(trees, dim=1))

    def settle(self) -> None:
        """Count the sample whose text has been copied."""
        if self._copied is None:
            return
        (sample, read), self._copied = self._copied, None
        for slot, row in zip(sample.slots, read(), strict=True):
            truth = row[: self._deepest].tolist()
            if slot is None or truth[0] < 0:
                continue
            trees = row[self._deepest :].view(sample.trees.shape[1:]).tolist()
            tokens = [1 + accepted_drafts(tree, truth) for tree in trees]
            self._totals.append((tokens[0], tokens[-1]))
            for source, before, after in zip(sample.sources[1:], tokens[:-1], tokens[1:], strict=True):
                self._tokens.setdefault(source, deque(maxlen=_MEMORY)).append((before, after))

    def clear_loss(self, source: Source) -> float | None:
        """The share of speed that the source has lately cost, with its price, if that is beyond doubt."""
        samples = [(before, after / (1 + source.price)) for before, after in self._tokens.get(source, ())]
        count = len(samples)
        if count < _LEAST_SAMPLES:
            return None
        mean = sum(before - after for before, after in samples) / count
        variance = sum((before - after - mean) ** 2 for before, after in samples) / (count - 1)
        share = mean * count / sum(before for before, _ in samples)
        return share if share > _LEAST_LOSS and mean > _STANDARD_ERRORS * math.sqrt(variance / count) else None
