"""A model's MTP head beside a DFlash drafter: at the first depths, both propose children and both score them."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from coppice_kernels.copy_paths import NO_CHILD
from coppice_kernels.layouts import MIXTURE, TREE, Choices, History

from ....devices import upload_together
from ....speculation import LISTED_CHILDREN
from ....steps.plan import Admission
from ....steps.reports import CacheSize
from .mtp import MtpSource
from .source import LEAF, Draft, Setting, in_order

_PASSES = 3
_WIDTH = 6
_PROPOSALS = 16  # of the head's own
_COMMON_TOKENS = 2**16  # it proposes from these alone, a quarter of Qwen3.6's; the drafter brings the rarer ones
_LENGTHS = (2048, 8192, 32768)  # they part the kinds of request, since drafters fall off on long texts and MTP does not
_FIRST_MIXTURE = (0.5, 0.5, 1.0)
_RATES = (0.01, 0.01, 0.04)
_LEAST_TRUST = 0.02


class MtpHelp(MtpSource):
    """A child's logit is a weighted sum of the two log-probabilities, with a MIXTURE for each length and depth.

    Mixtures are learnt on the device: each draft first takes a step on the tokens that followed the slot's last one.
    Requests share only the mixtures, which hold no tokens.
    """

    name = "the MTP head's help"
    sees_parents = False  # below the first depths

    def __init__(self, setting: Setting, candidates: int) -> None:
        """Each state of the head before it has this many children; with no head, that is 0."""
        super().__init__(setting)
        device = setting.device
        self.ranked = candidates or min(LISTED_CHILDREN, setting.spec.draft_vocab_size)
        self._proposals = min(_PROPOSALS, setting.spec.stack.vocab_size)
        setting.vocabulary.keep_outputs()
        self._passes = min(_PASSES, setting.spec.depths)
        # A pass takes about as long as one of the target's layers would with no other rank to share it.
        self.price = self._passes * setting.pair.config.tensor_parallel_size / len(setting.pair.target.stack.layers)
        self._nodes = 1 + (self._passes - 1) * self.width(0)
        self._edges = torch.tensor(_LENGTHS, dtype=torch.int32, device=device)
        self._steps = torch.arange(1, self._passes + 1, dtype=torch.int32, device=device)
        self._rates = torch.tensor(_RATES, device=device)
        self.mixture = torch.tensor(_FIRST_MIXTURE, device=device).repeat(len(_LENGTHS) + 1, self._passes, 1)
        # Each slot's last draft: its length, or 0 if there was none, the nodes that were run, and their children.
        self._lengths = setting.integers(setting.slots)
        self._trees = setting.integers(setting.slots, TREE.FIELDS, self._nodes)
        self._ids = setting.integers(setting.slots, self._nodes, self.ranked + self._proposals)
        self._taught = torch.zeros(*self._ids.shape, MIXTURE.FIELDS, device=device)

    def passes(self, nodes: int) -> int:
        return self._passes

    def width(self, nodes: int) -> int:
        return min(_WIDTH, self._proposals)

    def by_page(self) -> list[Tensor]:
        return [*self.cache.by_page(), *super().by_page()]

    def page_bytes(self) -> int:
        return self.make_cache(CacheSize(1, 1), torch.device("meta")).kv.nbytes + super().page_bytes()

    def working_bytes(self) -> int:
        """Its scratch, and a pass's logits."""
        rows = self.setting.shapes.most_trees * self.width(0)
        scratch = self.make_cache(CacheSize(0, 1), torch.device("meta")).nbytes
        return scratch + rows * _COMMON_TOKENS * torch.float32.itemsize

    def admit(self, admissions: Sequence[Admission]) -> None:
        (slots,) = upload_together(self.setting.device, np.array([admission.slot for admission in admissions]))
        self._lengths.index_fill_(0, slots.long(), 0)

    def _kinds(self, lengths: Tensor) -> Tensor:
        return torch.bucketize(lengths, self._edges, right=True)

    def _learn(self, history: History) -> None:
        """From the nodes that lay on the true path, and had the true token among their children."""
        lengths, tree, ids, taught = (
            table.index_select(0, history.slots) for table in (self._lengths, self._trees, self._ids, self._taught)
        )
        parents, depths = tree[:, TREE.PARENT_AND_DEPTH].long().unbind(1)
        following = history.at(lengths[:, None] + self._steps)
        is_true = (depths == 0) | (tree[:, TREE.TOKEN] == following.gather(1, (depths - 1).clamp(min=0)))
        for _ in range(self._passes - 2):
            is_true = is_true & is_true.gather(1, parents)
        hits = (ids == following.gather(1, depths)[..., None]) & (is_true & (lengths[:, None] > 0))[..., None]
        steps = taught.where(hits[..., None], 0).sum(2) * self._rates
        rows = self._kinds(lengths)[:, None] * self._passes + depths
        self.mixture.view(-1, MIXTURE.FIELDS).index_add_(0, rows.flatten(), steps.flatten(0, 1)).clamp_(0, 2)

    def _joined(self, stages: Sequence[Choices]) -> Choices:
        """Room for the nodes that will be run, and then each stage's states, all with room for the proposals."""
        states = self._nodes + sum(stage.scores.shape[1] for stage in stages)
        shape = len(stages[0].scores), states, self._ids.shape[2]
        joined = Choices(*(table.new_full(shape, fill) for table, fill in zip(stages[0], NO_CHILD, strict=True)))
        first = self._nodes
        for stage in stages:
            scores, ids, below = (table[..., : self.ranked] for table in stage)
            _, count, children = scores.shape
            for into, table in zip(joined, (scores, ids, (below + first).where(below >= 0, LEAF)), strict=True):
                into[:, first : first + count, :children] = table
            first += count
        return joined

    def choices(self, draft: Draft) -> Choices:
        ops = draft.ops
        history = draft.history
        vocabulary = self.setting.vocabulary
        self._learn(history)
        mixture = self.mixture[self._kinds(history.lengths)]
        # A head's states come first. The drafter's own, one for each depth, serve below tokens that neither listed.
        drafted = self._joined([draft.stages[-1], draft.stages[0]] if draft.stages[1:] else draft.stages)
        first_by_depth = drafted.scores.shape[1] - draft.stages[0].scores.shape[1]
        asked: list[tuple[Tensor, Tensor]] = []

        def score(hidden: Tensor, states: Tensor, depths: Tensor) -> Choices:
            logits = vocabulary.first_logits(ops, hidden.flatten(0, 1), _COMMON_TOKENS)
            proposed = ops.top_k(logits, self._proposals)[1].unflatten(0, hidden.shape[:2])
            states = states.clamp(min=self._nodes)  # which is the root's
            children, taught = ops.mix_children(
                hidden,
                proposed,
                states,
                depths,
                drafted,
                first_by_depth,
                mixture,
                draft.noise,
                *vocabulary.output_rows(),
            )
            asked.append((children.ids, taught))
            return in_order(children)

        grown, tree = self.grow(draft, score)
        self._lengths[history.slots] = history.lengths
        self._trees[history.slots] = tree
        self._ids[history.slots], self._taught[history.slots] = (
            torch.cat(each, dim=1) for each in zip(*asked, strict=True)
        )
        drafted.scores.add_(mixture[..., MIXTURE.TRUST].mean(1).clamp(_LEAST_TRUST, 1).log()[:, None, None])
        for into, table in zip(drafted, grown, strict=True):
            into[:, : self._nodes] = table
        return drafted
