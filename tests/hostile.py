"""Bodies that once harmed the server, and random ones. scripts/trials/stress.py uses them too."""

import copy
import json

from tests.scripted import ARGUMENTS, CHAT, COMPLETIONS, HELLO, MESSAGES, RESPONSES, SAVE, call


def chain(length, link):
    """A schema of definitions that each lead to the next. `link` makes one from a reference."""
    definitions = {f"d{i}": link({"$ref": f"#/$defs/d{i + 1}"}) for i in range(length)}
    return {"$ref": "#/$defs/d0", "$defs": definitions | {f"d{length}": {"type": "boolean"}}}


def nested_definitions(length):
    return chain(length, lambda reference: {"type": "object", "properties": {"x": reference}})


def aliases(length):
    return chain(length, lambda reference: reference)


def with_schema(schema):
    return HELLO | {"response_format": {"type": "json_schema", "schema": schema}}


def with_tools(*schemas, **fields):
    tools = [{"function": {"name": f"tool_{i}", "parameters": schema}} for i, schema in enumerate(schemas)]
    return HELLO | {"tools": tools} | fields


def with_past_arguments(*texts):
    calls = [{"id": "a", "function": {"name": "save", "arguments": text}} for text in texts]
    return {"messages": [*HELLO["messages"], {"role": "assistant", "tool_calls": calls}]}


def saying(text):
    return {"messages": [{"role": "user", "content": text}]}


LOOP = {"properties": {"a": {"$ref": "#"}}}
DOUBLING = chain(40, lambda reference: {"anyOf": [reference, reference]})
TREE = {"type": "object", "properties": {"name": {"type": "string"}, "kids": {"type": "array", "items": {"$ref": "#"}}}}


def real_tool(parameters):
    """As pydantic writes one: each parameter refers to a definition, which refers to a shared, recursive one."""
    node = {"type": "object", "properties": {"kids": {"type": "array", "items": {"$ref": "#/$defs/Node"}}}}
    own = {"type": "object", "properties": {"node": {"$ref": "#/$defs/Node"}, "id": {"type": "integer"}}}
    return {
        "type": "object",
        "properties": {f"p{i}": {"anyOf": [{"$ref": f"#/$defs/P{i}"}, {"type": "null"}]} for i in range(parameters)},
        "$defs": {"Node": node} | {f"P{i}": own for i in range(parameters)},
    }


# Each is a route, a function that makes the body, and words that the refusal has.
PAST_LIMITS = {
    "nested definitions": (CHAT, lambda: with_schema(nested_definitions(1000)), "too complex"),
    "aliases": (CHAT, lambda: with_schema(aliases(2488)), "too complex"),
    "aliases in a tool": (
        CHAT,
        lambda: with_tools(
            {"properties": {"a": {"items": {"$ref": "#/$defs/d0"}}}, "$defs": aliases(2488)["$defs"]},
            tool_choice="required",
        ),
        "too complex",
    ),
    "many records with one long list of keys": (
        CHAT,
        lambda: with_schema(
            {"anyOf": [{"propertyNames": {"$ref": "#/$defs/a"}}] * 20_000, "$defs": {"a": {"enum": ["a" * 99] * 9999}}}
        ),
        "characters as a grammar",
    ),
    "a long grammar": (CHAT, lambda: with_schema({"const": "a" * 2**22}), "characters as a grammar"),
    "a cyclic tool": ("/tokenize", lambda: with_tools({"anyOf": [LOOP, {"$ref": "#"}]}), "too many alternatives"),
    "doubling alternatives": (
        CHAT,
        lambda: with_tools(DOUBLING | {"properties": {str(i): {"$ref": "#/$defs/d0"} for i in range(500)}}),
        "too many alternatives",
    ),
    "a million messages": (CHAT, lambda: {"messages": [{}] * 10**6}, "objects and arrays"),
    "a million items": (RESPONSES, lambda: {"input": [[]] * 10**6}, "objects and arrays"),
    "a million wrong messages": (MESSAGES, lambda: {"messages": [0] * 10**6}, "messages.0"),
    "a million unknown fields": (CHAT, lambda: HELLO | dict.fromkeys(map(str, range(10**6))), "strings and keys"),
    "too many values": (COMPLETIONS, lambda: {"prompt": [1] * 3 * 10**6}, "values"),
    "too many messages": (CHAT, lambda: {"messages": HELLO["messages"] * 20_000}, "prompt is too long"),
    "too many tools": (CHAT, lambda: with_tools(*[{}] * 2049), "at most 2048"),
    "a long prompt": (COMPLETIONS, lambda: {"prompt": "word " * 1_700_000}, "maximum context length"),
    "a long chat": (CHAT, lambda: saying("word " * 1_700_000), "context_length_exceeded"),
    "a long message": (MESSAGES, lambda: saying("鱻" * 2_800_000), "prompt is too long"),
    "a long count": (f"{MESSAGES}/count_tokens", lambda: saying("word " * 1_700_000), "prompt is too long"),
    "a long input": (RESPONSES, lambda: {"input": "word " * 1_700_000}, "context_length_exceeded"),
    "a long text": ("/tokenize", lambda: {"prompt": "word " * 1_700_000}, "too long"),
    "a long batch": (COMPLETIONS, lambda: {"prompt": ["word " * 20_000] * 100}, "bytes in all"),
    "too many ids": ("/detokenize", lambda: {"tokens": [1] * (2**20 + 1)}, "at most"),
    "stop tokens": (CHAT, lambda: HELLO | {"n": 128, "stop_token_ids": [5] * 10**6}, "stop_token_ids"),
    "salt": (CHAT, lambda: HELLO | {"n": 128, "cache_salt": "s" * 2**22}, "cache_salt"),
    "biases": (CHAT, lambda: HELLO | {"logit_bias": dict.fromkeys(range(70_000), 1)}, "logit_bias"),
    "biases of all choices": (
        CHAT,
        lambda: HELLO | {"n": 128, "logit_bias": dict.fromkeys(range(40_000), 1)},
        "fewer choices",
    ),
    "prompts of all choices": (COMPLETIONS, lambda: {"n": 128, "prompt": [1] * 40_000}, "fewer choices"),
    "deep arguments": (CHAT, lambda: with_past_arguments('{"a":' * 900 + "1" + "}" * 900), "levels of nesting"),
    "wide arguments": (CHAT, lambda: with_past_arguments(*[json.dumps({"a": [{}] * 999})] * 999), "objects and arrays"),
}

