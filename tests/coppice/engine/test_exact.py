"""`exact` in the engine: no bit depends on the tree, the batch, the chunks, the prefix cache or a preemption."""

import json
import multiprocessing
import shutil
from dataclasses import replace

import pytest
import torch

from coppice import ConfigError, Engine, Request, SamplingParams, generate
from coppice.models.shards import Ranks
from coppice.pair import resolve
from tests.checkpoints import greedy, random_prompt
from tests.conversations import served
from tests.engines import deltas_of
from tests.oracle import accepted_logits, oracle_engine

EXACT = {"exact": True, "dtype": "bfloat16"}
PROMPTS = [random_prompt(length) for length in (110, 5, 60)]
SAMPLINGS = [
    SamplingParams(max_tokens=24, logprobs=3, seed=1, **options)
    for options in ({}, {"temperature": 1.5, "top_p": 0.9}, {"temperature": 0.8, "top_k": 5, "presence_penalty": 1})
]


def requests(prompts=PROMPTS):
    return [Request(str(i), prompt, SAMPLINGS[i]) for i, prompt in enumerate(prompts)]


def bits(deltas):
    """Each token, with its log-probability and those of the likeliest."""
    return [pair for delta in deltas for pair in zip(delta.token_ids, delta.logprobs, strict=True)]


def alone(config, prompts=PROMPTS):
    engine = Engine(replace(config, speculation="off", max_num_seqs=1, enable_prefix_caching=False))
    return [bits(*deltas_of(engine, request)) for request in requests(prompts)]


def tokens(answer):
    return [token for token, _ in answer]


def knowing(config, answers):
    return oracle_engine(config, [prompt + tokens(answer) for prompt, answer in zip(PROMPTS, answers, strict=True)])


@pytest.mark.parametrize("family", ["hybrid", "moe-hybrid"])
def test_the_text_is_the_models_own(tiny, family):
    model = tiny(family)
    wanted = greedy(model.oracle, PROMPTS[0], 33)
    (done,) = generate(
        oracle_engine(model.config(exact=True), [PROMPTS[0] + wanted]), PROMPTS[:1], SamplingParams(max_tokens=33)
    )
    assert (done.token_ids, done.tokens_per_round) == (wanted, [16, 16])


def test_a_drafter_that_shares_the_head_changes_no_bit_in_float32(hybrid):
    config = hybrid.config(exact=True, dtype="float32", tree_nodes=8)
    (request,) = requests(PROMPTS[1:2])
    assert [bits(*deltas_of(Engine(config), request))] == alone(config, PROMPTS[1:2])


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("hybrid", {}),
        ("hybrid", {"dtype": "float32"}),
        ("moe-hybrid", {"quantization": "fp8"}),
        ("llama", {"kv_cache_dtype": "int8"}),
    ],
    ids=str,
)
def test_accepted_paths_have_the_logits_of_plain_steps(tiny, family, settings):
    config = tiny(family).config(**EXACT | settings, max_num_seqs=1)
    output, plain, _ = accepted_logits(replace(config, tree_nodes=1), PROMPTS[0], [], 33)
    _, speculative, rounds = accepted_logits(config, PROMPTS[0], output, 33)
    assert rounds == [16, 16] and torch.equal(speculative, plain)


def test_without_the_setting_they_differ(hybrid):
    config = hybrid.config(dtype="bfloat16", max_num_seqs=1)
    output, plain, _ = accepted_logits(replace(config, tree_nodes=1), PROMPTS[0], [], 33)
    assert not torch.equal(accepted_logits(config, PROMPTS[0], output, 33)[1], plain)


@pytest.mark.parametrize("family", ["hybrid", "llama"])
def test_neighbours_chunks_drafters_and_prefix_hits_change_no_bit(tiny, family):
    config = tiny(family).config(**EXACT, max_num_batched_tokens=100, tree_nodes=8)
    wanted = alone(replace(config, max_num_batched_tokens=4096))
    for engine in (knowing(config, wanted), Engine(replace(config, copy_drafts=True))):
        for cached_tokens in (0, 64):
            got = deltas_of(engine, *requests()[::-1])[::-1]
            assert [bits(deltas) for deltas in got] == wanted
            assert got[0][0].cached_tokens == cached_tokens


