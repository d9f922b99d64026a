"""A head learnt while serving: it changes the rounds and never the text, and no failure of it reaches a request."""

import asyncio
import logging
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from coppice import ConfigError, Engine, Request, SamplingParams, generate
from coppice.config import ServerConfig
from coppice.engine.executor import LocalExecutor
from coppice.models import heads
from coppice.models.drafter_spec import own_head
from coppice.pair import resolve
from coppice.steps.reports import CacheSize
from coppice.weights.hub import HEAD_FILE
from coppice.workers.group import Workers, load_drafter
from coppice.workers.learning import learner
from coppice.workers.learning.examples import Store, on_device
from coppice_kernels import reference
from serve_app.loop import EngineLoop
from tests.checkpoints import DEVICE, random_prompt, save_drafter
from tests.conversations import ask
from tests.drafts import begun, noisy_weaver, sample_from_now
from tests.engines import deltas_of
from tests.learners import SAMPLING, learn, prompts, serve, unseen
from tests.parity import CASES
from tests.parity import config as parity


def learning(**settings):
    return parity(**{"learn": True, "tree_nodes": 8, "max_num_seqs": 8} | settings)


@pytest.fixture(scope="module", autouse=True)
def short_training():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(own_head, "__defaults__", ("full", 64))  # its rank, which is far more than this model needs
        patch.setattr(learner, "PASS_ROWS", 64)
        patch.setattr(learner, "_TRIAL_ROWS", range(64, 1025))
        patch.setattr(learner, "_UPDATES", range(4, 13))
        patch.setattr(learner, "_REUSE", 1)
        yield


@pytest.fixture(scope="module")
def taught(tmp_path_factory):
    """An engine that has learnt a head, its settings, and what it gave before that."""
    folder = tmp_path_factory.mktemp("learned")
    folder.chmod(0o755)
    config = learning(learned_dir=str(folder))
    engine = Engine(config)
    before = unseen(engine)
    deltas_of(engine, *(Request(str(i), prompt, SAMPLING, tenant="a") for i, prompt in enumerate(prompts(0, 48))))
    learn(engine)
    return engine, config, before


@pytest.fixture(scope="module")
def untaught():
    """What a few unseen prompts give with no head."""
    return unseen(Engine(learning()), 4)


def test_the_same_text_takes_fewer_rounds(taught):
    engine, _, (text, rounds) = taught
    later_text, later_rounds = unseen(engine)
    assert engine.counts()["learning_heads"] and later_text == text and later_rounds < rounds / 1.05


def test_what_is_saved_is_a_drafter_and_is_picked_up_after_a_restart(taught):
    engine, config, (_, rounds_before) = taught
    text, rounds = unseen(engine)
    as_drafter = unseen(Engine(replace(config, drafter=config.learned_dir, learn=None, learned_dir=None)))
    assert unseen(Engine(config)) == as_drafter and as_drafter[0] == text
    assert as_drafter[1] == pytest.approx(rounds, rel=0.03) and as_drafter[1] < rounds_before  # saved in bfloat16


def test_a_kept_head_stands_in_for_weaver_and_learns_only_then(taught, tmp_path):
    kept = shutil.copytree(taught[1].learned_dir, tmp_path / "kept")
    config = learning(learned_dir=str(kept), drafter_head=noisy_weaver(tmp_path, gain=100))
    workers = Workers.load(resolve(config))
    engine = Engine(config, _executor=LocalExecutor(workers))
    with_weaver = unseen(engine, 2)
    assert with_weaver == unseen(Engine(replace(config, learn=None, learned_dir=None)), 2)
    serve(engine, count=2)
    engine.learn()
    assert not engine.counts()["learning_rounds"]

    workers.drafter.rest(workers.drafter.sources[1], 10**6)
    assert unseen(engine, 2) == unseen(Engine(taught[1]), 2) != with_weaver
    serve(engine, count=2)
    engine.learn()
    assert engine.counts()["learning_rounds"]


