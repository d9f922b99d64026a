"""Tools declared in TypeScript, character for character as Kimi-K2.5's own tokenizer declares them."""

import json
from collections.abc import Sequence
from typing import Any

from ..messages import Schema, Tool

_STEP = "  "
_NOTED = {  # the keywords that go in a comment, by type
    "string": ("maxLength", "minLength", "pattern"),
    "number": ("maximum", "minimum"),
    "integer": ("maximum", "minimum"),
    "array": ("maxItems", "minItems"),
}
_IN_A_UNION = {"integer": "number", "object": "{}", "array": "Array<any>"}
_ROOT = "parameters"  # the name of a schema that refers to itself


def _comment(text: str | None, indent: str = "") -> str:
    return "".join(f"{indent}// {line}\n" if line else "\n" for line in text.split("\n")) if text else ""


def _notes(schema: Any, indent: str) -> str:
    if not isinstance(schema, dict):
        return ""
    is_plain = isinstance(schema.get("type"), str) and not schema.keys() & {"$ref", "anyOf", "enum"}
    limits = [f"{key}: {schema[key]}" for key in _NOTED.get(schema["type"] if is_plain else "", ()) if key in schema]
    return _comment(schema.get("description"), indent) + (f"{indent}// {', '.join(limits)}\n" if limits else "")


def _braces(members: list[str], indent: str) -> str:
    return "{\n" + ",\n".join(members) + f"\n{indent}}}" if members else "{}"


class _Declaration:
    def __init__(self, tool: Tool) -> None:
        self._tool = tool
        self._definitions = tool.parameters.get("$defs") or {}
        self._refers_to_itself = False

    def _type(self, schema: Any, indent: str) -> str:
        match schema:
            case bool():
                return "any" if schema else "null"
            case {"$ref": "#"}:
                self._refers_to_itself = True
                return _ROOT
            case {"$ref": str(reference)}:
                name = reference.removeprefix("#/$defs/")
                if name not in self._definitions:
                    raise ValueError(reference)
                return name
            case {"anyOf": list(options)}:
                return " | ".join(self._type(option, indent) for option in options)
            case {"enum": list(values)}:
                return " | ".join(f'"{value}"' if isinstance(value, str) else str(value) for value in values)
            case {"type": list(names)}:
                return " | ".join(_IN_A_UNION.get(name) or name for name in names)
            case {"type": "object"}:
                return self._object(schema, indent)
            case {"type": "array"}:
                return self._array(schema.get("items") or True, indent)
            case {"type": str(name)}:
                return "number" if name == "integer" else name
        if schema != {}:
            raise ValueError("a schema with no type")
        return "any"

    def _array(self, item: Any, indent: str) -> str:
        inner = indent + _STEP
        if notes := _notes(item, inner):
            return f"Array<\n{notes}{inner}{self._type(item, inner)}\n{indent}>"
        return f"Array<{self._type(item, indent)}>"

    def _member(self, name: str, schema: Any, is_required: bool, indent: str) -> str:
        notes = _notes(schema, indent)
        if (default := schema.get("default") if isinstance(schema, dict) else None) is not None:
            shown = default if isinstance(default, bool) else json.dumps(default, ensure_ascii=False, sort_keys=True)
            notes += f"{indent}// Default: {shown}\n"
        optional = "" if is_required else "?"
        return f"{notes}{indent}{name}{optional}: {self._type(schema, indent)}"

    def _object(self, schema: Schema, indent: str) -> str:
        inner = indent + _STEP
        required = set(schema.get("required", ()))
        names = sorted(schema.get("properties", ()), key=lambda name: (name not in required, name))
        members = [self._member(name, schema["properties"][name], name in required, inner) for name in names]
        if (others := schema.get("additionalProperties")) is not None:
            members.append(f"{inner}[k: string]: {'never' if others is False else self._type(others, inner)}")
        return _braces(members, indent)

    def text(self) -> str:
        root = self._tool.parameters
        arguments = self._object(root, "")
        interfaces = ""
        if self._refers_to_itself:
            arguments = _ROOT
            required = set(root.get("required", ()))
            properties = sorted(root.get("properties", {}).items())
            members = [self._member(name, schema, name in required, _STEP) for name, schema in properties]
            interfaces = f"interface {_ROOT} {_braces(members, '')}\n"
        for name, schema in sorted(self._definitions.items()):
            interfaces += f"{_comment(schema.get('description'))}interface {name} {self._type(schema, '')}\n"
        return f"{interfaces}{_comment(self._tool.description)}type {self._tool.name} = (_: {arguments}) => any;"


def declarations(tools: Sequence[Tool]) -> str:
    """Raises ValueError for a schema that has no such form."""
    try:
        return "\n".join(_Declaration(tool).text() for tool in tools)
    except (TypeError, AttributeError, LookupError) as error:  # a keyword's value is of the wrong kind
        raise ValueError(str(error)) from error
