"""An argument as the JSON that its schema asks for, where the meaning is plain. A string that may be one stays one."""

import json
import re
from contextlib import suppress
from typing import Any

from ...errors import RequestError
from ..messages import Schema, Tool
from .literals import Fraction, read_json, read_literal
from .parameters import branches, type_of, types
from .schema_work import MOST_FOR_A_TOOL, Meter

Options = list[Schema]  # the alternatives that a schema allows
_PYTHON = {"True": "true", "False": "false", "None": "null"}  # as Qwen3.5's template writes them
_YES_OR_NO = {"yes": True, "no": False, "1": True, "0": False}
_ONE_WORD = re.compile(r"[\w./~@*-]+")  # which cannot be a list in some other notation
_LARGEST_EXACT = 2**53


def _allows(options: Options, kind: str) -> bool:
    allowed = types(options)
    return kind in allowed or "any" in allowed or (kind == "integer" and "number" in allowed)


def allows_empty_string(options: Options) -> bool:
    def allows(option: Schema) -> bool:
        listed = option.get("enum")
        return (not isinstance(listed, list) or "" in listed) and not option.get("minLength")

    return any(option.get("type", "string") == "string" and allows(option) for option in options)


def _of_type(options: Options, kind: str) -> Options:
    return [option for option in options if option.get("type", kind) == kind]


def _declared(options: Options, key: str) -> list[Any]:
    listed = (option.get("properties") for option in _of_type(options, "object"))
    return [properties[key] for properties in listed if isinstance(properties, dict) and key in properties]


def _written(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False)


def _identity(value: Any) -> Any:
    """Equal for values that a schema takes as equal: 1 and 1.0, but not true."""
    if isinstance(value, dict):
        return frozenset((key, _identity(item)) for key, item in value.items())
    if isinstance(value, list):
        return tuple(map(_identity, value))
    return _written(value).encode() if isinstance(value, bool) else value


def _undeclared(option: Schema) -> list[Any]:
    """The schemas of the members that an object's `properties` do not name."""
    by_pattern, others = option.get("patternProperties"), option.get("additionalProperties")
    if not isinstance(by_pattern, dict):
        return [others]
    return [*by_pattern.values(), *filter(None, [others])]


