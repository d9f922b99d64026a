"""The parts from which llguidance grammars for answers and for tool calls are built."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ...errors import RequestError
from ...grammar.judge import MOST_GRAMMAR_CHARACTERS, TOO_LONG
from ..messages import Schema, Tool
from .schemas import enforceable

ANSWER_LAYOUT = {"whitespace_pattern": r"[ \t]|\n[ \t]{0,40}"}  # bounded, so that a model cannot idle in it
_CALL_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
ANY = "/(?s:.*)/"
_DEFINITION = re.compile(r"#/(\$defs|definitions)/([^/~%]+)(?:/|$)")  # with no escapes in its name
_MOST_WRITTEN = 4 * MOST_GRAMMAR_CHARACTERS  # rules that repeat are written each time, and kept once


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def json_rule(schema: Schema, options: dict[str, Any]) -> str:
    return f"%json {json.dumps(enforceable(schema) | {'x-guidance': options})}"


def without(*marks: str) -> str:
    """Any text that holds none of the marks."""
    return f"{ANY} & ~({ANY} ({' | '.join(map(quoted, marks))}) {ANY})"


def _rerooted(value: Any) -> Any:
    """A schema whose references to `#` point to `#/$defs/root` instead."""
    if isinstance(value, list):
        return [_rerooted(item) for item in value]
    if not isinstance(value, dict):
        return value
    moved = {key: _rerooted(item) for key, item in value.items()}
    reference = value.get("$ref")
    if isinstance(reference, str) and reference.startswith("#"):
        moved["$ref"] = f"#/$defs/root{reference[1:]}"
    return moved


def _references(value: Any) -> Iterator[str]:
    if isinstance(value, dict) and isinstance(value.get("$ref"), str):
        yield value["$ref"]
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _references(item)


def _needed(root: Schema, part: Schema) -> Schema:
    """The definitions that `part` leads to, or all of `root` if it refers to anything else."""
    needed: Schema = {}
    waiting = [part]
    while waiting:
        for reference in _references(waiting.pop()):
            named = _DEFINITION.match(reference)
            if not named or not isinstance(root.get(named[1]), dict) or named[2] not in root[named[1]]:
                return root
            section, name = named.groups()
            if name not in needed.setdefault(section, {}):
                needed[section][name] = root[section][name]
                waiting.append(root[section][name])
    return needed


def _standing_alone(root: Schema, part: Schema) -> Schema:
    """A part of a schema, with what it refers to."""
    moved = _rerooted(part)
    return part if moved == part else moved | {"$defs": {"root": _rerooted(_needed(root, part))}}


class Grammar:
    """Collects rules, and gives the expressions that stand for them."""

    def __init__(self, added_id: Callable[[str], int | None]) -> None:
        self._added_id = added_id
        self._rules: dict[str, str] = {}  # names by definition
        self._written = 0

    def rule(self, definition: str, prefix: str = "rule") -> str:
        """Its name. With a `prefix` in capitals it is one lexeme."""
        self._written += len(definition)
        if self._written > _MOST_WRITTEN:
            raise RequestError("grammar", TOO_LONG)
        return self._rules.setdefault(definition, f"{prefix}_{len(self._rules)}")

    def tag(self, text: str) -> str:
        """llguidance matches an added token only by its id, never by its text."""
        token = self._added_id(text)
        return quoted(text) if token is None else f"<[{token}]>"

    def arguments(self, tool: Tool, layout: dict[str, Any] = _CALL_LAYOUT) -> str:
        """All of a call's, as one JSON object."""
        closed = {"additionalProperties": False} if "properties" in tool.parameters else {}
        return self._json(tool, {"type": "object"} | closed | tool.parameters, layout)

    def value(self, tool: Tool, part: Schema) -> str:
        """JSON that fits a part of the tool's schema."""
        return self._json(tool, _standing_alone(tool.parameters, part), _CALL_LAYOUT)

    def _json(self, tool: Tool, schema: Schema, layout: dict[str, Any]) -> str:
        return self.rule(json_rule(schema, layout | {"lenient": not tool.strict}))

    def after_text(self, opening: str, rest: str, *other_marks: str) -> str:
        """Any text that holds no mark, and then perhaps the `opening` mark and the `rest`."""
        text = self.rule(without(opening, *other_marks), "TEXT")
        if self._added_id(opening) is not None:
            return f"{text} ({self.tag(opening)} {rest})?"
        return f"{text} | {self.rule(f'{text} {quoted(opening)}', 'TEXT')} {rest}"

    def text(self, alternatives: Sequence[str], after_reasoning: bool = False) -> str:
        """The whole grammar, in llguidance's Lark syntax."""
        gap = "/\\n{1,2}/? " if after_reasoning else ""
        rules = [f"{name}: {definition}" for definition, name in self._rules.items()]
        return "\n".join([f"start: {gap}({' | '.join(alternatives)})", *rules])
