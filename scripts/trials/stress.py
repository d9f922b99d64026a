"""What hostile and large requests cost the ingress, with a scripted engine and a context of 262,144 tokens.

python -m scripts.trials.stress limits          input past each limit is refused quickly
python -m scripts.trials.stress growth          below the limits, ten times the input costs about ten times as much
python -m scripts.trials.stress fuzz            no random body or output gives a 500

Each request of the first two runs in a child process, under caps on memory and CPU time. Times are CPU times, so other
load matters little. They leave out the trial of a grammar, in its own process. It needs the `dev` extra.
"""

import argparse
import asyncio
import json
import multiprocessing
import os
import random
import resource
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import httpx
import psutil

from coppice.config import ServerConfig
from serve_app.http.api import create_app
from tests import hostile
from tests.scripted import CHAT, COMPLETIONS, HELLO, MESSAGES, RESPONSES, TEMPLATES, Script, serving, with_tags

CONTEXT = 2**18
MOST_MEMORY = 2**30  # beyond what the server has when it is idle
MOST_SECONDS = 30
REFUSAL_SECONDS = 1
MOST_GROWTH = 20  # for ten times the input
_SENTENCE = "The quick brown fox jumps over the lazy dog. "
_app: Any = None  # made once, and inherited by each child


def _turns(count: int) -> list[dict[str, str]]:
    return [{"role": ("user", "assistant")[i % 2], "content": _SENTENCE * 2} for i in range(2 * count + 1)]


# A route, and a body of a usual size times `scale`.
GROWING: dict[str, tuple[str, Callable[[int], Any]]] = {
    "chat: text": (CHAT, lambda scale: hostile.saying(_SENTENCE * 2000 * scale)),
    "chat: messages": (CHAT, lambda scale: {"messages": _turns(300 * scale)}),
    "chat: past calls": (CHAT, lambda scale: hostile.with_past_arguments(*['{"path": "a.txt"}'] * 300 * scale)),
    "chat: tools": (CHAT, lambda scale: hostile.with_tools(*[hostile.real_tool(3)] * 40 * scale)),
    "chat: required tools": (
        CHAT,
        lambda scale: hostile.with_tools(*[hostile.real_tool(3)] * 40 * scale, tool_choice="required"),
    ),
    "chat: one tool": (CHAT, lambda scale: hostile.with_tools(hostile.real_tool(30 * scale), tool_choice="required")),
    "chat: choices": (CHAT, lambda scale: HELLO | {"n": 12 * scale}),
    "completions: text": (COMPLETIONS, lambda scale: {"prompt": _SENTENCE * 2000 * scale}),
    "completions: ids": (COMPLETIONS, lambda scale: {"prompt": [5] * 25_000 * scale}),
    "responses": (RESPONSES, lambda scale: {"input": _turns(300 * scale)}),
    "messages": (MESSAGES, lambda scale: {"messages": _turns(300 * scale)}),
    "count_tokens": (f"{MESSAGES}/count_tokens", lambda scale: {"messages": _turns(300 * scale)}),
    "tokenize": ("/tokenize", lambda scale: {"prompt": _SENTENCE * 2000 * scale, "return_token_strs": True}),
    "detokenize": ("/detokenize", lambda scale: {"tokens": [500] * 25_000 * scale}),
}


class Cost(NamedTuple):
    status: int
    seconds: float
    stall: float  # the most that the process worked while its event loop, and so every stream, stood still
    mebibytes: int

    def __str__(self) -> str:
        return f"{self.status} {self.seconds:6.2f} s, stall {self.stall:4.2f} s, {self.mebibytes:4} MiB"


async def _cost(route: str, body: bytes) -> Cost:
    async with httpx.AsyncClient(transport=httpx.ASGITransport(_app), base_url="http://test") as client:
        await client.post(CHAT, json=HELLO)  # the first request pays for lazy imports
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        began = time.process_time()
        stall = 0.0
        sending = asyncio.create_task(client.post(route, content=body))
        while not sending.done():
            before = time.process_time()
            await asyncio.wait([sending], timeout=0.02)
            stall = max(stall, time.process_time() - before)
        grown = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - peak
        return Cost(sending.result().status_code, time.process_time() - began, stall, grown >> 10)


def _capped(route: str, body: bytes) -> Cost:
    most = psutil.Process().memory_info().vms + MOST_MEMORY
    resource.setrlimit(resource.RLIMIT_AS, (most, most))
    resource.setrlimit(resource.RLIMIT_CPU, (MOST_SECONDS, MOST_SECONDS))
    return asyncio.run(_cost(route, body))


def cost(route: str, body: Any) -> Cost:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as child:
        return child.submit(_capped, route, json.dumps(body, ensure_ascii=False).encode()).result()


def limits() -> bool:
    holds = True
    for name, (route, body, _) in hostile.PAST_LIMITS.items():
        spent = cost(route, body())
        print(f"{name:26} {spent}", flush=True)
        holds &= spent.status == 400 and spent.seconds < REFUSAL_SECONDS
    return holds


def growth() -> bool:
    holds = True
    for name, (route, body) in GROWING.items():
        usual = cost(route, body(1))
        large = cost(route, body(10))
        ratio = large.seconds / usual.seconds
        print(f"{name:22} {usual}  |  {large}  |  {ratio:4.1f} x", flush=True)
        holds &= usual.status == large.status == 200 and ratio < MOST_GROWTH
    return holds


def fuzz(model: str, seconds: float, seed: int) -> None:
    chance = random.Random(seed)
    for form, template in TEMPLATES.items():
        statuses: Counter[int] = Counter()
        with serving(model, 8192, chat_template=str(template)) as (script, client):
            end = time.monotonic() + seconds / len(TEMPLATES)
            while time.monotonic() < end:
                statuses[hostile.fuzz_once(script, client, form, chance)] += 1
        print(f"{form} calls, seed {seed}: {dict(statuses)}", flush=True)


def main() -> int:
    global _app
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("trials", nargs="+", choices=["limits", "growth", "fuzz"])
    parser.add_argument("--seconds", type=float, default=60, help="for fuzz")
    parser.add_argument("--seed", type=int, default=random.randrange(10**6), help="for fuzz")
    flags = parser.parse_args()
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # its threads would not survive a fork
    with tempfile.TemporaryDirectory() as folder:
        model = with_tags(Path(folder))
        _app = create_app(ServerConfig(model=model, chat_template=str(TEMPLATES["xml"])), Script(model, CONTEXT))
        results = [trial() for trial in (limits, growth) if trial.__name__ in flags.trials]
        if "fuzz" in flags.trials:
            fuzz(model, flags.seconds, flags.seed)
    return 0 if all(results) else 1


if __name__ == "__main__":
    raise SystemExit(main())
