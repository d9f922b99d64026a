"""How much `--kv-cache-dtype int8` changes a model's output, as docs/models.md reports it.

    python -m scripts.bench.int8_cache eval_*.jsonl

The model answers the first prompts of each file greedily, in float32 with the exact cache. Each variant then reads
those same answers, and its next-token distribution is compared with the exact one at every token of them. bfloat16
with its own unquantised cache is there as a yardstick. The last rows join the conversations into one long context.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from coppice import Engine, EngineConfig, SamplingParams, generate
from coppice.config import DEFAULT_MODEL
from coppice.devices import upload_together
from coppice.models.batches import PrefillBatch, pack_spans
from coppice.pair import resolve
from coppice.steps.plan import Span
from coppice.steps.reports import CacheSize
from coppice.workers.group import Workers
from coppice_kernels.layouts import pages_for
from scripts.bench.harness import Parser, prompts_of, report

VARIANTS: dict[str, dict[str, Any]] = {"int8 cache": {"kv_cache_dtype": "int8"}, "bfloat16": {"dtype": "bfloat16"}}
ANSWER_TOKENS = 128
JOINED_TOKENS = 4096
CHUNK = 512


class Text(NamedTuple):
    tokens: list[int]
    scored: list[int]  # the positions that predict a token of an answer


class Reader:
    """The engine's own prefill, which attends through the cache as decoding does."""

    def __init__(self, config: EngineConfig) -> None:
        self._target = Workers.load(resolve(config)).target

    @torch.no_grad()
    def log_probabilities(self, text: Text) -> Tensor:
        target = self._target
        model = target.model
        host_pages = np.arange(pages_for(len(text.tokens)))[None]
        cache = target.make_cache(CacheSize(host_pages.size, len(text.tokens)), target.device)
        (pages,) = upload_together(target.device, host_pages)
        hidden = []
        for start in range(0, len(text.tokens), CHUNK):
            rows = pack_spans([Span(0, start, text.tokens[start : start + CHUNK], last=False)], host_pages, cache)
            batch = PrefillBatch(target.ops, cache, model.stack.rope, pages, rows, CHUNK)
            hidden.append(model(batch, rows.tokens, ())[0])
        return model.vocabulary.logits(target.ops, torch.cat(hidden)[text.scored]).log_softmax(1)


def answered(config: EngineConfig, prompts: list[list[int]]) -> list[Text]:
    answers = generate(Engine(config), prompts, SamplingParams(max_tokens=ANSWER_TOKENS), config.max_num_seqs)
    return [
        Text(prompt + answer.token_ids, [len(prompt) - 1 + i for i in range(len(answer.token_ids))])
        for prompt, answer in zip(prompts, answers, strict=True)
    ]


def joined(texts: Sequence[Text]) -> Text:
    """Only the second half is scored, so that every scored token has a long context."""
    tokens: list[int] = []
    scored = []
    for text in texts:
        scored += [len(tokens) + position for position in text.scored]
        tokens += text.tokens
    tokens = tokens[:JOINED_TOKENS]
    return Text(tokens, [position for position in scored if len(tokens) // 2 <= position < len(tokens)])


def compare(name: str, texts: Sequence[Text], exact: Reader, variants: dict[str, Reader]) -> None:
    agreements: dict[str, list[Tensor]] = {variant: [] for variant in variants}
    divergences: dict[str, list[Tensor]] = {variant: [] for variant in variants}
    for text in texts:
        wanted = exact.log_probabilities(text)
        for variant, reader in variants.items():
            got = reader.log_probabilities(text)
            agreements[variant].append(got.argmax(1) == wanted.argmax(1))
            divergences[variant].append((wanted.exp() * (wanted - got)).sum(1))
    for variant in variants:
        divergence = torch.cat(divergences[variant])
        figures = {
            "tokens": len(divergence),
            "same_top_token": round(torch.cat(agreements[variant]).float().mean().item(), 4),
            "mean_kl": round(divergence.mean().item(), 6),
            "largest_kl": round(divergence.max().item(), 4),
        }
        report(texts=name, variant=variant, **figures)


def main() -> None:
    parser = Parser(__doc__)
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--prompts", type=int, default=16, help="from each file (default 16)")
    flags = parser.parse_args()
    config = EngineConfig(model=flags.model, dtype="float32", speculation="off", max_model_len=JOINED_TOKENS)
    sets = [prompts_of(file, config)[: flags.prompts] for file in flags.files]
    texts = answered(config, [prompt for one_of_each in zip(*sets, strict=False) for prompt in one_of_each])
    exact = Reader(config)
    variants = {name: Reader(replace(config, **settings)) for name, settings in VARIANTS.items()}
    compare("each alone", texts, exact, variants)
    compare("joined", [joined(texts)], exact, variants)


if __name__ == "__main__":
    main()
