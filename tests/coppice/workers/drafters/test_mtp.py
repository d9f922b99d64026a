"""Trees from a model's own MTP head, against that head as transformers' modules."""

import math
from dataclasses import replace
from functools import cache

import pytest
import torch

from coppice import Engine, SamplingParams, generate
from coppice.engine.executor import LocalExecutor
from coppice.pair import Pair, check_weights, resolve
from coppice.steps.plan import Admission, StepPlan
from coppice.weights.sources import RandomWeights
from coppice.workers.drafters.sources import mtp_help
from coppice.workers.group import Workers
from tests.checkpoints import ROOT, greedy, random_prompt, save_drafter
from tests.conversations import ask
from tests.drafts import (
    KNOWN_PROMPTS,
    begun,
    best_first,
    noise_after,
    paths_of,
    sample_from_now,
    trained,
    with_mtp_head,
    with_noise,
)
from tests.oracle import OracleWorkers


@pytest.fixture(scope="module", params=["hybrid", "moe-hybrid"])
def with_mtp(request, tiny, tmp_path_factory):
    """The model with an MTP head whose layer copies the target's second, and that head's scores after a path."""
    model = tiny(request.param)
    model, own = with_mtp_head(model, tmp_path_factory.mktemp("mtp") / "m")
    body = model.oracle.model

    def norm(x, name):
        return torch.nn.functional.rms_norm(x, (64,), 1 + own[name], 1e-6)

    @cache
    @torch.no_grad()
    def states(text, path):
        """The target's for the text, then the head's for the anchor and each token of the path."""
        earlier = states(text, path[:-1]) if path else body(torch.tensor([text[:-1]])).last_hidden_state
        embedded, count = body.embed_tokens(torch.tensor([text[1:] + path])), earlier.shape[1]
        x = torch.cat([norm(embedded, "pre_fc_norm_embedding"), norm(earlier, "pre_fc_norm_hidden")], 2) @ own["fc"].T
        turns = body.rotary_emb(x, torch.arange(count).expand(3, 1, -1))
        out = body.layers[1](x, position_embeddings=turns, attention_mask=torch.ones(1, 1, count, count).tril().bool())
        return torch.cat([earlier, norm(out, "norm")[:, -1:]], 1)

    def scores(text, path):
        return model.oracle.lm_head(states(tuple(text), path)[0, -1]).log_softmax(0).detach()

    return model, scores


def drafter_after(model, prompts, count, **settings):
    """Its last text is in slot 0. That was drafted rightly, so paths were long."""
    config = model.config(**{"speculation": "mtp", "max_num_seqs": 1, "max_num_batched_tokens": 40} | settings)
    truth = greedy(model.oracle, prompts[-1], count)
    check_weights(resolve(config))
    workers = OracleWorkers.load(resolve(config)).know([prompts[-1] + truth])
    engine = Engine(config, _executor=LocalExecutor(workers))
    *_, done = generate(engine, prompts, SamplingParams(max_tokens=count))
    assert done.token_ids == truth and done.tokens_per_round[:2] == [8, 8]
    return workers.drafter, prompts[-1] + truth


@pytest.mark.parametrize(("cached", "temperature"), [(False, 0), (True, 0.8)])
def test_every_node_that_is_run_scores_as_the_definition_says(with_mtp, cached, temperature):
    (model, scores), prompt = with_mtp, random_prompt(150)
    drafter, text = drafter_after(model, [prompt[:128] + random_prompt(9)] * cached + [prompt], 20, tree_nodes=16)
    sample_from_now(drafter, temperature)
    choices = [table[0].cpu() for table in begun(drafter, nodes=16).stages[0]]
    paths = {0: ()}
    for state, (own, ids, below) in enumerate(zip(*choices, strict=True)):
        best, tokens = scores(text, paths[state]).topk(16)
        wanted = with_noise(best, tokens, [*text, *paths[state]], temperature).sort(descending=True)
        assert ids.tolist() == tokens[wanted.indices].tolist()
        torch.testing.assert_close(own, wanted.values, atol=5e-3, rtol=0)
        paths |= {next: (*paths[state], token) for token, next in zip(ids.tolist(), below.tolist(), strict=True)}
    assert len(choices[0]) == 13 and max(len(paths[state]) for state in range(13)) >= 4