def test_the_gain_is_against_what_plain_ddtree_gives(taught):
    plain = Engine(learning())
    serve(plain, count=16)
    plain.learn()
    assert plain.counts()["learning_served_tokens"] == plain.counts()["learning_plain_tokens"] > 0
    with_head = Engine(taught[1])
    serve(with_head, first=500, count=24)
    with_head.learn()
    assert with_head.counts()["learning_served_tokens"] > with_head.counts()["learning_plain_tokens"]


def test_until_a_head_wins_the_rounds_are_ddtrees():
    engine = Engine(learning(tree_nodes=64))
    for case in CASES:
        (done,) = generate(engine, [case["prompt_token_ids"]], SamplingParams(max_tokens=48))
        wanted = case["tokens_per_round"]["tree64"]
        assert done.tokens_per_round[: len(wanted)] == wanted


def test_a_stored_row_is_scored_as_it_was_when_served(hybrid, tmp_path):
    config = hybrid.config(learn=True, copy_drafts=True, max_num_seqs=1)
    workers = Workers.load(resolve(config))
    engine, drafter, served = Engine(config, _executor=LocalExecutor(workers)), workers.drafter, []
    for tensor in drafter.head.model.parameters():
        tensor.normal_(0, 0.05, generator=torch.Generator(tensor.device).manual_seed(0))
    step = drafter.step

    def spying_step(plan):
        if plan.nodes:
            draft = begun(drafter)
            evidence = drafter.head.evidence(draft)
            questions = heads.ask(draft.block.hidden.bfloat16().float(), evidence, draft.history.anchors)
            scores = drafter.head.model(reference, drafter.vocabulary, questions)
            served.append((int(draft.history.lengths), evidence.ids[0].tolist(), scores[0].cpu()))
        return step(plan)

    drafter.step = spying_step
    prompt = random_prompt(9) * 8
    (done,) = generate(engine, [prompt], SamplingParams(max_tokens=60, temperature=0.5, seed=1, ignore_eos=True))
    engine.learn()

    text, wanted, labelled_to = prompt + done.token_ids, [], served[-1][0]
    for length, ids, scores in served:
        parent = 0
        for depth, token in enumerate(text[length + 1 : labelled_to + 1][:15]):
            place = ids[depth].index(token) if token in ids[depth] else 32
            wanted.append((depth, place, scores[depth, parent]))
            if (parent := place) == 32:
                break
    store = drafter._recorder.training
    questions, truths, depths = on_device(store.at(np.arange(len(store))[::-1]), drafter.device, torch.float32)
    assert list(zip(depths.tolist(), truths.tolist(), strict=True)) == [row[:2] for row in wanted] and max(depths) > 1
    got = drafter.head.model(reference, drafter.vocabulary, questions)[:, 0, 0].cpu()
    torch.testing.assert_close(got, torch.stack([row[2] for row in wanted]), atol=1e-3, rtol=0)


def test_salted_requests_are_not_recorded_and_nothing_is_written_unasked(tmp_path):
    drafter = shutil.copytree(parity().drafter, tmp_path / "drafter")
    files = set(tmp_path.rglob("*"))
    engine = Engine(learning(drafter=str(drafter), max_num_seqs=1))
    ask(engine, [1, 2, 3], 40)
    recorded = learn(engine)["learning_rounds"]
    unseen(engine, 2)
    assert learn(engine)["learning_rounds"] == recorded > 0 and set(tmp_path.rglob("*")) == files


@pytest.mark.parametrize("rate", [0, 10, float("nan")])
def test_a_head_that_is_no_better_is_not_served(untaught, monkeypatch, rate):
    monkeypatch.setattr(learner, "_RATE", rate)
    engine = Engine(learning())
    serve(engine, count=16)
    assert engine.learn() and learn(engine)["learning_heads"] == 0 and unseen(engine, 4) == untaught


