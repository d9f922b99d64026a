"""When the router's loop lets a request's deltas go. The test says when each step ends, so no clock is read."""

import asyncio
import threading
from queue import SimpleQueue

import pytest

from coppice import Delta, Request, SamplingParams
from serve_app import callers
from serve_app.loop import EngineDownError, EngineLoop


class Puppet:
    learns = False

    def __init__(self, expected):
        self.expected, self.added, self.steps = expected, 0, SimpleQueue()

    @property
    def busy(self):
        return self.added == self.expected

    def add(self, request):
        self.added += 1

    def abort(self, request_id):
        pass

    def follow_free_memory(self):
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


def test_others_go_on_while_a_grammar_compiles_and_its_choices_ask_together():
    async def run():
        asked = []
        ready = threading.Event()
        loop = EngineLoop(engine := Puppet(1), lambda grammar: asked.append(grammar) or ready.wait(20))
        constrained = [Request(name, [1], SamplingParams(grammar="g"), grammar_is_tried=True) for name in "bc"]
        streams = [loop.batches(request) for request in (*constrained, Request("a", [1]))]
        *waiting, free = (asyncio.create_task(tokens(stream)) for stream in streams)
        engine.give("a", 1)
        assert await free == [1] and engine.added == 1
        engine.expected = 3
        engine.steps.put([])  # in case it is in a step
        ready.set()
        while engine.added < 3:
            await asyncio.sleep(0.01)
        engine.give("bc", 2)
        assert await asyncio.gather(*waiting) == [[2], [2]] and asked == ["g"]

    asyncio.run(run())


def test_the_requests_of_a_dead_caller_are_aborted(monkeypatch):
    monkeypatch.setattr(callers, "_CHECK_SECONDS", 0)
    monkeypatch.setattr(callers, "actors", lambda actor: {"State": actor})

    async def run():
        loop = EngineLoop(engine := Puppet(None))
        aborted = []
        engine.abort = aborted.append
        watcher = callers.Callers(loop.abandon)
        with watcher.waiting_for("a", "ALIVE"), watcher.waiting_for("b", "DEAD"):
            while not aborted:
                await asyncio.sleep(0.01)
        assert set(aborted) == {"b"}

    asyncio.run(asyncio.wait_for(run(), 20))
