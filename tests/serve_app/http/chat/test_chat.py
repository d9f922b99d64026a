"""Reasoning, tools and grammars through the routes, with templates of both forms: our own, and Qwen's."""

import json
import random

import anthropic.types
import jsonschema
import numpy as np
import openai.types.responses
import pytest
from pydantic import TypeAdapter

from coppice.text.results import NO_RESULT
from tests import scripted
from tests.checkpoints import SMOL, shared
from tests.scripted import ARGUMENTS, CHAT, EOS, HELLO, MESSAGES, RESPONSES, SAVE, call, events, spelt
from tests.serve_app.http.chat.served import Served, allowed

TOOLS = {"tools": [{"type": "function", "function": SAVE}]}
FLAT_TOOLS = {"tools": [{"type": "function", **SAVE}]}
CLIENT_TOOLS = {"tools": [{"name": "save", "description": SAVE["description"], "input_schema": SAVE["parameters"]}]}
THINKING = {"thinking": {"type": "adaptive"}}
PLAIN = {"chat_template_kwargs": {"enable_thinking": False}}
OK = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"], "additionalProperties": False}
SCHEMA = {"response_format": {"type": "json_schema", "json_schema": {"name": "ok", "schema": OK}}}
SECOND = ARGUMENTS | {"path": "b.txt"}


@pytest.fixture(scope="module")
def tagged(tmp_path_factory):
    return scripted.with_tags(tmp_path_factory.mktemp("tagged"))


@pytest.fixture(scope="module", params=["xml", "json", "Qwen3", "Qwen3.5", "Qwen3.6"])
def server(request, tagged):
    """With our templates a tag is several tokens, and with Qwen's it is one."""
    own = scripted.TEMPLATES.get(request.param)
    template = own or shared(f"models/Qwen--{request.param}.chat_template.jinja")
    with scripted.serving(SMOL if own else tagged, chat_template=str(template)) as pair:
        yield Served(*pair, "json" if request.param in ("json", "Qwen3") else "xml")


@pytest.fixture
def chat(server):
    server.script.reset()
    return server


def test_the_closing_tag_is_in_neither_reasoning_nor_content(chat):
    found = chat.answer(chat.thought("hmm\n</think>\n\nYes"), stop=["NEVER-APPEARS-HERE", "k>\n\nNo"])
    assert (found.reasoning, found.content, found.finish_reason) == ("hmm", "Yes", "stop")
    counted = chat.client.post(CHAT, json=HELLO).json()["usage"]["completion_tokens_details"]["reasoning_tokens"]
    assert 0 < counted <= found.tokens - 2


def test_stray_tags_between_reasoning_and_answer_are_dropped(chat):
    for stray in ("\n<think>\n\n", "<think>\n\n</think>\n", "</think>"):
        assert chat.answer(chat.thought(f"hmm</think>{stray}Yes"), runs=(1,))[::3] == ("Yes", "hmm")
    can_quote = chat.script.tokenizer.added_id("<think>") is not None  # with no token, the text itself is the tag
    for answer in ["<b>Yes"] + [scripted.spelt("<think> is a tag")] * can_quote:
        found = chat.answer(chat.thought(f"hmm</think>\n{answer}"), runs=(1,))
        assert found.content == answer.replace(scripted.BREAK, "")


@pytest.mark.parametrize("fields", [PLAIN, {"reasoning_effort": "none"}])
def test_with_thinking_off_all_is_content(chat, fields):
    older = [*HELLO["messages"], {"role": "assistant", "content": "<think>\nold"}, *HELLO["messages"]]
    for messages in (HELLO["messages"], older):
        found = chat.answer("Paris", messages=messages, runs=(1,), **fields)
        assert (found.reasoning, found.content) == ("", "Paris") and chat.script.prompt.endswith("</think>\n\n")


