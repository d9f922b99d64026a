"""Reading a model's output: one result however it is cut, in linear time."""

import json
import random
import re
import socket

import pytest
import tokenizers
from transformers import PreTrainedTokenizerFast

from coppice.text.calls import reader
from coppice.text.calls.forms import FORMS
from coppice.text.calls.held import Stops
from coppice.text.calls.parameters import branches, types
from coppice.text.messages import Tool
from coppice.text.tokenizer import Tokenizer
from tests.checkpoints import SMOL
from tests.coppice.text.calls.parsing import TOOLS, arguments, parse
from tests.scripted import ARGUMENTS, call

FRAGMENTS = [
    *("<think>", "</think>", "<tool_call>", "</tool_call>", "<function=save>", "<function=", "</function>"),
    *("<parameter=body>", "<parameter=mode>", "<parameter=", "</parameter>", "\n</parameter>\n", "<", "</", ">"),
    *("{", "}", "[", "]", '"', "\\", ":", ",", '"name": "save"', '"arguments": ', '{"name": "save", "arguments": {'),
    *("\n", "\n", "\n\n", " ", "word", "7", "é🦙", ".", "`", "```", "\n```\n", "\n~~~", "\n> ", "    ", "'", "\\u00"),
    *("</parameter", "</parameter/>", "</function", "</tool_call", "<parameter", "</body>", "<body", "True", "("),
    *(*FORMS["kimi"].TAGS, "functions.save:1", ";"),
]


def noise(rng, most):
    return "".join(rng.choices(FRAGMENTS, k=rng.randrange(most)))


@pytest.mark.parametrize("form", FORMS)
def test_one_result_however_the_text_is_cut(form):
    rng, with_calls = random.Random(0), 0
    for _ in range(1500):
        text = noise(rng, 5) + "".join(call(form) + noise(rng, 3) for _ in range(rng.randrange(3)))
        for _ in range(rng.randrange(4)):
            at = rng.randrange(len(text) + 1)
            text = text[:at] + noise(rng, 4) + text[at + rng.choice([0, 0, 5, 20, 999]) :]
        options = {
            "start": rng.choice(["reasoning", "either", "answer"]),
            "tools": rng.choice([TOOLS, TOOLS, []]),
            "cut": rng.random() < 0.3,
            "one_call": rng.random() < 0.2,
        }
        cuts = sorted(rng.choices(range(len(text) + 1), k=6))
        wanted = parse([text], form, **options)
        assert parse(text, form, **options) == wanted, text
        assert parse([text[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)], form, **options) == wanted
        with_calls += wanted[3]
        if form == "xml" and wanted[3]:
            assert all(isinstance(json.loads(written), dict) for _, written in wanted[2])
    assert with_calls > (100 if form == "llama" else 200)  # with no tag, less noise is forgiven


@pytest.mark.parametrize("form", FORMS)
def test_any_string_survives(form):
    rng = random.Random(1)
    # What the XML form cannot tell from the end of a value.
    closed = r"(</param[^<>]*>?|</body>)\s*(<parameter=|</function|</tool_call)"
    ambiguous = re.compile(rf"{closed}|\n<parameter=mode>|\n</function[^<>]*>?\s*</tool_call")
    for _ in range(600):
        sent = ARGUMENTS | {"body": noise(rng, 8)}
        if form != "xml" or not ambiguous.search("\n" + sent["body"]):
            assert arguments(call(form, sent), form) == [sent]


@pytest.mark.parametrize(
    ("schema", "text", "wanted"),
    [
        *(({"type": "string"}, text, text) for text in ("007", "420", "false", "null", '{"a":1}', "  a\n    b\n", "")),
        ({"type": "integer"}, "420", 420),
        ({"type": "integer"}, "many", "many"),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "boolean"}, "True", True),
        ({"type": "array"}, '[1, "a"]', [1, "a"]),
        ({"type": "array"}, "[" * 5000, "[" * 5000),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": ["string", "null"]}, "12", "12"),
        ({"anyOf": [{"type": "string"}, {"type": "number"}]}, "12", 12),
        ({"oneOf": [{"type": "string"}, {"type": "integer"}]}, "007", "007"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"enum": ["1", 2]}, "1", "1"),
        ({"const": 1}, "1", 1),
        ({"$ref": "#/$defs/code"}, "12", "12"),
        ({"allOf": [{"$ref": "#/$defs/code"}]}, "12", "12"),
        ({"allOf": [{"type": "string"}, {"minLength": 1}]}, "12", "12"),
        ({"$ref": "#/properties/x"}, "12", 12),
        ({}, '{"a": 1}', {"a": 1}),
    ],
    ids=lambda value: str(value)[:30],
)
def test_xml_values_take_the_type_of_their_schema(schema, text, wanted):
    tool = Tool("save", None, {"properties": {"x": schema}, "$defs": {"code": {"type": "string"}}})
    (found,) = arguments(call("xml", {"x": text}), tools=[tool])
    assert found == {"x": wanted} and type(found["x"]) is type(wanted)


