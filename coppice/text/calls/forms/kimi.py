"""Kimi's form: a section of calls, each of which is an id that names the tool, and then the arguments' JSON."""

import json
import re
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from itertools import count
from typing import Any

from ...messages import Message, Tool
from ..grammars import Grammar, quoted
from ..json_form import JsonForm
from ..reader import Reading
from ..typescript import declarations

_SECTION, _SECTION_END = "<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"
_CALL, _ARGUMENTS, _CALL_END = "<|tool_call_begin|>", "<|tool_call_argument_begin|>", "<|tool_call_end|>"
_ID_CHARACTERS = re.compile(r"[^\s<{]*")
_ID = re.compile(r"(?:functions\.)?(?P<name>.*?)(?::\d+)?")


class KimiForm(JsonForm):
    OPENING = _SECTION
    HEAD = _CALL
    CLOSING = _SECTION_END
    TAGS = (_SECTION, _SECTION_END, _CALL, _ARGUMENTS, _CALL_END)
    OPENERS = (_SECTION, _CALL)
    CALL_ENDS = (_CALL_END, _SECTION_END)
    LEFTOVERS = (*CALL_ENDS, "}")
    IS_EVER_QUOTED = False

    @classmethod
    def is_shown_in(cls, text: str) -> bool:
        return _SECTION in text

    @classmethod
    def variables(cls, tools: Sequence[Tool]) -> dict[str, Any]:
        """The release declares tools in TypeScript. If it cannot, its template writes their JSON."""
        with suppress(ValueError):
            return {"tools_ts_str": f"# Tools\n\n## functions\nnamespace functions {{\n{declarations(tools)}\n}}\n"}
        return {}

    @classmethod
    def history(cls, messages: list[Message]) -> list[Message]:
        """A call's id is all that names its tool, so each gets the one that the model wrote, whatever the client's."""
        numbers = count()
        unanswered: deque[str] = deque()
        done: list[Message] = []
        for message in messages:
            if message["role"] == "assistant":
                calls = message.get("tool_calls", ())
                calls = [call | {"id": f"functions.{call['function']['name']}:{next(numbers)}"} for call in calls]
                if done and done[-1]["role"] != "assistant":
                    unanswered.clear()
                unanswered += [call["id"] for call in calls]
                message = message | {"tool_calls": calls} if calls else message
            elif message["role"] == "tool" and unanswered:
                message = message | {"tool_call_id": unanswered.popleft()}
            done.append(message)
        return done

    @classmethod
    def written(cls, name: str, arguments: dict[str, Any]) -> str:
        text = json.dumps(arguments, ensure_ascii=False)
        return f"{_SECTION}{_CALL}functions.{name}:0{_ARGUMENTS}{text}{_CALL_END}{_SECTION_END}"

    @classmethod
    def after_opening(cls, grammar: Grammar, tools: Sequence[Tool], several: bool) -> str:
        def call(tool: Tool) -> str:
            identity = grammar.rule(f"{quoted(f'functions.{tool.name}:')} /[0-9]{{1,5}}/", "ID")
            return f"{identity} {grammar.tag(_ARGUMENTS)} {grammar.arguments(tool)}"

        one = f"{grammar.tag(_CALL)} {grammar.rule(' | '.join(map(call, tools)))} {grammar.tag(_CALL_END)}"
        return f"({one}){'+' if several else ''} {grammar.tag(_SECTION_END)}"

    def read(self, opener: str) -> Reading[None]:
        if opener == _SECTION and not (yield from self._after(_CALL)):
            return
        yield from self._reader.span()
        identity = _ID.fullmatch((yield from self._reader.span(_ID_CHARACTERS)))
        is_marked = yield from self._after(_ARGUMENTS)
        if not (identity and identity["name"] and (is_marked or (yield from self._reader.sees("{", _CALL_END)))):
            return
        self._begin(identity["name"])
        if (yield from self._reader.take(*self.CALL_ENDS)):
            self._write("{}")
            self.unfinished = False
        else:
            yield from self._all_arguments()
