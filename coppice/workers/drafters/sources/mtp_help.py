"""A model's MTP head beside a DFlash drafter: it scores the drafter's candidates again at the first depths."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from coppice_kernels.layouts import TREE, Choices, History

from ....devices import upload_together
from ....steps.plan import Admission
from ....steps.reports import CacheSize
from .mtp import MtpSource
from .source import LEAF, Draft, Setting

_PASSES = 3
_WIDTH = 4
_CANDIDATES = 32
_LENGTHS = (2048, 8192, 32768)  # they part the kinds of request, since drafters fall off on long texts and MTP does not
_RATE = 0.01
_LEAST_SCORE = -20.0
_LARGEST_GRADIENT = 4.0


class MtpHelp(MtpSource):
    """A candidate's logit is a weighted sum of the two log-probabilities, with weights for each length and depth.

    They are learnt on the device: each draft first takes a step of gradient descent on the tokens that followed the
    slot's last one. Requests share only the weights, which hold no tokens.
    """

    name = "the MTP head's help"
    sees_parents = False  # below the first depths

    def __init__(self, setting: Setting, candidates: int) -> None:
        """Each state of the head before it has this many children; with no head, that is 0."""
        super().__init__(setting)
        device = setting.device
        candidates = self.ranked = candidates or min(_CANDIDATES, setting.spec.draft_vocab_size)
        setting.vocabulary.keep_outputs()
        self._passes = min(_PASSES, setting.spec.depths)
        self._nodes = 1 + (self._passes - 1) * self.width(0)
        self._edges = torch.tensor(_LENGTHS, dtype=torch.int32, device=device)
        self._steps = torch.arange(1, self._passes + 1, dtype=torch.int32, device=device)
        self.mixture = torch.full(((len(_LENGTHS) + 1) * self._passes, 2), 0.5, device=device)
        # Each slot's last draft: its length, or 0 if there was none, and the nodes that were run.
        self._lengths = setting.integers(setting.slots)
        self._trees = setting.integers(setting.slots, TREE.FIELDS, self._nodes)
        self._ids = setting.integers(setting.slots, self._nodes, candidates)
        self._opinions = torch.zeros(setting.slots, self._nodes, candidates, 2, device=device)

    def passes(self, nodes: int) -> int:
        return self._passes

    def width(self, nodes: int) -> int:
        return min(_WIDTH, self.ranked)

    def by_page(self) -> list[Tensor]:
        return [*self.cache.by_page(), *super().by_page()]

    def page_bytes(self) -> int:
        return self.make_cache(CacheSize(1, 1), torch.device("meta")).kv.nbytes + super().page_bytes()

    def working_bytes(self) -> int:
        """Its scratch, and a pass's candidates as rows of the head in three types."""
        rows = self.setting.shapes.most_trees * self.width(0) * self.ranked
        scratch = self.make_cache(CacheSize(0, 1), torch.device("meta")).nbytes
        return scratch + rows * self.setting.spec.stack.hidden_size * (1 + 4 + self.setting.dtype.itemsize)

    def admit(self, admissions: Sequence[Admission]) -> None:
        (slots,) = upload_together(self.setting.device, np.array([admission.slot for admission in admissions]))
        self._lengths.index_fill_(0, slots.long(), 0)

    def _kinds(self, lengths: Tensor, depths: Tensor) -> Tensor:
        """The row of `mixture` for each node."""
        return (lengths[:, None] >= self._edges).sum(1, keepdim=True) * self._passes + depths

    def _mixed(self, opinions: Tensor, kinds: Tensor) -> Tensor:
        return (opinions * self.mixture[kinds][:, :, None]).sum(3).log_softmax(2)

    def _learn(self, history: History) -> None:
        """From the nodes that lay on the true path, and had the true token among their children."""
        lengths, tree, ids, opinions = (
            table.index_select(0, history.slots) for table in (self._lengths, self._trees, self._ids, self._opinions)
        )
        parents, depths = tree[:, TREE.PARENT_AND_DEPTH].long().unbind(1)
        following = history.at(lengths[:, None] + self._steps)
        is_true = (depths == 0) | (tree[:, TREE.TOKEN] == following.gather(1, (depths - 1).clamp(min=0)))
        for _ in range(self._passes - 2):
            is_true = is_true & is_true.gather(1, parents)
        hits = ids == following.gather(1, depths)[..., None]
        counts = is_true & hits.any(2) & (lengths[:, None] > 0)
        kinds = self._kinds(lengths, depths)
        gradients = ((self._mixed(opinions, kinds).exp() - hits.float())[..., None] * opinions).sum(2)
        steps = gradients.clamp(-_LARGEST_GRADIENT, _LARGEST_GRADIENT) * counts[..., None]
        self.mixture.index_add_(0, kinds.flatten(), steps.flatten(0, 1), alpha=-_RATE).clamp_(0, 2)

    def choices(self, draft: Draft) -> Choices:
        history = draft.history
        self._learn(history)
        earlier = draft.stages[-1]
        earlier = earlier._replace(below=torch.where(earlier.below < 0, LEAF, earlier.below + self._nodes))
        asked: list[tuple[Tensor, Tensor]] = []

        def score(hidden: Tensor, states: Tensor, depths: Tensor) -> Choices:
            rows = (states - self._nodes).clamp(min=0).long()[..., None]
            theirs, ids, below = (table.take_along_dim(rows, 1) for table in earlier)
            own = (self.setting.vocabulary.outputs(ids) @ hidden[..., None])[..., 0].float()
            opinions = torch.stack([theirs, own], dim=3).log_softmax(2).nan_to_num(_LEAST_SCORE).clamp(min=_LEAST_SCORE)
            asked.append((ids, opinions))
            # Together they keep the chance that the drafter gave them.
            mixed = self._mixed(opinions, self._kinds(history.lengths, depths)) + theirs.logsumexp(2, keepdim=True)
            scores, order = mixed.sort(descending=True)
            return Choices(scores, ids.gather(2, order), below.gather(2, order))

        choices, tree = self.grow(draft, score)
        self._lengths[history.slots] = history.lengths
        self._trees[history.slots] = tree
        self._ids[history.slots], self._opinions[history.slots] = (
            torch.cat(each, dim=1) for each in zip(*asked, strict=True)
        )
        return Choices(*(torch.cat(both, dim=1) for both in zip(choices, earlier, strict=True)))