@pytest.mark.parametrize("family", ["hybrid", "llama"])
def test_a_turn_that_repeats_an_answer_is_as_it_would_be_cold(tiny, family):
    config = tiny(family).config(**EXACT, tree_nodes=4)
    engine = Engine(config)
    (done,) = generate(engine, [PROMPTS[2]], SamplingParams(max_tokens=80, ignore_eos=True))
    turn = [*PROMPTS[2], *done.token_ids, 1, 2]
    assert [bits(*deltas_of(engine, *requests([turn])))] == alone(config, [turn])


@pytest.mark.parametrize("family", ["hybrid", "llama"])
def test_a_preempted_answer_goes_on_with_the_same_bits_and_repeats_no_token(tiny, family):
    config = tiny(family).config(**EXACT, tree_nodes=4, num_gpu_blocks_override=4)
    prompts = [random_prompt(length) for length in (50, 52)]
    asked = [Request(str(i), prompt, replace(SAMPLINGS[i + 1], max_tokens=90)) for i, prompt in enumerate(prompts)]
    plain = Engine(replace(config, speculation="off"))
    wanted = [bits(*deltas_of(plain, request)) for request in asked]
    engine = oracle_engine(config, [prompt + tokens(answer) for prompt, answer in zip(prompts, wanted, strict=True)])
    got = deltas_of(engine, *asked)
    assert [bits(deltas) for deltas in got] == wanted and engine.counts()["preemptions"]
    assert all(delta.token_ids for deltas in got for delta in deltas)
    assert [sum(delta.reuse is not None for delta in deltas) for deltas in got] == [1, 1]


def test_the_disk_cache_keeps_exact_entries_apart(hybrid, tmp_path):
    config = hybrid.config(disk_cache_dir=str(tmp_path), tree_nodes=2)
    answers = [served(replace(config, exact=exact), PROMPTS[0]) for exact in (False, True, True)]
    assert [answer.cached for answer in answers] == [0, 0, 64]


def sum_as_rank(rank, meeting_file):
    ranks = replace(Ranks.join(rank, 3, torch.device("cpu"), meeting_file, 60), in_order=True)
    return ranks.sum(part_of(rank)).tolist()


def part_of(rank):
    return torch.randn(5, 300, generator=torch.Generator().manual_seed(rank))


def test_ranks_add_their_parts_in_order(tmp_path):
    multiprocessing.set_forkserver_preload([__name__])
    with multiprocessing.get_context("forkserver").Pool(3) as pool:
        sums = pool.starmap(sum_as_rank, [(rank, str(tmp_path / "meet")) for rank in range(3)], chunksize=1)
    assert sums == [(part_of(0) + part_of(1) + part_of(2)).tolist()] * 3


def test_what_has_no_exact_form_is_refused_with_the_fix(tiny, hybrid, tmp_path):
    with pytest.raises(ConfigError, match=r"exact is set.*latent attention.*leave it out"):
        resolve(tiny("kimi").config(exact=True))
    with pytest.raises(ConfigError, match=r"max_num_batched_tokens is 63.*raise it to 64"):
        resolve(hybrid.config(exact=True, max_num_batched_tokens=63))
    drafter = shutil.copytree(hybrid.drafter, tmp_path / "drafter")
    values = json.loads((drafter / "config.json").read_text())
    (drafter / "config.json").write_text(json.dumps(values | {"block_size": 80}))
    with pytest.raises(ConfigError, match=r"tree_nodes is 65.*set it to 64 or fewer"):
        resolve(hybrid.config(exact=True, drafter=str(drafter), tree_nodes=65))
    assert resolve(hybrid.config(exact=True, drafter=str(drafter), tree_nodes=64)).speculation.path_width(64) == 64
