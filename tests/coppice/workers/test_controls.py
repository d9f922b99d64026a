"""Penalties, bias, logprobs and per-request tree sizes, at every node as in plain decoding."""

from collections import Counter
from dataclasses import replace

import pytest
import torch

from coppice import Request, RequestError, SamplingParams, generate
from tests.checkpoints import random_prompt
from tests.engines import deltas_of, tokens_of
from tests.oracle import oracle_engine

PROMPT, COUNT = random_prompt(9) * 3, 40


@torch.no_grad()
def by_hand(model, sampling):
    """Greedy tokens, and the model's own log-probabilities for each."""
    output, logprobs = [], []
    while len(output) < COUNT and not set(output) & set(sampling.stop_token_ids):
        logits = model(torch.tensor([PROMPT + output])).logits[0, -1]
        logprobs.append(logits.log_softmax(0))
        for token, bias in sampling.logit_bias.items():
            logits[token] += bias
        for token in set(PROMPT + output):
            logits[token] *= sampling.repetition_penalty ** (-1 if logits[token] > 0 else 1)
        for token, count in Counter(output).items():
            logits[token] -= sampling.presence_penalty + count * sampling.frequency_penalty
        if len(output) < sampling.min_tokens:
            logits[list(sampling.stop_token_ids)] = -torch.inf
        output.append(logits.argmax().item())
    return output, logprobs


CONTROLS = [
    {"frequency_penalty": 0.4, "logit_bias": {5: 4.0, 6: 4.0}},
    {"presence_penalty": 1.5},
    {"repetition_penalty": 1.3},
    {"presence_penalty": -1.0, "frequency_penalty": 0.3, "repetition_penalty": 1.1},
    {"min_tokens": 20, "stop_token_ids": tuple(range(0, 96, 4))},
]


@pytest.mark.parametrize("controls", CONTROLS, ids=lambda controls: "+".join(controls))
def test_a_node_is_judged_by_its_own_path(hybrid, controls):
    sampling = SamplingParams(max_tokens=COUNT, logprobs=3, **controls)
    (wanted, logprobs), (unchanged, _) = by_hand(hybrid.oracle, sampling), by_hand(hybrid.oracle, SamplingParams())
    assert wanted != unchanged[: len(wanted)]
    for draft in (unchanged, wanted):
        engine = oracle_engine(hybrid.config(tree_nodes=40), [PROMPT + draft])
        mine, bystander = deltas_of(
            engine, Request("a", PROMPT, sampling), Request("b", PROMPT, SamplingParams(max_tokens=COUNT))
        )
        assert (tokens_of(mine), tokens_of(bystander)) == (wanted, unchanged)
    assert len(mine[1].token_ids) == 16 and bystander[0].logprobs is None
    for token, got, row in zip(wanted, (entry for delta in mine for entry in delta.logprobs), logprobs, strict=True):
        assert got.chosen == pytest.approx(row[token].item(), abs=1e-3)
        assert dict(got.top) == pytest.approx({i: row[i].item() for i in row.topk(3).indices.tolist()}, abs=1e-3)


def test_penalties_outlast_preemption_and_resumption(hybrid):
    sampling = SamplingParams(max_tokens=120, temperature=0.7, seed=3, min_p=0.05, **CONTROLS[3])
    (solo,) = generate(hybrid.engine(speculation="off"), [PROMPT], sampling)
    engine = oracle_engine(hybrid.config(num_gpu_blocks_override=4), [PROMPT + solo.token_ids])
    assert [done.token_ids for done in generate(engine, [PROMPT] * 2, sampling, 2)] == [solo.token_ids] * 2
    assert engine.counts()["preemptions"]
    resumed = Request("a", PROMPT + solo.token_ids[:30], replace(sampling, max_tokens=90), resumed_tokens=30)
    assert tokens_of(*deltas_of(engine, resumed)) == solo.token_ids[30:]


def test_min_p_of_one_is_greedy(hybrid):
    engine, hot = hybrid.engine(), SamplingParams(max_tokens=COUNT, temperature=2, seed=0)
    cut, free = generate(engine, [PROMPT] * 2, [replace(hot, min_p=1), hot], 2)
    assert cut.token_ids == by_hand(hybrid.oracle, SamplingParams())[0] != free.token_ids


def test_a_request_sets_its_tree_size_and_can_see_its_trees(hybrid):
    wanted, _ = by_hand(hybrid.oracle, SamplingParams())
    engine = oracle_engine(hybrid.config(tree_nodes=16), [PROMPT + wanted])
    requests = [
        Request(str(n), PROMPT, SamplingParams(max_tokens=COUNT, tree_nodes=n), trace=True) for n in (1, 5, None)
    ]
    for size, deltas in zip((1, 5, 16, 1), deltas_of(engine, *requests) + deltas_of(engine, requests[0]), strict=True):
        assert tokens_of(deltas) == wanted
        assert (deltas[1].nodes, len(deltas[1].token_ids), len(deltas[1].tree.parents)) == (size, size, size)
        assert [deltas[1].tree.tokens[node] for node in deltas[1].tree.path] == wanted[:size]
    with pytest.raises(RequestError, match=r"tree_nodes.*17.*16"):
        engine.add(Request("a", PROMPT, SamplingParams(tree_nodes=17)))


def test_copies_that_seldom_help_are_not_taken_for_a_wrong_drafter(hybrid, caplog):
    engine = hybrid.engine(drafter=None, speculation="copy", tree_nodes=2)
    done = list(generate(engine, [PROMPT] * 4, SamplingParams(max_tokens=60), 4))
    assert len(done[0].tokens_per_round) > 52 and "coppice doctor" not in caplog.text


def test_a_useless_drafter_is_reported_once(hybrid, caplog):
    list(generate(hybrid.engine(tree_nodes=2), [PROMPT] * 4, SamplingParams(max_tokens=60), 4))
    assert caplog.text.count("coppice doctor") == 1 and "drafter_head" not in caplog.text
    caplog.clear()
    wanted, _ = by_hand(hybrid.oracle, SamplingParams())
    list(
        generate(
            oracle_engine(hybrid.config(tree_nodes=2), [PROMPT + wanted]),
            [PROMPT] * 4,
            SamplingParams(max_tokens=COUNT),
            4,
        )
    )
    assert "coppice doctor" not in caplog.text
