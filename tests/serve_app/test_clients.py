"""The official openai and anthropic clients, through Ray Serve, on SmolLM2 with our template of the XML form."""

import json
import sys

import anthropic
import httpx
import openai
import pydantic
import pytest

from tests.checkpoints import SMOL
from tests.scripted import TEMPLATES
from tests.servers import free_port, running

CITIES = {"type": "string", "enum": ["Paris", "Rome"]}
PARAMETERS = {"type": "object", "properties": {"city": CITIES}, "required": ["city"]}
WEATHER = {"name": "weather", "description": "A city's weather.", "parameters": PARAMETERS}
QUESTION = {"role": "user", "content": [{"type": "text", "text": "What is the weather in Paris?"}]}
BUDGET, LONG = 3, "word " * 9000


class Capital(pydantic.BaseModel):
    is_paris: bool


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    engine = "--dtype float32 --tree-nodes 4 --placement fused --max-num-seqs 2 --transport refs --api-key secret"
    command = [
        sys.executable,
        "-m",
        "coppice",
        "serve",
        *engine.split(),
        "--model",
        SMOL,
        f"--port={(port := free_port())}",
    ]
    with running(
        [*command, "--chat-template", TEMPLATES["xml"]], tmp_path_factory.mktemp("serve") / "log", "is serving"
    ):
        yield f"http://127.0.0.1:{port}"


@pytest.fixture
def client(url):
    return openai.OpenAI(base_url=f"{url}/v1", api_key="secret", max_retries=0)


def check_loop(turn, required, named, none):
    """`turn(tool choice, stream, result)` gives (reasoning, text, [arguments], cached tokens), and keeps a call."""
    for choice, stream, result in ((required, False, "It is sunny in Paris."), (named, True, "It is still sunny.")):
        reasoning, _, (arguments,), cached = turn(choice, stream, result)
        assert reasoning and arguments["city"] in CITIES["enum"]
    whole, streamed = (turn(none, stream, None) for stream in (False, True))
    assert whole[:3] == streamed[:3] and whole[1] and not whole[2] and whole[3] >= cached > 0


def test_a_tool_loop_through_chat_completions(client):
    messages, named = [QUESTION], {"type": "function", "function": {"name": "weather"}}

    def turn(choice, stream, result):
        fields = {
            "model": SMOL,
            "messages": messages,
            "tools": [{"type": "function", "function": WEATHER}],
            "tool_choice": choice,
            "parallel_tool_calls": False,
            "temperature": 0,
            "max_completion_tokens": 60 if result else 6,
            "extra_body": {"thinking_token_budget": BUDGET} if result else {"reasoning_effort": "none"},
        }
        if stream:
            with client.chat.completions.stream(**fields, stream_options={"include_usage": True}) as events:
                reply = events.until_done().current_completion_snapshot
        else:
            reply = client.chat.completions.create(**fields)
        message, calls = reply.choices[0].message, reply.choices[0].message.tool_calls or []
        assert (reply.choices[0].finish_reason == "tool_calls") == bool(result)
        found, cached = (
            [json.loads(c.function.arguments) for c in calls],
            reply.usage.prompt_tokens_details.cached_tokens,
        )
        if result:
            messages.extend([message, *({"role": "tool", "tool_call_id": c.id, "content": result} for c in calls)])
        return message.model_extra.get("reasoning"), message.content or "", found, cached

    check_loop(turn, "required", named, "none")


def test_a_tool_loop_through_responses(client):
    items, named = (
        [{"role": "user", "content": QUESTION["content"][0]["text"]}],
        {"type": "function", "name": "weather"},
    )

    def turn(choice, stream, result):
        fields = {
            "model": SMOL,
            "input": items,
            "tools": [{"type": "function", **WEATHER}],
            "tool_choice": choice,
            "parallel_tool_calls": False,
            "temperature": 0,
            "max_output_tokens": 60 if result else 6,
            "extra_body": {"thinking_token_budget": BUDGET} if result else {"reasoning": {"effort": "none"}},
        }
        if stream:
            with client.responses.stream(**fields) as events:
                reply = list(events)[-1].response
        else:
            reply = client.responses.create(**fields)
        calls = [item for item in reply.output if item.type == "function_call"]
        reasoning = [item.content[0].text for item in reply.output if item.type == "reasoning"]
        cached = reply.usage.input_tokens_details.cached_tokens
        if result:
            items.extend(
                [
                    *reply.output,
                    *({"type": "function_call_output", "call_id": c.call_id, "output": result} for c in calls),
                ]
            )
        return reasoning, reply.output_text, [json.loads(call.arguments) for call in calls], cached

    check_loop(turn, "required", named, "none")


