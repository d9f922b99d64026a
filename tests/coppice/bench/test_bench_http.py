"""`coppice bench` against stand-in servers whose numbers are known. test_replicas.py runs it on a real one."""

import asyncio
import json
import statistics
from collections import Counter
from contextlib import contextmanager
from itertools import pairwise
from types import SimpleNamespace

import httpx
import pytest
import yaml

from coppice.bench import client, compare, report
from coppice.bench.client import Answer, Server, summarise
from coppice.cli import main
from coppice.config import ServerConfig
from tests.parity import PAIR
from tests.servers import free_port


@pytest.fixture
def bench(tmp_path, capsys):
    def run(*flags, prompts=tuple("abcdefgh")):
        (tmp_path / "p.json").write_text(json.dumps(prompts))
        return main(["bench", "--prompts", str(tmp_path / "p.json"), *flags]), *capsys.readouterr()

    return run


def test_two_servers_get_the_same_prompts_and_no_run_reuses_a_cache(serve, bench, tmp_path):
    ours, other, out = serve("coppice", "k"), serve("vllm"), tmp_path / "out"
    flags = [f"--url=new={ours.url}", f"--url=old={other.url}/v1/", "--api-key=k", "--api-key=", f"--output={out}"]
    status, table, _ = bench(*flags, "--num-prompts=4", "--concurrency=1,2", "--tree-sizes=16,64")
    results = json.loads((out / "results.json").read_text())
    runs = {(run["name"], run["concurrency"]): run for run in results["runs"]}
    assert (status, results["format_version"]) == (0, 1)
    assert list(runs) == [(name, level) for name in ("new", "new, off", "new, 16 nodes", "old") for level in (1, 2)]
    keys = ("output_tokens", "tokens_per_round", "acceptance_by_depth")
    assert [runs["new", 2][key] for key in keys] == [28, 3, [1, 0.5, 0.5]]
    assert [runs["old", 2][key] for key in keys] == [28, 2, [0.75, 0.25]] and "2.00  75 25" in table
    assert sorted(body["messages"][0]["content"] for body in other.seen[1:]) == list("abcdefgh")
    measured = [body for body in ours.seen if body["max_tokens"] == 256]
    assert [body["messages"] for body in measured[:4]] == [body["messages"] for body in other.seen[1:5]]
    assert list(Counter(body["cache_salt"] for body in measured).values()) == [4] * 6
    assert yaml.safe_load((out / "best.yaml").read_text()) == {"args": results["best"]["settings"]}
    assert (out / "plots.png").read_bytes().startswith(b"\x89PNG")
    assert "already holds" in bench(*flags)[2]


def test_a_replay_sends_each_turn_and_a_cut_stream_is_a_failure(serve, bench):
    server, roles = serve("vllm"), ["user", "assistant"] * 3
    turns = [
        {"role": role, "content": text} for role, text in zip(roles, ["a", "b", "c", "d", "cut", "e"], strict=True)
    ]
    status, printed, _ = bench("--url", server.url, "--replay", "--json", prompts=[{"messages": turns}])
    (run,) = json.loads(printed)["runs"]
    assert [body["messages"] for body in server.seen[1:]] == [turns[:1], turns[:3], turns[:5]]
    assert (status, run["failed"], run["output_tokens"]) == (1, 1, 14) and "line 1: the stream" in run["first_error"]


def test_modes_are_started_in_turn_with_the_given_flags(serve, bench, monkeypatch):
    commands = []

    @contextmanager
    def started(name, settings):
        commands.append(compare.flags_for(settings))
        yield Server(name, serve("coppice").url + "/v1")

    monkeypatch.setattr(compare, "started", started)
    _, printed, _ = bench(*PAIR, "--no-enable-prefix-caching", "--concurrency=1", "--tree-sizes=8", "--json")
    runs = json.loads(printed)["runs"]
    assert [run["name"] for run in runs] == ["off", "chain", "tree", "tree, 8 nodes"]  # this model has no MTP head
    assert {"--speculation=chain", "--no-enable-prefix-caching", "--dtype=float32"} < set(commands[1])
    assert ServerConfig.from_mapping(runs[-1]["settings"]).tree_nodes == 8


