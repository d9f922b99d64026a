"""The HTTP routes, on a scripted engine that emits a text in runs of a chosen length."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from fastapi.testclient import TestClient

from coppice import Delta
from coppice.config import ServerConfig
from coppice.request import RequestLimits
from coppice.text import Tokenizer
from serve_app import api

from .checkpoints import SMOL
from .servers import wait_for

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
HELLO = {"messages": [{"role": "user", "content": "hi"}]}
TOKENIZER = Tokenizer(SMOL)


class Script:
    def __init__(self):
        self.text, self.run, self.fail, self.requests, self.open = "ok", 1, False, [], 0
        self.prompt, self.flaky, self.paused = [], False, False

    async def limits(self):
        return RequestLimits(49152, 128, (2,))

    async def status(self):
        if self.fail:
            raise RuntimeError("gone")
        return {"running": self.open}

    async def generate(self, request):
        self.requests.append(request)
        while self.paused and len(self.requests) <= 4:
            await asyncio.sleep(0.01)
        self.prompt = self.prompt if request.id[-2:] != "/0" else request.prompt_token_ids
        done = len(request.prompt_token_ids) - len(self.prompt)
        tokens = [*TOKENIZER.encode(self.text), 2][done:][: request.sampling.max_tokens]
        self.open += 1
        try:
            for first in range(0, len(tokens), self.run):
                if (self.fail and (first or done)) or (self.flaky and first):
                    raise RuntimeError("gone")
                reason = ("stop" if tokens[-1] == 2 else "length") if first + self.run >= len(tokens) else None
                yield Delta(request.id, tokens[first : first + self.run], reason, 16)
        finally:
            self.open -= 1


@pytest.fixture(scope="module")
def served():
    script = Script()
    with TestClient(
        api.create_app(
            ServerConfig(model=SMOL, served_model_name="smol", recovery_timeout=0.7, max_open_requests=4), script
        )
    ) as client:
        yield script, client


@pytest.fixture
def script(served):
    served[0].__init__()
    return served[0]


@pytest.fixture
def client(served, script):
    return served[1]


def events(reply):
    *data, end = (line.removeprefix("data: ") for line in reply.text.split("\n") if line)
    assert end == "[DONE]"
    return [json.loads(item) for item in data]


def answer(script, client, text, **options):
    """(content, finish reason, tokens), which must not depend on the run length, the route or streaming."""
    script.text, results = text, set()
    for script.run in (1, 2, 3, 7, 16, 999):
        for route, body in ((CHAT, HELLO), (COMPLETIONS, {"prompt": "hi"})):
            whole = client.post(route, json=body | options).json()
            (choice,) = whole["choices"]
            content = choice["message"]["content"] if route == CHAT else choice["text"]
            results.add((content, choice["finish_reason"], whole["usage"]["completion_tokens"]))
            *chunks, last = events(
                client.post(route, json=body | options | {"stream": True, "stream_options": {"include_usage": True}})
            )
            choices = [chunk["choices"][0] for chunk in chunks]
            content = "".join(c["delta"]["content"] if route == CHAT else c["text"] for c in choices)
            assert not any(c["finish_reason"] for c in choices[:-1])
            results.add((content, choices[-1]["finish_reason"], last["usage"]["completion_tokens"]))
    assert len(results) == 1 and script.open == 0
    return results.pop()


@pytest.mark.parametrize(
    ("stop", "wanted"),
    [([";"], "red"), ("en bl", "red;gre"), (["lime!"], "red;green blue lime"), (["blue", "green b"], "red;")],
)
def test_stop_strings(script, client, stop, wanted):
    assert answer(script, client, "red;green blue lime", stop=stop)[:2] == (wanted, "stop")


def test_a_stop_beats_max_tokens_only_once_it_is_complete(script, client):
    results = [answer(script, client, "a b c d e f", stop=" d", max_tokens=cap) for cap in (3, 4, 5)]
    assert results == [("a b c", "length", 3), ("a b c", "stop", 4), ("a b c", "stop", 4)]


def test_characters_are_never_split(script, client):
    text = "ok 🦙 鱻 done"
    assert answer(script, client, text)[0] == text
    for cap in range(1, len(TOKENIZER.encode(text))):
        content, reason, _ = answer(script, client, text, max_tokens=cap)
        assert text.startswith(content) and reason == "length"


@pytest.mark.parametrize(
    ("route", "body", "param"),
    [
        (CHAT, b"{", None),
        (CHAT, b"[]", None),
        (CHAT, b"\xff", None),
        (CHAT, b"[" * 100_000, None),
        (CHAT, {}, "messages"),
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": [{"role": "robot", "content": "x"}]}, "messages.0.role"),
        (CHAT, {"messages": [{"role": "user"}]}, "messages.0"),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages.0.content"),
        (CHAT, {"messages": [{"role": "user", "content": "word " * 200}], "stream": True}, "messages"),
        (CHAT, HELLO | {"max_completion_tokens": 128}, "max_tokens"),
        (CHAT, HELLO | {"max_tokens": 0}, "max_tokens"),
        (CHAT, HELLO | {"temperature": "hot"}, "temperature"),
        (CHAT, HELLO | {"temperature": float("nan")}, "temperature"),
        (CHAT, HELLO | {"top_p": 0}, "top_p"),
        (CHAT, HELLO | {"stop": [""]}, "stop.0"),
        (CHAT, HELLO | {"stop_token_ids": [-1]}, "stop_token_ids"),
        (CHAT, HELLO | {"stop_token_ids": list(range(40))}, "stop_token_ids"),
        (CHAT, HELLO | {"frequency_penalty": 1}, "frequency_penalty"),
        (CHAT, HELLO | {"tools": [{}]}, "tools"),
        (CHAT, HELLO | {"chat_template_kwargs": {"tokenize": True}}, "chat_template_kwargs"),
        (COMPLETIONS, {"prompt": ""}, "prompt"),
        (COMPLETIONS, {"prompt": []}, "prompt"),
        (COMPLETIONS, {"prompt": [1, "a"]}, "prompt"),
        (COMPLETIONS, {"prompt": [49152]}, "prompt"),
        (COMPLETIONS, {"prompt": "a", "logprobs": 0}, "logprobs"),
        (COMPLETIONS, b'{"prompt": "\\ud800"}', None),
    ],
    ids=lambda value: str(value)[-40:],
)
def test_bad_requests_get_a_400_that_names_the_field(script, client, route, body, param):
    reply = client.post(route, content=body if isinstance(body, bytes) else json.dumps(body))
    error = reply.json()["error"]
    assert (reply.status_code, error["type"], error["param"]) == (400, "invalid_request_error", param)
    assert (param or "body") in error["message"] and not script.requests


def test_an_over_long_prompt_is_told_both_numbers(client):
    error = client.post(COMPLETIONS, json={"prompt": [1] * 130}).json()["error"]
    assert error["code"] == "context_length_exceeded" and "128" in error["message"] and "130" in error["message"]


def test_other_refusals_have_the_same_shape(client, monkeypatch):
    monkeypatch.setattr(api, "MOST_BODY_BYTES", 100)
    replies = (
        client.post(CHAT, json=HELLO | {"model": "other"}),
        client.get("/v1/nothing"),
        client.post(CHAT, content=b" " * 101),
    )
    assert [(reply.status_code, "message" in reply.json()["error"]) for reply in replies] == [
        (404, True),
        (404, True),
        (413, True),
    ]


def test_fields_reach_the_engine_and_harmless_ones_are_ignored(script, client):
    parts = {"messages": [{"role": "user", "content": [{"type": "text", "text": "hi"}]}]}
    options = {
        "temperature": 0.5,
        "top_k": 7,
        "top_p": 0.9,
        "seed": 3,
        "n": 2,
        "user": "x",
        "frequency_penalty": 0.0,
        "tools": None,
    }
    assert len(client.post(CHAT, json=parts | options).json()["choices"]) == 2
    assert [(r.sampling.temperature, r.sampling.top_k, r.sampling.top_p, r.sampling.seed) for r in script.requests] == [
        (0.5, 7, 0.9, 3),
        (0.5, 7, 0.9, 4),
    ]
    assert script.requests[0].prompt_token_ids == TOKENIZER.encode_chat(HELLO["messages"])
    assert client.get("/v1/models").json()["data"][0]["id"] == "smol"


def test_an_engine_failure_is_reported_everywhere(script, client):
    script.fail = True
    assert (client.get("/health").status_code, client.post(CHAT, json=HELLO).status_code) == (503, 503)
    assert events(client.post(CHAT, json=HELLO | {"stream": True}))[-1]["error"]["type"] == "server_error"


def test_a_request_resumes_from_its_tokens_with_its_seed(script, client):
    script.text, script.run, script.flaky = "a b c d e f g", 2, True
    reply = client.post(COMPLETIONS, json={"prompt": "hi", "max_tokens": 5}).json()
    assert (reply["choices"][0]["text"], reply["usage"]["completion_tokens"]) == ("a b c d e", 5)
    assert [request.sampling.max_tokens for request in script.requests] == [5, 3, 1]
    assert len({request.sampling.seed for request in script.requests} - {None}) == 1


def test_too_many_open_requests_get_a_429(script, client):
    script.paused = True
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(client.post, CHAT, json=HELLO | {"n": 4})
        wait_for(lambda: len(script.requests) >= 4, "the first request")
        refused = client.post(CHAT, json=HELLO)
        script.paused = False
        assert (refused.status_code, first.result().status_code) == (429, 200)
    assert client.post(CHAT, json=HELLO | {"n": 4}).status_code == 200
