"""What coding agents send: their kinds of tool, model names, reminders, effort words and screenshots."""

import json

import openai.types.responses
import pytest
from pydantic import TypeAdapter

from coppice.text.chat import UNSEEN_IMAGE
from tests.checkpoints import ROOT
from tests.scripted import ARGUMENTS, CHAT, HELLO, MESSAGES, RESPONSES, SAVE, answer, call, events, serving
from tests.tokenizers import source_of

ASKED = HELLO["messages"][0]
FUNCTION = {"type": "function", **SAVE}
PATCH = {
    "type": "custom",
    "name": "patch",
    "format": {"type": "grammar", "syntax": "lark", "definition": "start: HUNK"},
}
REMINDER = "<system-reminder>\nThe list of tasks is empty.\n</system-reminder>"
PICTURE = "data:image/png;base64,AAAA"


@pytest.fixture(scope="module", params=["xml", "Qwen3.6"])
def served(request):
    with serving(chat_template=source_of(request.param)) as pair:
        yield pair


@pytest.fixture(scope="module")
def choices():
    template = str(ROOT / "tests/data/templates/choices.jinja")
    with serving(chat_template=template, accept_any_model=True) as pair:
        yield pair


def request_for(served, route, body):
    script, client = served
    reply = client.post(route, json=body)
    assert reply.status_code == 200, reply.text
    return script.requests[-1]


def prompt_for(served, route, body):
    request_for(served, route, body)
    return served[0].prompt


def namespace(name, *tools):
    return {"type": "namespace", "name": name, "description": f"All about {name}.", "tools": list(tools)}


def output_for(served, text, **fields):
    """The items of a response, which must be the same whole and streamed, and fit the client's types."""
    script, client = served
    script.text, script.run = text, 3
    body = {"input": "hi", "reasoning": {"effort": "none"}} | fields
    stream = events(client.post(RESPONSES, json=body | {"stream": True}))
    for event in stream:
        TypeAdapter(openai.types.responses.ResponseStreamEvent).validate_python(event)
    streamed = [event["item"] for event in stream if event["type"] == "response.output_item.done"]
    whole = client.post(RESPONSES, json=body).json()["output"]
    no_ids = dict.fromkeys(("id", "call_id"))
    assert [item | no_ids for item in streamed] == [item | no_ids for item in whole]
    return whole, stream


def test_namespaced_and_custom_calls_return_as_codex_expects_and_render_as_they_were_written(served):
    other = FUNCTION | {"name": "find"}
    tools = [FUNCTION, namespace("mcp__disk", FUNCTION, other), PATCH, {"type": "web_search"}]
    patch = '*** Begin Patch\n+say("é\\n")\n*** End Patch'
    made = [call("xml"), call("xml", name="mcp__disk__save"), call("xml", name="find")]
    text = "\n".join([*made, call("xml", {"input": patch}, "patch")])
    items, stream = output_for(served, text, tools=tools)
    assert [(item["type"], item.get("namespace"), item["name"]) for item in items] == [
        ("function_call", None, "save"),
        ("function_call", "mcp__disk", "save"),
        ("function_call", "mcp__disk", "find"),
        ("custom_tool_call", None, "patch"),
    ]
    assert [json.loads(item["arguments"]) for item in items[:3]] == [ARGUMENTS] * 3
    assert items[3]["input"] == patch == "".join(e["delta"] for e in stream if "delta" in e and e["output_index"] == 3)

    results = [{"type": f"{item['type']}_output", "call_id": item["call_id"], "output": "done"} for item in items]
    prompt = prompt_for(served, RESPONSES, {"input": [ASKED, *items, *results], "tools": tools})
    assert text in prompt and "start: HUNK" in prompt and "web_search" not in prompt
    assert (prompt.count("done"), prompt.count("All about mcp__disk.")) == (4, 1)


def test_a_custom_call_that_is_cut_off_has_no_input(served):
    text = call("xml", {"input": "word " * 40}, "patch")
    (item,), _ = output_for(served, text, tools=[PATCH], max_output_tokens=40)
    assert (item["status"], item["input"]) == ("incomplete", "")