def test_a_budget_or_a_grammar_starts_inside_reasoning(chat):
    for fields, budget in (({"thinking_token_budget": 5}, 5), ({"reasoning_effort": "low"}, 2048), (SCHEMA, None)):
        request = chat.request(**fields)
        assert (request.sampling.reasoning_end, request.sampling.thinking_token_budget) == ("</think>", budget)
        header = chat.script.tokenizer.decode(request.prompt_token_ids[request.stable_tokens :], special=True)
        assert header == "<|im_start|>assistant\n<think>" + ("" if chat.form == "json" else "\n")  # a template's own
        assert not chat.request(**fields, **PLAIN).sampling.reasoning_end
    enabled = {"thinking": {"type": "enabled", "budget_tokens": 9}}
    assert chat.request(MESSAGES, **enabled).sampling.thinking_token_budget == 9
    assert chat.answer("hmm</think>\n\nYes", thinking_token_budget=2, runs=(1,))[::3] == ("Yes", "hmm")


@pytest.fixture
def tokened(chat):
    if chat.script.tokenizer.added_id("</think>") is None:
        pytest.skip("this tokenizer has no token for a tag")
    return chat


def test_a_tag_in_ordinary_tokens_is_only_quoted(tokened):
    chat, made = tokened, call(tokened.form)
    quoted = f"It writes </think> and then\n{made}\nNo more."
    found = chat.answer(chat.thought(f"{spelt(quoted)}\n</think>\n\n{spelt(quoted)}"), runs=(1, 999), **TOOLS)
    assert (found.reasoning, found.content, found.calls) == (quoted, quoted, ())
    assert chat.answer(spelt("a </think> b"), stop="</think>", runs=(1,), **TOOLS, **PLAIN).content == "a "
    assert chat.answer("a <", stop="<", runs=(1,), **TOOLS, **PLAIN)[:2] == ("a ", "stop")

    body = "a\n</tool_call>\n<think>"
    written = call(chat.form, ARGUMENTS | {"body": "BODY"}).replace("BODY", spelt(body))
    assert chat.answer(written, runs=(1,), **TOOLS, **PLAIN).arguments == [ARGUMENTS | {"body": body}]
    assert chat.allows(spelt("a </think> b") + '</think>{"ok": true}', **SCHEMA)
    assert not chat.allows(spelt("a </think>") + '{"ok": true}', **SCHEMA)


def test_a_quoted_tag_comes_back_in_the_history_as_text(tokened):
    def ends(text):
        made = {"id": "c", "function": {"name": "save", "arguments": json.dumps({"body": text})}}
        answers = [{"content": text}, {"content": text, "reasoning": text, "tool_calls": [made]}]
        first, second = ({"role": "assistant"} | answer for answer in answers)
        result = {"role": "tool", "content": "ok"}
        tokens = tokened.request(messages=[*HELLO["messages"], first, *HELLO["messages"], second, result], **TOOLS)
        assert tokened.script.prompt.count(text) == 4
        return tokens.prompt_token_ids.count(tokened.script.tokenizer.added_id("</think>"))

    assert ends("Write </think> there") == ends("Write nothing there")


def test_a_budget_ends_the_line_before_it_ends_the_reasoning(tokened):
    texts = ["a b\n</think>Yes", "a\n</think>Yes", "a b</think>Yes", "a b c\n</think>Yes"]
    assert [text for text in texts if tokened.allows(text, thinking_token_budget=2)] == texts[:2]


def test_a_budget_never_runs_out_inside_a_call(chat):
    def allows(text):
        return chat.allows(text, thinking_token_budget=len(chat.script.encode("go <tool_call>")), **TOOLS)

    made = call(chat.form)
    assert allows(f"go {made}") and allows(f"go {made}\n</think>\n\nYes")
    assert not allows(f"go {made} and more</think>") and not allows("go <tool_call> is a tag that is used</think>")
    assert not allows(f"go on and on and on and on {made}")
    if chat.script.tokenizer.added_id("<tool_call>"):
        assert allows(f"go {made}\n{call(chat.form, SECOND)}")


@pytest.mark.parametrize("stop", [";", "\n", "<", "hmm"])
def test_stop_strings_apply_after_the_reasoning(chat, stop):
    found = chat.answer(chat.thought(f"hmm; a\nb\n</think>\n\nYes{stop}no"), stop=stop, runs=(1, 999))
    assert (found.reasoning, found.content, found.finish_reason) == ("hmm; a\nb", "Yes", "stop")


