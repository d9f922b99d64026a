"""Tool calls as real models write them: shown and not made, with loose values, and with damaged markup."""

import json
import random

import jsonschema
import pytest

from coppice.text.calls import values
from coppice.text.calls.markdown import Markdown
from coppice.text.messages import Tool
from tests.coppice.text.calls.parsing import arguments, parse
from tests.scripted import ARGUMENTS, call

FORMS = pytest.mark.parametrize("form", ["xml", "json"])
SHOWN = {"path": "build", "body": "rm -r build"}
STRINGS = {"type": "array", "items": {"type": "string"}}
TALK = [
    "Like this:\n\n```xml\nCALL\n```\n\nThat is all.",
    "```\nCALL\n```",
    "~~~\nCALL\n~~~\n",
    "````md\n```\nCALL\n```\nCALL\n````",
    "```\n~~~\n    ```\n``` x\nCALL\n```",
    "```\r\nCALL\r\n```\r\n",
    "1. First:\n   ```\n   CALL\n   ```",
    "- ```\nCALL\n  ```",
    "Example: ```xml\nCALL\n```",
    "```CALL```",
    "Write `CALL` for that.",
    "So. ``a ` CALL``.",
    "QUOTED",
    "Like this:\n\nINDENTED",
    'You could send "CALL" to do that.',
    "A call such as CALL would delete it.",
    "The tag <function=save> opens it, and `<parameter=path>` follows.",
    "<tool_call><function=save> is how it starts.",
]


def written(shape, form):
    shown = call(form, SHOWN)
    for name, margin in (("CALL", ""), ("QUOTED", "> "), ("INDENTED", "    ")):
        shape = shape.replace(name, "\n".join(margin + line for line in shown.split("\n")))
    return shape


def however_cut(text, form, **options):
    rng, wanted = random.Random(0), parse([text], form, **options)
    assert parse(text, form, **options) == wanted
    for _ in range(5):
        cuts = sorted(rng.choices(range(len(text) + 1), k=8))
        assert parse([text[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)], form, **options) == wanted
    return wanted


@FORMS
@pytest.mark.parametrize("shape", TALK)
def test_a_call_that_is_shown_is_text_and_hides_no_real_one(form, shape):
    text = written(shape, form)
    assert however_cut(text, form) == ("", text, [], False)
    assert however_cut(text, form, start="reasoning") == (text.strip(), "", [], False)
    _, said, calls, called = however_cut(f"{text}\n\n{call(form)}", form)
    assert (said, called, [json.loads(found) for _, found in calls]) == (text.rstrip(), True, [ARGUMENTS])


@FORMS
def test_a_fence_that_never_closes_is_text_to_its_last_character(form):
    text = written("Like this:\n```\nCALL", form)
    for end in range(len(text) + 1):
        assert parse(text[:end], form, cut=True) == ("", text[:end], [], False)
    assert however_cut(text, form) == ("", text, [], False)


@FORMS
@pytest.mark.parametrize(
    "before",
    [
        "```sh\nls\n```\n",
        "```\nls\n```",
        "A stray ` here.\n",
        "Type ``` for code.\n\n",
        "`a` and `b`. ",
        "> a\n\n",
        "Now",
    ],
)
def test_code_before_a_call_or_inside_it_hides_no_call(form, before):
    sent = ARGUMENTS | {"body": "```py\nprint(`"}
    assert arguments(f"{before}{call(form, sent)}\n{call(form)}", form) == [sent, ARGUMENTS]


@FORMS
def test_a_fence_left_open_in_reasoning_ends_with_it(form):
    assert arguments(f"```\nx</think>\n\n{call(form)}", form, start="reasoning") == [ARGUMENTS]


def test_markdown_keeps_only_the_start_of_a_line():
    markdown = Markdown()
    for _ in range(1000):
        markdown.add("`a` ")
    assert max(len(value) for value in vars(markdown).values() if isinstance(value, str)) <= 200


