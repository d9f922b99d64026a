"""Coding agents' load: long conversations that grow in short turns, several at once."""

import random
import statistics
import string
import sysconfig
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from .client import Answer, Body, Run, Server, latencies

_CHARACTERS_PER_TOKEN = 4
_MARGIN = 1.7  # a turn may have this many times the tokens that its length suggests
_MOST_DIGITS = 0.01  # as a share of a module
_TASK = "Explain the last part of this code step by step, then rewrite it more simply."
_SCRIPTED_ANSWER = "I need to see more of it."


@cache
def _code() -> str:
    """The modules of Python's standard library: megabytes of real code, which every install has.

    Those with tables of numbers are left out. They take up to three times the tokens, and would overrun the context.
    """
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    modules = (file.read_text(encoding="utf-8", errors="replace") for file in files)
    return "".join(text for text in modules if sum(map(text.count, string.digits)) < _MOST_DIGITS * len(text))


def _excerpt(position: int, tokens: int) -> str:
    """It goes round the end of the code."""
    code, length = _code(), tokens * _CHARACTERS_PER_TOKEN
    start = position % len(code)
    text = code[start : start + length]
    while missing := length - len(text):
        text += code[:missing]
    return f"```python\n{text}\n```"


@dataclass(frozen=True)
class AgentLoad:
    start_tokens: int
    turn_tokens: int  # on average
    context: int
    request_rate: float | None
    fields: Body  # of every request
    nonce: str  # starts each conversation, so that no server has it cached from an earlier run
    system_tokens: int | None = None  # of a system prompt that all agents share

    def system_messages(self) -> list[Body]:
        if not self.system_tokens:
            return []
        return [{"role": "system", "content": f"Project {self.nonce}.\n\n{_excerpt(0, self.system_tokens)}"}]

    def user_messages(self, name: str) -> Iterator[str]:
        """Without end. The first is long, and the sizes of the others vary as tools' results do."""
        draw = random.Random(name)
        position, tokens = draw.randrange(len(_code())), self.start_tokens
        heading = f"Task {self.nonce}, {name}.\n\n"
        while True:
            yield f"{heading}{_excerpt(position, tokens)}\n{_TASK}"
            position += tokens * _CHARACTERS_PER_TOKEN
            heading, tokens = "", round(draw.expovariate(1 / self.turn_tokens))


async def _converse(run: Run, load: AgentLoad, name: str) -> list[Answer]:
    """Until the next turn might not fit the context. The history has scripted answers, so all servers get one text."""
    messages = load.system_messages()
    answers: list[Answer] = []
    characters = sum(len(message["content"]) for message in messages)
    for text in load.user_messages(name):
        added = len(text) + len(_SCRIPTED_ANSWER)
        if answers:
            tokens = answers[-1].usage.get("prompt_tokens") or characters / _CHARACTERS_PER_TOKEN
            if tokens * (1 + _MARGIN * added / characters) + load.fields["max_tokens"] > load.context:
                break
        characters += added
        messages.append({"role": "user", "content": text})
        answers.append(await run.ask({"messages": messages}, f"{name}, turn {len(answers) + 1}"))
        if answers[-1].error:
            break
        messages.append({"role": "assistant", "content": _SCRIPTED_ANSWER})
    return answers


async def measure_agents(server: Server, load: AgentLoad, agents: int) -> Body:
    """A first turn's prefill is cold, so it is reported apart from the others."""
    _code()  # before any clock starts
    run = Run(server, load.fields, load.request_rate)
    names = [f"agent {number + 1} of {agents}" for number in range(agents)]
    conversations = await run.gather(_converse(run, load, name) for name in names)
    cold = [first.first_token or 0 for first, *_ in conversations if not first.error]
    later = [answer for _, *others in conversations for answer in others]
    return {
        **run.summary(),
        **latencies(later),
        "cold_first_token_median_seconds": statistics.median(cold) if cold else None,
        "longest_prompt_tokens": max(answer.usage.get("prompt_tokens") or 0 for answer in run.answers),
    }
