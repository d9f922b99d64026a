"""Our own kind of head, which `coppice train` makes and a server learns."""

import torch
from torch import Tensor, nn

from ....models.drafter_spec import HeadSpec
from ....models.heads import Evidence, ParentHead, ask, find_evidence
from ....models.linear import frozen
from .pairs import PairSource
from .source import Draft, Setting

_TOKENS_AT_ONCE = 4096


class ParentSource(PairSource):
    model: ParentHead

    def __init__(self, setting: Setting, spec: HeadSpec) -> None:
        """If the drafter has no head, this one is untrained."""
        super().__init__(setting, spec)
        pair, drafter, device, dtype, vocabulary, _ = setting
        if drafter.head:
            self.model = ParentHead(pair.head_weights(device, dtype), drafter, spec)
        else:
            self.model = ParentHead.untrained(drafter, spec, device, dtype)
        self.sees_copies = spec.copies
        vocabulary.keep_outputs()
        # A round has hundreds of parents for each sequence, too many to look up over the link to host memory.
        self.table = None
        if vocabulary.is_on_host:
            self.table = frozen(torch.empty(drafter.stack.vocab_size, spec.rank, dtype=dtype, device=device))
        self.take_new_weights()

    def weights(self) -> list[nn.Module]:
        return [self.model, nn.ParameterList([] if self.table is None else [self.table])]

    def take_new_weights(self) -> None:
        """After `model`'s have changed. The table is written in place, where the graphs read it."""
        if self.table is not None:
            tokens = torch.arange(len(self.table), dtype=torch.int32, device=self.table.device)
            for rows, some in zip(self.table.split(_TOKENS_AT_ONCE), tokens.split(_TOKENS_AT_ONCE), strict=True):
                rows.copy_(self.model.about_tokens(self.setting.vocabulary, some))

    def evidence(self, draft: Draft) -> Evidence:
        if draft.evidence is None:
            draft.evidence = find_evidence(
                draft.ops,
                self.spec,
                draft.block.logits,
                draft.block.best(self.ranked),
                draft.history,
                draft.copy if self.spec.copies else None,
                draft.noise,
            )
        return draft.evidence

    def edges(self, draft: Draft) -> tuple[Tensor, Tensor]:
        evidence = self.evidence(draft)
        del draft.block.logits
        questions = ask(draft.block.hidden, evidence, draft.history.anchors)
        scores = self.model(draft.ops, self.setting.vocabulary, questions, self.table)
        return evidence.ids, scores[..., :-1]  # the last column is for all other tokens
