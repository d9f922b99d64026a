"""The log-probabilities of a prompt's own tokens, for the requests that ask for them."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from coppice_kernels import Ops

from ..devices import download, upload_together
from ..models.vocabulary import Vocabulary
from ..steps.plan import Admission, Span
from ..steps.results import PendingResult, StepResult
from .sampler import Sampler, read_logprobs

_ROWS_AT_ONCE = 64  # the logits of a whole span would take gigabytes


class _Queued(NamedTuple):
    span: int
    read_rows: Callable[[], Tensor]
    likeliest: int  # how many tokens to report beside the prompt's own


class PromptScorer:
    def __init__(self, ops: Ops, vocabulary: Vocabulary, sampler: Sampler) -> None:
        self._ops = ops
        self._vocabulary = vocabulary
        self._sampler = sampler
        self._asking: dict[int, Admission] = {}  # by slot
        self._queued: list[_Queued] = []

    def admit(self, admission: Admission) -> None:
        self._asking.pop(admission.slot, None)
        if admission.score_prompt:
            self._asking[admission.slot] = admission

    def wants(self, spans: Sequence[Span]) -> bool:
        return any(span.slot in self._asking for span in spans)

    def queue(self, spans: Sequence[Span], hidden: Tensor) -> None:
        """Each row of `hidden` scores the token after its own. Every rank must call this."""
        for index, (span, rows) in enumerate(zip(spans, hidden.split([len(s.tokens) for s in spans]), strict=True)):
            admission = self._asking.get(span.slot)
            if admission is None:
                continue
            following = admission.tokens[span.start + 1 : span.start + 1 + len(rows)]  # the prompt's last row has none
            if following:
                scores = self._score(rows[: len(following)], following, span.slot)
                self._queued.append(_Queued(index, download(scores), admission.sampling.logprobs or 0))

    def _score(self, hidden: Tensor, following: Sequence[int], slot: int) -> Tensor:
        tokens, slots = upload_together(hidden.device, np.array(following), np.full(len(following), slot))
        blocks = []
        for first in range(0, len(hidden), _ROWS_AT_ONCE):
            block = slice(first, first + _ROWS_AT_ONCE)
            logits = self._vocabulary.logits(self._ops, hidden[block])
            blocks.append(self._sampler.logprobs(self._ops, logits, tokens[block], slots[block]))
        return torch.cat(blocks)

    def add_to(self, plain: PendingResult) -> PendingResult:
        """The spans' result, with whatever was queued during the step."""
        if not self._queued:
            return plain
        queued = self._queued
        self._queued = []

        def result() -> StepResult:
            outcomes = plain()
            for index, read_rows, likeliest in queued:
                scores = [read_logprobs(row, likeliest) for row in read_rows().tolist()]
                outcomes[index] = outcomes[index]._replace(prompt_logprobs=scores)
            return outcomes

        return result