def value_of(form, schema, text):
    """`text` is put in the call as it is."""
    root = {"type": "object", "properties": {"x": schema}, "$defs": {"count": {"type": "integer"}}}
    made = call(form, {"x": "HERE"}).replace('"HERE"' if form == "json" else "HERE", text)
    (found,) = arguments(made, form, tools=[Tool("save", None, root)])
    return found["x"]


@FORMS
@pytest.mark.parametrize(
    ("schema", "text", "wanted"),
    [
        (STRINGS, "['-l', 'src']", ["-l", "src"]),
        (STRINGS, "('a', \"it's\", 'say \"\\'\"',)", ["a", "it's", 'say "\'"']),
        (STRINGS, r"""['\d+', "a\nb", 'True, ]']""", ["\\d+", "a\nb", "True, ]"]),
        (STRINGS, '["two\nlines",\n]', ["two\nlines"]),
        (STRINGS, '[1, 3.10, "007"]', ["1", "3.10", "007"]),
        (STRINGS, '"[\\"a\\"]"', ["a"]),
        (STRINGS, '"src"', ["src"]),
        (STRINGS, "src", ["src"]),
        (STRINGS, '"007"', ["007"]),
        ({"type": "object"}, "{'DEBUG': True, 'a': None, 'b': '1'}", {"DEBUG": True, "a": None, "b": "1"}),
        ({"type": "object"}, "{a: false, 'b': [null, True]}", {"a": False, "b": [None, True]}),
        ({"additionalProperties": {"$ref": "#/$defs/count"}, "type": "object"}, '{"a": "5"}', {"a": 5}),
        ({"items": {"properties": {"on": {"type": "boolean"}}}}, "[{'on': 'true'}]", [{"on": True}]),
        ({"items": {"properties": {"on": {"type": "boolean"}}}}, '{"on": true}', [{"on": True}]),
        ({"type": "array", "prefixItems": [{"type": "string"}], "items": {"type": "integer"}}, "[1, '2']", ["1", 2]),
        ({"anyOf": [STRINGS, {"type": "null"}]}, "['a']", ["a"]),
        ({"anyOf": [STRINGS, {"type": "string"}]}, "['a']", ["a"]),
        ({"type": ["integer", "null"]}, "None", None),
        ({"type": ["integer", "null"]}, '""', None),
        *(({"type": "integer"}, text, 5) for text in ('"5"', "'5'", "5.0", "+5", "005")),
        ({"type": "number"}, ".5", 0.5),
        *(({"type": "boolean"}, text, True) for text in ("TRUE", '"true"', "1", "yes")),
        ({"type": "string"}, "7", "7"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_value_fits_its_schema_where_the_meaning_is_plain(form, schema, text, wanted):
    assert json.dumps(value_of(form, schema, text)) == json.dumps(wanted)


@pytest.mark.parametrize(
    ("schema", "text"),
    [
        *(({"type": "string"}, text) for text in ("['-l']", "{'a': True}", "'quoted'", '"quoted"', "None", "\\d")),
        *(({"type": ["string", "null"]}, text) for text in ("['-l']", "none", '"quoted"')),
        *((STRINGS, text) for text in ("a, b", "['a'", "['a]", "[a]", "__import__('os').getcwd()", "[1e999, x]")),
        ({"type": "integer"}, "1 + 1"),
        ({"type": "boolean"}, "maybe"),
        ({}, "['a']"),
    ],
)
def test_a_string_and_an_unclear_value_stay_as_they_were_written(schema, text):
    assert value_of("xml", schema, text) == text


@FORMS
def test_any_value_that_python_prints_comes_back(form):
    rng = random.Random(0)

    def made(depth):
        """A value and its schema."""
        kind = rng.choice(["array", "object"] if depth else ["string", "integer", "number", "boolean", "null"])
        if kind == "array":
            item, schema = made(rng.randrange(depth))
            return [item] * rng.randrange(3), {"type": kind, "items": schema}
        if kind == "object":
            members = {key: made(rng.randrange(depth)) for key in rng.sample(["a", "it's", "True"], 2)}
            value = {key: item for key, (item, _) in members.items()}
            return value, {"type": kind, "properties": {key: schema for key, (_, schema) in members.items()}}
        text = "".join(rng.choices(["'", '"', "\\", "\n", "\0", "é", "None", "1", ",]", "(", "x41"], k=4))
        scalars = {"string": text, "integer": -7, "number": rng.random(), "boolean": rng.random() < 0.5, "null": None}
        return scalars[kind], {"type": kind}

    for _ in range(150):
        value, schema = made(3)
        jsonschema.validate(value, schema)
        assert value_of(form, schema, repr(value)) == value == value_of(form, schema, json.dumps(value))


def test_a_schema_of_alternatives_within_itself_is_walked_once():
    node = {"anyOf": [{"type": "array", "items": {"$ref": "#/properties/x"}}] * 2 + [{"type": "integer"}]}
    assert value_of("xml", node, "[" * 60 + "'1'" + "]" * 60) == json.loads("[" * 60 + "1" + "]" * 60)


def test_a_schema_is_followed_once_for_all_the_values_that_it_describes(monkeypatch):
    walks, branches = [], values.branches
    monkeypatch.setattr(values, "branches", lambda *given: walks.append(1) or branches(*given))
    schema = {"items": {"properties": {"n": {"$ref": "#/$defs/count"}}}}
    assert value_of("xml", schema, repr([{"n": "1"}] * 200)) == [{"n": 1}] * 200 and len(walks) < 20


DAMAGE = {
    "</parameter>": [
        *("</parameter/>", "</parameter1>", "</parameter", "</parameter >", "</parameters>", "</param>"),
        *("</parameter=x>", "</parameter_function>", "</parameter />"),
    ],
    "</function>": ["</function/>", "</function1>", "</function", "</function=save>", "</function>\n</function>", ""],
    "</tool_call>": [
        *("</tool_call/>", "</tool_call", "</tool_calls>", "</tool_call>\n</tool_call>", "<tool_call>"),
        "</tool_call>\n</function>",
    ],
    "<tool_call>": ["<tool_call>\n<tool_call>"],
    "<function=save>": ["<function=save", '<function="save">', '<function name="save">'],
    "<parameter=body>": ["<parameter=body", '<parameter="body">', '<parameter name="body">', "<parameter = body>"],
    "hi\n</parameter>": ["hi\n</body>", "hi</body>", "hi</parameter", "hi"],
    '"hi"': ["'hi'"],
    "420}}": ["420,}}", "420},}", "420}}}", "420"],
}


@pytest.mark.parametrize(
    ("form", "good", "bad"),
    [(form, good, bad) for form in ("xml", "json") for good in DAMAGE if good in call(form) for bad in DAMAGE[good]],
)
def test_damaged_markup_gives_the_clean_calls(form, good, bad):
    damaged = call(form).replace(good, bad)
    for count in (1, 2):
        _, said, calls, called = however_cut("Saving.\n\n" + "\n".join([damaged] * count), form)
        assert (said, called, [json.loads(text) for _, text in calls]) == ("Saving.", True, [ARGUMENTS] * count)


@pytest.mark.parametrize(
    "body", ["<parameters>\n</parameters>", "a</parameter1>b", "</parameter/>\nmore", "<body>\n</body>", "x</body>"]
)
def test_what_looks_like_damage_inside_a_closed_value_is_kept(body):
    assert arguments(call("xml", ARGUMENTS | {"body": body})) == [ARGUMENTS | {"body": body}]


def test_a_call_that_ends_early_is_whole_only_with_its_required_arguments():
    first, second, *_ = call("xml").split("</parameter>")
    assert arguments(f"{first}</parameter>{second}</parameter>") == [{"path": "a.txt", "body": "hi"}]
    assert not parse(f"{first}</parameter>")[3]


def test_json_that_makes_no_sense_reaches_the_client_and_not_the_content():
    _, said, ((_, text),), called = however_cut(call("json").replace('"hi"', '"say "hi" now"'), "json")
    assert (said, called) == ("", True) and 'now", "mode": 420' in text
