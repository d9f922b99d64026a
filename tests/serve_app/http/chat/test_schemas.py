"""What Zod and pydantic write for their common types is enforced, with the same meaning."""

import enum
import itertools
import json
import pathlib
import re
import typing
import uuid

import jsonschema
import pydantic
import pytest
from llguidance import LLMatcher, LLTokenizer

from coppice.text.calls.forms import FORMS
from coppice.text.calls.grammars import Grammar
from coppice.text.messages import Tool
from serve_app.http.chat.answers import as_json
from tests.scripted import CHAT, COMPLETIONS, TEMPLATES, answer, call, serving

ID = "123e4567-e89b-42d3-a456-426614174000"
NUMBERS = {"type": "object", "additionalProperties": {"type": "integer"}}
VALUES = [{}, {"a": 1}, {"a": 1, "b.": 2}, {"bc": 1}, {"a": "x"}, {"": 1}, {"A": 1}, "ab", "b", [1, 1], 1]
ZODS_EMOJI = (
    r"^(?=[\s\S]*[\p{Extended_Pictographic}\p{Regional_Indicator}\u20E3])"
    r"[\p{Extended_Pictographic}\p{Emoji_Component}]+$"
)


class Side(enum.Enum):
    LEFT = "a"


def _spelt(value):
    return json.dumps(value, ensure_ascii=False).encode()


def allowed(schema, values):
    matcher = LLMatcher(LLTokenizer("byte"), f"start: {as_json(schema, '').rule}", log_level=0)
    assert not matcher.is_error(), matcher.get_error()
    ends = ((value, matcher.deep_copy()) for value in values)
    return [value for value, own in ends if own.consume_tokens(list(_spelt(value))) and own.is_accepting()]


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
        ({"type": "string", "format": "emoji", "pattern": ZODS_EMOJI}, "1\ufe0f\u20e3🌳", "12"),
    ],
)
def test_formats(schema, good, bad):
    assert allowed(schema, [good, bad]) == [good]


@pytest.mark.parametrize(
    "schema", [{"uniqueItems": True, "minItems": 2}, {"propertyNames": {"minLength": 2, "pattern": "a"}}]
)
def test_a_keyword_that_forbids_something_is_never_dropped(schema):
    assert next(iter(schema)) in LLMatcher.validate_grammar(f"start: {as_json(schema, '').rule}")


@pytest.mark.parametrize(
    "pattern",
    [r"^(?=.*A)(?=.*\d).{3,}$", r"^(?=.{1,2}$)a+$", r"^(?=a|[|)]1)(a|\))", r"^(?=(a)A)a(A1|A)$", r"^(?=.*1)"],
)
def test_leading_look_aheads_are_enforced_in_json_and_in_xml(pattern):
    words = ["".join(letters) for size in range(4) for letters in itertools.product("aA1)", repeat=size)]
    wanted, schema = [word for word in words if re.search(pattern, word)], {"type": "string", "pattern": pattern}
    assert wanted and allowed(schema, words) == wanted
    grammar, tool = Grammar(lambda _: None), Tool("f", None, {"properties": {"x": schema}}, strict=True)
    matcher = LLMatcher(LLTokenizer("byte"), grammar.text([FORMS["xml"].calls(grammar, [tool], False)]), log_level=0)
    written = {word: list(call("xml", {"x": word}, "f").encode()) for word in words}
    assert [word for word in words if matcher.validate_tokens(written[word]) == len(written[word])] == wanted


@pytest.mark.parametrize("pattern", ["^(?=a)a|b", "^(?=a)(?!ab)a", "^(?=a)?b", "^(?=a"])
def test_other_look_around_is_refused(pattern):
    assert LLMatcher.validate_grammar(f"start: {as_json({'type': 'string', 'pattern': pattern}, '').rule}")


class Sets(pydantic.BaseModel):
    tags: set[str]
    inner: dict[str, frozenset[tuple[float | bool, ...]] | None]
    either: set[str] | list[int]
    plain: list[str]


def test_a_sets_repeats_are_dropped_from_answers_and_calls():
    schema = Sets.model_json_schema()
    wrote = {"tags": ["b", "a", "b"], "inner": {"k": [[1], [True], [1.0]]}, "either": [2, 2], "plain": ["a", "a"]}
    wanted = wrote | {"tags": ["b", "a"], "inner": {"k": [[1], [True]]}}
    jsonschema.validate(wanted, schema)
    assert allowed(schema, [wrote, wrote | {"tags": [1]}]) == [wrote]
    form = {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": schema, "strict": True}}}
    with serving(chat_template=str(TEMPLATES["xml"])) as (script, client):

        def reply(text, route=CHAT, **fields):
            return answer(script, client, text, route, runs=(3,), enable_thinking=False, **fields)

        for route in (CHAT, COMPLETIONS):
            assert json.loads(reply(json.dumps(wrote), route, **form).content) == wanted
        for unchanged in (json.dumps(wanted, indent=1), '{"tags": ["b", "b"'):
            assert reply(unchanged, **form).content == unchanged
        tools = [{"function": {"name": "f", "parameters": schema, "strict": True}}]
        assert reply(call("xml", wrote, "f"), tools=tools).arguments == [wanted]