@pytest.mark.parametrize("route", [CHAT, RESPONSES, MESSAGES])
def test_results_are_paired_with_calls_by_id(chat, route):
    def prompt(answered):
        if route == CHAT:
            made = [{"id": name, "function": {"name": "save", "arguments": "{}"}} for name in "abc"]
            turns = [{"role": "assistant", "tool_calls": made}]
            turns += [{"role": "tool", "tool_call_id": name, "content": f"of {name}"} for name in answered]
        elif route == RESPONSES:
            turns = [{"type": "function_call", "call_id": name, "name": "save", "arguments": "{}"} for name in "abc"]
            turns += [{"type": "function_call_output", "call_id": name, "output": f"of {name}"} for name in answered]
        else:
            made = [{"type": "tool_use", "id": name, "name": "save", "input": {}} for name in "abc"]
            results = [{"type": "tool_result", "tool_use_id": name, "content": f"of {name}"} for name in answered]
            turns = [{"role": "assistant", "content": made}, {"role": "user", "content": results}]
        chat.request(route, **{"input" if route == RESPONSES else "messages": [*HELLO["messages"], *turns]})
        return chat.script.prompt

    wanted = prompt("abc")
    assert prompt("cab") == prompt("bac") == wanted
    assert prompt("ca") == wanted.replace("of b", NO_RESULT)
    assert prompt("cxa") == wanted.replace("of b", "of x")


def test_only_the_billing_line_goes(chat):
    line = "x-anthropic-billing-header: cch=1;"
    kept = f"Be brief.\n{line} is a header."

    def parts(*texts):
        return [{"type": "text", "text": text} for text in texts]

    wanted = chat.request(messages=[{"role": "system", "content": kept}, *HELLO["messages"]]).prompt_token_ids
    assert kept in chat.script.prompt
    for text in (
        f"{line}\n{kept}",
        f"{line}\r\n\r\n{kept}",
        parts(f"{line}\n{kept}"),
        parts(line, kept),
        parts(kept, line),
    ):
        turns = [{"role": "system", "content": text}, *HELLO["messages"]]
        assert chat.request(messages=turns).prompt_token_ids == wanted
        assert chat.request(RESPONSES, input=turns).prompt_token_ids == wanted
        assert chat.request(MESSAGES, system=text, **THINKING).prompt_token_ids == wanted
    assert chat.request(RESPONSES, input="hi", instructions=f"{line}\n{kept}").prompt_token_ids == wanted


def test_parallel_calls_arrive_whole(chat):
    text = chat.thought(f"go\n</think>\n\nSaving.\n\n{call(chat.form)}\n{call(chat.form, SECOND)}\n")
    found = chat.answer(text, **TOOLS)
    assert (found.reasoning, found.content, found.finish_reason) == ("go", "Saving.", "tool_calls")
    assert [name for name, _ in found.calls] == ["save"] * 2 and found.arguments == [ARGUMENTS, SECOND]
    single = chat.answer(text, parallel_tool_calls=False, runs=(1, 999), **TOOLS)
    assert (single.arguments, single.finish_reason) == ([ARGUMENTS], "tool_calls")
    chat.script.run = 1
    chunks = events(chat.client.post(CHAT, json=HELLO | TOOLS | {"stream": True}))
    assert sum("tool_calls" in chunk["choices"][0]["delta"] for chunk in chunks) > 10  # as they are written


def test_strings_stay_strings(chat):
    for body in ("false", "null", '{"a":1}', "  if a:\n    b"):
        sent = {"path": "007", "body": body, "mode": 420}
        assert chat.answer(call(chat.form, sent), runs=(1, 999), **TOOLS, **PLAIN).arguments == [sent]


