"""Following a deployment, and keeping its config, with a stand-in for Ray's dashboard."""

import itertools

import pytest

from serve_app.cluster import keeper
from serve_app.cluster.dashboard import IMPORT_PATH, STAMP, cause_in, stamped
from serve_app.cluster.keeper import Keeper

APPLICATION = {"name": "coppice", "import_path": IMPORT_PATH, "args": {"api_key": "secret"}}
HTTP = {"host": "127.0.0.1", "port": 8001}


class Serve:
    """Each config that it is sent comes to the next of `outcomes`."""

    def __init__(self, outcomes, gpus=(2,)):
        self.outcomes = list(outcomes)
        self.gpus = itertools.chain(gpus, itertools.repeat(gpus[-1]))
        self.last_gpus = None
        self.applications = {}
        self.sent = []

    def details(self):
        return {"http_options": HTTP, "applications": self.applications}

    def most_node_gpus(self):
        self.last_gpus = next(self.gpus)
        return self.last_gpus

    def send(self, config):
        self.sent.append((config, self.last_gpus))
        self.applications["coppice"] = {
            "status": self.outcomes.pop(0),
            "message": "the hub is away",
            "deployments": {},
            "deployed_app_config": config["applications"][0],
            "last_deployed_time_s": len(self.sent),
        }


@pytest.fixture
def path(tmp_path, monkeypatch):
    """Where a head kept its config, before another failed to start."""
    monkeypatch.setattr(keeper, "_POLL_SECONDS", 0)
    monkeypatch.setattr(keeper, "_FIRST_RETRY_SECONDS", 0)
    watching, serve = Keeper(tmp_path / "deployed.json", ""), Serve(["RUNNING", "DEPLOY_FAILED"])
    for application in (APPLICATION, APPLICATION | {"args": {"model": "wrong"}}):
        serve.send({"applications": [application]})
        watching.follow(serve)
    return tmp_path / "deployed.json"


def test_the_last_config_that_ran_comes_back_once_the_gpus_have_and_is_tried_again(path):
    watching, serve = Keeper(path, ""), Serve(["DEPLOY_FAILED", "RUNNING"], gpus=(0, 1, 2))
    watching.restore(serve, watching.read())
    assert [gpus for _, gpus in serve.sent] == [2, 2] and path.stat().st_mode & 0o777 == 0o600
    config, _ = serve.sent[-1]
    assert config["http_options"] == HTTP and config["applications"][0]["args"]["api_key"] == "secret"


def test_what_the_user_has_deployed_meanwhile_stays(path):
    watching, serve = Keeper(path, ""), Serve(["DEPLOYING"])
    serve.send({"applications": [APPLICATION]})
    watching.restore(serve, watching.read())
    assert len(serve.sent) == 1


def test_a_shutdown_is_kept_too_but_not_a_moment_of_silence(path):
    watching, serve = Keeper(path, ""), Serve(["RUNNING"])
    serve.send({"applications": [APPLICATION]})
    watching.follow(serve)
    serve.applications.clear()
    watching.follow(serve)
    assert path.exists()
    for _ in range(9):
        watching.follow(serve)
    assert not path.exists()


@pytest.mark.parametrize("text", ["", "[]", '{"coppice_format_version": 2, "gpus": 0, "config": {}}', "\xff"])
def test_a_damaged_or_later_file_is_named_and_left(path, caplog, text):
    path.write_bytes(text.encode("latin-1"))
    watching = Keeper(path, "")
    assert watching.read() is None and str(path) in caplog.text
    for _ in range(9):
        watching.follow(Serve([]))
    assert path.exists()


def test_only_a_change_of_replicas_keeps_the_stamp():
    old = APPLICATION | {"args": APPLICATION["args"] | {STAMP: 1}}
    scaled = APPLICATION | {"deployments": [{"name": "Router", "num_replicas": 2}]}
    running, failed = ({"status": status, "deployed_app_config": old} for status in ("RUNNING", "DEPLOY_FAILED"))
    assert stamped(scaled, running)["args"] == old["args"]
    assert stamped(scaled, failed)["args"][STAMP] > 1 and stamped(APPLICATION, running)["args"][STAMP] > 1
    assert stamped(APPLICATION | {"import_path": "another:app"})["args"] == APPLICATION["args"]


@pytest.mark.parametrize(
    "message",
    [
        "Deploying app 'coppice' failed with exception:\nthe cause\nin two lines",
        "Error:\n    raise ConfigError(fault)\ncoppice.errors.ConfigError: the cause\nin two lines\n",
    ],
)
def test_the_cause_is_told_without_a_traceback(message):
    assert cause_in(message) == "the cause\nin two lines"
    assert cause_in("failed with exception:\nTraceback (most recent call last):\n  File\nKeyError: 1") == "KeyError: 1"
