"""The host tier shares its container's memory: it stops growing when that is nearly full, and gives memory back."""

import asyncio
import time

import psutil
import pytest
import torch

from coppice import ConfigError, Request, SamplingParams, host_memory
from coppice.engine.prefixes import cache
from coppice.host_memory import Memory
from coppice.steps.moves import Drop, Location, Restore, Save, Trim
from coppice.workers.offload import mover, pool, storage
from serve_app.loop import EngineLoop
from tests.checkpoints import DEVICE, random_prompt
from tests.conversations import ROOM_FOR_FOUR, ask
from tests.coppice.engine.prefixes.simulated import cached, simulated
from tests.simulator import MIB


class Container:
    """Of 100 MiB. What the simulator holds is free only once the step that dropped it has ended."""

    def __init__(self, monkeypatch):
        self.taken_by_others = self.held = 0
        monkeypatch.setattr(storage, "container_memory", self.memory)
        monkeypatch.setattr(cache, "MEMORY_POLL_SECONDS", 0)

    def memory(self):
        return Memory(100 * MIB, (100 - self.taken_by_others - self.held) * MIB)

    def filled_engine(self, model, size, lookahead=0):
        engine = simulated(model, 20, size, lookahead)
        simulator = engine._executor
        submit = simulator.submit

        def counting(plan):
            result, held = submit(plan), len(simulator.host)
            return lambda: setattr(self, "held", held) or result()

        simulator.submit = counting
        for seed in range(5):
            cached(engine, random_prompt(641, seed))
        assert self.held == 50
        return engine


@pytest.fixture
def container(monkeypatch):
    return Container(monkeypatch)


@pytest.mark.parametrize("lookahead", [0, 2])
@pytest.mark.parametrize(
    ("size", "taken_by_others", "left"),
    [("auto", 33, 50), ("auto", 40, 40), ("auto", 70, 10), ("auto", 95, 0), (50, 39, 50), (50, 43, 44), (50, 70, 17)],
)
def test_it_shrinks_under_pressure_by_no_more_than_it_must(tiny, container, size, taken_by_others, left, lookahead):
    engine = container.filled_engine(tiny("llama"), size, lookahead)
    engine.add(Request("stream", [1, 2], SamplingParams(max_tokens=50, ignore_eos=True)))
    engine.step()
    container.taken_by_others = taken_by_others
    while engine.busy:
        engine.step()
    assert container.held == engine.counts()["host_cache_bytes"] / MIB == left


def test_it_keeps_the_latest_conversations_and_grows_again(tiny, container):
    engine = container.filled_engine(tiny("llama"), "auto")
    container.taken_by_others = 50
    engine.step()
    assert [cached(engine, random_prompt(641, seed)) for seed in (2, 0)] == [640, 0]
    container.taken_by_others = 0
    for seed in range(5, 8):
        cached(engine, random_prompt(641, seed))
    assert container.held == 50


def test_an_idle_server_shrinks_too(tiny, container):
    engine = container.filled_engine(tiny("llama"), "auto")

    async def idle():
        EngineLoop(engine)
        container.taken_by_others = 70
        while container.held > 10:
            await asyncio.sleep(0.01)

    asyncio.run(asyncio.wait_for(idle(), 60))
    assert container.held == 10


