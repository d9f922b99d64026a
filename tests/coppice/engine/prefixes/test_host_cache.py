"""The prefix cache's host tier, and the places at which a hybrid can resume."""

import time

import pytest
import torch

from coppice import Request, SamplingParams
from coppice.engine.prefixes import cache
from coppice.engine.prefixes.tier import HALF_LIFE_SECONDS
from coppice.steps.moves import Location, Restore, Save
from coppice.workers.offload import lane, mover
from tests.checkpoints import DEVICE, greedy, random_prompt
from tests.conversations import ROOM_FOR_FOUR, ask, share_found, take_turns
from tests.coppice.engine.prefixes.simulated import cached, simulated
from tests.engines import deltas_of, tokens_of
from tests.simulator import next_token


def test_twelve_conversations_on_a_cache_for_four_lose_nothing(hybrid):
    turns = take_turns(hybrid.engine(**ROOM_FOR_FOUR))
    assert share_found(turns) == 1 and all(turn.reuse.from_host == turn.cached for turn in turns)
    cold = hybrid.engine(enable_prefix_caching=False)
    assert [turn.rounds for turn in turns[12:]] == [ask(cold, turn.prompt).rounds for turn in turns[12:]]


@pytest.mark.parametrize("on_device", [True, False])
@pytest.mark.parametrize("answer", [9, 10, 30])  # the state then covers 128, 129 and 149 tokens
@pytest.mark.parametrize(("family", "speculation"), [("hybrid", "tree"), ("hybrid", "off"), ("llama", "tree")])
def test_an_answer_is_not_prefilled_again(tiny, family, speculation, answer, on_device):
    engine = tiny(family).engine(speculation=speculation, num_gpu_blocks_override=5, prefix_snapshots=2)
    first = ask(engine, random_prompt(120), answer)
    if not on_device:
        ask(engine, random_prompt(300, seed=1))
    prompt = first.prompt + first.answer + random_prompt(5)
    turn, cold = ask(engine, prompt), ask(engine, prompt, cache_salt="cold")
    assert turn.cached == (119 + answer if family == "hybrid" else 128)
    assert turn.reuse.from_host == (0 if on_device else turn.cached)
    assert (turn.answer, turn.rounds) == (greedy(tiny(family).oracle, prompt, 8), cold.rounds)


def test_two_requests_can_go_on_from_one_answer(hybrid):
    engine = hybrid.engine()
    first = ask(engine, random_prompt(120), 30)
    prompts = [first.prompt + first.answer + random_prompt(5, seed) for seed in range(2)]
    requests = [Request(str(i), prompt, SamplingParams(max_tokens=1)) for i, prompt in enumerate(prompts)]
    got = [(delta.cached_tokens, delta.token_ids) for (delta,) in deltas_of(engine, *requests)]
    assert got == [(149, greedy(hybrid.oracle, prompt, 1)) for prompt in prompts]