@pytest.mark.parametrize("form", ["xml", "json"])
@pytest.mark.parametrize(
    ("schema", "required", "wanted"),
    [
        *(({"type": kind}, [], {}) for kind in ("integer", "number", "boolean", "array", "object")),
        ({"type": "array"}, ["x"], {"x": []}),
        ({"type": ["integer", "null"]}, ["x"], {"x": None}),
        ({"type": "string"}, [], {"x": ""}),
        ({}, [], {"x": ""}),
    ],
    ids=str,
)
def test_an_empty_value_fits_its_schema_or_is_left_out(form, schema, required, wanted):
    tool = Tool("save", None, {"properties": {"x": schema, "y": {"type": "integer"}}, "required": required})
    for sent in ({"x": "", "y": 1}, {"y": 1, "x": ""}):
        for text in (call(form, sent), call(form, sent).replace("x>\n\n", "x>")):
            assert arguments(text, form, tools=[tool]) == [wanted | {"y": 1}]


def test_an_empty_xml_string_that_is_not_among_the_choices_is_left_out():
    assert arguments(call("xml", {"x": ""}), tools=[Tool("save", None, {"properties": {"x": {"enum": ["a"]}}})]) == [{}]


@pytest.mark.parametrize(
    ("form", "text"),
    [
        ("xml", call("xml").replace("\n", "")),
        ("xml", call("xml").replace("</parameter>\n", "")),
        ("xml", call("xml").removeprefix("<tool_call>\n")),
        ("xml", call("xml").removesuffix("</tool_call>")),
        ("json", call("json").removesuffix("</tool_call>")),
        ("json", call("json").replace("}}", "}")),
        ("kimi", call("kimi").replace("|>", "|>\n")),
        ("kimi", call("kimi").replace("<|tool_calls_section_begin|>", "").replace("functions.", "")),
        ("kimi", call("kimi").replace("<|tool_call_end|>", "")),
        ("kimi", call("kimi").replace("420}", "420")),
        ("llama", call("llama").replace("{", '{"type": "function", ', 1)),
        ("llama", call("llama").replace("parameters", "arguments").replace("420", '"420"')),
        ("llama", call("llama", json.dumps(ARGUMENTS))),
        ("llama", json.dumps({"name": "save", "parameters": ARGUMENTS}, indent=2)),
        ("json", call("json").replace("arguments", "parameters")),
        ("json", call("json", json.dumps(ARGUMENTS))),
        ("json", f"<tool_call>{json.dumps({'arguments': ARGUMENTS, 'id': 1, 'name': 'save'}, indent=1)}</tool_call>"),
    ],
)
def test_slips_that_models_make_are_read(form, text):
    assert arguments(text, form) == [ARGUMENTS] and parse([text], form)[1] == ""


@pytest.mark.parametrize("form", ["xml", "json"])
@pytest.mark.parametrize(
    "text", ["Use <tool_call> here.", "a < b <tool", "<function=other>", '<tool_call>{"a": 1} b\n']
)
def test_what_is_no_call_stays_text(form, text):
    assert parse(text, form) == ("", text, [], False)


def test_stop_strings_cut_at_the_first_to_end():
    rng = random.Random(2)
    for _ in range(2000):
        text = "".join(rng.choices("abc", k=12))
        strings = ["".join(rng.choices("abc", k=rng.randint(2, 5))) for _ in range(3)]
        stops, sent = Stops(strings), ""
        for character in text:
            sent += "" if stops.found else stops.release(character, may_stop=True)
        places = [(text.find(stop) + len(stop), text.find(stop)) for stop in strings if stop in text]
        assert sent + stops.held == (text[: min(places)[1]] if places else text)


