"""A hit restores target keys, recurrent state and drafter context together."""

import pytest
import torch

from coppice import Engine, Request, SamplingParams
from coppice.engine.executor import LocalExecutor
from coppice.pair import resolve
from coppice.workers.group import Workers
from tests.checkpoints import greedy, random_prompt
from tests.drafts import draft_logits
from tests.engines import deltas_of, tokens_of
from tests.oracle import oracle_engine

SHORT = SamplingParams(max_tokens=20)


def ask(engine, prompt, sampling=SHORT, **options):
    (deltas,) = deltas_of(engine, Request("a", prompt, sampling, **options))
    return tokens_of(deltas), deltas[0].cached_tokens


@pytest.mark.parametrize("family", ["hybrid", "llama"])
@pytest.mark.parametrize("length", [120, 127, 128, 129])
def test_later_turns_equal_a_cold_server_after_a_stop_in_mid_run(tiny, family, length):
    model, first = tiny(family), random_prompt(length)
    truth = greedy(model.oracle, first, 20)
    engine = oracle_engine(model.config(max_num_batched_tokens=50), [first + truth])
    reply, cached = ask(engine, first, SamplingParams(stop_token_ids=(truth[9],)))
    assert cached == 0 and len(reply) <= 10
    following, branching = first + reply + random_prompt(30), first[:70] + random_prompt(40)
    answered = length + len(reply) - 1
    has_end_snapshot = family == "hybrid" and answered // 64 > (length - 1) // 64
    reused = answered if has_end_snapshot else answered // 64 * 64
    assert ask(engine, following) == (greedy(model.oracle, following, 20), reused)
    assert ask(engine, branching)[0] == greedy(model.oracle, branching, 20)
    assert ask(engine, first) == (truth, (length - 1) // 64 * 64)


def test_warm_drafts_equal_cold_ones(hybrid):
    def drafts(*prompts):
        workers = Workers.load(resolve(hybrid.config(max_num_seqs=1)))
        engine = Engine(workers.target.pair.config, _executor=LocalExecutor(workers))
        *_, deltas = (deltas_of(engine, Request("a", prompt, SHORT, trace=True))[0] for prompt in prompts)
        logits = draft_logits(workers.drafter)
        return deltas[0].cached_tokens, [(delta.token_ids, delta.tree and delta.tree.path) for delta in deltas], logits

    prompt = random_prompt(200)
    warm, cold = drafts(prompt[:150], random_prompt(300), prompt), drafts(prompt)
    assert (warm[0], cold[0], warm[1]) == (128, 0, cold[1])
    torch.testing.assert_close(warm[2], cold[2], atol=2e-4, rtol=0)


@pytest.mark.parametrize(("length", "spans"), [(129, [129]), (256, [256]), (257, [128, 129]), (310, [128, 182])])
def test_a_snapshot_near_the_end_of_a_prompt_costs_no_step(hybrid, length, spans):
    executor = LocalExecutor(Workers.load(resolve(hybrid.config(max_num_batched_tokens=300))))
    engine, prompt = Engine(executor.pair.config, _executor=executor), random_prompt(length)
    submit, seen = executor.submit, []
    executor.submit = lambda plan: seen.extend(len(span.tokens) for span in plan.spans) or submit(plan)
    assert ask(engine, prompt, stable_tokens=128) == (greedy(hybrid.oracle, prompt, 20), 0)
    assert seen == spans
    following = prompt[:128] + random_prompt(9, seed=1)
    assert ask(engine, following) == (greedy(hybrid.oracle, following, 20), 128)


def test_a_hybrid_resumes_before_what_the_template_rewrites(hybrid):
    engine, history = hybrid.engine(), random_prompt(380)
    for turn in range(3):
        prompt = history + random_prompt(8, seed=turn)  # a header that opens a think block, which history drops
        reply, cached = ask(engine, prompt, stable_tokens=len(history))
        assert (reply, cached) == (greedy(hybrid.oracle, prompt, 20), (len(history) - 64) // 64 * 64 if turn else 0)
        ask(engine, random_prompt(100, seed=turn))
        history += random_prompt(64, seed=turn + 9)


def test_a_shared_system_prompt_gets_a_snapshot_of_its_own(hybrid):
    engine, prompts = hybrid.engine(), [random_prompt(200) + random_prompt(100, seed) for seed in range(3)]
    assert [ask(engine, prompt) for prompt in prompts] == [
        (greedy(hybrid.oracle, prompt, 20), cached) for prompt, cached in zip(prompts, (0, 0, 192), strict=True)
    ]


def test_choices_sent_together_share_their_prompt(hybrid):
    prompt = random_prompt(300)
    answers = deltas_of(hybrid.engine(), *(Request(str(i), prompt, SHORT) for i in range(3)))
    assert [deltas[0].cached_tokens for deltas in answers] == [0, 256, 256]
    assert [tokens_of(deltas) for deltas in answers] == [greedy(hybrid.oracle, prompt, 20)] * 3


@pytest.mark.parametrize(
    "settings", [{"enable_prefix_caching": False}, {"prefix_snapshots": 1}, {"num_gpu_blocks_override": 4}]
)
def test_what_is_not_kept_is_computed_again(hybrid, settings):
    engine, prompt = hybrid.engine(host_cache_gb=0, **settings), random_prompt(200)
    cold = ask(engine, prompt)
    ask(engine, random_prompt(210))
    assert ask(engine, prompt) == cold == (greedy(hybrid.oracle, prompt, 20), 0)


def test_a_salt_keeps_caches_apart(hybrid):
    engine = hybrid.engine()
    assert [ask(engine, random_prompt(70), cache_salt=salt)[1] for salt in "aba"] == [0, 0, 64]
