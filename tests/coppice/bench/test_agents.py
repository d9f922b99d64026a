"""`coppice bench agents`, against stand-in servers."""

import json
from collections import defaultdict
from itertools import pairwise

import pytest

from coppice.bench import agents, client
from coppice.cli import main

SMALL = ("--start-tokens=500", "--turn-tokens=200", "--context=3000", "--max-tokens=20")


@pytest.fixture
def bench(capsys):
    return lambda *flags: (main(["bench", "agents", *flags]), *capsys.readouterr())


def conversations(server):
    """Each one's requests, as lists of messages. The first request only warms the server up."""
    by_opening = defaultdict(list)
    for body in server.seen[1:]:
        by_opening[body["messages"][0]["content"][:32]].append(body["messages"])
    return by_opening


def test_each_server_gets_the_same_conversations_which_grow_up_to_the_context(serve, bench):
    ours, other = serve("coppice", context=3000), serve("vllm", context=3000)
    status, printed, _ = bench(f"--url=new={ours.url}", f"--url=old={other.url}", *SMALL, "--concurrency=1,3", "--json")
    runs = json.loads(printed)["runs"]
    assert status == 0 and [(run["name"], run["concurrency"]) for run in runs] == [
        (name, count) for name in ("new", "old") for count in (1, 3)
    ]
    assert all(2000 < run["longest_prompt_tokens"] <= 2980 for run in runs)
    assert conversations(ours) == conversations(other) and len(conversations(ours)) == 4
    for requests in conversations(ours).values():
        assert len(requests) > 2 and all(later[:-2] == earlier for earlier, later in pairwise(requests))


def test_a_second_run_shares_no_prefix_with_the_first(serve, bench):
    servers = [serve("vllm", context=3000) for _ in range(2)]
    tables = [bench("--url", server.url, *SMALL, "--concurrency=1")[1] for server in servers]
    assert not conversations(servers[0]).keys() & conversations(servers[1]).keys()
    assert all(name in tables[0] for name in ("cold s", "turn ms", "first ms", "pause ms"))


def test_agents_share_a_system_prompt_which_counts_towards_the_context(serve, bench):
    server = serve("vllm", context=3000)
    status, printed, _ = bench("--url", server.url, *SMALL, "--system-tokens=1000", "--concurrency=2", "--json")
    systems, tasks = ({body["messages"][place]["content"] for body in server.seen[1:]} for place in (0, 1))
    assert status == 0 and len(tasks) == 2 and [len(text) // 100 for text in systems] == [40]
    assert 2400 < json.loads(printed)["runs"][0]["longest_prompt_tokens"] <= 2980


def test_the_cold_turn_is_reported_apart(serve, bench, monkeypatch):
    async def ask(_, body):
        cold = len(body["messages"]) == 1
        return client.Answer(None, 200, 9 if cold else 1, 12 if cold else 3, {"completion_tokens": 5}, {}, 0.5 + cold)

    monkeypatch.setattr(client, "ask", ask)
    (run,) = json.loads(bench("--url", serve("coppice").url, *SMALL, "--concurrency=2", "--json")[1])["runs"]
    keys = ("cold_first_token_median", "first_token_p95", "turn_p95", "longest_pause")
    assert [run[f"{key}_seconds"] for key in keys] == [9, 1, 3, 1.5]


@pytest.mark.parametrize("context", [100, 1500])
def test_a_server_with_too_short_a_context_fails_each_agent_once(serve, bench, caplog, context):
    status, table, _ = bench("--url", serve("coppice", context=context).url, *SMALL, "--concurrency=2")
    assert status == 1 and " 2/" in table and "too long" in caplog.text


def test_no_prompt_is_a_table_of_numbers():
    code = agents._code()
    prompts = [code[start : start + 16_384] for start in range(0, len(code), 16_384)]
    assert len(prompts) > 100 and max(sum(map(prompt.count, "0123456789")) for prompt in prompts) < 1000


def test_a_prompt_longer_than_all_the_code_goes_round_it(monkeypatch):
    monkeypatch.setattr(agents, "_code", lambda: "abc")
    first = next(agents.AgentLoad(10, 1, 99, None, {}, "").user_messages("one"))
    assert first.split("\n")[3] in "abc" * 15 and len(first.split("\n")[3]) == 40


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "no server is given"),
        (["--context=4096"], "no room for a turn"),
        (["--system-tokens=49000"], "no room for a turn"),
        (["--concurrency="], "concurrency is empty"),
        (['--extra-body={"max_tokens": null}'], "give --max-tokens"),
    ],
)
def test_bad_flags_are_named(serve, bench, flags, message):
    server = serve("coppice")
    status, printed, error = bench(*flags, *["--url", server.url] * bool(flags))
    assert (status, printed, server.seen) == (2, "", []) and message in error
