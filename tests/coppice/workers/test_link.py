"""The trial of the link between ranks, over gloo, with the faults that NCCL shows on some machines."""

import os
import time
from functools import partial

import pytest
import torch

from coppice.doctor.link import check_link
from coppice.errors import ConfigError
from coppice.models.shards import Ranks
from coppice.workers import link
from coppice.workers.link import Link, LinkError, connect, try_link
from tests.links import Lossy


@pytest.fixture(autouse=True)
def no_nccl_settings(monkeypatch):
    for name in ("NCCL_P2P_DISABLE", "NCCL_CUMEM_HOST_ENABLE"):
        monkeypatch.delenv(name, raising=False)


def faulty_trial(fault, ranks, device):
    """Rank 1 has the fault for as long as peer-to-peer is on."""
    assert os.environ["NCCL_CUMEM_HOST_ENABLE"] == "0"
    if ranks.rank == 1 and os.environ.get("NCCL_P2P_DISABLE") != "1":
        if fault == "hang":
            time.sleep(600)
        if fault == "crash":
            os._exit(1)
        ranks = Lossy(ranks.rank, ranks.size)
    return try_link(ranks, device)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("hang", "did not finish within 1 s"),
        pytest.param("loss", "gave rank 1 16 wrong values", marks=pytest.mark.slow),
        pytest.param("crash", "failed", marks=pytest.mark.slow),
    ],
)
def test_faulty_peer_to_peer_is_left_and_the_speed_is_reported(monkeypatch, caplog, fault, cause):
    if fault == "hang":
        monkeypatch.setattr(link, "_FIRST_SECONDS", 1)
    finding = check_link(["", ""], partial(faulty_trial, fault))
    assert finding.level == "warning" and "GB/s, with peer-to-peer turned off" in finding.text
    assert cause in caplog.text


class Alone(Ranks):
    """Its peer's values never arrive."""

    def sum(self, x):
        return x


@pytest.mark.parametrize("ranks", [Alone(0, 2), Lossy(0, 1)])
def test_wrong_sums_are_found(ranks):
    with pytest.raises(LinkError, match="wrong values"):
        try_link(ranks, torch.device("cpu"))


def test_a_sound_link_is_tried_once_and_left_as_it_is():
    tried = []
    assert not connect(lambda environment, _: tried.append(environment) or Link(1e-4, 1e-3)).fell_back
    assert tried == [{}]


@pytest.mark.parametrize(
    ("setting", "attempts", "fix"),
    [(None, [{}, {"NCCL_P2P_DISABLE": "1"}], "/dev/shm"), ("1", [{}], "/dev/shm"), ("0", [{}], "NCCL_P2P_DISABLE=1")],
)
def test_a_link_that_stays_broken_names_the_fix_and_the_users_choice_is_kept(monkeypatch, setting, attempts, fix):
    tried = []

    def attempt(environment, _seconds):
        tried.append(environment)
        raise LinkError("it hung")

    if setting:
        monkeypatch.setenv("NCCL_P2P_DISABLE", setting)
    with pytest.raises(ConfigError, match=f"it hung.*{fix}"):
        connect(attempt)
    assert tried == attempts
