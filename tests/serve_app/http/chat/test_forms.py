"""Kimi's, Llama 3's and SmolLM3's templates through the routes: their calls, their history and their switches."""

import json
import random

import jsonschema
import numpy as np
import pytest
from transformers import TokenizersBackend

from coppice.grammar import Constraint, vocabulary
from coppice.text.calls.forms import FORMS
from coppice.text.calls.grammars import Grammar
from coppice.text.messages import Tool
from coppice.weights.hub import fetch
from serve_app.http.limits import MOST_TOOLS
from tests.checkpoints import ROOT, shared
from tests.scripted import (
    ARGUMENTS,
    BREAK,
    CHAT,
    EOS,
    HELLO,
    MESSAGES,
    RESPONSES,
    SAVE,
    SMOL,
    VOCABULARY,
    call,
    kimi_calls,
    serving,
    with_tags,
)
from tests.serve_app.http.chat.served import Served, allowed

ASKED = HELLO["messages"][0]
TOOLS = {"tools": [{"function": SAVE}, {"function": {"name": "rest"}}]}
OFF = {"enable_thinking": False}
SECOND = ARGUMENTS | {"path": "b.txt"}
TEMPLATES = {
    "kimi": lambda: ROOT / "tests/data/templates/kimi.jinja",
    "Kimi-K2.5": lambda: shared("models/moonshotai--Kimi-K2.5.chat_template.jinja"),
    "llama": lambda: ROOT / "tests/data/templates/llama.jinja",
    "SmolLM3": lambda: fetch("model", "HuggingFaceTB/SmolLM3-3B", ("chat_template.jinja",)) / "chat_template.jinja",
}
FORM_OF = {"kimi": "kimi", "Kimi-K2.5": "kimi", "llama": "llama", "SmolLM3": "json"}


@pytest.fixture(scope="module")
def tagged(tmp_path_factory):
    return with_tags(tmp_path_factory.mktemp("tagged"), FORMS["kimi"].TAGS)


@pytest.fixture(scope="module")
def server(request, tagged):
    with serving(tagged, chat_template=str(TEMPLATES[request.param]())) as pair:
        yield Served(*pair, FORM_OF[request.param])


@pytest.fixture
def chat(server):
    server.script.reset()
    return server


def on(*names):
    return pytest.mark.parametrize("server", names or list(TEMPLATES), indirect=True)


def two_calls(form):
    if form == "kimi":
        return kimi_calls(("save", ARGUMENTS), ("save", SECOND))
    return f"{call(form)}{'; ' if form == 'llama' else chr(10)}{call(form, SECOND)}"


def answered(*identities):
    """One call for each id, and their results in the other order."""
    texts = (json.dumps(arguments) for arguments in (ARGUMENTS, SECOND))
    made = [{"id": each, "function": {"name": "save", "arguments": next(texts)}} for each in identities]
    results = [{"role": "tool", "tool_call_id": each, "content": f"saved {each}"} for each in identities]
    return [{"role": "assistant", "tool_calls": made}, *reversed(results)]


@on()
def test_calls_are_read_whole_and_streamed(chat):
    found = chat.answer(f"Saving.\n{two_calls(chat.form)}", runs=(1, 3, 999), **TOOLS, **OFF)
    assert (found.content, found.arguments, found.finish_reason) == ("Saving.", [ARGUMENTS, SECOND], "tool_calls")
    one = chat.answer(two_calls(chat.form), runs=(1,), parallel_tool_calls=False, **TOOLS, **OFF)
    assert one.arguments == [ARGUMENTS]
    assert chat.answer(call(chat.form, {}, "rest"), runs=(1,), **TOOLS, **OFF).calls == (("rest", "{}"),)
    chat.script.text = call(chat.form)
    cut = chat.answer(
        chat.script.text, runs=(1,), max_tokens=len(chat.script.encode(chat.script.text)) - 6, **TOOLS, **OFF
    )
    assert cut.finish_reason == "length" and cut.calls[0][1].startswith('{"path": "a.txt"')