@pytest.mark.parametrize(
    ("form", "start", "head", "unit"),
    [
        *(("xml", start, "", unit) for start in ("reasoning", "answer") for unit in ("a ", " ", "<", "<tool_call>")),
        ("xml", "reasoning", "", "<tool_call><function="),
        ("xml", "answer", "<tool_call><function=", "a"),
        *(("xml", "answer", "<function=save><parameter=body>", u) for u in ("a\n", "</parameter>", "\n<parameter=")),
        ("xml", "answer", "<function=save><parameter=mode>1</parameter>", " "),
        *(("json", "answer", '<tool_call>{"name": "save", "arguments": {"a": ', u) for u in ("[", '\\"', '"')),
        ("json", "answer", "", '<tool_call>{"a": '),
        *(("llama", "answer", "", unit) for unit in ("{", '{"name": "save", ')),
        *(("kimi", "answer", "<|tool_call_begin|>", unit) for unit in ("a", "<|tool_call_begin|>")),
        *(("xml", "answer", head, "<tool_call>") for head in ("```\n", "`", "> ", "as in ")),
        *(("xml", "answer", "<function=save></function>", unit) for unit in ("</function>", "</parameter", "`")),
        *(("xml", "answer", "<function=save><parameter=body>", u) for u in ("</parameter", "</body>", "</param ")),
    ],
)
def test_the_text_that_a_parser_keeps_to_look_at_again_is_bounded(monkeypatch, form, start, head, unit):
    sizes, add = [], reader.Reader.add
    monkeypatch.setattr(reader.Reader, "add", lambda self, text: (add(self, text), sizes.append(len(self._text))))
    parse([*head, *[unit] * 1000], form, start, cut=True)
    assert len(sizes) >= 1000 and max(sizes) < 64


def test_the_text_held_for_a_stop_string_is_bounded():
    stops = Stops(["a" * 50 + "b"])
    assert max(len((stops.release("a", may_stop=True), stops.held)[1]) for _ in range(1000)) == 50


def pieces_with_byte_fallback(folder):
    words = {f"<0x{byte:02X}>": byte for byte in range(256)} | {w: 256 + i for i, w in enumerate(["▁", "a", "▁a"])}
    made, decoders = (
        tokenizers.Tokenizer(tokenizers.models.BPE(words, [("▁", "a")], byte_fallback=True)),
        tokenizers.decoders,
    )
    made.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    made.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    PreTrainedTokenizerFast(tokenizer_object=made).save_pretrained(folder)
    return str(folder)


def test_decoding_token_by_token_gives_the_tokenizers_own_text(tmp_path):
    rng, smol, pieces = random.Random(3), Tokenizer(SMOL), Tokenizer(pieces_with_byte_fallback(tmp_path))
    for _ in range(300):
        tokens = [*(rng.randrange(rng.choice([300, 49200])) for _ in range(12)), *smol.encode(".")]
        assert "".join(map(smol.decoder(), tokens)) == smol.decode(tokens)
        tokens = pieces.encode("".join(rng.choices(["a", " ", "🦙", "\n", "é"], k=8)))
        assert "".join(map(pieces.decoder(), tokens)) == pieces.decode(tokens)


def test_a_replacement_character_is_sent_as_soon_as_it_is_whole():
    smol = Tokenizer(SMOL)
    decode = smol.decoder()
    for _ in range(3):
        assert "".join(map(decode, smol.encode("\ufffd"))) == "\ufffd"


@pytest.mark.parametrize(
    ("reference", "allowed"),
    [
        ("#/$defs/a~1b%20c", {"integer"}),
        ("#/$defs/listed/0", {"boolean"}),
        ("#", {"object"}),
        *((missing, {"any"}) for missing in ("#/$defs/none", "#/$defs/listed/x", "#/$defs/listed/1", "#/type/x")),
        *((missing, {"any"}) for missing in ("#/$defs/number/x", "#anchor", "other.json#/type", "http://[")),
    ],
)
def test_a_reference_is_looked_up_within_its_schema(reference, allowed):
    root = {"type": "object", "$defs": {"a/b c": {"type": "integer"}, "listed": [{"type": "boolean"}], "number": 1}}
    assert types(list(branches(root, {"$ref": reference}))) == allowed


def test_a_reference_to_a_file_or_a_server_is_not_fetched(tmp_path):
    (tmp_path / "schema.json").write_text('{"type": "integer"}')
    with socket.create_server(("127.0.0.1", 0)) as server:
        for reference in ((tmp_path / "schema.json").as_uri(), f"http://127.0.0.1:{server.getsockname()[1]}/s.json"):
            assert types(list(branches({}, {"$ref": reference}))) == {"any"}
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
