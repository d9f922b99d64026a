"""The default model and its bundled drafter."""

from functools import cache

import pytest
import torch

from coppice import Engine, EngineConfig, SamplingParams, generate
from coppice.pair import BUNDLED_DRAFTER
from coppice.text.prompts import read_prompts
from coppice.text.tokenizer import Tokenizer
from tests.checkpoints import DEVICE, SMOL, greedy, shared
from tests.oracle import oracle_engine

QUESTIONS = [
    "Write the numbers 1 to 40, separated by commas.",
    "Write a Python function that counts the vowels in a string.",
    "A crate holds 12 melons. How many melons are in 7 crates?",
    "Say hi.",
]
COUNT = 48


@cache
def oracle():
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32).to(DEVICE)


@cache
def cases():
    tokenizer = Tokenizer(SMOL)
    prompts = [tokenizer.encode_question(question) for question in QUESTIONS]
    return prompts, [greedy(oracle(), prompt, COUNT) for prompt in prompts]


def run(engine, concurrency):
    prompts, expected = cases()
    done = list(generate(engine, prompts, SamplingParams(max_tokens=COUNT), concurrency))
    assert [d.token_ids for d in done] == expected
    assert [d.finish_reason for d in done] == ["stop" if tokens[-1] == 2 else "length" for tokens in expected]
    rounds = [count for d in done for count in d.tokens_per_round]
    return sum(rounds) / len(rounds)


def config(**settings):
    return EngineConfig(**{"model": SMOL, "dtype": "float32", "max_num_seqs": 4, "max_model_len": 1024} | settings)


def test_float32_gives_transformers_tokens_and_the_drafter_earns_its_place():
    means = []
    for settings in ({"speculation": "off"}, {"speculation": "chain"}, {"tree_nodes": 64}):
        engine = Engine(config(**settings))
        means.append(run(engine, 4))
        if DEVICE == "cuda":
            run(engine, 1)
    off, chain, tree = means
    assert off == 1 and chain > 2.5 and tree > 1.2 * chain


def test_an_always_right_drafter_runs_past_the_end_token_in_vain():
    prompts, expected = cases()
    assert any(tokens[-1] == 2 for tokens in expected)
    texts = [prompt + tokens + [198, 1, 4093] * 5 for prompt, tokens in zip(prompts, expected, strict=True)]
    assert run(oracle_engine(config(tree_nodes=32), texts), 4) > 12


def test_the_bundled_drafter_is_small_and_has_its_card():
    assert sum(file.stat().st_size for file in BUNDLED_DRAFTER.rglob("*")) <= 20_000_000
    assert "CC BY-SA 3.0" in (BUNDLED_DRAFTER / "README.md").read_text()


@pytest.mark.gpu
def test_bfloat16_parts_from_plain_decoding_only_at_near_ties():
    tokenizer, files = Tokenizer(SMOL), sorted(shared("prompts").glob("eval_*.jsonl"))
    prompts = [prompt.token_ids for file in files for prompt in read_prompts(file, lambda: tokenizer)[:20]]

    def outputs(concurrency, **settings):
        engine = Engine(config(dtype="bfloat16", **settings))
        return [done.token_ids for done in generate(engine, prompts, SamplingParams(max_tokens=256), concurrency)]

    plain, gaps = outputs(4, speculation="off"), []
    for other in (outputs(1, tree_nodes=64), outputs(4, speculation="chain"), outputs(2)):
        for prompt, ours, theirs in zip(prompts, plain, other, strict=True):
            at = next((i for i, pair in enumerate(zip(ours, theirs, strict=False)) if pair[0] != pair[1]), None)
            if at is not None:
                with torch.no_grad():
                    logits = oracle()(torch.tensor([prompt + ours[:at]], device=DEVICE)).logits[0, -1]
                gaps.append((logits[ours[at]] - logits[theirs[at]]).abs().item())
    print(f"{len(gaps)} of {3 * len(prompts)} answers differ; the largest gap is {max(gaps, default=0):.3f}")
    assert max(gaps, default=0) <= 0.25
