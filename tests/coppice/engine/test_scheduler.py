"""The host side under random traffic, with plans running ahead of results as they do on a GPU."""

import random

import pytest

from coppice import Engine, Request, SamplingParams
from coppice.engine.admission import MOST_PASSES
from coppice.engine.prefill_costs import PrefillCosts
from coppice.engine.tree_size import TreeSizer
from coppice.pair import resolve
from coppice.workers.shapes import Shapes, round_shapes
from tests.simulator import Simulator, next_token

STOP = 0


def as_on_gpu(monkeypatch, alone, launching=0.0, attending=0.0, round_seconds=1.0):
    """The engine gets a GPU's shapes, and these costs in place of timed ones."""
    engine = "coppice.engine.engine"
    monkeypatch.setattr(f"{engine}.round_shapes", lambda *values, on_gpu: round_shapes(*values, on_gpu=True))
    monkeypatch.setattr(f"{engine}.time_rounds", lambda _, shapes: dict.fromkeys(shapes, round_seconds))
    monkeypatch.setattr(f"{engine}.time_prefills", lambda _, shapes: PrefillCosts(shapes, alone, launching, attending))


@pytest.mark.parametrize("seed", range(90))
def test_every_request_gets_its_own_tokens_and_nothing_leaks(tiny, seed, monkeypatch, tmp_path):
    rng = random.Random(seed)
    if seed % 5:
        as_on_gpu(monkeypatch, {64: 1, 256: 2}, launching=seed % 7, round_seconds=(1 + seed % 4) / 4)
    config = tiny("hybrid" if seed % 2 else "llama").config(
        prefix_snapshots=rng.randint(1, 4),
        tree_nodes=rng.choice([1, 5, 256, "auto"]),
        max_num_seqs=rng.randint(1, 12),
        max_num_batched_tokens=rng.choice([7, 64, 999] if seed < 60 else [64, 100, 999]),
        exact=seed >= 60,
        host_cache_gb=rng.choice([0, 9, 30, 999]) / 1024,
        disk_cache_dir=rng.choice([None, str(tmp_path)]),
        disk_cache_gb=rng.choice([12, 999]) / 1024,
    )
    pages = rng.randint(6, 20)
    monkeypatch.setattr("coppice.engine.prefixes.cache.SNAPSHOT_INTERVAL", 128)
    engine = Engine(config, _executor=(simulator := Simulator(resolve(config), pages, seed % 3, rng, loss=0.1)))
    wanted, got, texts, cached = {}, {}, [[1] * 70], 0
    for step in range(20_000):
        if len(wanted) < 25 and rng.random() < (0.3 if seed % 60 < 30 else 0.03):
            start, count = rng.choice(texts[-9:])[: rng.choice([0, 70, 128, 190, 195])], rng.randint(1, 126)
            prompt = start + [rng.randrange(96) for _ in range(rng.randint(not start, 60))]
            text = list(prompt)
            while len(text) < len(prompt) + count and (text == prompt or text[-1] != STOP):
                text.append(next_token(text))
            wanted[str(step)], got[str(step)] = text[len(prompt) :], []
            texts.append(text)
            sampling = SamplingParams(max_tokens=count, stop_token_ids=(STOP,), tree_nodes=rng.choice([None, 1]))
            engine.add(Request(str(step), prompt, sampling, priority=step % 3))
        if wanted and rng.random() < 0.01:
            engine.abort(victim := rng.choice(list(wanted)))
            wanted[victim] = wanted[victim][: len(got[victim])]
        for delta in engine.step():
            got[delta.request_id] += delta.token_ids
            cached += delta.cached_tokens
        if len(wanted) == 25 and not engine.busy:
            break
    assert got == wanted and cached
    assert bool(engine.counts()["mixed_steps"]) == (config.max_num_seqs > 1 and not config.exact)
    assert (engine.busy, engine.counts()["free_pages"]) == (False, pages)
    for tier, held in (("host", simulator.host), ("disk", simulator.disk)):
        mebibytes = sum(2 if name.startswith("s") else 1 for name in held)
        cap = 1024 * getattr(config, f"{tier}_cache_gb")
        assert mebibytes == engine.counts()[f"{tier}_cache_bytes"] // 2**20 <= cap


@pytest.mark.parametrize(
    ("lengths", "steps"), [([5, 9, 40], [1, 1, 1]), ([5, 9, 40, 3], [4]), ([5, 65], [2])], ids=["few", "many", "long"]
)
def test_short_prompts_get_a_step_each_while_that_is_sooner(tiny, monkeypatch, lengths, steps):
    as_on_gpu(monkeypatch, {32: 1, 64: 2, 128: 4}, launching=4.5)
    config, spans = tiny("llama").config(tree_nodes=4, max_num_seqs=4, max_num_batched_tokens=999), []
    engine = Engine(config, _executor=(simulator := Simulator(resolve(config), 9, 0, random.Random(0))))
    for length in lengths:
        engine.add(Request(str(length), [length] * length, SamplingParams(max_tokens=1)))
    while engine.step() and simulator.last.spans:
        spans.append(len(simulator.last.spans))
    assert spans == steps


