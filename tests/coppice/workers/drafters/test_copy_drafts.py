"""Copies from a request's own text, judged by the tokens of each round."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

from coppice import Engine, SamplingParams, generate
from coppice.bench.replay import before_loop, read, replay
from coppice.engine.executor import LocalExecutor
from coppice.pair import resolve
from coppice.steps.reports import CacheSize
from coppice.workers.group import Workers
from coppice_kernels.layouts import TALLY
from tests.checkpoints import greedy, random_prompt, save_drafter
from tests.conversations import ask
from tests.oracle import oracle_engine

# The counting target answers 10, 11, ..., which this prompt already holds.
REPEAT = [*range(80), 90, *range(10)]
ANSWER = list(range(10, 75))


@pytest.fixture(scope="module")
def counting(hybrid, tmp_path_factory):
    """A target that answers each token with the next id. Its drafter and its MTP head are random."""
    folder = shutil.copytree(hybrid.folder, tmp_path_factory.mktemp("counting") / "target")
    tensors = load_file(folder / "model.safetensors")
    generator = torch.Generator().manual_seed(0)
    mtp = {
        "mtp.layers.0." + name.split("layers.1.")[1]: t.clone() for name, t in tensors.items() if "layers.1." in name
    }
    mtp |= {f"mtp.{name}.weight": torch.zeros(64) for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")}
    mtp["mtp.fc.weight"] = torch.randn(64, 128, generator=generator)
    for name, tensor in tensors.items():
        if name.endswith(("o_proj.weight", "out_proj.weight", "down_proj.weight", ".norm.weight")):
            tensor.zero_()
        if name.endswith("embed_tokens.weight"):
            tensors["lm_head.weight"].copy_(F.normalize(tensor).roll(1, 0))
    save_file(tensors | mtp, folder / "model.safetensors")
    values = json.loads((folder / "config.json").read_text()) | {"mtp_num_hidden_layers": 1}
    (folder / "config.json").write_text(json.dumps(values))
    return replace(hybrid, folder=folder)


def engine_and_drafter(model, **settings):
    config = model.config(**{"copy_drafts": True, "tree_nodes": 40} | settings)
    workers = Workers.load(resolve(config))
    return Engine(config, _executor=LocalExecutor(workers)), workers.drafter


def rounds(engine, *prompts):
    done = list(generate(engine, prompts, SamplingParams(max_tokens=len(ANSWER)), len(prompts)))
    assert [one.token_ids for one in done] == [ANSWER] * len(prompts)
    return [one.tokens_per_round for one in done]


@pytest.mark.parametrize(
    ("settings", "copies", "width"),
    [
        ({"tree_nodes": "auto"}, True, 32),
        ({"tree_nodes": "auto", "copy_drafts": False}, False, 16),
        ({"tree_nodes": 64}, False, 16),
        ({"tree_nodes": 64, "copy_drafts": True}, True, 32),
        ({"tree_nodes": "auto", "speculation": "chain"}, False, 16),
        ({"tree_nodes": "auto", "speculation": "mtp"}, True, 32),
        ({"speculation": "off", "copy_drafts": True}, False, 1),
    ],
)
def test_when_copies_are_on(counting, settings, copies, width):
    pair = resolve(counting.config(**settings))
    assert (pair.speculation.copies, pair.speculation.path_width(64)) == (copies, width)


@pytest.mark.parametrize(("kind", "longest"), [("tree", 32), ("head", 32), ("chain", 16), ("mtp", 32)])
def test_any_drafter_learns_to_copy_whole_paths(counting, tmp_path, kind, longest):
    settings = {"speculation": kind}
    if kind == "head":
        shapes = {"markov_head.markov_w1.weight": (96, 8), "markov_head.markov_w2.weight": (96, 8)}
        settings = {"drafter": str(save_drafter(tmp_path, shapes, architectures=["DSparkDraftModel"], markov_rank=8))}
    engine, drafter = engine_and_drafter(counting, **settings)
    whole = [[longest] * (64 // longest)]
    assert rounds(engine, REPEAT) == whole  # a fresh engine trusts a match of ten tokens
    drafter.sources[-1].tally[:] = 0
    drafter.sources[-1].tally[:, TALLY.TRIES] = 2  # so far they have all failed
    first, _, third = (rounds(engine, REPEAT) for _ in range(3))
    assert first != whole and third == whole


def test_a_fixed_size_does_not_copy_unless_asked(counting):
    assert max(rounds(counting.engine(), REPEAT)[0]) < 4


def test_no_request_is_drafted_from_another_s_text(counting):
    engine, _ = engine_and_drafter(counting, enable_prefix_caching=False, num_gpu_blocks_override=6)
    rounds(engine, REPEAT, REPEAT)  # leaves the answer in every page, and teaches that copies hold
    sampling = [SamplingParams(max_tokens=count) for count in (12, 65)]
    fresh, copied = generate(engine, [[9], REPEAT], sampling, 2)
    assert max(copied.tokens_per_round) == 32 and max(fresh.tokens_per_round) < 4


@pytest.mark.parametrize("speculation", ["tree", "mtp"])
def test_a_prefix_that_comes_back_from_host_memory_is_copied_from(counting, speculation):
    engine, _ = engine_and_drafter(counting, speculation=speculation, num_gpu_blocks_override=4)
    ask(engine, REPEAT, 40)
    ask(engine, [95] * 250, 1)
    turn = ask(engine, REPEAT, 40)  # all that it copies lies in the first page
    assert turn.reuse.from_host == 64 and max(len(tokens) for tokens, _ in turn.rounds) >= 8


def test_copies_that_keep_failing_lose_their_place(counting):
    engine, drafter = engine_and_drafter(counting, tree_nodes=8)
    drafter.sources[-1].tally[:] = 2  # so far they have all held
    misleading = [token for number in range(10, 75) for token in (number, 90)] + [9]
    best_guesses = [tree[1] for _, tree in ask(engine, misleading, 60).rounds[1:]]
    assert best_guesses[:2] == [90] * 2 and best_guesses[-15:].count(90) < 8


def test_a_fresh_engine_gives_no_node_to_a_match_of_one_token(counting):
    misleading = [token for number in range(10, 75) for token in (number, 90)] + [9]
    plain, copying = (engine_and_drafter(counting, tree_nodes=4, copy_drafts=on)[0] for on in (False, True))
    assert ask(copying, misleading, 12).rounds == ask(plain, misleading, 12).rounds


def test_a_new_sequence_does_not_judge_its_slot_s_last_copy(counting):
    engine, drafter = engine_and_drafter(counting, max_num_seqs=1)
    ask(engine, REPEAT, 2)
    ask(engine, [*REPEAT, *range(10, 20), 85], 2)
    assert not drafter.sources[-1].tally.any()


def test_old_counts_fade(counting):
    engine, drafter = engine_and_drafter(counting)
    drafter.sources[-1].tally[:, TALLY.TRIES] = 10**6
    rounds(engine, REPEAT, REPEAT)
    assert drafter.sources[-1].tally.max() <= 512


@pytest.mark.parametrize("speculation", ["tree", "mtp"])
def test_sizing_counts_all_that_a_drafter_keeps_for_a_page(counting, speculation):
    drafter = Workers.load(resolve(counting.config(speculation=speculation))).drafter
    drafter.allocate(CacheSize(pages=3, max_model_len=128))
    assert drafter.needs().page_bytes == sum(tensor[0].nbytes for tensor in drafter.by_page())


def test_a_hybrid_verifies_and_commits_paths_of_32(hybrid):
    prompt = random_prompt(50)
    truth = greedy(hybrid.oracle, prompt, 70)
    engine = oracle_engine(hybrid.config(tree_nodes=48, copy_drafts=True), [prompt + truth])
    (done,) = generate(engine, [prompt], SamplingParams(max_tokens=70))
    assert (done.token_ids, done.tokens_per_round) == (truth, [32, 32, 5])


def test_sampled_text_is_unchanged(hybrid):
    prompts = [random_prompt(30, seed) for seed in range(2)]
    sampling = SamplingParams(max_tokens=32, temperature=1, seed=3, logit_bias={1: 20, 2: 20})
    off, plain, copying = (
        list(generate(hybrid.engine(**settings), prompts, sampling, 2))
        for settings in ({"speculation": "off"}, {}, {"copy_drafts": True})
    )
    assert [done.token_ids for done in copying] == [done.token_ids for done in off]
    assert sum(len(done.tokens_per_round) for done in copying) < 0.8 * sum(len(done.tokens_per_round) for done in plain)


def test_a_replay_gives_an_engine_s_rounds(counting):
    engine, _ = engine_and_drafter(counting)
    workers = LocalExecutor(Workers.load(resolve(counting.config(copy_drafts=True, tree_nodes=40)))).workers
    reading = read(workers.target, REPEAT, ANSWER, SamplingParams())
    for _ in range(2):
        assert replay(workers.drafter, [reading], 40) == rounds(engine, REPEAT)


def test_texts_replayed_together_have_the_rounds_that_they_have_alone(hybrid):
    config = hybrid.config(speculation="tree", tree_nodes=64, max_num_seqs=3)
    workers = LocalExecutor(Workers.load(resolve(config))).workers
    texts = [(random_prompt(length), random_prompt(length + 20)) for length in (70, 3, 30, 9)]
    readings = [read(workers.target, *text, SamplingParams()) for text in texts]
    alone = [rounds for reading in readings for rounds in replay(workers.drafter, [reading], 64)]
    assert replay(workers.drafter, readings, 64) == alone and all(max(rounds) > 1 for rounds in alone)


def test_an_answer_is_cut_where_its_loop_begins():
    assert before_loop([7, 8] + [1, 2, 3] * 10) == [7, 8, 1, 2, 3]
    assert before_loop([*range(15), 99, *range(15)]) == [*range(15), 99, *range(15)]
