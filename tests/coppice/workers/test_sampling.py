"""Sampled text follows the target's own distribution while drafts are being accepted."""

from collections import Counter

import pytest
import torch
from scipy.stats import chisquare
from transformers import AutoModelForCausalLM, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from coppice import Engine, SamplingParams, generate
from tests.checkpoints import PARITY
from tests.parity import PROMPTS, config

DRAWS = 1500


@torch.no_grad()
def exact_distribution(temperature, top_k, top_p):
    """Of the first three tokens together, by transformers."""
    model, texts = AutoModelForCausalLM.from_pretrained(PARITY / "target"), {(): 1.0}
    for _ in range(3):
        scores = model(torch.tensor([PROMPTS[0] + list(text) for text in texts])).logits[:, -1]
        for warper in (TemperatureLogitsWarper(temperature), TopKLogitsWarper(top_k or 16), TopPLogitsWarper(top_p)):
            scores = warper(None, scores)
        rows = zip(texts.items(), scores.double().softmax(1).tolist(), strict=True)
        texts = {(*text, token): p * q for (text, p), row in rows for token, q in enumerate(row) if q}
    return texts


def p_value(counts, distribution):
    common = [text for text, p in distribution.items() if p * DRAWS >= 5]
    seen, wanted = [counts[text] for text in common], [distribution[text] * DRAWS for text in common]
    if len(common) < len(distribution):
        seen, wanted = [*seen, DRAWS - sum(seen)], [*wanted, DRAWS - sum(wanted)]
    return chisquare(seen, wanted, sum_check=False).pvalue


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"), [pytest.param(1.0, 0, 1.0, marks=pytest.mark.slow), (1.3, 5, 0.9)]
)
def test_chi_square(temperature, top_k, top_p):
    each = [
        SamplingParams(max_tokens=3, temperature=temperature, top_k=top_k, top_p=top_p, seed=seed)
        for seed in range(DRAWS)
    ]
    done = list(generate(Engine(config(tree_nodes=8, max_num_seqs=128)), [PROMPTS[0]] * DRAWS, each, 128))
    counts, distribution = Counter(tuple(d.token_ids) for d in done), exact_distribution(temperature, top_k, top_p)
    assert sum(d.tokens_per_round == [2] for d in done) > DRAWS / 10
    assert set(counts) <= set(distribution)
    assert p_value(counts, distribution) > 1e-3
    assert p_value(counts, exact_distribution(temperature * 0.7, top_k, 1.0)) < 1e-6  # the test can tell