def prefill_steps(model, requests, **settings):
    """Each prefill step's spans, as (first token, length). `requests` says which are added before which step."""
    config = model.config(tree_nodes=4, max_num_seqs=4, **{"max_num_batched_tokens": 128} | settings)
    engine = Engine(config, _executor=(simulator := Simulator(resolve(config), 200, 0, random.Random(0))))
    steps = []
    for number in range(10**4):
        for prompt, max_tokens in requests.get(number, ()):
            engine.add(
                Request(
                    f"{number} {prompt[0]} {len(prompt)}",
                    prompt,
                    SamplingParams(max_tokens=max_tokens, ignore_eos=True),
                )
            )
        if not engine.busy:
            break
        engine.step()
        if simulator.last.spans:
            steps.append([(span.tokens[0], len(span.tokens)) for span in simulator.last.spans])
    return steps


@pytest.mark.parametrize("family", ["llama", "hybrid"])
def test_a_short_prompt_passes_long_ones(tiny, family):
    steps = prefill_steps(tiny(family), {0: [([1] * 3840, 1), ([2] * 3840, 1)], 2: [([3] * 100, 1)]})
    owners = [spans[0][0] for spans in steps]
    start = [1, 1, 3, 1]
    rest = owners[len(start) :]
    assert owners[: len(start)] == start and rest == sorted(rest) and set(rest) == {1, 2}


def test_a_prompt_that_is_nearly_as_long_as_the_leader_leaves_the_passing_to_short_ones(tiny, monkeypatch):
    as_on_gpu(monkeypatch, MILLISECOND_A_ROW, round_seconds=0.03)
    arrivals = {0: [([9], 400)], 1: [([1] * 2048, 1), ([2] * 1700, 1)], 4: [([3] * 100, 1)]}
    owners = [spans[0][0] for spans in prefill_steps(tiny("llama"), arrivals, max_num_batched_tokens=2048)[1:]]
    assert owners.index(3) <= 4 and (others := [one for one in owners if one != 3]) == sorted(others)


def test_endless_short_prompts_leave_a_long_one_every_other_step(tiny):
    arrivals = {step: [([3 + step] * 100, 1)] for step in range(1, 80)} | {0: [([1] * 3840, 1)]}
    has_long = [spans[0][0] == 1 for spans in prefill_steps(tiny("llama"), arrivals)]
    assert has_long[:59] == [True, False] * 29 + [True] and sum(has_long) == 30


def test_a_prompt_does_not_pass_one_that_is_about_to_compute_its_prefix(tiny):
    steps = prefill_steps(tiny("llama"), {0: [([1] * 3840, 1), ([1] * 256 + [2], 1)]})
    assert sum(length for spans in steps for _, length in spans) == 3840 + 1 and steps[2] == [(2, 1)]


LONG = ([1] * 2048, 1)
MILLISECOND_A_ROW = {32: 0.032, 2048: 2.048}


def beside_a_stream(model, **settings):
    """The lengths of a long prompt's spans."""
    steps = prefill_steps(model, {0: [([2], 400)], 1: [LONG]}, max_num_batched_tokens=1024, **settings)
    return [length for ((_, length),) in steps[1:]]


def test_a_prompt_that_nobody_waits_for_gets_whole_steps(tiny, monkeypatch):
    as_on_gpu(monkeypatch, MILLISECOND_A_ROW)
    assert prefill_steps(tiny("llama"), {0: [LONG]}, max_num_batched_tokens=1024) == [[(1, 1024)]] * 2


@pytest.mark.parametrize(("round_seconds", "rows"), [(9, 1028), (0.14, 512), (0.07, 256), (0.001, 256)])
def test_a_mixed_step_fills_the_largest_graph_that_leaves_streams_their_share(tiny, monkeypatch, round_seconds, rows):
    """A round of 0.14 s allows 0.667 s, of which 0.108 s go to what its trees do not share with the span."""
    as_on_gpu(monkeypatch, MILLISECOND_A_ROW, round_seconds=round_seconds)
    assert beside_a_stream(tiny("llama"))[0] == rows - 4


def test_spans_shorten_as_their_context_grows(tiny, monkeypatch):
    as_on_gpu(monkeypatch, MILLISECOND_A_ROW, attending=1e-6, round_seconds=0.2)
    assert beside_a_stream(tiny("llama"))[:5] == [508, 380, 380, 252, 252]