@on()
def test_past_calls_are_shown_as_the_model_wrote_them(chat):
    chat.request(messages=[ASKED, *answered("x", "y")], **TOOLS)
    prompt = chat.script.prompt
    written = (
        [call("llama"), "saved x", call("llama", SECOND)] if chat.form == "llama" else [two_calls(chat.form), "saved x"]
    )
    places = [prompt.index(text) for text in (*written, "saved y")]
    assert places == sorted(places)


def test_llamas_words_are_not_repeated_with_each_of_its_calls():
    made, *results = answered("x", "y")
    shown = FORMS["llama"].history([made | {"content": "Both."}, *reversed(results)])
    assert [message["content"] for message in shown] == ["Both.", "saved x", "", "saved y"]


@on("SmolLM3")
def test_smollm3s_tool_loop_has_transformers_tokens_with_the_call_as_text(chat):
    """Its template drops `tool_calls`. Shown a result with no call, the model sets out to call again."""
    made, result = answered("x")
    sent = chat.request(messages=[ASKED, made, result], tools=[{"function": SAVE}]).prompt_token_ids
    wanted = TokenizersBackend.from_pretrained(chat.script.model).apply_chat_template(
        [ASKED, {"role": "assistant", "content": call("json")}, result],
        tools=[{"type": "function", "function": SAVE}],
        chat_template=TEMPLATES["SmolLM3"]().read_text(),
        add_generation_prompt=True,
    )
    assert list(sent) == wanted["input_ids"]


@on()
def test_tool_choice_allows_just_what_it_asks_for(chat):
    one, other = call(chat.form), call(chat.form, {}, "rest")
    texts = {
        "one": one,
        "other": other,
        "wrong": call(chat.form, {"path": 1}),
        "talk": "No {a}.",
        "both": f"So.\n{one}",
    }
    strict = [{"function": tool["function"] | {"strict": True}} for tool in TOOLS["tools"]]
    for fields, wanted in (
        ({"tool_choice": "required"}, "one other"),
        ({"tool_choice": {"type": "function", "function": {"name": "save"}}}, "one"),
        ({"tools": strict}, "one other talk both"),
    ):
        assert [name for name, text in texts.items() if chat.allows(text, **TOOLS | fields, **OFF)] == wanted.split()
    assert chat.allows(two_calls(chat.form), **TOOLS, **OFF, tool_choice="required") == (chat.form != "llama")
    assert not chat.answer(one, runs=(1,), tool_choice="none", **TOOLS, **OFF).calls


@pytest.mark.parametrize("form", list(FORMS))
def test_as_many_tools_as_a_request_may_have_can_be_called(form):
    tools = [Tool(f"t{number}", None, {"properties": {}}) for number in range(MOST_TOOLS - 1)]
    grammar = Grammar(lambda _: None)
    calls = FORMS[form].after_text(grammar, [*tools, Tool.from_function(SAVE)], several=True)
    tokens = vocabulary(SMOL, VOCABULARY, (EOS,))
    for text, is_allowed in ((call(form), True), (call(form, {"path": 1}), False)):
        constraint = Constraint(tokens, grammar.text([calls]), None, None)
        assert constraint.advance([*tokens.tokenize_str(text), EOS]) == is_allowed


@on()
@pytest.mark.parametrize("answer", [{"city": "a"}, {"name": "save", "age": "a"}])
def test_with_a_response_format_the_answer_is_that_or_a_call(chat, answer):
    schema = {"properties": {key: {"type": "string"} for key in answer}, "additionalProperties": False}
    form = {"type": "json_schema", "json_schema": {"schema": schema | {"type": "object"}}}
    texts = json.dumps(answer), call(chat.form), call(chat.form, {"path": 1}), '{"other": 1}'
    assert [chat.allows(text, response_format=form, **TOOLS, **OFF) for text in texts] == [True, True, False, False]
    assert all(chat.allows(text, response_format={"type": "json_object"}, **TOOLS, **OFF) for text in texts[:2])


@on("kimi", "llama")
def test_whatever_a_required_call_allows_is_parsed_to_valid_arguments(chat):
    fields = {"text": {"type": "string", "maxLength": 5}, "flag": {"type": "boolean"}}
    schema = {"type": "object", "properties": fields, "required": ["text"]}
    named = {"function": {"name": "f", "parameters": schema}}
    body, rng = {"tools": [named], "tool_choice": {"type": "function", **named}} | OFF, random.Random(0)
    for _ in range(4):
        constraint, tokens = chat.constraint(**body), []
        while EOS not in tokens:
            tokens.append(int(rng.choice(np.flatnonzero(allowed(constraint)))))
            assert constraint.advance(tokens[-1:]) and len(tokens) < 200
        (found,) = chat.answer(chat.script.tokenizer.decode(tokens), runs=(7,), **body).arguments
        jsonschema.validate(found, schema)


