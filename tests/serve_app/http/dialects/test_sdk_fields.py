"""Every field, part and item in the request types of OpenAI's and Anthropic's SDKs is accounted for.

Each is sent. It must change what the engine is asked or what the reply holds, be refused by name, or be listed here.
"""

import json
import re
from collections.abc import Iterable
from dataclasses import replace
from functools import cache
from typing import Literal, Required, get_args, get_origin

import anthropic.types.message_create_params as messages
import openai.types.chat.completion_create_params as chat
import openai.types.completion_create_params as completions
import openai.types.responses.response_create_params as responses
import pytest
from typing_extensions import TypedDict, get_type_hints, is_typeddict

from tests.scripted import CHAT, COMPLETIONS, MESSAGES, RESPONSES, call, serving

# As `FIELD`, or `PARENT.FIELD` where the parent is a field or a type. What lies within one is passed over too.
CANNOT_CHANGE_THE_OUTPUT = {
    "accounts and billing": "user metadata safety_identifier service_tier speed inference_geo access_programs "
    "storage_routing user_profile_id workspace_id diagnostics",
    "hints about caching and speed": "cache_control prompt_cache_key prompt_cache_retention prompt_cache_breakpoint "
    "prompt_cache_options.mode prompt_cache_options.ttl comparison_response_id prediction eager_input_streaming "
    "include_obfuscation",
    "the records that a reply carried": "id status phase caller signature annotations citations "
    "output_text.logprobs encrypted_content redacted_thinking toolset_name function_call_output.name "
    "function_call_output.namespace",
    "labels of a schema, which is not shown and always enforced": "json_schema.name json_schema.description "
    "json_schema.strict",
    "options of what this server never does": "max_tool_calls background_options async input_image.detail "
    "image_url.detail input_file.detail transformations media_type",
    "reasoning is sent in full": "reasoning.summary generate_summary display",
}
ON_ONE_ROUTE = {
    MESSAGES: "tool.disable_parallel_tool_use",  # a named tool is called once
    CHAT: "store",  # for OpenAI's dashboards
    # No search is run here, so every tool is offered from the start.
    RESPONSES: "defer_loading tool_search_call web_search_call execution tool_search_output.call_id",
}
TEMPLATE = """{{ tools | tojson }} {{ messages | tojson }} {{ reasoning_effort }} {{ preserve_thinking }}
<tool_call>{% if add_generation_prompt %}<think>{% if enable_thinking is false %}</think>{% endif %}{% endif %}"""
ASKED, ANSWERED = {"role": "user", "content": "hi"}, {"role": "assistant", "content": "Yes?"}
SCHEMA = {"type": "object"}
NEEDED = {  # values that a type does not tell of
    "schema": [SCHEMA, {"type": "string"}],
    "parameters": [SCHEMA, SCHEMA | {"required": ["a"]}],
    "input_schema": [SCHEMA, SCHEMA | {"required": ["a"]}],
    "logit_bias": [{"7": 1}],
    "model": ["smol", "b"],
    "file_data": ["data:text/plain,a", "data:text/plain,b"],
    "file_url": ["data:text/plain,a", "data:text/plain,b"],
}
TOOLS = {
    CHAT: lambda name: {"function": {"name": name}},
    RESPONSES: lambda name: {"type": "function", "name": name},
    MESSAGES: lambda name: {"name": name, "input_schema": SCHEMA},
}
BODIES = {
    CHAT: (chat.CompletionCreateParamsStreaming, {"messages": [ASKED], "logprobs": True}),
    COMPLETIONS: (completions.CompletionCreateParamsStreaming, {"prompt": "hi"}),
    RESPONSES: (responses.ResponseCreateParamsStreaming, {"input": [ASKED]}),
    MESSAGES: (messages.MessageCreateParamsStreaming, {"messages": [ASKED], "thinking": {"type": "adaptive"}}),
}
MAY_BE_REFUSED_IN_HISTORY = ("configuration_update", "compaction_trigger", "reasoning_deadline", "belongs in a message")
fields_of = cache(get_type_hints)


def is_list(kind):
    origin = get_origin(kind)
    return isinstance(origin, type) and issubclass(origin, Iterable) and not issubclass(origin, dict)


@cache
def required_of(kind):
    hints = get_type_hints(kind, include_extras=True)
    return [name for name, hint in hints.items() if "Required[" in repr(hint)[:50] or name == "type"]


def least(kind):
    """An object with just its type and the fields that it must have."""
    return {name: samples(kind, name)[0] for name in required_of(kind)}


def samples(owner, name):
    hint = fields_of(owner)[name]
    if name == "tools" and "mode" in fields_of(owner):  # of allowed_tools, which only names them
        return [[{"type": "function", "name": name}] for name in "ab"]
    return NEEDED.get(name) or values_of(hint)


def values_of(kind):
    if is_typeddict(kind):
        return [least(kind)]
    if get_origin(kind) is Literal:
        return list(get_args(kind))
    if is_list(kind):
        return [[sample] for sample in values_of(get_args(kind)[0])]
    if get_origin(kind) is dict or kind is object:
        return [{"a": "a"}, {"a": "b"}]
    if get_args(kind):
        return [sample for member in get_args(kind) for sample in values_of(member)]
    return {
        str: ["a", "b"],
        int: [2, 3],
        float: [0.5, 0.7],
        bool: [True, False],
    }.get(kind, [])


def objects_in(kind, wrap=lambda value: value):
    """Each type of object that a field may hold, and how to make the field's value of one."""
    if is_typeddict(kind):
        yield kind, wrap
    elif is_list(kind):
        yield from objects_in(get_args(kind)[0], lambda value: wrap([value]))
    elif get_origin(kind) not in (Literal, dict):
        for member in get_args(kind):
            yield from objects_in(member, wrap)


