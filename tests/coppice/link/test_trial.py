"""The choice of a way between the ranks, with the faults that peer-to-peer and NCCL show on some machines."""

import os
import time

import pytest
import torch

from coppice.doctor.link import LinkTrials, check_link
from coppice.errors import ConfigError
from coppice.link import trial
from coppice.link.member import Member, Timing
from coppice.link.trial import LinkError, Way, connect
from coppice.models.shards import Ranks

SYS, OFF = {"NCCL_P2P_LEVEL": "SYS"}, {"NCCL_P2P_DISABLE": "1"}
FAST, SLOW = Timing(1e-5, 3e-5, 1e-3), Timing(3e-5, 9e-5, 2e-3)
HANGS = LinkError("it hung")


@pytest.fixture(autouse=True)
def no_nccl_settings(monkeypatch):
    for name in (*SYS, *OFF):
        monkeypatch.delenv(name, raising=False)


class Machine:
    """`ways` are what rank 1 finds, by name, or for NCCL by the variable that is set. Rank 0 finds all fast."""

    def __init__(self, **ways):
        self.ways, self.starts, self.tried, self.used = ways, [], [], None

    def start(self, environment):
        self.starts.append(environment)
        generation = len(self.starts)

        def ask(method, way, _seconds):
            assert generation == len(self.starts) and self.starts[-1] is not None, "these processes have ended"
            name = next(iter(environment), way) if way == "nccl" else way
            if method == "use_way":
                self.used = name
                return [None, None]
            self.tried.append(name)
            if self.ways[name] is HANGS:
                self.starts.append(None)
                raise HANGS
            return [FAST, self.ways[name]]

        return ask


@pytest.mark.parametrize(
    ("host", "peer", "nccl", "used"),
    [
        (SLOW, FAST, SLOW, "peer"),
        (FAST, "the driver refuses", SLOW, "host"),
        (SLOW, "its sums gave wrong values", FAST, "NCCL_P2P_LEVEL"),
        (Timing(1e-5, 3e-5, 9e-3), SLOW, Timing(2e-5, 4e-5, 1e-3), "NCCL_P2P_LEVEL"),
    ],
)
def test_the_fastest_way_that_is_right_on_every_rank_is_used_with_no_restart(host, peer, nccl, used):
    machine = Machine(host=host, peer=peer, NCCL_P2P_LEVEL=nccl)
    link = connect(machine.start, "auto", 2, on_gpu=True)
    assert (machine.used, machine.starts, link.stalled) == (used, [SYS], False)
    assert all(str(outcome) in str(link) for outcome in (host, peer, nccl))


def test_a_way_that_hangs_costs_new_processes_and_no_other_way():
    machine = Machine(host=SLOW, peer=FAST, NCCL_P2P_LEVEL=HANGS, NCCL_P2P_DISABLE=HANGS)
    link = connect(machine.start, "auto", 2, on_gpu=True)
    assert machine.used == "peer" and link.stalled and "Set link to peer" in trial.advice(link)


@pytest.mark.parametrize(
    ("default", "across", "used"),
    [(FAST, SLOW, "nccl"), (SLOW, FAST, "NCCL_P2P_LEVEL"), (FAST, HANGS, "nccl"), (HANGS, HANGS, "NCCL_P2P_DISABLE")],
)
def test_more_than_two_ranks_choose_among_nccls_settings(default, across, used):
    machine = Machine(nccl=default, NCCL_P2P_LEVEL=across, NCCL_P2P_DISABLE=SLOW)
    connect(machine.start, "auto", 4, on_gpu=True)
    assert machine.used == used


@pytest.mark.parametrize(
    ("setting", "variables", "tried", "fix"),
    [
        ("auto", {}, ["host", "peer", "NCCL_P2P_LEVEL", "NCCL_P2P_DISABLE"], "/dev/shm"),
        ("auto", OFF, ["host", "nccl"], "/dev/shm"),
        ("auto", {"NCCL_P2P_DISABLE": "0"}, ["host", "peer", "nccl"], "NCCL_P2P_DISABLE=1"),
        ("nccl", {"NCCL_P2P_LEVEL": "PIX"}, ["nccl", "NCCL_P2P_DISABLE"], "/dev/shm"),
        ("peer", {}, ["peer"], "link is peer; set it to auto"),
    ],
)
def test_a_link_that_stays_broken_names_the_fix_and_the_users_choice_is_kept(
    monkeypatch, setting, variables, tried, fix
):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    machine = Machine(**dict.fromkeys(tried, HANGS))
    with pytest.raises(ConfigError, match=f"it hung.*{fix}"):
        connect(machine.start, setting, 2, on_gpu=True)
    assert machine.tried == tried


@pytest.mark.parametrize(("setting", "size", "on_gpu"), [("host", 4, True), ("peer", 2, False), ("nccl", 2, False)])
def test_a_way_that_cannot_be_is_refused_by_name(setting, size, on_gpu):
    with pytest.raises(ConfigError, match=f"link is {setting}.*set link to auto"):
        connect(Machine().start, setting, size, on_gpu)


class Stale(Ranks):
    """A peer whose last value never changes."""

    def sum(self, x):
        x.mul_(3).add_(1).view(-1)[-1] = 1
        return x


def test_a_single_wrong_value_is_found():
    member = Member(0, 1, torch.device("cpu"), "", 1)
    member._library = Stale(0, 2)
    assert "wrong values" in member.try_way("gloo")


class Faulty(Member):
    def try_way(self, way):
        if way == "gloo" and self.ranks.rank:
            time.sleep(600) if os.environ["FAULT"] == "hang" else os._exit(1)
        return super().try_way(way)


@pytest.mark.slow
@pytest.mark.parametrize(("fault", "cause"), [("hang", "did not finish within 1 s"), ("crash", "By gloo, ")])
def test_the_doctor_gets_past_a_faulty_way_and_reports_the_speed(monkeypatch, fault, cause):
    monkeypatch.setenv("FAULT", fault)
    monkeypatch.setattr(trial, "TRIAL_SECONDS", 1)
    monkeypatch.setattr(trial, "_ways", lambda *_: [Way("gloo"), Way("host")])
    finding = check_link(["", ""], LinkTrials("auto", Faulty))
    assert finding.level == "warning" and finding.text.startswith("sums go by host memory") and cause in finding.text