def test_a_cut_off_call_is_never_reported_as_finished(chat):
    text, fields = call(chat.form), TOOLS | PLAIN
    ((_, complete),) = chat.answer(text, runs=(1,), **fields).calls
    tokens = chat.script.tokenizer.encode(text)
    for cap in range(1, len(tokens) + 1):
        found = chat.answer(text, max_tokens=cap, runs=(3,), **fields)
        written, seen = "".join(text for _, text in found.calls), chat.script.tokenizer.decode(tokens[:cap])
        assert (found.finish_reason, found.content) == ("length", "") and complete.startswith(written)
        assert (written == complete) == ("</function>" in seen or "420}" in seen)
    assert chat.answer(text, stop="txt", runs=(1,), **fields).finish_reason == "stop"


def test_a_call_inside_reasoning_counts_only_if_no_answer_follows(chat):
    made = call(chat.form)
    for ending in ("", "\n</think>\n"):
        found = chat.answer(chat.thought(f"go{made}{ending}"), **TOOLS)
        assert (found.reasoning, found.arguments, found.finish_reason) == ("go", [ARGUMENTS], "tool_calls")
    for musing in ("maybe <tool_call> helps", f"maybe {made} helps", f"like {made[:40]}?"):
        found = chat.answer(chat.thought(f"{musing}</think>No."), runs=(1, 999), **TOOLS)
        assert (found.reasoning, found.content, found.calls) == (musing, "No.", ())
    found = chat.answer(chat.thought(f"{made}</think>{call(chat.form, SECOND)}"), runs=(1,), **TOOLS)
    assert (found.reasoning, found.arguments) == (made, [SECOND])


def test_tool_choice_none_keeps_the_prompt_and_makes_no_call(chat):
    prompt = chat.request(**TOOLS, **PLAIN).prompt_token_ids
    assert not chat.answer(call(chat.form), tool_choice="none", runs=(1,), **TOOLS, **PLAIN).calls
    request, tag = chat.script.requests[-1], chat.script.tokenizer.added_id("<tool_call>")
    assert (request.prompt_token_ids, request.sampling.logit_bias) == (prompt, {tag: -100} if tag else {})


def test_instructions_are_kept_wherever_they_come(chat):
    def prompt(*roles):
        chat.request(messages=[{"role": role, "content": f"text {i}"} for i, role in enumerate(roles)])
        places = [chat.script.prompt.index(f"text {i}") for i in range(len(roles))]
        assert places == sorted(places)
        return chat.script.requests[-1]

    if chat.form == "xml":
        refused = chat.client.post(CHAT, json={"messages": [{"role": "system", "content": "hi"}]})
        assert refused.status_code == 400 and "No user query" in refused.json()["error"]["message"]
    prompt("developer", "developer", "user")
    first, later = prompt("system", "user"), prompt("system", "user", "system", "user")
    assert later.prompt_token_ids[: first.stable_tokens] == first.prompt_token_ids[: first.stable_tokens]


def test_the_three_apis_give_one_prompt_for_one_history(chat):
    text = json.dumps(ARGUMENTS)
    made = {"id": "c", "type": "function", "function": {"name": "save", "arguments": text}}
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": "hi"}]},
        {"role": "assistant", "content": None, "reasoning": "hmm", "tool_calls": [made]},
        {"role": "tool", "tool_call_id": "c", "content": "saved"},
    ]
    items = [
        {"role": "user", "content": [{"type": "input_text", "text": "hi"}]},
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "hmm"}]},
        {"type": "function_call", "call_id": "c", "name": "save", "arguments": text},
        {"type": "function_call_output", "call_id": "c", "output": "saved"},
    ]
    blocks = [
        {"type": "thinking", "thinking": "hmm"},
        {"type": "tool_use", "id": "c", "name": "save", "input": ARGUMENTS},
    ]
    turns = [
        {"role": "user", "content": "hi"},
        {"role": "assistant", "content": blocks},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": "saved"}]},
    ]
    system = [{"type": "text", "text": "x-anthropic-billing-header: cch=1"}, {"type": "text", "text": "Be brief."}]
    wanted = chat.request(messages=messages, **TOOLS).prompt_token_ids
    assert f"hmm\n</think>\n\n{call(chat.form)}" in chat.script.prompt
    assert chat.request(RESPONSES, input=items, instructions="Be brief.", **FLAT_TOOLS).prompt_token_ids == wanted
    body = {"messages": turns, "system": system} | CLIENT_TOOLS | THINKING
    assert chat.request(MESSAGES, **body).prompt_token_ids == wanted
    assert chat.client.post(f"{MESSAGES}/count_tokens", json=body).json() == {"input_tokens": len(wanted)}
    made["function"]["arguments"] = '{"path": "cut-off-here'
    chat.request(messages=messages, **TOOLS)
    assert "cut-off-here" in chat.script.prompt


