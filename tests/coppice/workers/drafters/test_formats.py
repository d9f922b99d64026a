"""A drafter that loses tokens in int4 runs in int8, and a pair is measured once."""

from statistics import mean

import pytest
import torch

from coppice import Engine, SamplingParams, generate
from coppice.engine import executor
from coppice.engine.executor import LocalExecutor
from coppice.models.linear import PackedBlock
from coppice.numerics import Numerics
from coppice.pair import resolve
from coppice.steps.plan import StepPlan
from coppice.weights import quantise
from coppice.workers import sample_answers
from coppice.workers.drafters import formats
from coppice.workers.group import Workers
from tests.checkpoints import greedy
from tests.drafts import KNOWN_PROMPTS, trained, with_mtp_head


@pytest.fixture(autouse=True)
def int4_by_default(monkeypatch, tmp_path):
    """As on a GPU, and on short answers that the drafter knows."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(Numerics, "drafter_format", lambda numerics, *_: numerics.drafter_quantization or "int4")
    monkeypatch.setattr(sample_answers, "sample_prompts", lambda *_, **__: [list(prompt) for prompt in KNOWN_PROMPTS])
    for module in (sample_answers, formats):
        monkeypatch.setattr(module, "ANSWER_TOKENS", 20)


def start(config):
    workers = Workers.load(resolve(config))
    engine = Engine(config, _executor=LocalExecutor(workers))
    rounds = [
        n for done in generate(engine, KNOWN_PROMPTS, SamplingParams(max_tokens=20)) for n in done.tokens_per_round
    ]
    blocks = (module for module in workers.drafter.model.modules() if isinstance(module, PackedBlock))
    return {block.packed.format for block in blocks}, mean(rounds)


def test_a_drafter_that_int4_harms_steps_up_and_that_is_remembered(monkeypatch, caplog):
    to_int4 = quantise.to_int4
    monkeypatch.setattr(quantise, "to_int4", lambda matrix: to_int4(-matrix.roll(1, 0)))
    harmed_formats, harmed = start(trained(drafter_quantization="int4"))
    assert harmed_formats == {"int4", "int8"} and "tokens a round in int4" not in caplog.text

    first_formats, first = start(trained())
    assert first_formats == {"int8"} and first > 1.1 * harmed and "so it runs in int8" in caplog.text
    monkeypatch.setattr(executor, "sample_answers", None)
    assert start(trained()) == (first_formats, first)


def test_a_drafter_that_loses_nothing_stays_in_int4(monkeypatch):
    monkeypatch.setattr(quantise, "to_int4", lambda matrix: quantise.to_fp8(matrix))
    assert start(trained())[0] == {"fp8", "int8"}


def test_with_no_room_for_the_exact_drafter_it_says_so(monkeypatch, caplog):
    def fail(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(formats, "first_source", fail)
    assert start(trained())[0] == {"int4", "int8"} and "no room to compare" in caplog.text


@pytest.mark.parametrize("speculation", ["tree", "mtp"])
def test_the_trial_drafts_as_serving_does_on_the_target_s_own_answers(hybrid, tmp_path, monkeypatch, speculation):
    model, _ = with_mtp_head(hybrid, tmp_path / "model")
    config = model.config(speculation=speculation, tree_nodes=32, drafter_quantization="int4", max_num_seqs=1)
    workers = Workers.load(resolve(config))
    answers = sample_answers.sample_answers(workers.target)
    assert [answer.text for answer in answers] == [one + greedy(hybrid.oracle, one, 20) for one in KNOWN_PROMPTS]

    tried = []
    monkeypatch.setattr(formats, "accepted_drafts", lambda tree, truth: tried.append((tree, truth)) or 0)
    workers.drafter.compare_formats(answers)
    engine = Engine(config, _executor=LocalExecutor(workers))
    list(generate(engine, KNOWN_PROMPTS[-1:], SamplingParams(max_tokens=20 - workers.drafter.spec.depths)))
    tree, truth = tried[-1]
    assert workers.drafter.step(StepPlan.of_trees([0], 32))[0].tolist() == tree
    assert truth == answers[-1].text[-workers.drafter.spec.depths :]
