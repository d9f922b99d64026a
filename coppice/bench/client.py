"""Timing streamed requests to an OpenAI-compatible server."""

import asyncio
import json
import random
import re
import secrets
import statistics
import time
from collections import Counter
from collections.abc import Awaitable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import zip_longest
from typing import Any, TypeVar

import httpx
from prometheus_client.parser import text_string_to_metric_families

from ..errors import ConfigError
from ..text.prompts import Record

Body = dict[str, Any]
Result = TypeVar("Result")
_OUTPUT_KEYS = ("content", "reasoning", "reasoning_content", "tool_calls")
_QUIET_SECONDS = 600
_certificates = cache(httpx.create_ssl_context)  # reading them takes longer than a short request


@dataclass(frozen=True)
class Server:
    name: str
    url: str  # up to and including /v1
    api_key: str | None = field(default=None, repr=False)
    model: str | None = None
    is_coppice: bool = False
    takes_salt: bool = True

    def client(self) -> httpx.AsyncClient:
        return httpx.AsyncClient(
            base_url=self.url,
            headers={"Authorization": f"Bearer {self.api_key}"} if self.api_key else {},
            timeout=httpx.Timeout(_QUIET_SECONDS, connect=10),
            verify=_certificates(),
            limits=httpx.Limits(max_connections=None),
            trust_env=httpx.URL(self.url).host not in ("127.0.0.1", "::1", "localhost"),  # no proxy for these
        )


def api_root(url: str) -> str:
    root = re.sub(r"(/chat)?/completions$", "", url.rstrip("/"))
    with suppress(httpx.InvalidURL):
        if (parsed := httpx.URL(root)).scheme in ("http", "https") and parsed.host:
            return root if re.search(r"/v\d", parsed.path) else f"{root}/v1"
    raise ConfigError(f"url is {url!r}; write it like http://127.0.0.1:8000, or NAME=http://127.0.0.1:8000")


@dataclass
class Answer:
    error: str | None = None
    status: int | None = None
    first_token: float | None = None  # seconds after it was sent, as is `last_token`
    last_token: float = 0.0
    usage: Body = field(default_factory=dict)
    speculation: Body = field(default_factory=dict)
    longest_pause: float = 0.0  # between two pieces of text


async def _read(reply: httpx.Response, answer: Answer, began: float) -> None:
    finished = False
    async for line in reply.aiter_lines():
        data = line.removeprefix("data:").strip()
        if not line.startswith("data:") or data == "[DONE]":
            continue
        chunk = json.loads(data)
        now = time.perf_counter() - began
        if chunk.get("error"):
            raise ValueError(chunk["error"])
        for choice in chunk.get("choices") or ():
            said = choice.get("text") or any((choice.get("delta") or {}).get(key) for key in _OUTPUT_KEYS)
            if choice.get("finish_reason"):
                finished = True
            if said or finished:
                if answer.first_token is None:
                    answer.first_token = now
                else:
                    answer.longest_pause = max(answer.longest_pause, now - answer.last_token)
                answer.last_token = now
        answer.usage = chunk.get("usage") or answer.usage
        answer.speculation = chunk.get("speculation") or answer.speculation
    if not finished:
        raise ValueError("the stream ended with no finish_reason")
    if "completion_tokens" not in answer.usage:
        raise ValueError(
            "the stream had no usage, so its tokens cannot be counted; it needs stream_options.include_usage"
        )


async def ask(client: httpx.AsyncClient, body: Body) -> Answer:
    route = "chat/completions" if "messages" in body else "completions"
    answer = Answer()
    streamed = body | {"stream": True, "stream_options": {"include_usage": True}}
    began = time.perf_counter()
    try:
        async with client.stream("POST", route, json=streamed) as reply:
            answer.status = reply.status_code
            if not reply.is_success:
                raise ValueError(f"HTTP {reply.status_code}: {(await reply.aread()).decode(errors='replace')[:300]}")
            await _read(reply, answer, began)
    except (httpx.HTTPError, ValueError) as error:
        answer.error = str(error) or type(error).__name__
    return answer


def bodies(record: Record, replay: bool) -> list[Body]:
    if record.raw is not None:
        return [{"prompt": record.raw}]
    tools = {"tools": record.tools} if record.tools else {}
    turns = record.turns()
    return [{"messages": messages, **tools} for messages in (turns if replay else turns[-1:])]


def _common(server: Server) -> Body:
    """A new salt hides what the server cached before."""
    return {"model": server.model} | ({"cache_salt": secrets.token_hex(16)} if server.takes_salt else {})


async def warm_up(server: Server, chat: bool, fields: Body) -> Answer:
    prompt = {"messages": [{"role": "user", "content": "Count to ten."}]} if chat else {"prompt": "1, 2, 3,"}
    async with server.client() as client:
        return await ask(client, _common(server) | prompt | fields | {"max_tokens": 16})


