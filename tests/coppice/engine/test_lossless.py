"""Speculation changes no token. On a GPU these run through Triton and CUDA graphs."""

from dataclasses import replace
from functools import cache

import pytest
import torch

from coppice import Request, SamplingParams, generate
from tests.checkpoints import greedy, random_prompt, save_drafter
from tests.oracle import accepted_logits, oracle_engine

PROMPTS = [random_prompt(length) for length in (1, 2, 63, 64, 131)]
COUNT = 70
GREEDY = SamplingParams(max_tokens=COUNT)
SHORT = SamplingParams(max_tokens=24)  # for the random drafter, which takes a round for each token


@cache
def answer(oracle, number, count):
    return greedy(oracle, PROMPTS[number], count)


def expected(oracle, count=COUNT):
    return [answer(oracle, number, count) for number in range(len(PROMPTS))]


def texts(oracle):
    return [prompt + output for prompt, output in zip(PROMPTS, expected(oracle), strict=True)]


def opening(oracle):
    return expected(oracle, SHORT.max_tokens)


def outputs(engine, sampling=SHORT, concurrency=1):
    return [done.token_ids for done in generate(engine, PROMPTS, sampling, concurrency)]


@pytest.mark.parametrize("family", ["hybrid", "qwen3", "llama", "smollm3", "moe-hybrid", "next-hybrid", "moe", "kimi"])
@pytest.mark.parametrize(
    "settings", [{"speculation": "off"}, {"speculation": "chain"}, {"tree_nodes": 64}], ids=["off", "chain", "tree"]
)
def test_random_drafter_gives_transformers_tokens(tiny, family, settings):
    model = tiny(family)
    engine = model.engine(**settings)
    if family in ("hybrid", "llama"):
        assert outputs(engine) == opening(model.oracle)
    assert outputs(engine, concurrency=5) == opening(model.oracle)


@pytest.mark.parametrize("nodes", [1, 2, 7, "auto"])
def test_every_tree_size(hybrid, nodes):
    assert outputs(hybrid.engine(tree_nodes=nodes), concurrency=3) == opening(hybrid.oracle)


@pytest.mark.parametrize("family", ["hybrid", "llama"])
@pytest.mark.parametrize("concurrency", [1, 5])
@pytest.mark.parametrize(
    "settings", [{"speculation": "chain"}, {"tree_nodes": 64}, {"tree_nodes": 100}], ids=["chain", "64", "100"]
)
def test_always_right_drafter_has_whole_blocks_accepted(tiny, family, settings, concurrency):
    model = tiny(family)
    done = list(generate(oracle_engine(model.config(**settings), texts(model.oracle)), PROMPTS, GREEDY, concurrency))
    assert [d.token_ids for d in done] == expected(model.oracle)
    assert [d.tokens_per_round for d in done] == [[16, 16, 16, 16, 5]] * len(PROMPTS)


def test_paths_deeper_than_fifteen(hybrid, tmp_path):
    config = hybrid.config(drafter=str(save_drafter(tmp_path, block_size=32)), tree_nodes=64)
    done = list(generate(oracle_engine(config, texts(hybrid.oracle)), PROMPTS, GREEDY, 2))
    assert [d.token_ids for d in done] == expected(hybrid.oracle)
    assert done[0].tokens_per_round == [32, 32, 5]


@pytest.mark.parametrize("family", ["hybrid", "smollm3", "moe-hybrid", "next-hybrid", "moe", "kimi"])
def test_logits_on_accepted_paths_match_transformers(tiny, family):
    model = tiny(family)
    prompt, truth = PROMPTS[-1], answer(model.oracle, len(PROMPTS) - 1, COUNT)
    output, logits, rounds = accepted_logits(model.config(tree_nodes=64, max_num_seqs=1), prompt, truth, COUNT)
    assert (output, rounds) == (truth, [16, 16, 16, 16, 5])
    with torch.no_grad():
        wanted = model.oracle(torch.tensor([prompt + truth])).logits[0, len(prompt) : -1]
    torch.testing.assert_close(logits, wanted, atol=1e-3, rtol=0)