_PAST = [
    *with_past_arguments(json.dumps(ARGUMENTS))["messages"],
    {"role": "tool", "tool_call_id": "a", "content": [{"type": "text", "text": "done"}]},
]
_CONTROLS = {"max_tokens": 60, "temperature": 0.5, "top_k": 3, "seed": 1, "logit_bias": {"5": 1}, "stream": False}
_SCHEMA = {
    "type": "object",
    "properties": {
        "path": {"type": "string", "pattern": "^a", "minLength": 1, "enum": ["a.txt"]},
        "body": {"allOf": [{"$ref": "#/$defs/text"}, {"maxLength": 9}]},
        "mode": {"anyOf": [{"type": ["integer", "null"]}, {"const": "x"}, {"items": {"$ref": "#"}}]},
    },
    "required": ["path"],
    "$defs": {"text": {"type": "string", "pattern": "b$"}},
}
_TOOL = SAVE | {"parameters": _SCHEMA, "strict": True}
_USE = {"type": "tool_use", "id": "a", "name": "save", "input": ARGUMENTS}
_NAMED = {"type": "function", "name": "save"}
_FILE = {"filename": "a.txt", "file_data": "data:text/plain;charset=utf-8;base64,aGk="}
_FOUND = [
    {"type": "tool_reference", "tool_name": "save"},
    {"type": "document", "title": "a", "source": {"type": "content", "content": [{"type": "text", "text": "a"}]}},
    {"type": "document", "source": {"media_type": "text/plain", "data": "aGk="}, "citations": {"enabled": True}},
]
_SOUND = [
    (CHAT, _CONTROLS | {"messages": _PAST, "tools": [{"function": _TOOL}], "tool_choice": "required", "n": 2}),
    (CHAT, with_tools(_SCHEMA) | {"tools": [{"function": _TOOL | {"strict": False}}], "stream": True}),
    (CHAT, with_schema(_SCHEMA) | {"chat_template_kwargs": {"enable_thinking": True}, "thinking_token_budget": 4}),
    (COMPLETIONS, _CONTROLS | {"prompt": ["hi", [1, 2]], "stop": ["x"], "logprobs": 1, "stop_token_ids": [3]}),
    (
        RESPONSES,
        {
            "input": [
                {"role": "user", "content": [{"type": "input_text", "text": "hi"}]},
                {"type": "function_call", "call_id": "a", "name": "save", "arguments": "{}"},
                {"type": "function_call_output", "call_id": "a", "output": "done"},
            ],
            "tools": [{"type": "function", **_TOOL}],
            "reasoning": {"effort": "low"},
        },
    ),
    (
        MESSAGES,
        {
            "system": [{"type": "text", "text": "Be brief."}],
            "messages": [
                *HELLO["messages"],
                {"role": "assistant", "content": [{"type": "thinking", "thinking": "hm"}, _USE]},
                {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": "done"}]},
            ],
            "tools": [{"name": "save", "input_schema": _SCHEMA}],
            "tool_choice": {"type": "auto"},
            "thinking": {"type": "enabled", "budget_tokens": 9},
        },
    ),
    ("/tokenize", {"messages": _PAST, "return_token_strs": True, "continue_final_message": False}),
    ("/detokenize", {"tokens": [1, 2, 3]}),
    (
        CHAT,
        {
            "messages": [
                {"role": "user", "content": [{"type": "file", "file": _FILE}]},
                {"role": "assistant", "tool_calls": [{"id": "a", "custom": {"name": "save", "input": "x"}}]},
                {"role": "tool", "tool_call_id": "a", "content": "done"},
                {"role": "assistant", "reasoning": "hm"},
            ],
            "continue_final_message": True,
            "tools": [{"type": "custom", "custom": {"name": "save", "format": {"grammar": {"definition": "a"}}}}],
            "tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [_NAMED]}},
            "chat_template_kwargs": {"thinking_budget": 3, "thinking": True},
            "return_token_ids": True,
        },
    ),
    (COMPLETIONS, {"prompt": "hi", "structured_outputs": {"grammar": 'root ::= "a"', "regex": None}, "priority": 1}),
    (COMPLETIONS, {"prompt": "hi", "guided_json": {"propertyNames": {"enum": ["a"]}, "format": "x", "not": False}}),
    (
        RESPONSES,
        {
            "input": [
                {"type": "additional_tools", "tools": [{"type": "namespace", "name": "n", "tools": [_NAMED]}]},
                {"role": "user", "content": [{"type": "input_file", **_FILE}]},
                {"type": "item_reference", "id": "rs_1"},
                {"type": "shell_call", "output": 1},
            ],
            "tool_choice": _NAMED | {"namespace": "n"},
        },
    ),
    (
        MESSAGES,
        {
            "messages": [
                *HELLO["messages"],
                {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": _FOUND}]},
            ],
            "tools": [{"name": "save", "input_schema": _SCHEMA, "defer_loading": True, "input_examples": [{}]}],
        },
    ),
]
_ODD = [
    *(None, True, False, 0, -1, 1, 2**31, 2**64, 10**400, -(10**30), 0.5, 1e308, 1e-320, float("nan"), float("inf")),
    *("", " ", "#", "#/", "#/$defs", "#/required/0", "%", "(", "\\", "/", "\0", "\n", "🦙", "string", "object", "tool"),
    *('{"a": "\\ud800"}', '{"a": NaN}', '{"a": 1e999}', "[1", "</think>", "<tool_call>", "{{ 1 }}", "9" * 5000),
    *([], [[]], [None], [{}], ["a", 1], {}, {"": {}}, {"$ref": "#"}, {"type": []}, {"enum": []}, {"enum": [{}]}),
]
_KEYS = [
    "$ref",
    "type",
    "enum",
    "const",
    "allOf",
    "anyOf",
    "properties",
    "required",
    "items",
    "role",
    "content",
    "name",
]


def _places(value):
    """Every (container, key) within a value."""
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from _places(value[key])


def random_body(chance):
    """A route, and a sound body for it with a few parts changed."""
    route, body = chance.choice(_SOUND)
    body = json.loads(json.dumps(body))
    for _ in range(chance.randint(1, 3)):
        places = list(_places(body)) or [(body, "a")]
        container, key = chance.choice(places)
        other, other_key = chance.choice(places)
        value = copy.deepcopy(other[other_key] if body and chance.random() < 0.3 else chance.choice(_ODD))
        action = chance.random()
        if action < 0.15 and body:
            del container[key]
        elif action < 0.4 and isinstance(container, dict):
            container[chance.choice(_KEYS)] = value
        else:
            container[key] = value
    return route, json.dumps(body)


def random_output(chance, form):
    """A call, with stretches of it dropped, repeated or replaced."""
    text = "hm</think>\n" + call(form) + "\n" + call(form)
    for _ in range(chance.randint(0, 3)):
        start = chance.randrange(len(text) + 1)
        end = start + chance.randrange(12)
        odd = chance.choice(_ODD)
        text = (
            text[:start] + chance.choice(["", text[start:end] * 2, odd if isinstance(odd, str) else "]"]) + text[end:]
        )
    return text


def fuzz_once(script, client, form, chance):
    """The status of a random request with a random output. The test client raises what would have been a 500."""
    script.reset()
    script.text, script.run = random_output(chance, form), chance.choice([1, 3, 99])
    route, body = random_body(chance)
    try:
        reply = client.post(route, content=body)
        assert reply.status_code in (200, 400, 404) and "generation failed" not in reply.text, reply.text
    except Exception as error:
        error.add_note(f"{route} {body} with the output {script.text!r}")
        raise
    return reply.status_code
