"""Whatever a client's history holds, the conversation goes on."""

import base64

import openai.types.chat
import pytest

from serve_app.http.store import Store
from tests.scripted import ARGUMENTS, CHAT, HELLO, MESSAGES, RESPONSES, SAVE, TEMPLATES, call, events, serving

ASKED, ANSWERED = HELLO["messages"][0], {"role": "assistant", "content": "Yes?"}
FUNCTION = {"type": "function", **SAVE}
TEXT = "Café au lait"
PDF = base64.b64encode(b"%PDF-1.4 secret").decode()


@pytest.fixture(scope="module")
def served():
    with serving(chat_template=str(TEMPLATES["xml"]), api_key=["first", "second"]) as pair:
        yield pair


@pytest.fixture
def send(served, script):
    def post(route, status=200, key="first", **body):
        reply = served[1].post(route, json=body, headers={"x-api-key": key})
        assert reply.status_code == status, reply.text
        return events(reply) if body.get("stream") else reply.json()

    return post


def document(route, media_type, data):
    if route == MESSAGES:
        return {
            "type": "document",
            "title": "notes",
            "source": {"type": "base64", "media_type": media_type, "data": data},
        }
    file = {"filename": "notes", "file_data": f"data:{media_type};base64,{data}"}
    return {"type": "file", "file": file} if route == CHAT else {"type": "input_file", **file}