@pytest.mark.parametrize("chunk", [1, 3, 50])
def test_chunked_prefill(hybrid, chunk):
    assert outputs(hybrid.engine(max_num_batched_tokens=chunk), concurrency=4) == opening(hybrid.oracle)


@pytest.mark.parametrize("family", ["hybrid", "llama", "moe-hybrid"])
def test_trees_that_share_steps_with_prompts_accept_whole_blocks(tiny, family):
    model = tiny(family)
    engine = oracle_engine(model.config(tree_nodes=24, max_num_batched_tokens=30), texts(model.oracle))
    done = list(generate(engine, PROMPTS, GREEDY, 5))
    assert [d.token_ids for d in done] == expected(model.oracle)
    assert [d.tokens_per_round for d in done] == [[16, 16, 16, 16, 5]] * len(PROMPTS)
    assert engine.counts()["mixed_steps"] >= 8


def test_preemption(hybrid):
    engine = oracle_engine(hybrid.config(num_gpu_blocks_override=4), texts(hybrid.oracle))
    assert outputs(engine, GREEDY, 5) == expected(hybrid.oracle)
    assert engine.counts()["preemptions"] > 0
    assert engine.counts()["free_pages"] == 4


def test_a_seed_gives_one_text_at_every_tree_size(hybrid):
    sampling = replace(SHORT, temperature=0.8, top_k=20, top_p=0.95, seed=7)
    plain = outputs(hybrid.engine(speculation="off"), sampling)
    assert plain != opening(hybrid.oracle)
    for settings in ({"speculation": "chain"}, {"tree_nodes": 7}, {"tree_nodes": 64}, {"num_gpu_blocks_override": 4}):
        assert outputs(hybrid.engine(**settings), sampling, concurrency=5) == plain
    engine = oracle_engine(hybrid.config(), [prompt + output for prompt, output in zip(PROMPTS, plain, strict=True)])
    done = list(generate(engine, PROMPTS, sampling, 2))
    assert [d.token_ids for d in done] == plain
    assert done[0].tokens_per_round[0] == 16


def test_a_run_ends_at_its_first_stop_token(hybrid):
    engine, prompt, output = (
        oracle_engine(hybrid.config(), texts(hybrid.oracle)),
        PROMPTS[2],
        expected(hybrid.oracle)[2],
    )
    for stop in output[:20]:
        (done,) = generate(engine, [prompt], SamplingParams(max_tokens=COUNT, stop_token_ids=(stop,)))
        assert (done.token_ids, done.finish_reason) == (output[: output.index(stop) + 1], "stop")


def test_a_run_ends_at_max_tokens_or_the_context_limit(hybrid):
    engine = oracle_engine(hybrid.config(max_model_len=90), texts(hybrid.oracle))
    for count in [*range(1, 21), None]:
        (done,) = generate(engine, [PROMPTS[2]], SamplingParams(max_tokens=count))
        assert (done.token_ids, done.finish_reason) == (expected(hybrid.oracle)[2][: count or 27], "length")


def test_aborting_a_request_leaves_the_others_alone(hybrid):
    engine, got = hybrid.engine(max_num_seqs=3, max_num_batched_tokens=40), {str(i): [] for i in range(5)}
    free = engine.counts()["free_pages"]
    for i, prompt in enumerate(PROMPTS):
        engine.add(Request(str(i), prompt, GREEDY))
    for step in range(10_000):
        if step in (0, 9):
            engine.abort("3" if step == 0 else "1")
        for delta in engine.step():
            got[delta.request_id] += delta.token_ids
        if not engine.busy:
            break
    assert [got[i] for i in "024"] == expected(hybrid.oracle)[::2]
    assert got["3"] == [] and 0 < len(got["1"]) < COUNT
    assert engine.counts()["free_pages"] == free
