"""The engine's account of its time, on a clock that only the workers move."""

import logging
from types import SimpleNamespace

import pytest

from coppice import Engine, Request, SamplingParams, progress
from coppice.engine import warm_up
from coppice.workers.shapes import Shapes
from tests.parity import PROMPTS, config


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    for name in ("perf_counter", "monotonic"):
        monkeypatch.setattr(f"time.{name}", lambda: clock.now)
    return clock


def taking(clock, seconds, function):
    def slow(*arguments):
        clock.now += seconds
        return function(*arguments)

    return slow


def test_a_request_is_told_its_queue_its_rounds_and_their_parts(clock):
    engine = Engine(config(max_num_seqs=1, tree_nodes=4, device="cpu"))
    workers = engine._executor.workers
    workers.target.model.stack.forward = taking(clock, 3, workers.target.model.stack.forward)
    workers.drafter.step = taking(clock, 1, workers.drafter.step)
    for name, prompt in zip("ab", PROMPTS, strict=False):
        engine.add(Request(name, prompt, SamplingParams(max_tokens=8)))
    times = {"a": [], "b": []}
    while engine.busy:
        for delta in engine.step():
            times[delta.request_id].append(delta.times)
    queued = 4 * len(times["a"])
    assert (times["a"][0], times["b"][0]) == ((4, 4, 0, None), (queued + 4, 4, queued, None))
    assert {*times["a"][1:], *times["b"][1:]} == {(4, 4, None, 3)} and not engine._timekeeper._requests


@pytest.mark.parametrize(("on_gpu", "most_rounds"), [(False, 2), (True, 999)])
def test_a_slow_cpu_times_only_the_two_ends_and_a_gpu_all(clock, monkeypatch, caplog, on_gpu, most_rounds):
    shapes = Shapes({1: (1, 2, 4), 4: (1, 2, 4), 16: (1, 2)}, (1, 4, 16), ())
    rounds = []

    def submit(plan):
        rounds.append(plan)
        clock.now += 20 + len(plan.tree_slots) * plan.nodes
        return list

    monkeypatch.setattr(warm_up, "_draw_random_anchors", lambda _: None)
    with caplog.at_level(logging.INFO, progress.log.name):
        seconds = warm_up.time_rounds(SimpleNamespace(on_gpu=on_gpu, lookahead=0, submit=submit), shapes)
    assert seconds == pytest.approx({(batch, nodes): 20 + batch * nodes for batch, nodes in shapes})
    assert len(rounds) <= most_rounds and ("timing rounds: 100%" if on_gpu else "timing rounds: 6%") in caplog.text
