"""Hermes' form, as in Qwen3 and SmolLM3: `{"name": NAME, "arguments": {...}}` within `<tool_call>`."""

import json
from collections.abc import Sequence
from typing import Any

from ...messages import Tool
from ..form import CALL, CALL_END
from ..grammars import Grammar, quoted
from ..json_form import JsonForm
from ..reader import Reading


class HermesForm(JsonForm):
    OPENING = CALL
    HEAD = "{"
    CLOSING = CALL_END
    TAGS = (CALL, CALL_END)
    OPENERS = (CALL,)

    @classmethod
    def is_shown_in(cls, text: str) -> bool:
        return CALL in text and "<arg_key>" not in text  # GLM has a form of its own within the same tag

    @classmethod
    def written(cls, name: str, arguments: dict[str, Any]) -> str:
        return f"{CALL}\n{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}\n{CALL_END}"

    @classmethod
    def after_opening(cls, grammar: Grammar, tools: Sequence[Tool], several: bool) -> str:
        def call(tool: Tool) -> str:
            head = f'\n{{"name": {quoted(tool.name)}, "arguments": '
            return f'{quoted(head)} {grammar.arguments(tool)} "}}\\n"'

        return cls._each_in_its_tags(grammar, " | ".join(map(call, tools)), several)

    def read(self, opener: str) -> Reading[None]:
        yield from self._skip_repeated_openers()
        if (yield from self._after("{")):
            yield from self._named_object()