class Values:
    """Of one tool. Each part of its schema is followed once, however many values it describes."""

    def __init__(self, tool: Tool) -> None:
        self._root = tool.parameters
        self._meter = Meter(tool, 2 * MOST_FOR_A_TOOL)  # the parameters themselves are known to need at most half
        self._followed: dict[tuple[int, ...], tuple[list[Any], Options]] = {}  # the schemas are kept for their ids
        self.shapes = self._options([self._root])

    def _options(self, schemas: list[Any]) -> Options:
        """What any of `schemas` allows. Where they are too tangled to follow, that is anything."""
        distinct = {id(schema): schema if isinstance(schema, dict) else {} for schema in schemas}
        key = tuple(distinct)
        if key not in self._followed:
            options: Options = []
            with suppress(RequestError):
                options = list(branches(self._root, {"anyOf": list(distinct.values())}, self._meter))
            self._followed[key] = (schemas, options or [{}])
        return self._followed[key][1]

    def declares(self, key: str) -> bool:
        return bool(_declared(self.shapes, key))

    def member(self, options: Options, key: str) -> Options:
        """What an object's `key` may hold, in any of the alternatives that say."""
        others = [schema for option in _of_type(options, "object") for schema in _undeclared(option)]
        return self._options(_declared(options, key) or others)

    def _item(self, options: Options) -> Options:
        return self._options([option.get("items") for option in _of_type(options, "array")])

    def _fitted_items(self, items: list[Any], options: Options) -> list[Any]:
        arrays = _of_type(options, "array")
        if len(arrays) > 1 and any("prefixItems" in option for option in arrays):
            return items
        leading = arrays[0].get("prefixItems") if arrays else None
        own = [self._options([schema]) for schema in leading[: len(items)]] if isinstance(leading, list) else []
        others = self._item(options)
        items = [self._fitted(item, own[at] if at < len(own) else others) for at, item in enumerate(items)]
        return list({_identity(item): item for item in items}.values()) if self._is_a_set(items, arrays) else items

    def _is_a_set(self, items: list[Any], arrays: Options) -> bool:
        """Whether every alternative that could hold these items wants them to differ."""
        if not any(option.get("uniqueItems") for option in arrays):
            return False
        kinds = set(map(type_of, items))
        holders = [option for option in arrays if all(_allows(self._item([option]), kind) for kind in kinds)]
        return all(option.get("uniqueItems") for option in holders)

    def _as_only_item(self, value: Any, options: Options) -> Any:
        """A lone item, where a list of just such items is asked for."""
        is_unclear = value is None or (isinstance(value, str) and not _ONE_WORD.fullmatch(value))
        item = self._item(options)
        if is_unclear or "any" in types(item) or not _allows(item, type_of(value)):
            return value
        return [self._fitted(value, item)]

    def _converted(self, value: Any, options: Options) -> Any:
        """For a value of a type that is not allowed. It is returned as it is if no other reading is plain."""
        allowed = types(options)
        if isinstance(value, str):
            if "null" in allowed and not value.strip():
                return None
            with suppress(ValueError):
                inner = self._fitted(read_literal(value), options)
                if _allows(options, type_of(inner)):
                    return inner
        if "integer" in allowed and isinstance(value, float) and value.is_integer() and abs(value) <= _LARGEST_EXACT:
            return int(value)
        if "string" in allowed and value is not None:
            return value.text if isinstance(value, Fraction) else _written(value)
        if "boolean" in allowed and isinstance(value, str | int):
            return _YES_OR_NO.get(str(value).strip().lower(), value)
        return self._as_only_item(value, options) if "array" in allowed else value

    def _fitted(self, value: Any, options: Options) -> Any:
        if not _allows(options, type_of(value)):
            return self._converted(value, options)
        if isinstance(value, dict):
            return {key: self._fitted(item, self.member(options, key)) for key, item in value.items()}
        if isinstance(value, list):
            return self._fitted_items(value, options)
        return value

    def from_blank(self, options: Options, is_required: bool) -> str | None:
        """For a value that was left empty, where no empty string is allowed. None leaves the argument out."""
        allowed = types(options)
        empty = {"null": "null"} | ({"array": "[]", "object": "{}"} if is_required else {})
        return next((text for kind, text in empty.items() if kind in allowed), None)

    def from_literal(self, text: str, options: Options) -> str:
        """For a value in which strings have quotes. Text that is no value at all becomes a string."""
        with suppress(ValueError, RecursionError):
            value = read_json(text)
            fitted = self._fitted(value, options)
            return text.strip() if fitted is value else _written(fitted)  # a number keeps all of its digits
        with suppress(ValueError, RecursionError):
            return _written(self._fitted(read_literal(text), options))
        with suppress(ValueError, RecursionError):
            return _written(self._fitted(text, options))
        return _written(text)

    def without_repeats(self, text: str) -> str:
        """For JSON that fits the whole schema but for its sets. Text that needs no change, or was cut, stays."""
        with suppress(ValueError, RecursionError):
            value = read_json(text)
            if (fitted := self._fitted(value, self.shapes)) != value:
                return _written(fitted)
        return text

    def from_xml(self, text: str, options: Options) -> str:
        """The XML form writes a string without quotes, so any text may be one."""
        allowed = types(options)
        if not allowed & {"string", "any"}:
            return self.from_literal(text, options)
        literal = _PYTHON.get(text.strip(), text.strip())
        may_be_a_container = allowed & {"array", "object"} and literal.startswith(("[", "{"))
        try:
            kind = type_of(read_literal(literal) if may_be_a_container else read_json(literal))
        except ValueError:
            kind = "string"
        others = [option for option in options if option.get("type") != "string"]
        is_a_listed_string = any(text in option["enum"] for option in options if isinstance(option.get("enum"), list))
        if kind == "string" or is_a_listed_string or not _allows(others, kind):
            return _written(text)
        return self.from_literal(literal, others)
