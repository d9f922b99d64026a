"""SmolLM3-3B's released weights. They take 6 GB, on disk and in memory."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from coppice import Engine, EngineConfig, SamplingParams, generate

MODEL = "HuggingFaceTB/SmolLM3-3B"
TEXTS = [
    "def fib(n):\n    if n < 2:\n        return n\n    return fib(n - 1) + fib(n - 2)\n\ndef lucas(n):\n    if",
    "Monday, Tuesday, Wednesday,",
]


@pytest.mark.slow
def test_it_gives_transformers_greedy_tokens_with_copies_alone():
    """In bfloat16, for the sake of memory. No token of these answers is nearly tied with another."""
    prompts = AutoTokenizer.from_pretrained(MODEL)(TEXTS).input_ids
    config = EngineConfig(model=MODEL, dtype="bfloat16", max_model_len=64, max_num_seqs=1, tree_nodes=4)
    ours = list(generate(Engine(config), prompts, SamplingParams(max_tokens=8)))
    assert max(ours[0].tokens_per_round) > 1
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)
    for prompt, done in zip(prompts, ours, strict=True):
        with torch.no_grad():
            logits = model(torch.tensor([prompt + done.token_ids])).logits[0, len(prompt) - 1 : -1]
        assert logits.argmax(1).tolist() == done.token_ids
