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
_SIGNS = re.compile(r"[\\.+*?()|\[\]{}^$]")


def _is_idle(keyword: str, schema: Schema) -> bool:
    is_alone = keyword in _NEEDS_ONE_OF and not any(other in schema for other in _NEEDS_ONE_OF[keyword])
    return is_alone or schema[keyword] in _FORBIDS_NOTHING.get(keyword, ())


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
        return names.removed(done) if isinstance(done.get("propertyNames"), dict) else done

    return rewritten(root)
