"""A backend that emits a text in runs of a chosen length, and readers that put every API's reply in one shape."""

import asyncio
import json
import shutil
from contextlib import contextmanager
from functools import cache
from typing import NamedTuple

import tokenizers
from fastapi.testclient import TestClient

from coppice import Delta
from coppice.config import ServerConfig
from coppice.request import Logprobs, RequestLimits, Times, Tree
from coppice.text.tokenizer import Tokenizer
from coppice.weights.hub import SMALL_FILES, fetch
from serve_app.http.api import create_app
from tests.checkpoints import ROOT, SMOL

CHAT, COMPLETIONS, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"
HELLO = {"messages": [{"role": "user", "content": "hi"}]}
BREAK = "\uffff"  # in a script's text, the end of a token
TAGS = ("<think>", "</think>", "<tool_call>", "</tool_call>")
RUNS = (1, 2, 3, 7, 16, 999)
EOS, VOCABULARY = 2, 49152 + 64
TEMPLATES = {form: ROOT / f"tests/data/templates/{form}.jinja" for form in ("xml", "json")}
SAVE = {
    "name": "save",
    "description": "Writes a file.",
    "parameters": {
        "type": "object",
        "properties": {
            "path": {"type": "string"},
            "body": {"type": "string"},
            "mode": {"anyOf": [{"type": "integer"}, {"type": "null"}]},
        },
        "required": ["path", "body"],
    },
}
ARGUMENTS = {"path": "a.txt", "body": "hi", "mode": 420}


def kimi_calls(*calls, first=0):
    written = (
        f"<|tool_call_begin|>functions.{name}:{number}<|tool_call_argument_begin|>"
        f"{json.dumps(arguments, ensure_ascii=False)}<|tool_call_end|>"
        for number, (name, arguments) in enumerate(calls, first)
    )
    return f"<|tool_calls_section_begin|>{''.join(written)}<|tool_calls_section_end|>"


def call(form, arguments=ARGUMENTS, name="save"):
    if form == "llama":
        return json.dumps({"name": name, "parameters": arguments}, ensure_ascii=False)
    if form == "kimi":
        return kimi_calls((name, arguments))
    if form == "json":
        return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}\n</tool_call>"
    values = {key: value if isinstance(value, str) else json.dumps(value) for key, value in arguments.items()}
    lines = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function={name}>\n{lines}</function>\n</tool_call>"


def spelt(text):
    """The text, for a `Script` to write with no token for any of its tags."""
    return text.replace("<", f"<{BREAK}")


def with_tags(folder, more=()):
    """SmolLM2's tokenizer with a token for each tag, as Qwen's has."""
    source = fetch("model", SMOL, SMALL_FILES)
    shutil.copy(source / "config.json", folder)
    tokenizer = tokenizers.Tokenizer.from_file(str(source / "tokenizer.json"))
    tokenizer.add_tokens([tokenizers.AddedToken(tag, normalized=False) for tag in (*TAGS, *more)])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "TokenizersBackend"}')
    return str(folder)


_tokenizer = cache(Tokenizer)