def result(route, content):
    return {
        CHAT: {"role": "tool", "tool_call_id": "c", "content": content},
        RESPONSES: {"type": "function_call_output", "call_id": "c", "output": content},
        MESSAGES: {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": content}]},
    }[route]


@pytest.mark.parametrize("route", [CHAT, RESPONSES, MESSAGES])
def test_a_text_document_is_shown_and_any_other_is_named(send, script, route):
    key = "input" if route == RESPONSES else "messages"
    for media_type, encoding in (
        ("text/plain", "utf-8-sig"),
        ("application/json", "utf-8"),
        ("text/csv;charset=utf-16", "utf-16"),
        ("text/plain", "utf-16"),  # as Windows PowerShell saves it
    ):
        part = document(route, media_type, base64.b64encode(TEXT.encode(encoding)).decode())
        send(route, **{key: [{"role": "user", "content": [part]}]})
        assert f"Document: notes\n{TEXT}" in script.prompt

    for part, name in (
        (document(route, "application/pdf", PDF), "(notes)"),
        (document(route, "text/plain;charset=punycode", PDF), "(notes)"),
        ({"type": "input_audio"}, "input_audio"),
    ):
        shown = {"role": "user", "content": [part]}
        for history in (
            [ASKED, result(route, [part])],
            [ASKED, result(route, "read"), shown],
            [shown, ANSWERED, ASKED],
        ):
            send(route, **{key: history})
            assert "Left out here" in script.prompt and name in script.prompt and PDF not in script.prompt
        assert name in send(route, 400, **{key: [shown]})["error"]["message"]


def test_citations_are_refused_in_a_new_question(send, script):
    cited = {"type": "document", "source": {"type": "text", "data": TEXT}, "citations": {"enabled": True}}
    shown = {"role": "user", "content": [cited]}
    assert "citations" in send(MESSAGES, 400, messages=[shown])["error"]["message"]
    send(MESSAGES, messages=[shown, ANSWERED, ASKED])
    assert TEXT in script.prompt


def test_a_failed_result_says_so(send, script):
    failed = {"type": "tool_result", "tool_use_id": "c", "content": "no such file", "is_error": True}
    send(MESSAGES, messages=[ASKED, {"role": "user", "content": [failed]}])
    assert "[The call failed.]\nno such file" in script.prompt


def test_a_deferred_tool_is_defined_where_it_is_loaded_and_can_be_called(send, script):
    search = {"name": "search", "input_schema": {"type": "object"}}
    deferred = {
        "name": "save",
        "description": "Writes a file.",
        "input_schema": SAVE["parameters"],
        "defer_loading": True,
    }
    send(MESSAGES, messages=[ASKED], tools=[search])
    before = script.prompt.rpartition("<|im_start|>")[0]
    script.text, loading = call("xml"), result(MESSAGES, [{"type": "tool_reference", "tool_name": "save"}])
    reply = send(MESSAGES, messages=[ASKED, loading, loading], tools=[search, deferred])
    assert script.prompt.startswith(before) and script.prompt.count("Writes a file.") == 1
    assert reply["content"][0]["input"] == ARGUMENTS


def test_tools_that_come_in_an_item_are_offered(send, script):
    send(RESPONSES, input=[ASKED], tools=[FUNCTION])
    wanted = script.prompt
    added = {"type": "additional_tools", "role": "developer", "tools": [FUNCTION]}
    for fields in ({}, {"tools": [FUNCTION | {"description": "Older."}]}):
        send(RESPONSES, input=[added, ASKED, added], **fields)
        assert script.prompt == wanted


def test_a_namespace_may_come_a_part_at_a_time(send, script):
    def space(*names):
        return [{"type": "namespace", "name": "disk", "tools": [FUNCTION | {"name": name} for name in names]}]

    send(RESPONSES, input=[ASKED], tools=space("save", "find"))
    wanted = script.prompt
    send(RESPONSES, input=[ASKED, {"type": "additional_tools", "tools": space("find")}], tools=space("save"))
    assert script.prompt == wanted


def test_a_chats_custom_call_returns_as_text_and_renders_as_it_was_written(send, script):
    tools = [{"type": "custom", "custom": {"name": "patch"}}, {"type": "function", "function": SAVE}]
    script.text = f"{call('xml', {'input': '+ a'}, 'patch')}\n{call('xml')}\n{call('xml', {'input': '- b'}, 'patch')}"
    body = HELLO | {"tools": tools, "enable_thinking": False}
    message = openai.types.chat.ChatCompletion(**send(CHAT, **body)).choices[0].message
    assert [each.custom.input for each in message.tool_calls[::2]] == ["+ a", "- b"]
    chunks = [chunk["choices"][0]["delta"] for chunk in send(CHAT, **body, stream=True)]
    pieces = [piece for chunk in chunks for piece in chunk.get("tool_calls", ())]
    assert [(piece["index"], piece["custom"]["input"]) for piece in pieces if "custom" in piece] == [
        (0, "+ a"),
        (2, "- b"),
    ]
    send(CHAT, messages=[ASKED, message.model_dump(), result(CHAT, "done")], tools=tools)
    assert script.text in script.prompt


@pytest.mark.parametrize("stream", [False, True])
def test_stored_items_and_responses_give_the_prompt_that_sending_them_would(send, script, stream):
    script.text = f"Hmm.\n</think>\n\nSaving.\n\n{call('xml')}"
    first = send(RESPONSES, input="hi", instructions="Not kept.", tools=[FUNCTION], stream=stream)
    first = first[-1]["response"] if stream else first
    done = result(RESPONSES, "saved") | {"call_id": first["output"][-1]["call_id"]}
    references = [{"type": "item_reference", "id": item["id"]} for item in first["output"]]
    send(RESPONSES, input=[ASKED, *first["output"], done])
    wanted = script.prompt
    for fields in ({"input": [ASKED, *references, done]}, {"input": [done], "previous_response_id": first["id"]}):
        second = send(RESPONSES, **fields)
        assert script.prompt == wanted and "Hmm." in wanted
        send(RESPONSES, input="And now?", previous_response_id=second["id"], store=False)
        assert script.prompt.count("Saving.") == 2 and "saved" in script.prompt


@pytest.mark.parametrize(("store", "key"), [(False, "first"), (True, "second")])
def test_nothing_is_found_if_it_was_not_stored_or_is_another_keys(send, script, store, key):
    script.text = "Hmm.\n</think>\n\nA secret."
    first = send(RESPONSES, input="hi", store=store)
    refusal = send(RESPONSES, 400, key, input="hi", previous_response_id=first["id"])["error"]
    assert (refusal["param"], refusal["code"]) == ("previous_response_id", "previous_response_not_found")
    send(RESPONSES, key=key, input=[ASKED, *({"id": item["id"]} for item in first["output"]), ASKED])
    assert "secret" not in script.prompt and "Hmm" not in script.prompt and script.prompt.count("left out") == 1


def test_references_cannot_multiply_a_body_past_its_limit(send, script):
    script.text, script.run = "</think>" + " information" * 1500, 9999
    (item,) = send(RESPONSES, input="hi")["output"]
    assert send(RESPONSES, 400, input=[{"id": item["id"]}] * 2000)["error"]["code"] == "context_length_exceeded"


def test_the_store_keeps_within_its_bytes_what_was_used_last():
    store = Store(3500)
    for name in "abc":
        store.put(name, bytes(800))
    store.get("a")
    store.put("d", bytes(800))
    store.put("large", bytes(3500))
    assert [name for name in (*"abcd", "large") if store.get(name)] == list("acd")