async def introduce(server: Server, chat: bool, fields: Body) -> Server:
    """Find out what it serves, and that it answers."""
    async with server.client() as client:
        try:
            reply = await client.get("models")
            if reply.status_code in (401, 403):
                raise ConfigError(f"{server.url} refused the request (HTTP {reply.status_code}); give its --api-key")
        except httpx.HTTPError as error:
            raise ConfigError(f"{server.url} does not answer ({error!r}); start it, or check --url") from None
    with suppress(ValueError, LookupError, TypeError):
        first = reply.json()["data"][0]
        server = replace(server, model=server.model or first["id"], is_coppice=first.get("owned_by") == "coppice")
    if not server.model:
        raise ConfigError(f"{server.url}/models names no model; check --url, or give --served-model-name")
    answer = await warm_up(server, chat, fields)
    if answer.status in (400, 422):  # perhaps it refuses fields that it does not know
        server = replace(server, takes_salt=False)
        answer = await warm_up(server, chat, fields)
    if answer.error:
        raise ConfigError(f"{server.url} failed a first request: {answer.error}")
    return server


async def _draft_counters(client: httpx.AsyncClient) -> Counter[int]:
    """From vLLM's /metrics, if any: key 0 counts its drafting rounds, and key d those that accepted at least d."""
    counts: Counter[int] = Counter()
    with suppress(httpx.HTTPError, ValueError, KeyError):
        reply = (await client.get(client.base_url.join("../metrics"), timeout=10)).raise_for_status()
        for sample in (sample for family in text_string_to_metric_families(reply.text) for sample in family.samples):
            if sample.name == "vllm:spec_decode_num_drafts_total":
                counts[0] += int(sample.value)
            elif sample.name == "vllm:spec_decode_num_accepted_tokens_per_pos_total":
                counts[int(sample.labels["position"]) + 1] += int(sample.value)
    return counts


def latencies(answers: list[Answer]) -> Body:
    good = [answer for answer in answers if not answer.error]
    figures = {}
    times = {
        "first_token": [answer.first_token or 0 for answer in good],
        "turn": [answer.last_token for answer in good],
    }
    for name, seconds in times.items():
        figures[f"{name}_median_seconds"] = statistics.median(seconds) if good else None
        figures[f"{name}_p95_seconds"] = sorted(seconds)[int(0.95 * len(good))] if good else None
    return figures


def summarise(answers: list[Answer], seconds: float, counters: Counter[int]) -> Body:
    good = [a for a in answers if not a.error]
    errors = [a.error for a in answers if a.error]
    tokens = sum(a.usage.get("completion_tokens") or 0 for a in good)
    prompt = sum(a.usage.get("prompt_tokens") or 0 for a in good)
    cached = [(a.usage.get("prompt_tokens_details") or {}).get("cached_tokens") for a in good]
    decoding = sum(a.last_token - (a.first_token or 0) for a in good)
    if reported := [a.speculation for a in good if a.speculation.get("rounds")]:
        rounds = sum(one["rounds"] for one in reported)
        gained = sum(one["rounds"] * one["tokens_per_round"] for one in reported)
        depths = [sum(at) for at in zip_longest(*(one["accepted_by_depth"] for one in reported), fillvalue=0)]
    else:
        rounds = counters[0]
        gained = counters.total()
        depths = [counters[depth] for depth in range(1, max(counters, default=0) + 1)]
    return {
        "requests": len(answers),
        "failed": len(errors),
        "first_error": errors[0] if errors else None,
        "seconds": seconds,
        "requests_per_second": len(answers) / seconds,
        "prompt_tokens": prompt,
        "cached_tokens": sum(filter(None, cached)) if any(count is not None for count in cached) else None,
        "output_tokens": tokens,
        "tokens_per_second": tokens / seconds,
        "decode_tokens_per_second": (tokens - len(good)) / decoding if decoding else None,
        **latencies(answers),
        "longest_pause_seconds": max((a.longest_pause for a in good), default=None),
        "tokens_per_round": gained / rounds if rounds else None,
        "acceptance_by_depth": [count / rounds for count in depths] if rounds else [],
    }


class Run:
    """One measurement of one server. With a `request_rate`, requests are due at the times of a Poisson process."""

    def __init__(self, server: Server, fields: Body, request_rate: float | None) -> None:
        self.answers: list[Answer] = []
        self._server = server
        self._common = _common(server) | fields
        self._rate = request_rate
        self._draw = random.Random(0)

    async def gather(self, clients: Iterable[Awaitable[Result]]) -> list[Result]:
        """Time the clients, which `ask` meanwhile."""
        async with self._server.client() as self._client:
            before = Counter[int]() if self._server.is_coppice else await _draft_counters(self._client)
            began = self._next_due = time.perf_counter()
            results = await asyncio.gather(*clients)
            self._seconds = time.perf_counter() - began
            self._counters = await _draft_counters(self._client) - before if before else Counter()
        return results

    async def ask(self, body: Body, origin: str) -> Answer:
        if self._rate:
            due = self._next_due
            self._next_due += self._draw.expovariate(self._rate)
            await asyncio.sleep(due - time.perf_counter())
        answer = await ask(self._client, self._common | body)
        if answer.error:
            answer.error = f"{origin}: {answer.error}"
        self.answers.append(answer)
        return answer

    def summary(self) -> Body:
        return summarise(self.answers, self._seconds, self._counters)


async def measure(
    server: Server, records: list[Record], concurrency: int, replay: bool, fields: Body, request_rate: float | None
) -> Body:
    """`concurrency` clients each take the next record when they are free, and send its turns in order."""
    run = Run(server, fields, request_rate)
    waiting = iter(records)

    async def work() -> None:
        for record in waiting:
            for body in bodies(record, replay):
                await run.ask(body, record.origin)

    await run.gather(work() for _ in range(concurrency))
    return run.summary()
