"""The number of ranks that a server takes when it is given none."""

from types import SimpleNamespace

import pytest
import torch

from coppice import EngineConfig
from coppice.cli import doctor, main
from coppice.doctor import link
from coppice.doctor.host import Host
from coppice.doctor.projection import HOST_MEMORY, Link
from coppice.doctor.ranks import choose_ranks
from coppice.errors import ConfigError
from coppice.link import trial
from coppice.link.member import Timing
from coppice.pair import resolve
from tests import parity
from tests.cards import A6000, THE_27B

INT4 = THE_27B | {"model": THE_27B["model"] + "-int4", "max_model_len": 65536}
FOUR_SLOW_LANES = Link(110e-6, 420e-6, 3e9)


def broken():
    raise ConfigError("the link between the GPUs failed")


def not_needed():
    raise AssertionError("the link was tried")


@pytest.mark.parametrize(
    ("settings", "card", "find_link", "ranks", "reason"),
    [
        (THE_27B, 2 * A6000, lambda: HOST_MEMORY, 2, "times as fast as 1"),
        (THE_27B, 2 * A6000, lambda: FOUR_SLOW_LANES, 1, "two are projected to be 0."),
        pytest.param(INT4, A6000, lambda: HOST_MEMORY, 2, "times as fast as 1", marks=pytest.mark.slow),
        pytest.param(INT4, A6000, broken, 1, "but the link between the GPUs failed", marks=pytest.mark.slow),
        pytest.param(THE_27B, A6000, not_needed, 2, "is the least that holds", marks=pytest.mark.slow),
        (vars(parity.config()), A6000, not_needed, 1, "is the least that holds"),
    ],
)
def test_two_cards_are_both_used_where_that_is_needed_or_faster(settings, card, find_link, ranks, reason):
    choice = choose_ranks(resolve(EngineConfig(**settings)), [card] * 2, find_link)
    assert choice.fit.pair.config.tensor_parallel_size == ranks
    assert f"it will be {ranks}" in choice.reason and reason in choice.reason


def test_doctor_tries_the_link_once_both_to_choose_and_to_report(monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(doctor, "_container", lambda: Host(16, 2**37, 2**34, (2 * A6000,) * 2))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda gpu: SimpleNamespace(uuid=gpu))
    way, tried = trial.Way("host"), []
    monkeypatch.setattr(
        link, "connect", lambda *_, **__: tried.append(1) or trial.Link(way, {way: Timing(1e-5, 3e-5, 2e-3)})
    )
    main(["doctor", THE_27B["model"], "--drafter", THE_27B["drafter"], "--no-measure", "--load-format=dummy"])
    said = capsys.readouterr().out
    assert "it will be 2" in said and "sums go by host memory" in said and len(tried) == 1