def test_a_begun_answer_is_continued(chat):
    messages = [*HELLO["messages"], {"role": "assistant", "content": "It is"}]
    chat.request(MESSAGES, messages=messages)
    assert chat.script.prompt.endswith("It is")
    assert chat.answer(" so.", messages=messages, continue_final_message=True, runs=(1,))[::3] == (" so.", "")


@pytest.mark.parametrize("cut", [False, True])
def test_responses_and_messages_fit_their_clients_types(chat, cut):
    chat.script.text = chat.thought(f"go\n</think>\n\nSaving.\n{call(chat.form)}\n{call(chat.form, SECOND)}")
    cap = len(chat.script.tokenizer.encode(chat.script.text.partition("b.txt")[0])) + 1 if cut else 999

    body = {"input": "hi", "max_output_tokens": cap} | FLAT_TOOLS
    stream = events(chat.client.post(RESPONSES, json=body | {"stream": True}))
    checked = list(map(TypeAdapter(openai.types.responses.ResponseStreamEvent).validate_python, stream))
    assert [event.sequence_number for event in checked] == list(range(len(checked)))
    assert [e["item"] for e in stream if e["type"] == "response.output_item.done"] == stream[-1]["response"]["output"]
    for reply in (stream[-1]["response"], chat.client.post(RESPONSES, json=body).json()):
        thought, said, first, second = (response := openai.types.responses.Response(**reply)).output
        assert (thought.content[0].text, said.content[0].text, json.loads(first.arguments)) == (
            "go",
            "Saving.",
            ARGUMENTS,
        )
        assert (first.status, second.status, response.status) == (
            "completed",
            *["incomplete" if cut else "completed"] * 2,
        )
        assert "".join(e["delta"] for e in stream if "delta" in e and e["output_index"] == 3) == second.arguments

    body = HELLO | CLIENT_TOOLS | THINKING | {"max_tokens": cap}
    stream = events(chat.client.post(MESSAGES, json=body | {"stream": True}))
    checked = list(map(TypeAdapter(anthropic.types.RawMessageStreamEvent).validate_python, stream))
    edges = [(e.type.removeprefix("content_block_"), e.index) for e in checked[1:-2] if "delta" not in e.type]
    assert edges == [(edge, index) for index in range(4) for edge in ("start", "stop")]
    thought, said, first, second = (
        message := anthropic.types.Message(**chat.client.post(MESSAGES, json=body).json())
    ).content
    assert (thought.thinking, said.text, first.input, second.input) == (
        "go",
        "Saving.",
        ARGUMENTS,
        {} if cut else SECOND,
    )
    assert message.stop_reason == checked[-2].delta.stop_reason == ("max_tokens" if cut else "tool_use")


def test_messages_name_the_stop_sequence_and_refuse_an_image_with_no_source(chat):
    chat.script.text = "a; b"
    reply = chat.client.post(MESSAGES, json=HELLO | {"stop_sequences": ["x", ";"]}).json()
    assert (reply["content"][0]["text"], reply["stop_reason"], reply["stop_sequence"]) == ("a", "stop_sequence", ";")
    image = {"type": "image", "source": {}}
    for block in (image, {"type": "tool_result", "tool_use_id": "c", "content": [image]}):
        reply = chat.client.post(MESSAGES, json={"messages": [{"role": "user", "content": [block]}]})
        assert reply.status_code == 400 and "'image'" in reply.json()["error"]["message"]