@pytest.mark.parametrize("nodes", [8, 32])
def test_a_tree_is_nearly_best_first(with_mtp, nodes):
    model, scores = with_mtp
    drafter, text = drafter_after(model, [random_prompt(30)], 20, tree_nodes=nodes)
    paths = paths_of(drafter.step(StepPlan.of_trees([0], nodes))[0])
    tokens = 1 + sum(math.exp(sum(scores(text, path[:i])[token] for i, token in enumerate(path))) for path in paths)
    strict = best_first(lambda path: dict(enumerate(scores(text, path).tolist())), nodes, 7)
    assert len(set(paths)) == nodes - 1 and tokens > 0.98 * sum(map(math.exp, strict.values()))


@pytest.mark.parametrize("answer", [9, 10, 30])
def test_it_drafts_the_same_from_a_restored_prefix(with_mtp, answer):
    engine = with_mtp[0].engine(speculation="mtp", tree_nodes=4, num_gpu_blocks_override=5, prefix_snapshots=2)
    first = ask(engine, random_prompt(120), answer)
    ask(engine, random_prompt(300, seed=1))
    prompt = first.prompt + first.answer + random_prompt(5)
    turn = ask(engine, prompt)
    assert turn.reuse.from_host == turn.cached > 0 and turn.rounds == ask(engine, prompt, cache_salt="cold").rounds


@pytest.mark.parametrize("settings", [{"copy_drafts": True}, {"exact": True}])
def test_sequences_drafted_together_keep_their_text_and_their_rounds(with_mtp, settings):
    model = with_mtp[0]
    prompts, sampling = [random_prompt(9), random_prompt(40)], SamplingParams(max_tokens=10)
    engine = model.engine(speculation="mtp", enable_prefix_caching=False, **settings)
    alone, together = (list(generate(engine, prompts, sampling, streams)) for streams in (1, 2))
    assert [one.token_ids for one in together] == [greedy(model.oracle, prompt, 10) for prompt in prompts]
    assert "copy_drafts" in settings or [one.tokens_per_round for one in alone] == [
        one.tokens_per_round for one in together
    ]


def with_help(model, **settings):
    config = model.config(**{"speculation": "both", "max_num_seqs": 2, "tree_nodes": 16} | settings)
    workers = Workers.load(resolve(config))
    return Engine(config, _executor=LocalExecutor(workers)), workers.drafter


@pytest.mark.parametrize("temperature", [0, 0.8])
def test_beside_a_drafter_it_adds_common_tokens_and_scores_all_by_their_weights(with_mtp, monkeypatch, temperature):
    monkeypatch.setattr(mtp_help, "_COMMON_TOKENS", 64)
    model, scores = with_mtp
    engine, drafter = with_help(model, max_num_seqs=1)
    turn = ask(engine, prompt := random_prompt(70), 9)
    assert turn.answer == greedy(model.oracle, prompt, 9)
    sample_from_now(drafter, temperature)
    helper, draft = drafter.sources[1], begun(drafter, nodes=16)
    helper.admit([Admission(0, SamplingParams(), 0, frozenset(), 1)])
    helper.mixture[0] = torch.tensor([[0.0, 1.0, 0.4], [0.3, 0.6, 0.5], [0.9, 0.2, 0.6]])
    theirs, run = draft.stages[0], helper._nodes
    assert helper.price == 3 / model.oracle.config.num_hidden_layers
    mixed = [table[0].cpu() for table in helper.choices(draft)]
    torch.testing.assert_close(mixed[0][run:, :32], theirs.scores[0].cpu() + math.log(0.5))
    paths = {0: ()}
    for state, (own, ids, below) in enumerate(zip(*(table[:run] for table in mixed), strict=True)):
        path = paths[state]
        heads = scores(prompt + turn.answer, path)
        listed = dict(zip(theirs.ids[0, len(path)].tolist(), theirs.scores[0, len(path)].tolist(), strict=True))
        drafters = dict.fromkeys(heads[:64].topk(16).indices.tolist(), min(listed.values()) - 1) | listed
        noise = noise_after([*prompt, *turn.answer, *path], [*drafters], temperature)
        opinions = torch.stack([torch.tensor([*drafters.values()]), heads[[*drafters]] + noise])
        opinions = (opinions - opinions.amax(1, keepdim=True)).clamp(min=-20)
        wanted = (helper.mixture[0, len(path), :2].cpu() @ opinions).log_softmax(0).sort(descending=True)
        torch.testing.assert_close(own[own.isfinite()], wanted.values, atol=5e-3, rtol=0)
        assert len(drafters) > 32 and ids[:4].tolist() == [[*drafters][i] for i in wanted.indices[:4]]
        assert all(next < run or next == run + len(path) + 1 for next in below.tolist())
        paths |= {next: (*path, token) for token, next in zip(ids.tolist(), below.tolist(), strict=True)}


