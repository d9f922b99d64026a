"""A source that costs tokens is dropped, and one that earns them is not."""

import pytest

from coppice import Engine, SamplingParams, generate
from coppice.engine.executor import LocalExecutor
from coppice.pair import resolve
from coppice.workers.drafters import audit, worker
from coppice.workers.group import Workers
from tests.drafts import KNOWN_PROMPTS, noisy_weaver, trained


@pytest.fixture(autouse=True)
def quick_verdicts(monkeypatch):
    monkeypatch.setattr(audit.Audit, "ROUNDS_APART", 1)
    monkeypatch.setattr(audit, "_LEAST_SAMPLES", 12)


def engine_with_weaver(folder, gain):
    config = trained(drafter_head=noisy_weaver(folder, gain))
    workers = Workers.load(resolve(config))
    return Engine(config, _executor=LocalExecutor(workers)), workers.drafter


def answers(engine):
    done = generate(engine, KNOWN_PROMPTS * 2, SamplingParams(max_tokens=24), 3)
    return [(one.token_ids, one.tokens_per_round) for one in done]


def test_a_head_that_does_worse_than_ddtree_is_dropped_aloud_and_later_tried_again(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(worker, "_ROUNDS_OF_REST", 1000)
    plain = answers(engine_with_weaver(tmp_path, gain=0)[0])
    engine, drafter = engine_with_weaver(tmp_path, gain=100)
    first = answers(engine)
    assert [text for text, _ in first] == [text for text, _ in plain] and first != plain
    assert "the Weaver head costs" in caplog.text and answers(engine) == plain

    drafter._rounds += 1000
    assert answers(engine) != plain and caplog.text.count("the Weaver head costs") == 2


def test_a_source_that_gains_less_than_its_price_is_dropped(tmp_path, caplog):
    engine, drafter = engine_with_weaver(tmp_path, gain=0)
    drafter.sources[1].price = 0.25
    answers(engine)
    assert drafter.in_use == (drafter.sources[0],) and "the Weaver head costs 20% of the speed" in caplog.text


def test_a_head_that_costs_nothing_stays(tmp_path):
    engine, drafter = engine_with_weaver(tmp_path, gain=0)
    answers(engine)
    plain, served = drafter.audit.totals
    assert drafter.in_use == tuple(drafter.sources) and served == plain > 3 * 12
