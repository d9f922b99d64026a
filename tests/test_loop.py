"""When the router's loop lets a request's deltas go. The test says when each step ends, so no clock is read."""

import asyncio
from queue import SimpleQueue

import pytest

from coppice import Delta, Request, SamplingParams
from serve_app.loop import EngineDownError, EngineLoop


class Puppet:
    def __init__(self, expected):
        self.expected, self.added, self.steps = expected, 0, SimpleQueue()

    @property
    def busy(self):
        return self.added == self.expected

    def add(self, request):
        self.added += 1

    def abort(self, request_id):
        pass

    def step(self):
        if isinstance(step := self.steps.get(), Exception):
            raise step
        return step

    def give(self, names, token, finish=None):
        self.steps.put([Delta(name, [token], finish, 1) for name in names])


async def tokens(stream):
    return [delta.token_ids[0] for delta in await asyncio.wait_for(anext(stream), 20)]


async def started(running, waiting, monkeypatch):
    monkeypatch.setattr("serve_app.loop._PAUSE_FOR_EACH_OTHER", 999)
    monkeypatch.setattr("serve_app.loop._LONGEST_PAUSE", 999)
    loop = EngineLoop(engine := Puppet(len(running + waiting)))
    streams = {name: loop.batches(Request(name, [1], SamplingParams())) for name in running + waiting}
    firsts = [asyncio.create_task(tokens(stream)) for stream in streams.values()]
    engine.give(running, 1)
    assert await asyncio.gather(*firsts[: len(running)]) == [[1]] * len(running)
    return engine, streams


def test_a_lone_stream_never_waits_however_many_are_queued(monkeypatch):
    async def run():
        engine, streams = await started("a", "bcd", monkeypatch)
        for token in (2, 3):
            engine.give("a", token)
            assert await tokens(streams["a"]) == [token]

    asyncio.run(run())


@pytest.mark.parametrize("fails", [False, True])
def test_a_stream_among_others_sends_rounds_together_and_its_end_at_once(monkeypatch, fails):
    async def run():
        engine, streams = await started("ab", "", monkeypatch)
        first, second = (asyncio.create_task(tokens(stream)) for stream in streams.values())
        engine.give("ba", 2)
        assert await first == [2] and not second.done()
        engine.give("b", 3)
        if fails:
            engine.steps.put(RuntimeError("lost"))
            assert await second == [2, 3]
            with pytest.raises(EngineDownError, match="lost"):
                await tokens(streams["b"])
        else:
            engine.give("b", 4, "length")
            assert await second == [2, 3, 4]

    asyncio.run(run())