class Script:
    def __init__(self, model, context):
        self.model, self.context, self.tokenizer = model, context, _tokenizer(model)
        self.reset()

    def reset(self):
        self.text, self.run, self.ending, self.cached, self.requests, self.open = "ok", 1, "stop", 0, [], 0
        self.fail = self.flaky = False
        self.round_seconds = 0.01  # as the engine would report it
        self.pause_at = None  # the place in the output before which it waits

    @property
    def prompt(self):
        return self.tokenizer.decode(self.requests[-1].prompt_token_ids, special=True)

    def encode(self, text):
        return [token for part in text.split(BREAK) for token in self.tokenizer.encode(part)]

    async def limits(self):
        return RequestLimits(VOCABULARY, self.context, (EOS,), 64, self.model)

    async def status(self):
        if self.fail:
            raise RuntimeError("gone")
        return {"running": self.open, "waiting": 0, "preemptions": 0}

    async def generate(self, request):
        self.requests.append(request)
        sampling, done = request.sampling, request.resumed_tokens
        room = sampling.max_tokens or self.context - len(request.prompt_token_ids)
        tokens = [*self.encode(self.text), EOS][done:][:room]
        size = 1 if sampling.tree_nodes == 1 else self.run
        self.open += 1
        try:
            for first in range(0, len(tokens), size):
                while first == self.pause_at:
                    await asyncio.sleep(0.005)
                if (self.fail and (first or done)) or (self.flaky and first):
                    raise RuntimeError("gone")
                run, path = tokens[first : first + size], list(range(min(size, len(tokens) - first)))
                reason = (self.ending if tokens[-1] == EOS else "length") if first + size >= len(tokens) else None
                scores = [Logprobs(-0.5, [(t, -0.5), (100, -float("inf"))][: sampling.logprobs]) for t in run]
                tree = Tree([tokens[first - 1], *run[:-1], 100], [0, *path[:-1], 0], path)  # one branch is refused
                yield Delta(
                    request.id,
                    run,
                    reason,
                    sampling.tree_nodes or 16,
                    cached_tokens=0 if first else self.cached + done,
                    logprobs=None if sampling.logprobs is None else scores,
                    tree=tree if request.trace and sampling.tree_nodes != 1 else None,
                    times=Times(self.round_seconds, self.round_seconds),
                )
        finally:
            self.open -= 1


@contextmanager
def serving(model=SMOL, context=2048, **settings):
    script = Script(model, context)
    with TestClient(create_app(ServerConfig(model=model, served_model_name="smol", **settings), script)) as client:
        yield script, client


def events(reply):
    assert reply.status_code == 200, reply.text
    data = [line.removeprefix("data: ") for line in reply.text.split("\n") if line.startswith("data: ")]
    if not reply.text.startswith("event: "):
        assert data.pop() == "[DONE]"
    return [json.loads(item) for item in data]


class Answer(NamedTuple):
    content: str
    finish_reason: str
    tokens: int
    reasoning: str = ""
    calls: tuple = ()  # of (name, the arguments' text)

    @property
    def arguments(self):
        return [json.loads(text) for _, text in self.calls]


def whole(client, route, body):
    reply = client.post(route, json=body)
    assert reply.status_code == 200, reply.text
    (choice,), tokens = reply.json()["choices"], reply.json()["usage"]["completion_tokens"]
    message = choice["message"] if route == CHAT else {"content": choice["text"]}
    calls = tuple((c["function"]["name"], c["function"]["arguments"]) for c in message.get("tool_calls", ()))
    assert message.get("reasoning") == message.get("reasoning_content")
    return Answer(message["content"] or "", choice["finish_reason"], tokens, message.get("reasoning", ""), calls)


def streamed(client, route, body):
    *chunks, last = events(client.post(route, json=body | {"stream": True, "stream_options": {"include_usage": True}}))
    choices = [chunk["choices"][0] for chunk in chunks]
    assert not any(choice["finish_reason"] for choice in choices[:-1])
    deltas = [choice["delta"] if route == CHAT else {"content": choice["text"]} for choice in choices]
    content, reasoning = ("".join(delta.get(key, "") for delta in deltas) for key in ("content", "reasoning_content"))
    pieces = [piece for delta in deltas for piece in delta.get("tool_calls", ())]
    heads = [piece for piece in pieces if "id" in piece or "name" in piece["function"]]
    assert [head["index"] for head in heads] == list(range(len({head["id"] for head in heads})))
    calls = tuple(
        (head["function"]["name"], "".join(p["function"]["arguments"] for p in pieces if p["index"] == head["index"]))
        for head in heads
    )
    return Answer(content, choices[-1]["finish_reason"], last["usage"]["completion_tokens"], reasoning, calls)


def answer(script, client, text, route=CHAT, runs=RUNS, **fields):
    """The reply, which must not depend on the run length or on streaming."""
    script.text, results = text, set()
    for script.run in runs:
        body = (HELLO if route == CHAT else {"prompt": "hi"}) | fields
        results |= {whole(client, route, body), streamed(client, route, body)}
    assert len(results) == 1 and script.open == 0, results
    return results.pop()
