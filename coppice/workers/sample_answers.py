"""A few of the target's own answers with their hidden states, made before its cache is, to try a drafter on."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from coppice_kernels import ops_for
from coppice_kernels.layouts import pages_for

from ..devices import upload_together
from ..models.batches import PrefillBatch, pack_spans
from ..models.cache import Cache
from ..steps.plan import Span
from ..text.samples import sample_prompts
from .target import TargetWorker

ANSWER_TOKENS = 128


class SampleAnswer(NamedTuple):
    text: list[int]  # a prompt, then `ANSWER_TOKENS` greedy tokens
    tapped: Tensor  # on the host, for all but the last


@torch.no_grad()
def sample_answers(target: TargetWorker) -> list[SampleAnswer]:
    """Every rank must call it. Each token is a prefill of its own, which needs no graph."""
    pair, model, device = target.pair, target.model, target.device
    ops = ops_for(device)
    texts = sample_prompts(
        pair.config.tokenizer_source, pair.target.stack.vocab_size, chat_template=pair.config.own_template
    )
    each = pages_for(max(map(len, texts)) + ANSWER_TOKENS)
    host_pages = np.arange(len(texts) * each).reshape(-1, each)
    (pages,) = upload_together(device, host_pages)
    cache = Cache(model.stack.spec, host_pages.size, len(texts), 0, device, target.dtype)
    spans = [Span(slot, 0, list(text), last=True) for slot, text in enumerate(texts)]
    states: list[list[Tensor]] = [[] for _ in texts]
    for _ in range(ANSWER_TOKENS):
        lengths = [len(span.tokens) for span in spans]
        rows = pack_spans(spans, host_pages, cache)
        batch = PrefillBatch(ops, cache, model.stack.rope, pages, rows, max(lengths))
        hidden, tapped = model(batch, rows.tokens, pair.taps)
        tokens = target.ranks.gather(model.vocabulary.logits(ops, hidden[batch.last_rows])).argmax(1).tolist()
        for text, own, token, new in zip(texts, states, tokens, tapped.cpu().split(lengths), strict=True):
            text.append(token)
            own.append(new)
        spans = [Span(span.slot, span.end, [token], last=True) for span, token in zip(spans, tokens, strict=True)]
    return [SampleAnswer(text, torch.cat(own)) for text, own in zip(texts, states, strict=True)]