@pytest.mark.parametrize(("edited_at", "resumed_at"), [(100, 0), (4096, 4096), (9000, 8192), (12287, 8192)])
def test_an_edit_in_a_long_history_costs_little_of_what_comes_before_it(hybrid, edited_at, resumed_at):
    engine, history = simulated(hybrid, 220, 999, prefix_snapshots=2), random_prompt(14000)
    cached(engine, history)
    edited = [*history[:edited_at], 95 - history[edited_at], *history[edited_at + 1 :]]
    (deltas,) = deltas_of(engine, Request("a", edited, SamplingParams(max_tokens=1)))
    assert (deltas[0].cached_tokens, deltas[0].reuse.parted_at) == (resumed_at, edited_at // 64 * 64)


@pytest.mark.parametrize("family", ["hybrid", "llama"])
def test_short_requests_do_not_push_out_a_long_conversation_until_it_is_old(tiny, family, monkeypatch):
    now = [0]
    monkeypatch.setattr(cache.time, "time", lambda: now[0])
    engine, long = simulated(tiny(family), 34, 40), random_prompt(2049)

    def after_titles(first_seed):
        for seed in range(first_seed, first_seed + 60):
            cached(engine, random_prompt(129, seed))
        return cached(engine, long)

    cached(engine, long)
    now[0] += 3 * HALF_LIFE_SECONDS
    assert after_titles(1) == 2048
    now[0] += 5 * HALF_LIFE_SECONDS
    assert after_titles(100) == 0


def test_old_turns_give_way_before_another_conversation_does(hybrid):
    engine, other, history = simulated(hybrid, 45, 62, prefix_snapshots=2), random_prompt(641, 1), random_prompt(1281)
    cached(engine, other)
    for turn in range(20):
        history += random_prompt(64, seed=turn + 2)
        assert cached(engine, history) == (len(history) - 65 if turn else 0)
    assert cached(engine, other) == 640


@pytest.mark.parametrize("repeats_answers", [False, True])
def test_agents_that_take_turns_need_about_one_snapshot_each_on_the_device(hybrid, repeats_answers):
    engine = simulated(hybrid, 200, 999, prefix_snapshots=6)
    histories = [random_prompt(130, seed) for seed in range(4)]
    for turn in range(5):
        for history in histories:
            history += random_prompt(70, seed=9 + turn)
            (deltas,) = deltas_of(engine, Request("a", history, SamplingParams(max_tokens=70, ignore_eos=True)))
            history += tokens_of(deltas) if repeats_answers else [95 - deltas[0].token_ids[0]]
            assert turn < 2 or (deltas[0].cached_tokens and not deltas[0].reuse.from_host)


def test_a_system_prompt_is_read_no_third_time_though_the_tier_is_full(hybrid, monkeypatch):
    monkeypatch.setattr(cache, "SNAPSHOT_INTERVAL", 256)
    engine, system = simulated(hybrid, 45, 62, prefix_snapshots=2), random_prompt(1100)
    for seed in (1, 2, 3):
        cached(engine, random_prompt(1150, seed))
    found = []
    for agent in range(4):
        history = system + random_prompt(200, 10 + agent)
        found.append(cached(engine, history))
        for turn in range(3):
            history += random_prompt(64, 20 + turn)
            cached(engine, history)
    assert found == [0, 0, 1088, 1088]


def test_a_hybrid_prompt_too_long_for_the_tier_evicts_nothing(hybrid):
    engine, kept = simulated(hybrid, 40, 20), random_prompt(641)
    assert [cached(engine, prompt) for prompt in (kept, random_prompt(2500, 1), kept)] == [0, 0, 640]


def test_streams_go_on_and_short_requests_pass_while_a_prefix_is_restored(hybrid):
    engine, long = simulated(hybrid, 20, 999), random_prompt(641)
    cached(engine, long)
    cached(engine, random_prompt(1270, 1))
    simulator = engine._executor
    simulator.restores_hang = True
    for name, prompt in (("long", long), ("short", [1, 2])):
        engine.add(Request(name, prompt, SamplingParams(max_tokens=9, ignore_eos=True)))
    meanwhile = [delta for _ in range(20) for delta in engine.step()]
    assert {delta.request_id for delta in meanwhile} == {"short"} and meanwhile[-1].finish_reason
    simulator.restores_hang = False
    later = [delta for _ in range(99) for delta in engine.step()]
    assert (later[0].cached_tokens, later[-1].finish_reason, engine.busy) == (640, "length", False)


def test_a_prefix_is_not_searched_for_again_while_it_is_restored(hybrid, monkeypatch):
    engine, long = simulated(hybrid, 20, 999), random_prompt(641)
    cached(engine, long)
    cached(engine, random_prompt(1270, 1))
    engine._executor.restores_hang = True
    engine.add(Request("long", long, SamplingParams()))
    engine.step()
    searches = []
    monkeypatch.setattr(cache, "search", lambda *arguments: searches.append(arguments))
    assert not engine.step() and engine.busy and not searches


@pytest.mark.parametrize("buffer_bytes", [64, 1000, 5000, 2**20])
def test_entries_come_back_whole_in_pieces_or_in_batches(monkeypatch, buffer_bytes):
    """The tensors are strided, as a cache's are. A page has 1,536 bytes."""
    monkeypatch.setattr(lane, "BATCH_BYTES", buffer_bytes)
    monkeypatch.setattr(lane, "_gathers", lambda _: True)  # as on a GPU
    pages = [torch.randn(3, 5, 20, 3, 16, device=DEVICE).bfloat16().movedim(2, 0), torch.randn(20, 24, device=DEVICE)]
    slots = [torch.randn(7, 2, 90, device=DEVICE).movedim(1, 0)]
    moving = mover.Mover("rank0", pages, slots, torch.device(DEVICE), None)
    saved = {f"page {number}": Location(False, number) for number in range(10)} | {"snapshot": Location(True, 0)}
    moving.run([Save(name, location, to_host=True, to_disk=False) for name, location in saved.items()])
    moving.run(
        [Restore(1, {name: Location(kind, 1 if kind else 19 - number) for name, (kind, number) in saved.items()})]
    )
    while (failed := moving.restored(1)) is None:
        time.sleep(0.001)
    assert not failed and all(torch.equal(tensor, tensor.flip(0)) for tensor in (*pages, *slots))


def test_a_restore_that_hangs_stops_the_engine_and_names_the_setting(hybrid):
    engine, long = simulated(hybrid, 20, 999, step_timeout=0.01), random_prompt(641)
    cached(engine, long)
    cached(engine, random_prompt(1270, 1))
    engine._executor.restores_hang = True
    with pytest.raises(TimeoutError, match="disk_cache_dir"):
        cached(engine, long)


@pytest.mark.parametrize("family", ["hybrid", "llama"])
@pytest.mark.parametrize("steps", [0, 1, 2, 4, 8, 99])
def test_nothing_outlives_a_clearing_and_requests_go_on(tiny, tmp_path, family, steps):
    """It comes while a prefix is restored, while a prompt is read, while answers are written, or after all that."""
    engine = simulated(tiny(family), 20, 999, disk_cache_dir=str(tmp_path), max_num_batched_tokens=128)
    simulator, prompts = engine._executor, [random_prompt(641), random_prompt(1270, 1), random_prompt(300, 2)]
    for prompt in prompts[:2]:
        cached(engine, prompt)
    simulator.restores_hang = steps < 4
    sampling, answers = SamplingParams(max_tokens=70, ignore_eos=True), {"0": [], "2": []}
    for name in answers:
        engine.add(Request(name, prompts[int(name)], sampling))
    deltas = [delta for _ in range(steps) for delta in engine.step()]
    waiting = set(engine._admitter._waiting)
    engine._cache.clear()
    simulator.restores_hang = False
    later = []
    while engine.busy:
        later += engine.step()
    for delta in deltas + later:
        answers[delta.request_id] += delta.token_ids
    for name, answer in answers.items():
        assert answer == [next_token(prompts[int(name)] + answer[:count]) for count in range(70)]
    assert not any(delta.cached_tokens for delta in later if delta.request_id in waiting)
    assert engine.counts()["free_pages"] == 20
    assert waiting or not (simulator.host or simulator.disk)
    assert not any(cached(engine, prompt) for name, prompt in enumerate(prompts) if str(name) not in waiting)
