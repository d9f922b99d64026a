"""Llama 3's form: `{"name": NAME, "parameters": {...}}`, with no tag round it.

The model may write `<|python_tag|>` first. That is a special token, so it never reaches the parser.
"""

import json
import re
from collections.abc import Sequence
from typing import Any

from ...messages import Message, Tool
from ..grammars import Grammar, quoted
from ..json_form import JsonForm
from ..reader import Reading

_SHOWN = re.compile(r'\{"name": [^\n,]{1,20}, "parameters": ')


class LlamaForm(JsonForm):
    OPENING = '{"name": '
    OPENERS = ("{",)
    LEFTOVERS = ("}", ";")

    @classmethod
    def is_shown_in(cls, text: str) -> bool:
        return bool(_SHOWN.search(text))

    @classmethod
    def history(cls, messages: list[Message]) -> list[Message]:
        """Its templates refuse a message with several calls, so each is given its own, before its own result."""
        done: list[Message] = []
        waiting: list[Message] = []  # the last first
        for message in messages:
            if message["role"] != "tool":
                done += reversed(waiting)
                calls = message.get("tool_calls", ())
                waiting = [message | {"tool_calls": [call]} for call in reversed(calls)]
            if waiting and message["role"] == "tool":
                done.append(waiting.pop())
            if "tool_calls" not in message:
                done.append(message)
        return done + waiting[::-1]

    @classmethod
    def written(cls, name: str, arguments: dict[str, Any]) -> str:
        return json.dumps({"name": name, "parameters": arguments}, ensure_ascii=False)

    @classmethod
    def after_opening(cls, grammar: Grammar, tools: Sequence[Tool], several: bool) -> str:
        """The model is taught one call at a time."""

        def call(tool: Tool) -> str:
            head = f'{quoted(tool.name)}, "parameters": '
            return f'{quoted(head)} {grammar.arguments(tool)} "}}"'

        return grammar.rule(" | ".join(map(call, tools)))

    def read(self, opener: str) -> Reading[None]:
        """With no tag, only an object that names a known tool and then gives its arguments is a call."""
        name = None
        yield from self._reader.span()
        while (yield from self._reader.peek()) == '"' and (key := (yield from self._key())):
            if key in ("parameters", "arguments") and name:
                self._begin(name)
                if (yield from self._all_arguments()):
                    yield from self._after("}")
                return
            if key not in ("name", "type") or (yield from self._reader.peek()) != '"':
                return
            value = yield from self._whole()
            if key == "name":
                name = value
            if value not in (self._tools if key == "name" else ("function",)) or not (yield from self._after(",")):
                return