@pytest.mark.parametrize(
    ("fields", "budget"),
    [
        *(({name: 7}, 7) for name in ("thinking_budget", "thinking_budget_tokens", "reasoning_budget")),
        *(({name: {"thinking_budget": 7}}, 7) for name in ("custom_params", "chat_template_kwargs")),
        ({"nvext": {"max_thinking_tokens": 7}}, 7),
        ({"reasoning": {"max_tokens": 7}}, 7),
        ({"thinking": {"type": "enabled", "budget_tokens": 7}}, 7),
        ({"think": "low"}, 2048),
        ({"reasoning_budget": -1}, None),
    ],
    ids=str,
)
def test_other_servers_ways_to_limit_thinking(chat, fields, budget):
    assert chat.request(**fields).sampling.thinking_token_budget == budget


def test_other_servers_ways_to_turn_thinking_off_or_hide_it(chat):
    wanted = chat.request(**PLAIN).prompt_token_ids
    switches = ({name: False} for name in ("thinking", "think", "reasoning"))
    for fields in (*switches, {"thinking": {"type": "disabled"}}, {"disable_reasoning": True}):
        assert chat.request(**fields).prompt_token_ids == wanted
    for fields in ({"include_reasoning": False}, {"reasoning": {"exclude": True}}):
        assert chat.answer(chat.thought("hmm</think>Yes"), runs=(1,), **fields)[::3] == ("Yes", "")


def test_begun_reasoning_is_continued_in_its_one_block(chat):
    def continuing(**message):
        return {"messages": [*HELLO["messages"], {"role": "assistant"} | message], "continue_final_message": True}

    for fields in (continuing(reasoning="Let me"), continuing(content="<think>\nLet me")):
        assert chat.answer(" see.\n</think>\n\nYes", runs=(1,), **fields)[::3] == ("Yes", " see.")
        assert chat.script.prompt.endswith("assistant\n<think>\nLet me")
        assert chat.request(**fields, **SCHEMA).sampling.reasoning_end
    wanted = chat.script.requests[-1].prompt_token_ids
    for content in ([{"type": "thinking", "thinking": "Let me"}], "<think>\nLet me"):
        turns = [*HELLO["messages"], {"role": "assistant", "content": content}]
        assert chat.request(MESSAGES, messages=turns).prompt_token_ids == wanted
    assert chat.answer(" so.", runs=(1,), **continuing(content="<think>\nHm.\n</think>\n\nIt is"))[::3] == (" so.", "")
    assert chat.script.prompt.endswith("assistant\n<think>\nHm.\n</think>\n\nIt is")


@pytest.mark.parametrize(
    "fields",
    [
        {"structured_outputs": {"choice": ["a/1", "a/22"]}},
        {"structured_outputs": {"regex": r"^a/\d{1,2}$"}},
        {"structured_outputs": {"grammar": 'start: "a/" DIGIT DIGIT?\nDIGIT: /[0-9]/'}},
        {"guided_choice": ["a/1", "a/22"]},
        {"guided_grammar": 'root ::= "a/" digit digit?\ndigit ::= [0-9]'},
        {"regex": r"a/\d\d?"},
        {"ebnf": 'root ::= "a/" [0-9]{1,2}'},
    ],
    ids=str,
)
def test_a_choice_a_regex_or_a_grammar_binds_the_answer(chat, fields):
    texts = ["a/1", "a/22", "a/", "a/222", "b"]
    assert [text for text in texts if chat.allows(text, **fields, **PLAIN)] == texts[:2]
    assert chat.allows("hmm</think>\n\na/1", **fields)


def test_a_schema_binds_right_after_reasoning_and_bounds_whitespace(chat):
    assert chat.allows('any {text}\n</think>\n\n{\n  "ok": true\n}', **SCHEMA)
    for answer in ('Sure! {"ok": true}', '{"ok": 1}', "", "\n" * 9 + '{"ok": true}', "{" + " \n" * 50 + '"ok": true}'):
        assert not chat.allows(f"hmm</think>{answer}", **SCHEMA)
    objects = {"response_format": {"type": "json_object"}} | PLAIN
    assert chat.allows('{"a": [1]}', **objects) and not chat.allows("[1]", **objects)


def allowed_tools(mode):
    named = {"type": "function", "function": {"name": "save"}}
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": [named]}}