def test_a_tool_loop_through_messages(url):
    client = anthropic.Anthropic(base_url=url, api_key="secret", max_retries=0)

    messages = [QUESTION]
    choices = (
        {"type": "any", "disable_parallel_tool_use": True},
        {"type": "tool", "name": "weather"},
        {"type": "none"},
    )

    def turn(choice, stream, result):
        prompt = {
            "model": SMOL,
            "messages": messages,
            "tools": [{"name": "weather", "description": WEATHER["description"], "input_schema": PARAMETERS}],
            "tool_choice": choice,
            "thinking": {"type": "enabled", "budget_tokens": BUDGET} if result else {"type": "disabled"},
        }
        fields = prompt | {"max_tokens": 60 if result else 6, "extra_body": {"temperature": 0}}
        if stream:
            with client.messages.stream(**fields) as events:
                reply = events.get_final_message()
        else:
            reply = client.messages.create(**fields)
        thoughts, texts, calls = (
            [b for b in reply.content if b.type == kind] for kind in ("thinking", "text", "tool_use")
        )
        cached = reply.usage.cache_read_input_tokens
        assert client.messages.count_tokens(**prompt).input_tokens == reply.usage.input_tokens + cached
        assert (reply.stop_reason == "tool_use") == bool(result)
        if result:
            results = [{"type": "tool_result", "tool_use_id": call.id, "content": result} for call in calls]
            messages.extend([{"role": "assistant", "content": reply.content}, {"role": "user", "content": results}])
        return [b.thinking for b in thoughts], [b.text for b in texts], [b.input for b in calls], cached

    check_loop(turn, *choices)
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        client.messages.create(model=SMOL, max_tokens=9, messages=[{"role": "user", "content": LONG}], stream=True)


@pytest.mark.slow
def test_a_schema_after_reasoning_gives_what_plain_decoding_gives(client):
    messages = [{"role": "user", "content": "Is Paris the capital of France?"}]
    tree, plain = (
        client.chat.completions.parse(
            model=SMOL,
            messages=messages,
            response_format=Capital,
            temperature=0,
            max_tokens=60,
            logprobs=True,
            extra_body={"thinking_token_budget": 5, **fields},
        )
        for fields in ({}, {"speculation": "off"})
    )
    first, second = tree.choices[0], plain.choices[0]
    assert isinstance(first.message.parsed, Capital) and first.message == second.message
    scores = [[entry.logprob for entry in choice.logprobs.content] for choice in (first, second)]
    assert scores[0] == pytest.approx(scores[1], abs=1e-3) and len(scores[0]) == tree.usage.completion_tokens
    assert "".join(entry.token for entry in first.logprobs.content[5:]).startswith("</think>")
    assert plain.speculation["tokens_per_round"] == 1 < tree.speculation["tokens_per_round"]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # the client's, about the route
def test_a_stop_and_a_limit_in_one_round_end_as_in_plain_decoding(client):
    def ending(**fields):
        reply = client.completions.create(model=SMOL, prompt="1, 2, 3, 4,", temperature=0, stop=" 6", **fields)
        return reply.choices[0].text, reply.choices[0].finish_reason, reply.usage.completion_tokens

    stopped = ending(max_tokens=20, extra_body={"speculation": "off"})
    assert stopped == (" 5,", "stop", 5)
    assert [ending(max_tokens=cap) for cap in (4, 5, 6, 20)] == [(" 5, ", "length", 4), *[stopped] * 3]


def test_ordinary_histories_pass_and_refusals_have_their_true_status(client, url):
    history = [QUESTION, {"role": "assistant", "content": None, "tool_calls": []}, QUESTION]
    asked = {"role": "user", "content": QUESTION["content"][0]["text"]}
    plain = {"messages": [asked, {"role": "assistant", "content": ""}, asked]}
    count = httpx.post(f"{url}/tokenize", json=plain, headers=client.auth_headers, timeout=60).json()["count"]
    assert client.chat.completions.create(model=SMOL, messages=history, max_tokens=1).usage.prompt_tokens == count
    with pytest.raises(openai.BadRequestError) as refused:
        client.chat.completions.create(model=SMOL, messages=[{"role": "user", "content": LONG}], stream=True)
    assert refused.value.code == "context_length_exceeded"
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="wrong").models.list()
    assert "<title>Coppice" in httpx.get(url, timeout=60).text


def test_the_prefix_cache_can_be_emptied(client, url):
    def cached():
        usage = client.completions.create(model=SMOL, prompt="word " * 70, max_tokens=1).usage
        return usage.prompt_tokens_details.cached_tokens

    assert (cached(), cached()) == (0, 64)
    httpx.post(f"{url}/flush_cache", headers={"x-api-key": "secret"}, timeout=60).raise_for_status()
    assert cached() == 0