def test_bad_input_is_named_before_anything_is_measured(serve, bench):
    locked = serve("coppice", "k")
    for flags, message in (
        (["--url", "localhost:8000"], "write it like"),
        (["--url", f"http://127.0.0.1:{free_port()}"], "does not answer"),
        (["--url", locked.url], "give its --api-key"),
        (["--url", locked.url, "--url", locked.url], "same name"),
        (["--url", locked.url, "--concurrency=9"], "there are 8 prompts"),
        (["--url", locked.url, "--tree-nodes=9"], "add --compare"),
        ([*PAIR, "--compare=off,fast"], "speculation is 'fast'"),
    ):
        status, printed, error = bench(*flags)
        assert (status, printed) == (2, "") and message in error
    assert not locked.seen


def test_speeds_come_from_the_clocks_and_the_best_is_ours_and_never_failed():
    usage = {"completion_tokens": 11, "prompt_tokens": 4}
    answers = [Answer(None, 200, 1, 2, usage), Answer(None, 200, 3, 7, usage), Answer("broken", 500)]
    row = summarise(answers, 10, Counter())
    keys = ("tokens_per_second", "decode_tokens_per_second", "first_token_median_seconds", "first_token_p95_seconds")
    assert [row[key] for key in keys] == [2.2, 4, 2, 3] and row["tokens_per_round"] is row["cached_tokens"] is None
    runs = [
        ("even", {}, 0, [40, 40]),
        ("lopsided", {}, 0, [10, 100]),
        ("theirs", None, 0, [90, 90]),
        ("failing", {}, 1, [90, 90]),
    ]
    rows = [
        row | {"name": name, "settings": settings, "failed": failed, "tokens_per_second": speed}
        for name, settings, failed, speeds in runs
        for speed in speeds
    ]
    assert report.best(rows)["name"] == "even"


def test_the_longest_pause_is_between_two_pieces_of_text(monkeypatch):
    pieces = [{"role": "assistant"}, {"content": "a"}, {}, {"reasoning": "b"}, {"content": "c"}]
    chunks = [{"choices": [{"delta": delta}]} for delta in pieces]
    chunks += [{"choices": [{"finish_reason": "stop"}]}, {"usage": {"completion_tokens": 3}}]
    reply = httpx.Response(200, text="".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks))
    monkeypatch.setattr(client, "time", SimpleNamespace(perf_counter=iter([1, 20, 23, 27, 28, 29, 99]).__next__))
    answer = Answer()
    asyncio.run(client._read(reply, answer, 0))
    row = summarise([answer], 1, Counter())
    assert [row[f"{key}_seconds"] for key in ("first_token_median", "longest_pause", "turn_median")] == [20, 7, 29]


def test_with_a_rate_no_request_waits_for_another_and_they_are_due_at_random_times(serve, bench, monkeypatch):
    waits, sleep = [], asyncio.sleep

    async def note(seconds):
        waits.extend([seconds] * bool(seconds))
        await sleep(0)

    monkeypatch.setattr(asyncio, "sleep", note)
    prompts = list(map(str, range(50)))
    flags = ("--url", serve("vllm").url, "--request-rate=0.01", "--num-prompts=30", "--json")
    status, printed, _ = bench(*flags, prompts=prompts)
    (run,) = json.loads(printed)["runs"]
    assert (status, run["concurrency"], run["requests"], len(waits)) == (0, 30, 30, 30)
    gaps = [later - earlier for earlier, later in pairwise(waits)]
    assert 70 < statistics.mean(gaps) < 130 and 0.6 < statistics.stdev(gaps) / statistics.mean(gaps) < 1.4


@pytest.mark.parametrize("rate", ["0", "-1", "nan", "fast"])
def test_a_rate_must_be_above_zero(bench, capsys, rate):
    with pytest.raises(SystemExit):
        bench(f"--request-rate={rate}")
    assert "--request-rate" in capsys.readouterr().err.splitlines()[-1]
