"""What makes a version, which replicas an ingress may use, and its last word to open requests."""

import asyncio
from dataclasses import asdict

import pytest

from coppice import EngineConfig
from serve_app import stopping
from serve_app.stopping import Deadline, StoppingError
from serve_app.versions import stamps, usable, version_of


def version(model=(), drafter=(), code=(), **settings):
    return version_of(asdict(EngineConfig(**settings)), list(model), list(drafter), code)


@pytest.mark.parametrize(
    "change",
    [{"dtype": "float16"}, {"revision": "b"}, {"max_model_len": 99}, {"exact": True}, {"hf_overrides": {"a": 1}}],
)
def test_a_replica_with_other_output_is_never_used(change):
    assert usable({"old": version(**change), "of an earlier release": None}, version()) == []


def test_a_replica_with_the_same_output_stands_in_only_until_one_of_ours_runs():
    replicas = {"old": version(max_num_seqs=2, drafter=[("model.safetensors", 1, 1)])}
    assert usable(replicas, version()) == ["old"]
    assert usable(replicas | {"new": version()}, version()) == ["new"]


def test_replaced_weights_or_code_make_another_version(tmp_path):
    def now():
        return version(stamps([tmp_path / "model.safetensors", tmp_path / ("x" * 999)]), code=[tmp_path])

    seen = [now()]
    for name in ("model.safetensors", "engine.py"):
        (tmp_path / name).write_text("new")
        seen.append(now())
    assert len({found.output for found in seen}) == 3 and now() == seen[-1]


def test_waits_end_in_an_error_once_the_time_is_up_and_not_before(monkeypatch):
    monkeypatch.setattr(stopping, "_POLL_SECONDS", 0)

    async def run():
        told = []
        deadline = Deadline(lambda: told[0] if told else None)

        async def wait(seconds):
            async with deadline.bound(), asyncio.timeout(seconds):
                await asyncio.Event().wait()

        waiting = asyncio.create_task(wait(None))
        with pytest.raises(TimeoutError):  # another's timeout stays what it is
            await wait(0.01)
        assert not waiting.done()
        told.append(0.01)
        for late in (waiting, wait(None)):
            with pytest.raises(StoppingError):
                await late

    asyncio.run(run())
