"""A JSON schema in the keywords that llguidance knows. It refuses all others, even those that forbid nothing."""

import re
from typing import Any

from ...grammar.judge import MOST_GRAMMAR_CHARACTERS
from ..messages import Schema
from .parameters import referred

# Where a schema holds others: one or a list of them, or one for each name.
_HOLDS_SCHEMAS = {"items", "prefixItems", "additionalItems", "additionalProperties", "allOf", "anyOf", "oneOf"}
_HOLDS_NAMED_SCHEMAS = {"properties", "patternProperties", "$defs", "definitions"}
_ANYTHING: tuple[Any, ...] = (True, {})
_FORBIDS_NOTHING: dict[str, tuple[Any, ...]] = {
    "uniqueItems": (False,),
    "not": (False,),
    **dict.fromkeys(("unevaluatedProperties", "unevaluatedItems", "propertyNames", "then", "else"), _ANYTHING),
    **dict.fromkeys(("dependentRequired", "dependentSchemas", "dependencies"), ({},)),
}
_NEEDS_ONE_OF = {  # these keywords have no effect alone
    "if": ("then", "else"),
    **dict.fromkeys(("then", "else"), ("if",)),
    **dict.fromkeys(("minContains", "maxContains"), ("contains",)),
}
_LABELS = ("title", "description", "examples", "default", "deprecated", "$comment", "id")
_KNOWN_FORMATS = ("date-time", "date", "time", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
_UUID = "^[0-9a-f]{{8}}-[0-9a-f]{{4}}-{}[0-9a-f]{{3}}-[89ab][0-9a-f]{{3}}-[0-9a-f]{{12}}$"
_PYDANTIC_FORMATS: dict[str, Schema] = {
    **{f"uuid{version}": {"pattern": _UUID.format(version)} for version in range(1, 9)},
    "ipvanyaddress": {"anyOf": [{"format": "ipv4"}, {"format": "ipv6"}]},
}
_FOR_A_REFERENCE = 500  # looking one up takes as long as writing this many characters
_LOOK_AROUND = re.compile(r"\(\?<?[=!]")
_PATTERN_PART = re.compile(r"\\.|\[(?:\\.|[^]\\])*+]?|.", re.DOTALL)  # an escape, a class or a character
_MOST_LOOK_AHEADS = 16
_SIGNS = re.compile(r"[\\.+*?()|\[\]{}^$]")


def _repeats_can_go(schema: Schema) -> bool:
    """No grammar can keep a set's items apart, so `Values` drops the repeats. What is left must still fit."""
    return schema.get("minItems") in (None, 0, 1) and "prefixItems" not in schema


def _patterns_of(pattern: str) -> list[str]:
    """Patterns that a string must all match, with the look-aheads that `pattern` starts with as ones of their own."""
    if not pattern.startswith("^(?="):
        return [pattern]
    conditions: list[str] = []
    start, depth = 1, 0
    for part in _PATTERN_PART.finditer(pattern, start):
        depth += (part[0] == "(") - (part[0] == ")")
        if depth == 0 and (part[0] == "|" or len(conditions) > _MOST_LOOK_AHEADS):
            return [pattern]
        if depth == 0 and pattern.startswith("(?=", start):
            body = pattern[start + len("(?=") : part.start()]
            has_alternatives = "|" in _PATTERN_PART.findall(body)
            conditions.append(f"^(?:{body})" if has_alternatives else f"^{body}")
            start = part.end()
    is_repeated = pattern.startswith(("?", "*", "+", "{"), start)
    return [pattern] if is_repeated else [*conditions, f"^{pattern[start:]}"]


def _without_look_aheads(schema: Schema) -> Schema:
    *conditions, rest = _patterns_of(schema["pattern"])
    others = schema.get("allOf", [])
    if not conditions or not isinstance(others, list):
        return schema
    return schema | {"pattern": rest, "allOf": [*others, *({"pattern": each} for each in conditions)]}


def _is_idle(keyword: str, schema: Schema) -> bool:
    is_alone = keyword in _NEEDS_ONE_OF and not any(other in schema for other in _NEEDS_ONE_OF[keyword])
    return (
        is_alone
        or (keyword == "uniqueItems" and _repeats_can_go(schema))
        or schema[keyword] in _FORBIDS_NOTHING.get(keyword, ())
    )


def _with_known_format(schema: Schema) -> Schema:
    """Any other format is only a label. Zod writes a pattern beside each."""
    name = schema["format"]
    if name not in _KNOWN_FORMATS:
        return _PYDANTIC_FORMATS.get(name, {}) | {key: value for key, value in schema.items() if key != "format"}
    if _LOOK_AROUND.search(str(schema.get("pattern"))):  # the format says the same in a way that can be enforced
        return {key: value for key, value in schema.items() if key != "pattern"}
    return schema


def _pattern_of_names(names: Schema) -> str | None:
    """The keys that a `propertyNames` allows, or None if no one pattern says it."""
    match names:
        case {"enum": list(words), **rest} if not rest and all(isinstance(word, str) for word in words):
            return "^(" + "|".join(_SIGNS.sub(r"\\\g<0>", word) for word in words) + ")$"
        case {"const": str(word), **rest} if not rest:
            return _pattern_of_names({"enum": [word]})
        case {"pattern": str(pattern), **rest} if rest.keys() <= {"format"}:
            return pattern
        case {"format": "uuid", **rest} if not rest:
            return _UUID.format("[1-8]")
    if names.keys() <= {"minLength", "maxLength"} and all(type(length) is int for length in names.values()):
        return f"^[\\s\\S]{{{names.get('minLength', 0)},{names.get('maxLength', '')}}}$"
    return None


class _Names:
    """Rewrites `propertyNames`, as Zod's records and pydantic's dicts have it, within one schema."""

    def __init__(self, root: Schema) -> None:
        self._root = root
        self._room = MOST_GRAMMAR_CHARACTERS  # many can refer to one long list of names

    def removed(self, schema: Schema) -> Schema:
        """Where it cannot be said otherwise, it stays and is refused."""
        names = schema["propertyNames"]
        if isinstance(names.get("$ref"), str) and len(names) == 1 and self._room > 0:
            names = referred(self._root, names["$ref"]) or names
            self._room -= len(repr(names)) + _FOR_A_REFERENCE
        names = {
            key: value for key, value in names.items() if key not in _LABELS and (key, value) != ("type", "string")
        }
        rest = {key: value for key, value in schema.items() if key != "propertyNames"}
        if not names:
            return rest
        pattern = _pattern_of_names(names)
        if pattern is None or schema.get("properties") or "patternProperties" in schema:
            return schema
        values = rest.get("additionalProperties", True)
        return rest | {"patternProperties": {pattern: values}, "additionalProperties": False}


def enforceable(root: Schema) -> Schema:
    names = _Names(root)

    def inner(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(inner, value))
        if not isinstance(value, dict):
            return value
        return False if value.get("not") in _ANYTHING else rewritten(value)

    def rewritten(schema: Schema) -> Schema:
        done = {}
        for keyword, value in schema.items():
            if keyword in _HOLDS_NAMED_SCHEMAS and isinstance(value, dict):
                done[keyword] = {name: inner(each) for name, each in value.items()}
            elif not _is_idle(keyword, schema):
                done[keyword] = inner(value) if keyword in _HOLDS_SCHEMAS else value
        if isinstance(done.get("format"), str):
            done = _with_known_format(done)
        if isinstance(done.get("pattern"), str):
            done = _without_look_aheads(done)
        return names.removed(done) if isinstance(done.get("propertyNames"), dict) else done

    return rewritten(root)