@pytest.mark.parametrize(("seconds", "chunk"), [(0.01, 1024), (0.35, 256), (9, 128)])
def test_with_exact_streams_wait_for_spans_of_a_set_time(tiny, monkeypatch, seconds, chunk):
    as_on_gpu(monkeypatch, {256: seconds})
    assert beside_a_stream(tiny("llama"), exact=True) == [chunk] * (2048 // chunk)


@pytest.mark.parametrize(("asked", "shapes"), [(None, {(4, 32)}), (8, {(4, 32)}), (64, {(0, 0), (3, 64)})])
def test_every_stream_rides_with_each_span_unless_it_asked_for_a_larger_tree(tiny, monkeypatch, asked, shapes):
    as_on_gpu(monkeypatch, MILLISECOND_A_ROW, round_seconds=0.1)
    config = tiny("llama").config(tree_nodes="auto", max_num_seqs=8)
    engine = Engine(config, _executor=(simulator := Simulator(resolve(config), 200, 0, random.Random(0))))
    for name in "abc":
        engine.add(Request(name, [ord(name) % 96], SamplingParams(max_tokens=900, ignore_eos=True, tree_nodes=asked)))
        engine.step()
    engine.step()
    engine.add(Request("long", LONG[0], SamplingParams(max_tokens=1)))
    seen = set()
    while "long" not in (served := {delta.request_id for delta in engine.step()}):
        seen.add((len(simulator.last.tree_slots), simulator.last.nodes))
        assert served == (set("abc") if simulator.last.nodes else set())
    assert seen == shapes


@pytest.mark.parametrize(("launching", "length", "unpadded"), [(0.1, 600, True), (0.1, 640, False), (0.5, 600, False)])
def test_a_long_span_is_padded_only_where_launching_would_hold_the_device_up(
    tiny, monkeypatch, launching, length, unpadded
):
    as_on_gpu(monkeypatch, MILLISECOND_A_ROW, launching)
    config = tiny("llama").config()
    engine = Engine(config, _executor=(simulator := Simulator(resolve(config), 20, 0, random.Random(0))))
    engine.add(Request("", [1] * length, SamplingParams(max_tokens=1)))
    assert engine.step() and simulator.last.unpadded == unpadded


def settled_size(costs, gains, believed=None, sizer=None):
    """The size chosen most often late in a run, where tree size i adds `gains[i - 1]` tokens to the one below."""
    rng, sizes, chosen = random.Random(0), list(costs), []
    sizer = sizer or TreeSizer(
        Shapes(dict.fromkeys(sizes, (1,)), tuple(sizes), ()),
        {(1, nodes): cost for nodes, cost in (believed or costs).items()},
    )
    for _ in range(1500):
        chosen.append(nodes := sizer.choose(1))
        sizer.observe(
            nodes, [[0, *(low for low, gain in zip(sizes, gains, strict=False) if low < nodes and rng.random() < gain)]]
        )
        sizer.observe_time(1, nodes, costs[nodes])
    return max(sizes, key=chosen[-300:].count), sizer


def test_tree_size_follows_acceptance_and_cost():
    flat, steep = {1: 15, 4: 17, 16: 17.2, 64: 17.8}, {1: 15, 4: 17, 16: 30, 64: 90}
    size, sizer = settled_size(flat, [0, 0, 0])
    assert size == 1
    assert settled_size(flat, [0.9, 0.7, 0.5], sizer=sizer)[0] == 64  # a drafter that becomes useful is taken up again
    assert settled_size(steep, [0.9, 0.7, 0.5])[0] == 4
    assert settled_size(steep, [0.9, 0.7, 0.5], believed=flat)[0] == 4  # costs are corrected from real rounds


def test_an_earlier_priority_passes_in_the_queue_and_no_one_is_starved(tiny):
    config = tiny("llama").config(max_num_seqs=1, tree_nodes=1)
    engine, order = Engine(config, _executor=Simulator(resolve(config), 8, 0, random.Random(0))), []

    def add(name, priority):
        engine.add(Request(name, [1, 2], SamplingParams(max_tokens=1), priority=priority))

    for name, priority in (("agent", 1), ("batch", 5), ("second agent", 1), ("chat 0", 0), ("urgent", -1)):
        add(name, priority)
    while engine.busy:
        for delta in engine.step():
            order.append(delta.request_id)
            if len(order) < 3 * MOST_PASSES:  # there is always a chat that would go first
                add(f"chat {len(order)}", 0)
    assert order[:3] == ["urgent", "chat 0", "chat 1"]
    assert order.index("agent") < order.index("second agent") < order.index("batch") == MOST_PASSES + 1