def test_tool_choice_allows_just_what_it_asks_for(chat):
    one, other, wrong = call(chat.form), call(chat.form, {}, "rest"), call(chat.form, ARGUMENTS | {"mode": "x"})
    texts = {
        "one": one,
        "two": f"{one}\n{other}",
        "other": other,
        "wrong": wrong,
        "short": call(chat.form, {"path": "a"}),
    }
    texts |= {"talk": "No <b>.", "both": f"Saving.\n\n{one}", "json": '{"ok": true}'}
    tools = [*TOOLS["tools"], {"type": "function", "function": {"name": "rest"}}]
    strict = [{"function": tool["function"] | {"strict": True}} for tool in tools]
    for fields, wanted in (
        ({"tool_choice": "required"}, "one two other"),
        ({"tool_choice": "required", "parallel_tool_calls": False}, "one other"),
        ({"tool_choice": {"type": "function", "function": {"name": "save"}}}, "one"),
        (SCHEMA, "one two other json"),
        ({"tools": strict}, "one two other talk both json"),
        ({"tool_choice": allowed_tools("auto")}, "one talk both json"),
        ({"tool_choice": allowed_tools("required")}, "one"),
    ):
        fields = {"tools": tools} | fields
        assert [name for name, text in texts.items() if chat.allows(text, **fields, **PLAIN)] == wanted.split()
        assert chat.allows(f"hmm\n</think>\n\n{one}", **fields)
    assert chat.request(tools=tools).sampling.grammar is None


def test_no_schema_however_wrong_is_a_server_error(chat):
    rng, keys = (
        random.Random(0),
        ["type", "enum", "const", "$ref", "allOf", "anyOf", "properties", "required", "items", "pattern", "maxLength"],
    )

    def junk(depth):
        if depth and rng.random() < 0.7:
            return {key: junk(depth - 1) for key in rng.sample(keys, 2)} if rng.random() < 0.7 else [junk(depth - 1)]
        return rng.choice(["string", "object", "#", "#/properties/a", "(/\n", "", -1, 1.5, None, True, [], {}])

    chat.script.text, chat.script.run, statuses = call(chat.form, {"a": "1"}), 999, set()
    for _ in range(40):
        tools = [{"function": {"name": "save", "parameters": {"properties": {"a": junk(3)}}}}]
        statuses.add(
            chat.client.post(CHAT, json=HELLO | PLAIN | {"tools": tools, "tool_choice": "required"}).status_code
        )
    assert statuses == {200, 400}


def test_whatever_a_required_call_allows_is_parsed_to_valid_arguments(chat):
    point = {"type": "object", "properties": {"x": {"type": "boolean"}}, "additionalProperties": False}
    fields = {
        "text": {"type": "string", "maxLength": 9},
        "code": {"type": "string", "pattern": r"^[a-c]\d/$"},
        "unit": {"enum": ["C", "12", "", None, 7]},
        "count": {"type": ["integer", "null"], "minimum": 0, "maximum": 99},
        "either": {"anyOf": [{"type": "string", "pattern": "^x{1,3}$"}, {"type": "boolean"}]},
        "points": {"type": "array", "items": {"$ref": "#/$defs/point"}, "maxItems": 2},
        "both": {"allOf": [{"$ref": "#/$defs/point"}, {"required": ["x"]}]},
        "again": {"$ref": "#/properties/count"},
    }
    schema = {"type": "object", "properties": fields, "required": ["text", "points"], "$defs": {"point": point}}
    named = {"type": "function", "function": {"name": "f"}}
    body = {"tools": [{"function": {"name": "f", "parameters": schema}}], "tool_choice": named} | PLAIN
    rng, seen = random.Random(0), set()
    for _ in range(5):
        constraint, tokens = chat.constraint(**body), []
        while EOS not in tokens:
            tokens.append(int(rng.choice(np.flatnonzero(allowed(constraint)))))
            assert constraint.advance(tokens[-1:]) and len(tokens) < 900
        (found,) = chat.answer(chat.script.tokenizer.decode(tokens), runs=(7,), **body).arguments
        jsonschema.validate(found, schema)
        seen |= set(found)
    assert len(seen) > 4