def test_a_tool_can_be_required_unless_it_is_hosted(served):
    body = {"input": "hi", "tools": [PATCH, FUNCTION, {"type": "web_search"}]}
    grammar = request_for(
        served, RESPONSES, body | {"tool_choice": {"type": "custom", "name": "patch"}}
    ).sampling.grammar
    assert "patch" in grammar and "save" not in grammar
    refused = served[1].post(RESPONSES, json=body | {"tool_choice": {"type": "web_search"}})
    assert (refused.status_code, refused.json()["error"]["param"]) == (400, "tool_choice")


def test_an_overflow_is_a_failed_response_in_a_stream_and_a_400_otherwise(served):
    _, client = served
    for body in ({"input": "word " * 3000}, {"input": "hi", "max_output_tokens": 3000}):
        *_, last = events(client.post(RESPONSES, json=body | {"stream": True}))
        assert (last["type"], last["response"]["error"]["code"]) == ("response.failed", "context_length_exceeded")
        whole = client.post(RESPONSES, json=body)
        assert (whole.status_code, whole.json()["error"]["code"]) == (400, "context_length_exceeded")
    assert client.post(RESPONSES, json={"input": "hi", "top_p": 7, "stream": True}).status_code == 400


def step(number):
    used = {"type": "tool_use", "id": f"c{number}", "name": "save", "input": ARGUMENTS}
    return [
        {"role": "assistant", "content": [{"type": "thinking", "thinking": f"Thought {number}."}, used]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": f"c{number}", "content": "saved"}]},
    ]


@pytest.mark.parametrize("place", ["beside the result", "user", "system"])
def test_a_reminder_in_mid_loop_keeps_the_reasoning_and_the_prefix(served, place):
    def request(*turns, **fields):
        return request_for(served, MESSAGES, {"messages": turns, "thinking": {"type": "adaptive"}} | fields)

    reminded = step(2)
    if place == "beside the result":
        reminded[1]["content"] += [{"type": "text", "text": REMINDER}] * 2
    else:
        reminded.append({"role": place, "content": REMINDER})
    history = [ASKED, *step(1)]
    earlier = request(*history)
    for more in (reminded, step(3)):
        history += more
        later = request(*history)
        assert later.prompt_token_ids[: earlier.stable_tokens] == earlier.prompt_token_ids[: earlier.stable_tokens]
        assert later.turn_start == earlier.turn_start > 0 and REMINDER in served[0].prompt
        earlier = later
    request(*history, {"role": "user", "content": f"{REMINDER}\nNow stop.\n{REMINDER}"})
    assert "Thought 1." not in served[0].prompt  # a real question ends the turn


def test_a_tools_image_that_comes_as_the_users_does_not_end_the_turn(served):
    made = {"id": "c", "function": {"name": "save", "arguments": "{}"}}
    label = {"type": "text", "text": "Attached media from tool result:"}
    messages = [
        ASKED,
        {"role": "assistant", "reasoning": "Look first.", "tool_calls": [made]},
        {"role": "tool", "content": "read"},
        {"role": "user", "content": [label, {"type": "image_url", "image_url": {"url": PICTURE}}]},
    ]
    prompt = prompt_for(served, CHAT, {"messages": messages})
    assert "Look first." in prompt and UNSEEN_IMAGE in prompt


def test_preserve_thinking_keeps_the_prefix_over_a_new_question():
    with serving(chat_template=source_of("Qwen3.6"), default_chat_template_kwargs={"preserve_thinking": True}) as pair:
        first = prompt_for(pair, MESSAGES, {"messages": [ASKED, *step(1)]}).rpartition("<|im_start|>")[0]
        assert prompt_for(pair, MESSAGES, {"messages": [ASKED, *step(1), ASKED]}).startswith(first)


def test_any_model_name_is_answered_only_with_the_setting(served, choices):
    for (_, client), status in ((served, 404), (choices, 200)):
        assert client.post(MESSAGES, json=HELLO | {"model": "claude-haiku"}).status_code == status
        assert client.get("/v1/models/some/name").status_code == status
        assert [client.get("/v1/models/smol").json()] == client.get("/v1/models").json()["data"]


@pytest.mark.parametrize(
    ("sent", "given"), [("minimal", "low"), ("low", "low"), ("medium", "medium"), ("high", "xhigh"), ("max", "xhigh")]
)
def test_a_template_gets_the_nearest_effort_that_it_knows(choices, sent, given):
    for route, body in (
        (CHAT, HELLO | {"reasoning_effort": sent}),
        (CHAT, HELLO | {"reasoning": {"effort": sent}}),
        (CHAT, HELLO | {"chat_template_kwargs": {"reasoning_effort": sent}}),
        (RESPONSES, {"input": "hi", "reasoning": {"effort": sent}}),
        (MESSAGES, HELLO | {"thinking": {"type": "adaptive"}, "output_config": {"effort": sent}}),
    ):
        prompt = prompt_for(choices, route, body)
        assert f"Effort: {given}." in prompt and prompt.endswith("<think>\n")


@pytest.mark.parametrize(
    ("fields", "thinks"),
    [
        ({"enable_thinking": False}, False),
        ({"reasoning": {"effort": "none"}}, False),
        ({"reasoning": {"enabled": False}}, False),
        ({"enable_thinking": False, "reasoning": {"effort": "high"}}, False),
        ({"enable_thinking": True}, True),
        ({"enable_thinking": False, "chat_template_kwargs": {"enable_thinking": True}}, True),
    ],
)
def test_every_way_to_turn_thinking_off_or_on_is_honoured(choices, fields, thinks):
    for route, body in ((CHAT, HELLO), (RESPONSES, {"input": "hi"}), (MESSAGES, HELLO)):
        assert prompt_for(choices, route, body | fields).endswith("<think>\n" if thinks else "</think>\n\n")


@pytest.mark.parametrize(("variables", "form"), [({}, "xml"), ({"tool_call_format": "json"}, "json")])
def test_the_form_of_a_call_is_the_one_that_the_prompt_teaches(choices, variables, form):
    other = call("json" if form == "xml" else "xml")
    fields = {"tools": [{"function": SAVE}], "chat_template_kwargs": variables, "enable_thinking": False}
    messages = [{"role": "user", "content": other}]  # which has no say
    assert answer(*choices, call(form), runs=(1, 999), messages=messages, **fields).arguments == [ARGUMENTS]
    grammar = request_for(choices, CHAT, HELLO | fields | {"tool_choice": "required"}).sampling.grammar
    assert ("<function=save>" in grammar) == (form == "xml")


@pytest.mark.parametrize("route", [CHAT, RESPONSES, MESSAGES])
def test_an_image_is_refused_in_a_new_question_and_is_a_placeholder_elsewhere(served, route):
    image = {
        CHAT: {"type": "image_url", "image_url": {"url": PICTURE}},
        RESPONSES: {"type": "input_image", "image_url": PICTURE},
        MESSAGES: {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}},
    }[route]
    parts = [{"type": "text", "text": "before"}, image, {"type": "text", "text": "after"}]
    shown = {"role": "user", "content": parts}
    key = "input" if route == RESPONSES else "messages"

    def result(content):
        return {
            CHAT: {"role": "tool", "tool_call_id": "c", "content": content},
            RESPONSES: {"type": "function_call_output", "call_id": "c", "output": content},
            MESSAGES: {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": content}]},
        }[route]

    answered = {"role": "assistant", "content": "Yes."}
    for history in ([ASKED, result(parts)], [ASKED, result("ok"), shown], [shown, answered, ASKED], [shown, ASKED]):
        assert f"before\n{UNSEEN_IMAGE}\nafter" in prompt_for(served, route, {key: history})
    refused = served[1].post(route, json={key: [ASKED, answered, shown]})
    assert refused.status_code == 400 and refused.json()["error"]["message"].startswith(f"{key}: the last message")
