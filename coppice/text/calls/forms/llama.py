"""Llama 3's form: `{"name": NAME, "parameters": {...}}`, with no tag round it.

The model may write `<|python_tag|>` first. That is a special token, so it never reaches the parser.
"""

import json
import re
from collections.abc import Sequence
from typing import Any

from ...messages import Message, Tool
from ..grammars import ANSWER_LAYOUT, ANY, Grammar, quoted
from ..json_form import JsonForm
from ..reader import Reading

_SHOWN = re.compile(r'\{"name": [^\n,]{1,20}, "parameters": ')
# For a grammar: every way to begin a call that `read` takes, before the tool's name and after it.
_SPACE = r"/\s*/"
_TYPE = r'("type"\s*:\s*"function"\s*,\s*)*'
_BEFORE_NAME = rf'/\{{\s*{_TYPE}"name"\s*:/'
_AFTER_NAME = rf'/\s*,\s*{_TYPE}"(parameters|arguments)"\s*:/'


class LlamaForm(JsonForm):
    OPENING = '{"name": '
    OPENERS = ("{",)
    LEFTOVERS = ("}", ";", ",")
    NEXT_CALL = (*JsonForm.NEXT_CALL, "; {", ";{")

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
                waiting = [{"role": "assistant", "content": "", "tool_calls": [call]} for call in reversed(calls[1:])]
                waiting += [message | {"tool_calls": calls[:1]}] if calls else []
            if waiting and message["role"] == "tool":
                done.append(waiting.pop())
            if "tool_calls" not in message:
                done.append(message)
        return done + waiting[::-1]

    @classmethod
    def written(cls, name: str, arguments: dict[str, Any]) -> str:
        return json.dumps({"name": name, "parameters": arguments}, ensure_ascii=False)

    @classmethod
    def calls(cls, grammar: Grammar, tools: Sequence[Tool], several: bool) -> str:
        """The model is taught one call at a time.

        An answer in JSON may begin just as a call does, and llguidance never goes back within a lexeme. So a call has
        the same lexemes as such an answer, or one would shut the other out.
        """

        def key(name: str) -> str:
            return f'{quoted(quoted(name))} ":" " "?'

        def call(tool: Tool) -> str:
            arguments = grammar.arguments(tool, ANSWER_LAYOUT)
            return f'{quoted(quoted(tool.name))} "," " "? {key("parameters")} {arguments} "}}"'

        return f'"{{" {key("name")} {grammar.rule(" | ".join(map(call, tools)))}'

    @classmethod
    def after_text(cls, grammar: Grammar, tools: Sequence[Tool], several: bool) -> str:
        """An answer that opens as a call does is one. Later on, only a tool's name tells a call from other JSON."""
        names = [quoted(quoted(tool.name)) for tool in tools]

        def call(tool: Tool, name: str) -> str:
            head = grammar.rule(f"{_SPACE} {name} {_AFTER_NAME}", "HEAD")
            return f'{head} " "? {grammar.arguments(tool)} "}}"'

        def up_to_a_name(before: str) -> str:
            return grammar.rule(f"({before}) {_BEFORE_NAME}", "TEXT")

        # The text is cut at each name. One lexeme of text and head for each tool would be too slow with a hundred.
        calls = grammar.rule(" | ".join(map(call, tools, names)))
        text = grammar.rule(f"{ANY} & ~({ANY} {_BEFORE_NAME} {ANY})", "TEXT")
        other = grammar.rule(f"{text} & ~({_SPACE} ({' | '.join(names)}) {_AFTER_NAME} {ANY})", "TEXT")
        later = f"{up_to_a_name(f'{text} & ~{_SPACE}')} {up_to_a_name(other)}* ({other} | {calls})"
        return f"{text} | {up_to_a_name(_SPACE)} {calls} | {later}"

    def _end_object(self) -> Reading[None]:
        """Whatever the model has put after the arguments is dropped, as in the forms with tags."""
        while (yield from self._after(",")) and (yield from self._reader.peek()) == '"' and (yield from self._key()):
            yield from self._whole()
        yield from self._after("}")

    def read(self, opener: str) -> Reading[None]:
        """With no tag, only an object that names a known tool and then gives its arguments is a call."""
        name = None
        yield from self._reader.span()
        while (yield from self._reader.peek()) == '"' and (key := (yield from self._key())):
            if key in ("parameters", "arguments") and name:
                self._begin(name)
                if (yield from self._all_arguments()):
                    yield from self._end_object()
                return
            if key not in ("name", "type") or (yield from self._reader.peek()) != '"':
                return
            value = yield from self._whole()
            if key == "name":
                name = value
            if value not in (self._tools if key == "name" else ("function",)) or not (yield from self._after(",")):
                return
