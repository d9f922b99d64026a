"""The host side under random traffic, with plans running ahead of results as they do on a GPU."""

import random

import pytest

from coppice import Engine, Request, SamplingParams
from coppice.engine.prefill_costs import PrefillCosts
from coppice.engine.tree_size import TreeSizer
from coppice.pair import resolve
from coppice.workers.shapes import Shapes
from tests.simulator import Simulator, next_token

STOP = 0


@pytest.mark.parametrize("seed", range(90))
def test_every_request_gets_its_own_tokens_and_nothing_leaks(tiny, seed, monkeypatch, tmp_path):
    rng = random.Random(seed)
    monkeypatch.setattr("coppice.engine.engine.time_prefills", lambda *_: PrefillCosts({64: 1, 256: 2}, seed % 7))
    config = tiny("hybrid" if seed % 2 else "llama").config(
        prefix_snapshots=rng.randint(1, 4),
        tree_nodes=rng.choice([1, 5, 256]),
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
            engine.add(Request(str(step), prompt, sampling))
        if wanted and rng.random() < 0.01:
            engine.abort(victim := rng.choice(list(wanted)))
            wanted[victim] = wanted[victim][: len(got[victim])]
        for delta in engine.step():
            got[delta.request_id] += delta.token_ids
            cached += delta.cached_tokens
        if len(wanted) == 25 and not engine.busy:
            break
    assert got == wanted and cached
    assert (engine.busy, engine.counts()["free_pages"]) == (False, pages)
    for tier, held in (("host", simulator.host), ("disk", simulator.disk)):
        mebibytes = sum(2 if name.startswith("s") else 1 for name in held)
        cap = 1024 * getattr(config, f"{tier}_cache_gb")
        assert mebibytes == engine.counts()[f"{tier}_cache_bytes"] // 2**20 <= cap


@pytest.mark.parametrize(
    ("lengths", "steps"), [([5, 9, 40], [1, 1, 1]), ([5, 9, 40, 3], [4]), ([5, 65], [2])], ids=["few", "many", "long"]
)
def test_short_prompts_get_a_step_each_while_that_is_sooner(tiny, monkeypatch, lengths, steps):
    monkeypatch.setattr("coppice.engine.engine.time_prefills", lambda *_: PrefillCosts({32: 1, 64: 2}, 4.5))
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


def test_endless_short_prompts_leave_a_long_one_every_other_step(tiny):
    arrivals = {step: [([3 + step] * 100, 1)] for step in range(1, 80)} | {0: [([1] * 3840, 1)]}
    has_long = [spans[0][0] == 1 for spans in prefill_steps(tiny("llama"), arrivals)]
    assert has_long[:59] == [True, False] * 29 + [True] and sum(has_long) == 30


def test_a_prompt_does_not_pass_one_that_is_about_to_compute_its_prefix(tiny):
    steps = prefill_steps(tiny("llama"), {0: [([1] * 3840, 1), ([1] * 256 + [2], 1)]})
    assert sum(length for spans in steps for _, length in spans) == 3840 + 1 and steps[2] == [(2, 1)]


@pytest.mark.parametrize(("seconds", "chunk"), [(0.01, 1024), (0.15, 128), (9, 64)])
def test_chunks_are_sized_by_time_only_while_others_decode(tiny, monkeypatch, seconds, chunk):
    monkeypatch.setattr("coppice.engine.engine.time_prefills", lambda *_: PrefillCosts({64: seconds}, 0))
    long = ([1] * 2048, 1)
    assert prefill_steps(tiny("llama"), {0: [long]}, max_num_batched_tokens=1024) == [[(1, 1024)]] * 2
    beside_a_stream = prefill_steps(tiny("llama"), {0: [([2], 400)], 1: [long]}, max_num_batched_tokens=1024)
    assert beside_a_stream[1:] == [[(1, chunk)]] * (2048 // chunk)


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