def test_it_helps_the_same_after_a_prefix_hit(with_mtp, monkeypatch):
    monkeypatch.setattr(mtp_help, "_RATES", (0.0, 0.0, 0.0))
    engine, _ = with_help(with_mtp[0], num_gpu_blocks_override=5, prefix_snapshots=2)
    first = ask(engine, random_prompt(120), 10)
    ask(engine, random_prompt(300, seed=1), 1)
    prompt = first.prompt + first.answer + random_prompt(5)
    turn = ask(engine, prompt)
    assert turn.reuse.from_host == turn.cached > 0 and turn.rounds == ask(engine, prompt, cache_salt="cold").rounds


def test_a_head_that_knows_nothing_loses_its_say_to_the_drafter(monkeypatch):
    monkeypatch.setattr(mtp_help, "_RATES", (0.03, 0.03, 0.04))
    config = trained(speculation="both")
    pair = resolve(replace(config, speculation="tree"))
    pair = WithRandomMtp(config, pair.target, pair.drafter)
    workers = Workers.load(pair)
    workers.drafter.sources[-1].model.stack.norm.weight.mul_(3)
    engine = Engine(config, _executor=LocalExecutor(workers))
    list(generate(engine, KNOWN_PROMPTS * 4, SamplingParams(max_tokens=24), 4))
    (drafters, heads, _), (unused, _, _) = workers.drafter.sources[-1].mixture[:2, 0].tolist()
    assert drafters > 0.65 and heads < 0.15 and unused == 0.5


def test_a_drafter_that_is_sure_and_wrong_loses_its_say_and_its_trust(with_mtp, monkeypatch):
    monkeypatch.setattr(mtp_help, "_RATES", (0.05, 0.05, 0.2))
    engine, drafter = with_help(with_mtp[0])
    drafter.sources[0].model.stack.norm.weight.mul_(8)
    ask(engine, random_prompt(10), 40)
    drafters, _, trust = drafter.sources[1].mixture[0, 0].tolist()
    assert drafters < 0.25 and trust < 0.3


def test_it_helps_weaver_and_the_learnt_head_that_stands_in_for_it(with_mtp):
    model = with_mtp[0]
    engine = model.engine(speculation="both", drafter_head=str(ROOT / "tests/data/weaver/learnt"), learn=True)
    prompt = random_prompt(10)
    assert ask(engine, prompt, 6).answer == greedy(model.oracle, prompt, 6)


@pytest.mark.parametrize(
    "settings",
    [{"speculation": "both"}, {"speculation": "tree", "drafter_head": str(ROOT / "tests/data/weaver/learnt")}],
)
def test_a_block_of_two_gets_no_more_nodes_than_its_sources_have_paths(with_mtp, tmp_path, settings):
    model, prompt = with_mtp[0], random_prompt(10)
    save_drafter(tmp_path, block_size=2)
    engine = model.engine(drafter=str(tmp_path), tree_nodes=64, max_num_seqs=1, **settings)
    assert ask(engine, prompt, 3).answer == greedy(model.oracle, prompt, 3)


class DrawnOnCpu(RandomWeights):
    """A GPU's generator gives other numbers for the same seed, and so another head."""

    def _read(self, *arguments):
        return RandomWeights(torch.device("cpu"), self.dtype)._read(*arguments).to(self.device)


class WithRandomMtp(Pair):
    def mtp_weights(self, device, dtype, *, serving=False):
        return DrawnOnCpu(device, dtype)