def test_the_first_head_must_beat_the_scores_that_are_served_with_none(hybrid):
    drafter = Workers.load(resolve(hybrid.config(learn=True, max_num_seqs=1))).drafter
    drafter.allocate(CacheSize(2, 64))
    sample_from_now(drafter, 0.8)
    draft = begun(drafter)
    questions = heads.ask(draft.block.hidden, drafter.head.evidence(draft), draft.history.anchors)
    scores, ids, _ = (table[..., 0] for table in draft.stages[0])
    truths = (questions.ids == ids[..., None]).int().argmax(2)
    assert drafter.head.model.is_untrained and truths.any()
    torch.testing.assert_close(heads.losses_with_no_head(questions, truths), -scores, atol=1e-3, rtol=0)


@pytest.mark.parametrize("place", ["learner.Learner._update", "examples.Layout.label", "folder.write_weights"])
def test_a_failure_is_a_warning(untaught, monkeypatch, caplog, tmp_path, place):
    def fail(*_, **__):
        raise RuntimeError("out of memory")

    engine = Engine(learning(learned_dir=str(tmp_path)))
    monkeypatch.setattr(f"coppice.workers.learning.{place}", fail)
    with caplog.at_level(logging.WARNING):
        serve(engine, count=24)
        learn(engine)
    assert "out of memory" in caplog.text and unseen(engine, 4)[0] == untaught[0] and not engine.learn()


@pytest.mark.parametrize("damage", ["cut short", "not finite"])
def test_a_damaged_head_is_learnt_again(taught, untaught, tmp_path, caplog, damage):
    _, config, _ = taught
    head = shutil.copytree(config.learned_dir, tmp_path / "copy") / HEAD_FILE
    if damage == "cut short":
        head.write_bytes(head.read_bytes()[:999])
    else:
        save_file({name: tensor * torch.nan for name, tensor in load_file(head).items()}, head)
    engine = Engine(replace(config, learned_dir=str(tmp_path / "copy")))
    assert unseen(engine, 4) == untaught and not engine.learn() and "learnt again" in caplog.text


def test_a_folder_with_anything_else_in_it_is_refused(taught, hybrid, tmp_path):
    (tmp_path / "notes.txt").touch()
    for config in (
        learning(learned_dir=str(tmp_path)),
        learning(learned_dir=str(tmp_path / "notes.txt")),
        learning(learned_dir=parity().drafter),
        hybrid.config(learned_dir=taught[1].learned_dir),
    ):
        with pytest.raises(ConfigError, match=r"learned_dir is .*; give a"):
            Engine(config)


def test_who_learns(hybrid, tmp_path):
    def learns(kind, **settings):
        pair = {"model": str(hybrid.folder), "drafter": str(hybrid.drafter)}
        return resolve(kind(**pair | settings)).speculation.learned_head is not None

    headed = str(save_drafter(tmp_path, coppice_head={"rank": 8, "candidates": 8, "copies": True, "noise": True}))
    engine = type(hybrid.config())
    assert learns(ServerConfig) and learns(engine, learn=True) and learns(ServerConfig, drafter=headed, learn=True)
    assert not learns(engine)
    for settings in ({"learn": False}, {"drafter": headed}, {"speculation": "chain"}, {"speculation": "off"}):
        assert not learns(ServerConfig, **settings)
    for settings in ({"learn": True, "speculation": "off"}, {"learn": False, "learned_dir": "/x"}):
        with pytest.raises(ConfigError, match=r"learn\w* is set, but"):
            learns(ServerConfig, **settings)


def test_the_store_keeps_the_latest_rows_within_its_bytes():
    store = Store(np.dtype("i4"), most_bytes=40)
    for first in range(0, 28, 7):
        store.add(np.arange(first, first + 7))
    assert store.at(np.arange(len(store))).tolist() == list(range(27, 17, -1))


