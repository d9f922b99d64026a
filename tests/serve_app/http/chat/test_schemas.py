"""What Zod and pydantic write for their common types is enforced, with the same meaning."""

import enum
import json
import pathlib
import typing
import uuid

import jsonschema
import pydantic
import pytest
from llguidance import LLMatcher, LLTokenizer

from serve_app.http.chat.answers import as_json

ID = "123e4567-e89b-42d3-a456-426614174000"
NUMBERS = {"type": "object", "additionalProperties": {"type": "integer"}}
VALUES = [{}, {"a": 1}, {"a": 1, "b.": 2}, {"bc": 1}, {"a": "x"}, {"": 1}, {"A": 1}, "ab", "b", [1, 1], 1]


class Side(enum.Enum):
    LEFT = "a"


def allowed(schema, values):
    matcher = LLMatcher(LLTokenizer("byte"), f"start: {as_json(schema, '').rule}", log_level=0)
    assert not matcher.is_error(), matcher.get_error()
    ends = ((value, matcher.deep_copy()) for value in values)
    return [value for value, own in ends if own.consume_tokens(list(json.dumps(value).encode())) and own.is_accepting()]


@pytest.mark.parametrize(
    "schema",
    [
        NUMBERS | {"propertyNames": {"type": "string"}},  # z.record(z.string(), ...)
        NUMBERS | {"propertyNames": {"type": "string", "enum": ["a", "b."]}, "required": ["a", "b."]},
        NUMBERS | {"propertyNames": {"type": "string", "enum": ["a", "b."]}},
        NUMBERS | {"propertyNames": {"type": "string", "minLength": 1}},
        NUMBERS | {"propertyNames": {"type": "string", "pattern": "^[a-z]+$"}},
        {"type": "string", "format": "starts_with", "pattern": "^a.*"},
        {"type": "object", "properties": {"a": {"not": {}}}},  # z.never().optional()
        {"type": "object", "properties": {"format": {"type": "string"}, "not": {}, "if": {}}},
        {"type": "array", "uniqueItems": False, "minContains": 0, "unevaluatedItems": True, "if": {"minItems": 9}},
        *(pydantic.TypeAdapter(dict[keys, int]).json_schema() for keys in (str, Side, typing.Literal["a", "bc"])),
        *(pydantic.TypeAdapter(kind).json_schema() for kind in (pathlib.Path, bytes, pydantic.SecretStr)),
    ],
    ids=lambda schema: json.dumps(schema)[-60:],
)
def test_a_schema_allows_just_what_a_validator_does(schema):
    wanted = list(filter(jsonschema.Draft202012Validator(schema).is_valid, VALUES))
    assert allowed(schema, VALUES) == wanted and 0 < len(wanted) < len(VALUES)


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (pydantic.TypeAdapter(pydantic.UUID4).json_schema(), ID, ID.replace("-4", "-1")),
        (pydantic.TypeAdapter(dict[uuid.UUID, int]).json_schema(), {ID: 1}, {"a": 1}),
        (pydantic.TypeAdapter(pydantic.IPvAnyAddress).json_schema(), "::1", "here"),
        ({"type": "string", "format": "email", "pattern": r"^(?!\.)\S+@\S+$"}, "a@b.org", "a"),
    ],
)
def test_formats(schema, good, bad):
    assert allowed(schema, [good, bad]) == [good]


@pytest.mark.parametrize("schema", [{"uniqueItems": True}, {"propertyNames": {"minLength": 2, "pattern": "a"}}])
def test_a_keyword_that_forbids_something_is_never_dropped(schema):
    assert next(iter(schema)) in LLMatcher.validate_grammar(f"start: {as_json(schema, '').rule}")
