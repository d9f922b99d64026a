"""Prompt files as people save them."""

import json
from functools import cache

import pytest

from coppice import ConfigError
from coppice.text.prompts import read_prompts, read_records
from coppice.text.tokenizer import Tokenizer
from tests.checkpoints import SMOL

TEXTS = ["Café, s'il vous plaît", "[1] 树 {x}\u2028 is one line"]
CHATS = [[{"role": "user", "content": text}] for text in TEXTS]
OBJECTS = [{"id": 1, "messages": chat} for chat in CHATS]
LINES = "".join(json.dumps(item, ensure_ascii=False) + "\n" for item in OBJECTS)
SHAREGPT = [{"conversations": [{"from": "human", "value": t}, {"from": "gpt", "value": "Yes."}]} for t in TEXTS]
FORMS = {
    "lines.jsonl": LINES,
    "lines.txt": LINES.rstrip(),
    "blank.jsonl": "\n \n" + LINES.replace("\n", "\n\t\n"),
    "joined.jsonl": LINES.replace("\n", "\n\ufeff"),
    "array.json": json.dumps(OBJECTS),
    "indented": json.dumps(OBJECTS, indent=2),
    "indented.jsonl": "\n".join(json.dumps(item, indent=2) for item in OBJECTS),
    "turns.jsonl": "\n".join(map(json.dumps, CHATS)),
    "turns.json": json.dumps(CHATS),
    "strings.json": json.dumps(TEXTS),
    "parts.json": json.dumps([[{"role": "user", "content": [{"type": "text", "text": t}]}] for t in TEXTS]),
    "sharegpt.json": json.dumps(SHAREGPT, indent=1),
    "plain.txt": "\n\n".join(TEXTS) + " \n",
}
tokenizer = cache(lambda template=None: Tokenizer(SMOL, template))


@pytest.mark.parametrize("name", FORMS)
def test_every_form_encoding_and_line_end_gives_the_same_tokens(tmp_path, name):
    wanted = [tokenizer().encode_chat(chat) for chat in CHATS]
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"):
        for end in ("\n", "\r\n", "\r"):
            (tmp_path / name).write_bytes(FORMS[name].replace("\n", end).encode(encoding))
            assert [prompt.token_ids for prompt in read_prompts(tmp_path / name, tokenizer)] == wanted


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("p.jsonl", LINES + '\n{"messages": [\n' + LINES, "line 4: not JSON"),
        ("p.jsonl", LINES + "hello", "line 3: not JSON"),
        ("p.txt", "My prompts\n" + LINES, "line 1: not JSON"),
        ("p.json", '[\n"a",\n"b"', "line 1: not JSON .* at line 3, column 4"),
        ("p.json", '["a", "b", {"text": "c"}]', "line 1, record 3: give an object"),
        ("p.json", '[\n"a",\n{"conversations": [{"from": "me", "value": "b"}]}]', "line 3: turn 1: from is 'me'"),
        ("p.json", '{"messages": [{"role": "user"}]}', "line 1: turn 1: its content"),
        ("p.json", '{"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}', "text parts"),
        ("p.json", '{"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}', "'image_url'.*remove"),
        ("p.json", '{"messages": [{"role": "assistant", "content": [{"type": "tool_use"}]}]}', "use'.*`tool_calls`"),
        ("p.json", '{"messages": [{"role": "assistant", "content": "a"}]}', "no turn to answer"),
        ("p.json", '{"messages": [{"role": "user", "content": "a"}], "tools": [1]}', "tools must be"),
        ("p.json", "[" * 10**5, "nested too deeply"),
        ("p.json", "[]", "is empty"),
        ("p.txt", "a\nCafé".encode("cp1252"), "line 2: not utf-8 text"),
        ("p.csv", "id,prompt\n1,a", "export it as JSON lines"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else None,
)
def test_a_bad_file_names_its_line(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(ConfigError, match=message):
        read_records(tmp_path / name)


def test_a_logged_conversation_keeps_its_turns_and_tools_in_either_spelling(tmp_path):
    function = {"name": "read", "parameters": {"type": "object"}}
    call = {"id": "call_2_0", "type": "function", "function": {"name": "read", "arguments": '{"path": "a"}'}}
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Read a."},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "7", "tool_call_id": "call_2_0"},
        {"role": "assistant", "content": "It says 7."},
    ]
    said = {
        "human": "Read a.",
        "function_call": '{"name": "read", "arguments": {"path": "a"}}',
        "observation": "7",
        "gpt": "It says 7.",
    }
    turns, tools = (
        [{"from": who, "value": what} for who, what in said.items()],
        [{"type": "function", "function": function}],
    )
    sharegpt = {"system": "Be brief.", "tools": json.dumps([function]), "conversations": turns}
    (tmp_path / "p").write_text(json.dumps([{"messages": messages, "tools": tools}, sharegpt]))
    template = (
        "{{ tools[0].function.name }}{% for m in messages %}|{{ m.content }}"
        "{% for c in m.tool_calls %}{{ c.function.arguments.path }}{% endfor %}{% endfor %}"
    )
    first, second = read_records(tmp_path / "p")
    for record in (first, second):
        assert (record.messages, record.tools, record.turns()) == (messages, tools, [messages[:2], messages[:4]])
        assert tokenizer().decode(record.encode(lambda: tokenizer(template))) == "read|Be brief.|Read a.|a|7"


@pytest.mark.parametrize("name", ["parameters", "input_schema"])
@pytest.mark.parametrize("others", [{}, {"parameters": None, "input_schema": None}], ids=["alone", "beside a null"])
def test_a_tool_keeps_its_parameters_under_either_name(tmp_path, name, others):
    schema = {"type": "object", "properties": {"path": {"type": "string"}}}
    chat = {"messages": [{"role": "user", "content": "a"}], "tools": [others | {"name": "read", name: schema}]}
    (tmp_path / "p").write_text(json.dumps(chat))
    (record,) = read_records(tmp_path / "p")
    template = "{{ tools[0].function.parameters | tojson }}"
    assert json.loads(tokenizer().decode(record.encode(lambda: tokenizer(template)))) == schema


def test_the_tokenizer_is_loaded_once_for_a_file(tmp_path):
    (tmp_path / "p").write_text(LINES)
    loads = []
    assert len(read_prompts(tmp_path / "p", lambda: loads.append(1) or Tokenizer(SMOL))) == 2 and loads == [1]
