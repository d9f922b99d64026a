"""`coppice doctor --tune`. A made-up kernel says how long each of its tilings takes, so nothing here is timed."""

import math
from functools import partial
from types import SimpleNamespace
from typing import NamedTuple

import pytest
import torch

from coppice.cli import main
from coppice.doctor import tune, tuner
from coppice.doctor.tuner import Tuner
from coppice.pair import resolve
from coppice.workers import tilings
from coppice.workers.tilings import store_tilings, use_stored_tilings
from coppice_kernels import reference, tuning
from tests.parity import PAIR

CPU = torch.device("cpu")
RULE, FAST, WRONG, UNFIT, BAD_ON_SHORT = range(5)


class Tiling(NamedTuple):
    kind: int


class Card:
    """It stands in for the kernel `packed_product` and for the clock."""

    def __init__(self, *kinds):
        self.kinds = kinds
        self.is_short = False
        self.was_steady = True
        self.launched = []

    def packed_product(self, x, weight, dtype=None):
        tiling = tuning.tuned(
            "product", f"{len(x)} x {weight.outputs}", Tiling(RULE), lambda _: map(Tiling, self.kinds)
        )
        if tiling.kind == UNFIT:
            raise RuntimeError("out of resource: shared memory")
        self.launched.append(tiling.kind)
        return reference.packed_product(x, weight, dtype) * (1.1 if tiling.kind == WRONG else 1)

    def captured(self, work):
        self.launched = []
        work()
        return self.launched

    def seconds(self, graphs):
        times = {RULE: 1, FAST: 0.8, WRONG: 0.1, BAD_ON_SHORT: 1.5 if self.is_short else 0.5}
        return [sum(times[kind] for kind in launched) for launched in graphs]

    @property
    def ops(self):
        return SimpleNamespace(**vars(reference) | {"packed_product": self.packed_product})


@pytest.fixture(autouse=True)
def untuned(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(tuning, "winners", {})


@pytest.fixture(scope="module")
def pair(hybrid):
    settings = {"quantization": "fp8", "max_model_len": 64, "max_num_seqs": 2, "tree_nodes": 4}
    return resolve(hybrid.config(device="cpu", tensor_parallel_size=2, **settings))


@pytest.mark.parametrize(
    ("kinds", "winner"), [((WRONG, UNFIT, FAST), FAST), ((WRONG, UNFIT), None), ((BAD_ON_SHORT,), None)]
)
def test_the_fastest_wins_if_it_is_right_and_fits_and_slows_no_context(pair, kinds, winner):
    card, rehearsal = Card(*kinds), tune.rehearse_target(pair, CPU)
    finder = Tuner(card.ops, CPU, 2, math.inf)
    finder.clock = card
    rehearsal.place(1, 5)
    settings = [lambda is_short=is_short: setattr(card, "is_short", is_short) for is_short in (False, True)]
    outcome = finder.improve(rehearsal.round(1, 4), settings)
    assert outcome.cases > 2 and outcome.changed == len(tuning.winners) == (outcome.cases if winner else 0)
    assert all(tiling == {"kind": winner} for tiling in tuning.winners.values())
    assert outcome.seconds_after == pytest.approx(outcome.seconds_before * (0.8 if winner else 1))


def test_a_winner_must_also_agree_with_its_twin(pair, monkeypatch):
    card, rehearsal = Card(FAST), tune.rehearse_target(pair, CPU)
    monkeypatch.setattr(tuner, "reference", SimpleNamespace(packed_product=lambda *a: -reference.packed_product(*a)))
    finder = Tuner(card.ops, CPU, 1, math.inf)
    finder.clock = card
    assert not finder.improve(rehearsal.round(1, 4), [lambda: None]).changed


def findings(pair, monkeypatch, deadline=math.inf, *, is_steady=True):
    card = Card(FAST)
    card.was_steady = is_steady
    monkeypatch.setattr(tune, "card_name", lambda _: "a card")
    monkeypatch.setattr(tune, "ops_for", lambda _: card.ops)
    monkeypatch.setattr(tuner, "Clock", lambda _: card)
    return "\n".join(map(str, tune.tune_card(pair, CPU, 1, deadline)))


def test_later_starts_take_the_winners_only_on_that_card_with_those_kernels(pair, monkeypatch):
    said = findings(pair, monkeypatch)
    assert "the target, 2 x 4 nodes" in said and "the drafter, 1 x 4 nodes" in said and "warning" not in said
    found = tuning.winners
    use_stored_tilings("another card")
    assert found and not tuning.winners
    use_stored_tilings("a card")
    assert tuning.winners == found
    monkeypatch.setattr(tilings.metadata, "version", lambda _: "a later Triton")
    use_stored_tilings("a card")
    assert not tuning.winners


def test_a_run_with_no_time_says_what_is_left_and_keeps_earlier_winners(pair, monkeypatch):
    tuning.winners = {"another model's case": {"kind": FAST}}
    store_tilings("a card")
    assert "no time was left for 4 of 4 steps" in findings(pair, monkeypatch, deadline=0)
    use_stored_tilings("a card")
    assert list(tuning.winners) == ["another model's case"]


def test_nothing_wins_on_a_card_that_is_shared(pair, monkeypatch):
    assert "end any other program" in findings(pair, monkeypatch, is_steady=False) and not tuning.winners


@pytest.mark.parametrize(("laps", "is_steady"), [([9, 1, 1.02, 1, 5, 1.03], True), ([1, 1, 4, 5, 1, 3], False)])
def test_the_clock_takes_the_best_lap_and_notices_when_most_were_held_up(monkeypatch, laps, is_steady):
    watches = iter([partial(partial, float, lap) for lap in laps])
    monkeypatch.setattr(tuner, "stopwatch", lambda _: next(watches))
    clock = tuner.Clock(CPU)
    assert (clock.seconds([list]), clock.was_steady) == ([1], is_steady)


def test_without_a_gpu_it_says_so(capsys):
    assert main(["doctor", "--tune", *PAIR, "--device=cpu"]) == 0 and "nothing to tune" in capsys.readouterr().out
    assert main(["doctor", "--tune", *PAIR, "--gpus=48"]) == 2 and "leave out --gpus" in capsys.readouterr().err
