"""No one request can harm the others: limits, admission, and bodies that make no sense."""

import asyncio
import json
import logging
import random
import subprocess
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace

import httpx
import pytest

from coppice.grammar.judge import Judge
from coppice.text.calls.forms import FORMS
from coppice.text.calls.grammars import Grammar
from coppice.text.calls.schema_work import check_schema_work
from coppice.text.messages import Tool
from coppice.text.tokenizer import Tokenizer
from coppice.weights import tokenizer_files
from serve_app.http import door, limits
from serve_app.http.dialects.chat_completions import ChatBody
from serve_app.http.door import Places
from serve_app.http.errors import ApiError
from tests.checkpoints import ROOT
from tests.hostile import PAST_LIMITS, TREE, fuzz_once, nested_definitions, real_tool, saying, with_schema, with_tools
from tests.scripted import CHAT, HELLO, TEMPLATES, serving, with_tags
from tests.serve_app.prometheus import samples
from tests.servers import wait_for

MOST_OPEN = 130


@pytest.fixture(scope="module")
def tagged(tmp_path_factory):
    return with_tags(tmp_path_factory.mktemp("tagged"))


@pytest.fixture(scope="module")
def served(tagged):
    with serving(tagged, 2**18, chat_template=str(TEMPLATES["xml"]), max_open_requests=MOST_OPEN) as pair:
        yield pair


def calls_of(monkeypatch, owner, name):
    """The arguments of each call from now on."""
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given, **named: calls.append(given) or original(*given, **named))
    return calls


@pytest.mark.parametrize("case", PAST_LIMITS)
def test_input_past_a_limit_is_refused_before_it_is_tokenised(script, client, monkeypatch, case):
    route, body, words = PAST_LIMITS[case]
    encoded = calls_of(monkeypatch, Tokenizer, "_encode")
    reply = client.post(route, json=body())
    assert reply.status_code == 400 and words in reply.text, reply.text[:500]
    assert not script.requests and len(reply.text) < 1000
    assert case == "aliases in a tool" or sum(len(text) for _, text, *_ in encoded) < 1000


def test_a_list_of_wrong_items_makes_one_error():
    with pytest.raises(ValueError, match=r"^1 validation error"):
        ChatBody.model_validate_json(json.dumps({"messages": [{"role": "assistant", "tool_calls": [0] * 9}] * 9}))


@pytest.mark.parametrize("seed", range(5))
def test_the_shape_of_json_is_counted_as_a_parser_would(monkeypatch, seed):
    chance = random.Random(seed)
    monkeypatch.setattr(limits, "_BLOCK", chance.choice([1, 2, 7, 64]))
    counts = Counter()

    def text():
        counts["strings"] += 1
        return "".join(chance.choices('\\"[]{},a\n', k=chance.randrange(6))) + str(counts["strings"]) + "\\" * seed

    def value(depth):
        if depth == 4:
            return text()
        counts["containers"] += 1
        items = [value(depth + 1) for _ in range(chance.randint(1, 3))]
        counts["values"] += len(items)
        return items if chance.random() < 0.5 else {text(): item for item in items}

    assert limits.shape_of(json.dumps(value(0)).encode())._asdict() == {**counts, "depth": 4}


def test_what_agents_really_send_is_accepted(client):
    for body in (
        with_tools(*[real_tool(3)] * 200, TREE, tool_choice="required"),
        with_schema(TREE),
        with_schema(nested_definitions(100)),
        saying("{[," * 110_000),  # within a string these are only text
    ):
        reply = client.post("/tokenize" if len(body) == 1 else CHAT, json=body)
        assert reply.status_code == 200, reply.text


def test_a_tools_grammar_and_the_work_on_it_grow_with_its_size():
    def cost(parameters):
        tools = [Tool("a", None, real_tool(parameters))]
        grammar = Grammar(lambda _: None)
        return len(grammar.text([FORMS["xml"].calls(grammar, tools, True)])), check_schema_work(tools)

    assert all(large < 11 * small for small, large in zip(cost(10), cost(100), strict=True))