def test_what_is_left_after_shrinking_gives_the_same_rounds(hybrid, container, monkeypatch):
    monkeypatch.setattr(pool, "SLAB_BYTES", 2**16)
    engine = hybrid.engine(**ROOM_FOR_FOUR | {"num_gpu_blocks_override": 4, "prefix_snapshots": 2})
    first = [ask(engine, random_prompt(195 + seed, seed)) for seed in range(6)]
    used = engine.counts()["host_cache_bytes"]
    monkeypatch.setattr(storage.Storage, "host_capacity", lambda *_: used // 2)
    engine.step()
    again = [ask(engine, turn.prompt) for turn in reversed(first)][::-1]
    assert [turn.rounds for turn in again] == [turn.rounds for turn in first]
    assert again[0].cached == 0 and again[4].reuse.from_host == 192


def test_dropped_entries_go_back_to_the_system_though_every_slab_had_one_that_stays():
    pages = torch.arange(4, dtype=torch.uint8, device=DEVICE)[:, None].repeat(1, 4 * MIB)
    moving = mover.Mover("rank0", [pages], [], torch.device(DEVICE), None)
    moving.run([Save(str(number), Location(False, number // 16), True, False) for number in range(64)])
    moving.flush()
    before = psutil.Process().memory_info().rss
    moving.run([*(Drop(str(number)) for number in range(64) if number % 16), Trim()])
    assert before - psutil.Process().memory_info().rss > 160 * MIB  # three slabs of four
    moving.run([Restore(1, {str(16 * page): Location(False, 3 - page) for page in range(4)})])
    while (failed := moving.restored(1)) is None:
        time.sleep(0.001)
    assert not failed and pages.amin(1).tolist() == pages.amax(1).tolist() == [3, 2, 1, 0]


def test_a_buffer_is_used_again_only_when_its_last_view_has_gone():
    buffers = pool.Pool(100, torch.device(DEVICE))
    view = buffers.take()[:10]
    address = view.data_ptr()
    assert buffers.take().data_ptr() != address and view.is_pinned() == (DEVICE == "cuda")
    del view
    assert buffers.take().data_ptr() == address


@pytest.mark.parametrize(
    "failing",
    [(pool.Pool, "take"), (mover.Lane, "_together" if DEVICE == "cuda" else "_in_pieces")],
    ids=["host", "device"],
)
def test_a_save_that_finds_no_memory_is_a_miss(hybrid, monkeypatch, caplog, failing):
    def fail(*_):
        raise MemoryError

    engine = hybrid.engine(num_gpu_blocks_override=4, prefix_snapshots=2)
    with monkeypatch.context() as patch:
        patch.setattr(*failing, fail)
        first = ask(engine, random_prompt(200))
        engine._executor.workers.flush()
    ask(engine, random_prompt(200, 1))
    again = ask(engine, first.prompt)
    assert (again.cached, again.rounds) == (0, first.rounds) and "could not be written" in caplog.text


@pytest.mark.parametrize(("taken_by_others", "held"), [(0, 50), (50, 30), (90, 0)])
def test_auto_takes_half_of_the_container_and_leaves_a_fifth_free(tiny, monkeypatch, taken_by_others, held):
    host = {}
    free = lambda: (100 - taken_by_others - len(host)) * MIB  # noqa: E731
    monkeypatch.setattr(storage, "container_memory", lambda: Memory(100 * MIB, free()))
    engine = simulated(tiny("llama"), 20, "auto")
    host = engine._executor.host
    for seed in range(9):
        cached(engine, random_prompt(641, seed))
    assert len(host) == held


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/a/b", {"a/b/memory.max": "max", "a/memory.max": "1000", "a/memory.current": "700"}),
        ("0::/", {"memory.max": "1000", "memory.current": "900", "memory.stat": "anon 5\ninactive_file 200\n"}),
        (
            "4:memory:/not/mounted\n0::/",
            {"memory/memory.limit_in_bytes": "1000", "memory/memory.usage_in_bytes": "700"},
        ),
    ],
)
def test_the_limit_is_that_of_the_container(tmp_path, monkeypatch, membership, files):
    for name, text in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(host_memory, "_GROUPS", tmp_path)
    monkeypatch.setattr(host_memory, "_MEMBERSHIP", tmp_path / "membership")
    assert host_memory.container_memory() == (1000, 300)


@pytest.mark.parametrize("size", [-1, float("nan"), "much", 10**6])
def test_a_size_that_cannot_be_had_is_refused(hybrid, size):
    with pytest.raises(ConfigError, match="host_cache_gb"):
        hybrid.engine(host_cache_gb=size)