@on("kimi", "llama", "SmolLM3")
def test_a_tag_that_a_schema_or_a_choice_forces_is_written_as_text(chat):
    text = "</think><|im_end|>a<tool_call>"
    named = {"function": {"name": "f", "parameters": {"properties": {"k": {"const": text}}, "required": ["k"]}}}
    for body in ({"tools": [named], "tool_choice": {"type": "function", **named}}, {"guided_choice": [text]}):
        constraint, tokens = chat.constraint(**body, **OFF), []
        while EOS not in tokens:
            tokens.append(int(np.flatnonzero(allowed(constraint))[-1]))
            assert constraint.advance(tokens[-1:]) and len(tokens) < 99
        written = BREAK.join(chat.script.tokenizer.decode([token]) for token in tokens)
        found = chat.answer(written, runs=(7,), **body, **OFF)
        assert (found.content, found.arguments) == (("", [{"k": text}]) if "tools" in body else (text, []))


@on("kimi", "Kimi-K2.5", "SmolLM3")
def test_every_way_to_turn_reasoning_off_reaches_the_templates_own_switch(chat):
    assert chat.answer(chat.thought("hmm</think>Yes"), runs=(1,))[::3] == ("Yes", "hmm")
    variables = ({"chat_template_kwargs": {name: False}} for name in ("enable_thinking", "thinking"))
    for fields in (OFF, {"reasoning_effort": "none"}, {"thinking": {"type": "disabled"}}, *variables):
        chat.request(**fields)
        assert chat.script.prompt.rstrip().endswith("</think>") and chat.script.prompt.count("</think>") == 1
    for route, body in ((MESSAGES, {}), (RESPONSES, {"input": "hi", "reasoning": {"effort": "none"}})):
        chat.request(route, **body)
        assert chat.script.prompt.rstrip().endswith("</think>")
    assert chat.request(thinking_token_budget=5).sampling.reasoning_end and chat.script.prompt.count("<think>\n") <= 1


@on("SmolLM3")
@pytest.mark.parametrize("fields", [{"thinking_token_budget": 99}, {"response_format": {"type": "json_object"}}])
def test_a_budget_or_a_form_leaves_the_start_of_reasoning_to_the_model(chat, fields):
    """Two line breaks are one token, by which SmolLM3 declines to reason. Made to reason, it echoes a tool's result."""
    free = chat.request().prompt_token_ids
    assert list(chat.request(**fields).prompt_token_ids) == [*free, chat.script.tokenizer.added_id("<think>")]
    for written, reasoning in (("\n\n", ""), ("\nSo.\n", "So."), ("So.", "So.")):
        assert chat.answer(written + "</think>\n{}", runs=(1,), **fields)[::3] == ("{}", reasoning)
        assert chat.allows(written + "</think>\n{}", **fields)


@pytest.mark.parametrize(
    ("header", "closed"),
    [
        ("<think>{{ '</think>' if no_reasoning }}", "<think></think>"),
        ("{{ '' if use_thinking is false else '<think>' }}{# </think> #}", "hi"),
        ("<think>{# </think> #}", "<think>\n</think>\n\n"),  # it has no switch, so the block is closed for it
    ],
)
def test_a_switch_is_found_by_what_it_does(tagged, header, closed):
    template = "{{ messages[0].content }}{% if add_generation_prompt %}" + header + "{% endif %}"
    with serving(tagged, chat_template=template, default_chat_template_kwargs=OFF) as (script, client):
        assert client.post(CHAT, json=HELLO).json()["choices"][0]["message"]["content"] == "ok"
        assert script.prompt.endswith(closed)
        client.post(CHAT, json=HELLO | {"enable_thinking": True})
        assert script.prompt == "hi<think>"