def test_choices_and_later_requests_share_one_trial_and_nothing_is_fetched(script, client, monkeypatch):
    monkeypatch.setattr(tokenizer_files, "fetch", None)
    trials = calls_of(monkeypatch, Judge, "_try")
    body = with_schema({"allOf": [{"type": "object"}, {"required": ["shared"]}]})
    assert client.post(CHAT, json=body | {"n": 128}).is_success and client.post(CHAT, json=body).is_success
    assert len(trials) == 1 and [request.grammar_is_tried for request in script.requests] == [True] * 129


def test_a_burst_is_admitted_only_up_to_the_limit(script, client):
    async def burst():
        async with httpx.AsyncClient(transport=httpx.ASGITransport(client.app), base_url="http://test") as own:
            sent = [asyncio.create_task(own.post(CHAT, json=HELLO | {"stream": i % 2 == 0})) for i in range(150)]
            while script.open + sum(task.done() for task in sent) < len(sent):
                await asyncio.sleep(0.01)
            script.pause_at = None
            return Counter(reply.status_code for reply in await asyncio.gather(*sent))

    for _ in range(2):  # every place is given back
        script.pause_at = 0
        assert client.portal.call(burst) == {200: MOST_OPEN, 429: 20}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("loss", [{"type": "http.disconnect"}, RuntimeError("the proxy died")], ids=["client", "proxy"])
def test_a_request_ends_when_its_connection_is_lost(script, client, stream, loss):
    unread = [{"type": "http.request", "body": json.dumps(HELLO | {"stream": stream, "n": 100}).encode()}]

    async def receive():
        if unread:
            return unread.pop()
        while script.open < 100:
            await asyncio.sleep(0.01)
        if isinstance(loss, Exception):
            raise loss
        return loss

    async def send(_):
        pass

    script.pause_at = 0
    scope = {"type": "http", "method": "POST", "path": CHAT, "headers": [], "query_string": b""}
    client.portal.call(client.app, scope, receive, send)
    wait_for(lambda: script.open == 0, "the choices to end", 30)
    script.pause_at = None
    assert client.post(CHAT, json=HELLO | {"n": 100}).is_success


@pytest.mark.parametrize("stream", [False, True])
def test_a_reply_that_is_not_read_holds_up_its_own_client_and_no_other(script, client, stream):
    """Serve's proxy takes the whole reply at once, and reports the connection's end when the client has had it."""
    script.text, script.run = "word " * 200, 999
    body = HELLO | {"stream": stream, "n": 100}
    unread, sent, has_read = [{"type": "http.request", "body": json.dumps(body).encode()}], [], threading.Event()

    async def receive():
        while not (unread or has_read.is_set()):
            await asyncio.sleep(0.01)
        return unread.pop() if unread else {"type": "http.disconnect"}

    async def send(message):
        sent.append(message)

    scope = {"type": "http", "method": "POST", "path": CHAT, "headers": [], "query_string": b""}
    replying = client.portal.start_task_soon(client.app, scope | {"client": ("testclient", 1)}, receive, send)
    wait_for(lambda: sent and sent[-1].get("more_body") is False, "the reply's end", 30)
    wait_for(lambda: "has not read" in client.post(CHAT, json=body).text, "a refusal that names the cause", 30)
    other = httpx.AsyncClient(transport=httpx.ASGITransport(client.app, client=("other", 1)), base_url="http://test")
    status = client.portal.call(lambda: other.post(CHAT, json=body)).status_code
    has_read.set()
    replying.result()
    assert (status, client.post(CHAT, json=body).status_code) == (200, 200)