class Walk:
    def __init__(self, route, script, client):
        self.route, self.script, self.client = route, script, client
        self.listed = " ".join([*CANNOT_CHANGE_THE_OUTPUT.values(), ON_ONE_ROUTE.get(route, "")]).split()
        self.walked, self.faults = set(), []
        self.sent = cache(self.send)

    def body(self, fields):
        """Messages and items are put in the history, and tools beside another."""
        tool = TOOLS.get(self.route)
        body = BODIES[self.route][1] | {"seed": 1} | ({"tools": [tool("a"), tool("b")]} if tool else {}) | fields
        for name in {"messages", "input"} & fields.keys():
            body[name] = [ASKED, *fields[name], ANSWERED, ASKED] if isinstance(fields[name], list) else fields[name]
        if "tools" in fields:
            body["tools"] = [tool("other"), *fields["tools"]]
        return body | ({"stream": True} if "stream_options" in fields else {})

    def outcome(self, fields):
        """A refusal's message, or else what the engine was asked and what the client got."""
        return self.sent(json.dumps(self.body(fields)))

    def send(self, body):
        self.script.requests.clear()
        reply = self.client.post(self.route, content=body)
        if not reply.is_success:
            assert reply.status_code < 500
            return reply.json()["error"]["message"]
        text = reply.text
        if self.route == RESPONSES:  # the rest of it repeats the request
            text = str((reply.headers["content-type"], '"store": true' in text, text.count("function_call")))
        asked = repr([replace(request, id="") for request in self.script.requests])
        return asked, re.sub(r"[0-9a-f]{32}|\d{10}", "", text), self.script.prompt

    def is_listed(self, name, *parents):
        return any(entry in self.listed for entry in (name, *(f"{parent}.{name}" for parent in parents)))

    def fields(self, kind, base, place, path):
        self.walked.add(kind)
        for name, hint in fields_of(kind).items():
            values = samples(kind, name)
            is_fixed = name == "type" or (name in base and get_origin(hint) is Literal and len(values) == 1)
            if is_fixed or self.is_listed(name, *path[-2:]):
                continue

            def holding(value, name=name):
                return place(base | {name: value})

            within = [] if name in NEEDED else list(objects_in(hint))
            outcomes = {self.outcome(fields) for fields in (place(base), *map(holding, values))}
            is_honoured = sum(isinstance(outcome, tuple) for outcome in outcomes) > 1
            is_refused = any(name in outcome for outcome in outcomes if isinstance(outcome, str))
            if not (is_honoured or is_refused or within):
                self.faults.append(f"{'.'.join(path)}.{name} is ignored")
            for inner, wrap in within:
                self.object(inner, lambda value, wrap=wrap, holding=holding: holding(wrap(value)), (*path, name))
                if wrap(None) == [None]:
                    self.entry(inner, holding, (*path, name))

    def entry(self, kind, holding, path):
        """A part, an item or a tool must make a difference."""
        tag = least(kind).get("type")
        fullest = {name: values[-1] for name in fields_of(kind) if (values := samples(kind, name))}
        if self.is_listed(tag) or self.is_hosted(tag, path):
            return
        if all(self.outcome(holding([each])) == self.outcome(holding([])) for each in (least(kind), fullest)):
            self.faults.append(f"{'.'.join(path)} drops {tag}")

    def is_hosted(self, tag, path):
        """The tools that OpenAI runs itself are not offered to the model, since Codex always sends one."""
        return self.route == RESPONSES and path[-1] == "tools" and tag not in ("function", "custom", "namespace")

    def object(self, kind, place, path):
        base = least(kind)
        tag = base.get("type") or ""
        if kind in self.walked or self.is_listed(tag):
            return
        if "image" in tag and "image_url" in fields_of(kind) and "image_url" not in base:
            base["image_url"] = "a"
        outcome = self.outcome(place(base))
        if isinstance(outcome, str):
            is_history = path[1] in ("messages", "input")
            if not any(
                word in outcome for word in (MAY_BE_REFUSED_IN_HISTORY if is_history else (path[1], tag or path[-1]))
            ):
                self.faults.append(f"{'.'.join(path)} refuses {tag}: {outcome}")
            return
        if not ("left out here" in outcome[-1].lower() or self.is_hosted(tag, path)):
            self.fields(kind, base, place, (*path, tag) if tag else path)


@pytest.fixture(scope="module")
def served():
    with serving(chat_template=TEMPLATE) as (script, client):
        script.text, script.run = f"</think>a b\n{call('json', {}, 'a')}\n{call('json', {}, 'b')}", 99
        yield script, client


@pytest.mark.parametrize("route", BODIES)
def test_nothing_is_ignored_in_silence_and_no_history_is_refused(served, route):
    walk = Walk(route, *served)
    walk.fields(BODIES[route][0], {}, lambda fields: fields, ("body",))
    assert not walk.faults, "\n".join(walk.faults)


def test_a_new_field_or_a_new_part_is_noticed(served):
    class Part(TypedDict):
        type: Literal["text"]
        text: Required[str]
        tone: str

    class Message(TypedDict):
        role: Required[Literal["user"]]
        content: Required[list[Part]]

    walk = Walk(CHAT, *served)
    walk.fields(TypedDict("Body", {"mood": str, "messages": list[Message]}), {}, lambda fields: fields, ("body",))
    assert walk.faults == ["body.mood is ignored", "body.messages.content.text.tone is ignored"]