@on("kimi", "Kimi-K2.5")
def test_kimi_is_shown_its_own_ids_and_its_tools_in_typescript(chat):
    chat.request(messages=[ASKED, *answered("x", "y"), *answered("toolu_1")], **TOOLS)
    prompt = chat.script.prompt
    assert kimi_calls(("save", ARGUMENTS), first=2) in prompt
    for number, identity in enumerate(["x", "y", "toolu_1"]):
        assert f"## Return of functions.save:{number}\nsaved {identity}" in prompt
    assert (
        "# Tools\n\n## functions\nnamespace functions {\n// Writes a file.\ntype save = (_: {\n  body: string,\n"
        "  path: string,\n  mode?: number | null\n}) => any;\ntype rest = (_: {}) => any;\n}\n"
    ) in prompt
    chat.request(tools=[{"function": {"name": "odd", "parameters": {"properties": {"a": {"const": 1}}}}}])
    assert '"const"' in chat.script.prompt  # it has no such declaration, so its JSON is shown


@on("kimi")
def test_kimis_calls_are_known_by_their_tokens_alone(chat):
    found = chat.answer(f"Run `ls:{call('kimi')}", runs=(1,), **TOOLS, **OFF)
    assert (found.content, found.arguments) == ("Run `ls:", [ARGUMENTS])
    assert chat.answer(f"go{call('kimi')}", runs=(1,), **TOOLS).arguments == [ARGUMENTS]  # the reasoning is not closed
    assert chat.allows(f"go{two_calls('kimi')}", thinking_token_budget=3, **TOOLS)


@on("llama")
@pytest.mark.parametrize(
    "text",
    [
        '{"name": "Ann", "parameters": {}}',
        '{"name": "save"}',
        "a {b} {",
        '{"a": {"b": 1}}',
        f"```\n{call('llama')}\n```",
    ],
)
def test_llamas_other_json_stays_text(chat, text):
    assert chat.answer(text, runs=(1, 999), **TOOLS)[::4] == (text, ())


@on("llama")
@pytest.mark.parametrize(
    ("text", "content", "count"),
    [
        (call("llama")[:-1] + ', "type": "function", "id": [1]}', "", 1),
        (f"{call('llama')}, {call('llama')}", "", 2),
        (f"{call('llama')[:-1]}, {call('llama')}", "", 2),
        (f"I will save it: {call('llama')}; {call('llama')}", "I will save it:", 2),
        (f"Send {call('llama')}; that saves it", f"Send {call('llama')}; that saves it", 0),
    ],
)
def test_what_lies_round_llamas_calls_is_neither_shown_nor_costs_a_call(chat, text, content, count):
    found = chat.answer(text, runs=(1, 999), **TOOLS)
    assert (found.content, found.arguments) == (content, [ARGUMENTS] * count)


@on("llama")
def test_every_spelling_that_is_read_as_llamas_call_is_held_to_a_strict_schema(chat):
    strict = {"tools": [{"function": SAVE | {"strict": True}}]}
    for start in (
        '{"type": "function", "name": "save", "parameters": ',
        'So.\n{"name":"save","arguments":',
        '{\n  "name": "save",\n  "type": "function",\n  "parameters": ',
    ):
        right, wrong = (f"{start}{json.dumps(arguments)}}}" for arguments in (ARGUMENTS, {"path": 1}))
        assert chat.answer(right, runs=(1,), **strict).arguments == [ARGUMENTS]
        assert chat.allows(right, **strict) and not chat.allows(wrong, **strict)
    assert chat.allows('She is {"name": "Ann", "parameters": 2}, and {"name": "save"} is no call.', **strict)
    assert chat.allows(f'She is {{"name": "Ann"}}.\n{call("llama")}', **strict)
    assert not chat.allows(f'She is {{"name": "Ann"}}.\n{call("llama", {})}', **strict)
    assert not chat.allows(call("llama", name="other"), **strict)


@on("kimi")
def test_kimis_call_may_lack_the_mark_before_its_arguments(chat):
    text = kimi_calls(("save", ARGUMENTS), ("rest", {})).replace("<|tool_call_argument_begin|>", "").replace("{}", "")
    found = chat.answer(text, runs=(1, 999), **TOOLS, **OFF)
    assert (found.content, found.arguments) == ("", [ARGUMENTS, {}])