def test_unread_replies_are_bounded_however_many_addresses_hold_them():
    places = Places(2)
    scopes = [{"client": (f"10.0.0.{host}", 1), "state": {"tenant": SimpleNamespace(name="")}} for host in range(9)]
    with ExitStack() as held:
        for scope in scopes[:8]:
            places.check(scope, 1)
            held.enter_context(places.unread(scope, 1))
        with pytest.raises(ApiError, match="8 finished replies have not been read"):
            places.check(scopes[8], 1)
    places.check(scopes[8], 1)


@pytest.mark.slow
def test_clients_that_never_read_hold_up_only_themselves_behind_serves_proxy():
    command = [sys.executable, "-m", "tests.serve_app.http.unread_driver"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=400)
    assert "statuses ([429], 200) ([429], 200)" in done.stdout, done.stdout + done.stderr[-4000:]


def test_health_and_small_requests_never_queue_behind_large_ones(script, client, monkeypatch):
    go, encode, held = threading.Event(), Tokenizer.encode, []

    def slow(tokenizer, text, **options):
        if text == "slow":
            held.append(text)
            assert go.wait(60)
        return encode(tokenizer, text, **options)

    async def status():
        return await asyncio.to_thread(dict)  # as the deployment's does, it needs one of the event loop's threads

    monkeypatch.setattr(Tokenizer, "encode", slow)
    monkeypatch.setattr(script, "status", status)
    with ThreadPoolExecutor(40) as pool:
        large = [pool.submit(client.post, "/tokenize", json={"prompt": "slow", "x": " " * 2**19}) for _ in range(40)]
        wait_for(lambda: len(held) >= 2, "the parsing to start")
        answers = client.get("/health").status_code, client.post(CHAT, json=HELLO).status_code, len(held)
        go.set()
        assert answers == (200, 200, 2) and all(reply.result().is_success for reply in large)


def test_large_bodies_wait_outside_when_too_many_bytes_are_held(client, monkeypatch):
    monkeypatch.setattr(door, "MOST_HELD_BYTES", 2**20)
    statuses = [client.post(CHAT, json=HELLO | {"x": " " * size}).status_code for size in (2**21, 2**19, 2**19, 2**19)]
    assert statuses == [429, 200, 200, 200]


def test_refusals_are_counted_and_logged_without_the_clients_text(client, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("ray.serve"), "propagate", True)
    caplog.set_level(logging.INFO, "ray.serve.coppice")

    def counts():
        seen = samples(client.get("/metrics").text)
        return [seen[f"coppice:requests_refused_total {status}"] for status in (400, 404)]

    before = counts()
    client.post(CHAT, json=HELLO | {"logit_bias": {"secret": 1}})
    client.post(CHAT, json=HELLO | {"model": "secret"})
    client.get("/secret")
    assert [now - then for now, then in zip(counts(), before, strict=True)] == [1, 2]
    records = dict.fromkeys(caplog.records)  # once Ray is imported, pytest hears each record through two loggers
    assert [record.message for record in records if record.name == "ray.serve.coppice"] == [
        f"refused route={CHAT} status=400 field=logit_bias code=-",
        f"refused route={CHAT} status=404 field=model code=model_not_found",
        "refused route=- status=404 field=- code=-",
    ]


def test_clients_are_told_not_to_retry_a_request_that_crashes_the_engine(script, client):
    script.fail = True
    reply = client.post(CHAT, json=HELLO)
    assert (reply.status_code, reply.json()["error"]["code"]) == (503, "request_crashes_engine")
    assert reply.headers["x-should-retry"] == "false" and len(script.requests) == 2


@pytest.mark.parametrize("form", FORMS)
def test_no_body_and_no_output_gives_a_500(tagged, form):
    chance = random.Random(0)
    with serving(tagged, 8192, chat_template=str(ROOT / f"tests/data/templates/{form}.jinja")) as (script, client):
        statuses = Counter(fuzz_once(script, client, form, chance) for _ in range(150))
    assert statuses[200] > 20 and statuses[400] > 20
