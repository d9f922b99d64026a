"""llguidance grammars for a JSON answer and for tool calls."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from llguidance import regex_to_lark

from coppice import RequestError
from coppice.grammar.judge import MOST_GRAMMAR_CHARACTERS, TOO_LONG
from coppice.text.chat import Schema, Tool

from .calls import FUNCTION, FUNCTION_END, PARAMETER, PARAMETER_END
from .conversation import CALL, CALL_END, ToolForm
from .parameters import branches, properties
from .schemas import enforceable

_CALL_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_ANY = "/(?s:.*)/"
_DEFINITION = re.compile(r"#/(\$defs|definitions)/([^/~%]+)(?:/|$)")  # with no escapes in its name
_MOST_WRITTEN = 4 * MOST_GRAMMAR_CHARACTERS  # rules that repeat are written each time, and kept once


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def json_rule(schema: Schema, options: dict[str, Any]) -> str:
    return f"%json {json.dumps(enforceable(schema) | {'x-guidance': options})}"


def _without(*marks: str) -> str:
    """Any text that holds none of the marks."""
    return f"{_ANY} & ~({_ANY} ({' | '.join(map(quoted, marks))}) {_ANY})"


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


def _raw_string(schema: Schema) -> str:
    """A string as the XML form writes it, with no quotes or escapes."""
    if isinstance(schema.get("enum"), list):
        return " | ".join(map(quoted, schema["enum"]))
    terms = ["RAW"]
    if "minLength" in schema or "maxLength" in schema:
        least = schema["minLength"] if type(schema.get("minLength")) is int else 0
        most = schema["maxLength"] if type(schema.get("maxLength")) is int else ""
        terms.append(f"/(?s:.{{{least},{most}}})/")
    if isinstance(pattern := schema.get("pattern"), str):
        # A schema's pattern may match anywhere, unless it is anchored.
        anchored_at_start = pattern.startswith("^")
        anchored_at_end = pattern.endswith("$") and not pattern.endswith("\\$")
        inner = pattern.removeprefix("^")
        if anchored_at_end:
            inner = inner.removesuffix("$")
        before = "" if anchored_at_start else _ANY
        after = "" if anchored_at_end else _ANY
        terms.append(f"({before} /(?:{regex_to_lark(inner, 'dw')})/ {after})")
    return " & ".join(terms)


class Grammar:
    """Collects rules, and gives the expressions that stand for them."""

    def __init__(self, added_id: Callable[[str], int | None]) -> None:
        self._added_id = added_id
        self._rules: dict[str, str] = {}  # names by definition
        self._written = 0

    def _rule(self, definition: str, prefix: str = "rule") -> str:
        self._written += len(definition)
        if self._written > _MOST_WRITTEN:
            raise RequestError("grammar", TOO_LONG)
        return self._rules.setdefault(definition, f"{prefix}_{len(self._rules)}")

    def _tag(self, text: str) -> str:
        """llguidance matches an added token only by its id, never by its text."""
        token = self._added_id(text)
        return quoted(text) if token is None else f"<[{token}]>"

    def answer(self, rule: str) -> str:
        return self._rule(rule)

    def calls(self, form: ToolForm, tools: Sequence[Tool], several: bool, after_text: bool = False) -> str:
        """A call, or `several`. With `after_text`, any text comes first and the calls are optional."""
        body = self._rule(" | ".join(map(self._xml_call if form == "xml" else self._json_call, tools)))
        rest = f"{body} {self._tag(CALL_END)}"
        opener = self._tag(CALL)
        more = f' ("\\n" {opener} {rest})*' if several else ""
        if not after_text:
            return f"{opener} {rest}{more}"
        text = self._rule(_without(CALL, FUNCTION), "TEXT")
        if self._added_id(CALL) is not None:
            return f"{text} ({opener} {rest}{more})?"
        return f"{text} | {self._rule(f'{text} {opener}', 'TEXT')} {rest}{more}"

    def _json_call(self, tool: Tool) -> str:
        closed = {"additionalProperties": False} if "properties" in tool.parameters else {}
        schema = {"type": "object"} | closed | tool.parameters
        arguments = self._rule(json_rule(schema, _CALL_LAYOUT | {"lenient": not tool.strict}))
        head = f'\n{{"name": {quoted(tool.name)}, "arguments": '
        return f'{quoted(head)} {arguments} "}}\\n"'

    def _xml_call(self, tool: Tool) -> str:
        shapes = []
        for shape in branches(tool.parameters, tool.parameters):
            listed = shape.get("required")
            names = listed if isinstance(listed, list) else []
            required = dict.fromkeys(name for name in names if isinstance(name, str))
            declared = properties(shape)
            items = [
                self._xml_parameter(tool, key, declared.get(key)) + ("" if key in required else "?")
                for key in dict.fromkeys([*declared, *required])
            ]
            shapes.append(" ".join([*items, quoted(FUNCTION_END + "\n")]))
        head = f"\n{FUNCTION}{tool.name}>\n"
        return f"{quoted(head)} ({' | '.join(shapes)})"

    def _xml_parameter(self, tool: Tool, key: str, schema: Any) -> str:
        head = quoted(f"{PARAMETER}{key}>\n")
        end = quoted(f"\n{PARAMETER_END}\n")
        found = list(branches(tool.parameters, schema))
        strings = [_raw_string(branch) for branch in found if branch.get("type", "string") == "string"]
        # A value and its closing tag are one lexeme, as the lexer would otherwise run past the value's end.
        values = [self._rule(f"({string}) {end}", "VALUE") for string in strings]
        takes_any_text = "RAW" in strings  # which covers the JSON of every other type
        if not takes_any_text:
            options = _CALL_LAYOUT | {"lenient": not tool.strict}
            others = (branch for branch in found if branch.get("type", "string") != "string")
            values += [f"{self._rule(json_rule(_standing_alone(tool.parameters, b), options))} {end}" for b in others]
        return self._rule(f"{head} ({' | '.join(values)})")

    def text(self, alternatives: Sequence[str], after_reasoning: bool = False) -> str:
        """The whole grammar, in llguidance's Lark syntax."""
        gap = "/\\n{1,2}/? " if after_reasoning else ""
        rules = [f"{name}: {definition}" for definition, name in self._rules.items()]
        raw = f"RAW: {_without(PARAMETER, PARAMETER_END, FUNCTION_END)}"
        return "\n".join([f"start: {gap}({' | '.join(alternatives)})", *rules, raw])