def test_a_request_waits_for_one_step_of_learning_at_most():
    async def run():
        engine, events, steps = Engine(learning()), asyncio.get_running_loop(), []
        loop, learning_began = EngineLoop(engine), asyncio.Event()

        def endless():
            steps.append(loop._inbox.qsize())
            if len(steps) == 1:
                events.call_soon_threadsafe(learning_began.set)
            return not finished

        finished, engine.learn = False, endless
        loop.abandon("wake")
        await learning_began.wait()
        request = Request("a", [1, 2], SamplingParams(max_tokens=3))
        deltas = [delta async for batch in loop.batches(request) for delta in batch]
        finished = True
        return deltas, steps

    deltas, steps = asyncio.run(asyncio.wait_for(run(), 60))
    assert deltas[-1].finish_reason and sum(waiting > 0 for waiting in steps) <= 2  # the request, and its closing


def test_the_store_keeps_to_its_size():
    workers = Workers.load(resolve(learning(learn_store_gb=2**-14)))
    engine = Engine(workers.target.pair.config, _executor=LocalExecutor(workers))
    serve(engine, count=8)
    engine.learn()
    store, row_bytes = workers.drafter._recorder.training, workers.drafter._layout.row.itemsize
    assert store.added > len(store) and 2**15 < len(store) * row_bytes <= 2**16
    with pytest.raises(ConfigError, match=r"learn_store_gb is 1e\+06, and this container has .* set it to auto"):
        Engine(learning(learn_store_gb=1e6))


def rejected_nodes(engine, tenant):
    (deltas,) = deltas_of(engine, Request("t", prompts(900, 1)[0], SAMPLING, trace=True, cache_salt="x", tenant=tenant))
    trees = [delta.tree for delta in deltas[1:]]
    for delta, tree in zip(deltas[1:], trees, strict=True):
        assert [tree.tokens[node] for node in tree.path[1:]] == delta.token_ids[:-1]
        assert [tree.parents[node] for node in tree.path[1:]] == tree.path[:-1]
    return sum(len(tree.tokens) - len(tree.path) for tree in trees)


def test_a_head_s_rejected_nodes_are_shown_only_to_the_one_tenant_that_it_learnt_from(taught, tmp_path):
    engine, config, _ = taught
    assert rejected_nodes(Engine(learning()), "b")
    as_drafter = replace(config, drafter=config.learned_dir, learn=None, learned_dir=None)
    for one in (engine, Engine(config), Engine(as_drafter)):
        assert rejected_nodes(one, "a") and not rejected_nodes(one, "b")

    old = shutil.copytree(config.learned_dir, tmp_path / "old")
    save_file(load_file(old / HEAD_FILE), old / HEAD_FILE)  # as 0.1.0 wrote it
    engine = Engine(learning(learned_dir=str(old)))
    assert rejected_nodes(engine, "") and not rejected_nodes(engine, "a")


def test_only_its_owner_can_read_a_learnt_head(taught, tmp_path):
    new = Path(taught[1].learned_dir)
    old = shutil.copytree(new, tmp_path / "old")
    for path in old.rglob("*"):
        path.chmod(0o755)
    Engine(learning(learned_dir=str(old)))
    for folder in (new, old):
        assert [path.stat().st_mode & 0o077 for path in (folder / HEAD_FILE, (folder / HEAD_FILE).parent)] == [0, 0]


def test_beside_two_ranks_a_head_looks_up_no_embedding_and_scores_the_same(taught, monkeypatch):
    pair = resolve(replace(taught[1], tensor_parallel_size=2))
    drafter = load_drafter(replace(pair, target=replace(pair.target, tied=False)), torch.device(DEVICE))
    drafter.allocate(CacheSize(pages=2, max_model_len=128))
    draft, head = begun(drafter), drafter.head
    questions = heads.ask(draft.block.hidden, head.evidence(draft), draft.history.anchors)
    wanted = head.model(reference, drafter.vocabulary, questions)[..., :-1]
    monkeypatch.setattr(drafter.vocabulary, "embed", None)
    torch.testing.assert_close(head.edges(draft)[1], wanted, atol=1e-3, rtol=0)
