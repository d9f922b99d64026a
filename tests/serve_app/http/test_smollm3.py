"""SmolLM3-3B's released weights think, call a tool, read its result and answer, through the official SDKs."""

import json
import threading

import anthropic
import openai
import pytest
import uvicorn

from coppice import Engine
from coppice.config import ServerConfig
from serve_app.http.api import create_app
from tests.servers import InProcess, free_port, wait_for

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]
MODEL = "HuggingFaceTB/SmolLM3-3B"
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "get_weather", "description": "The weather in a city now."}
RESULT = '{"celsius": 23, "sky": "clear"}'
BUDGET, MOST_TOKENS = 200, 300  # a token takes about a second on two cores


@pytest.fixture(scope="module")
def url():
    config = ServerConfig(
        model=MODEL,
        speculation="off",
        dtype="bfloat16",
        max_model_len=1024,
        max_num_seqs=1,
        override_generation_config={"temperature": 0},
    )
    port = free_port()
    server = uvicorn.Server(uvicorn.Config(create_app(config, InProcess(Engine(config))), port=port, log_level="error"))
    thread = threading.Thread(target=server.run)
    thread.start()
    wait_for(lambda: server.started, "the server")
    yield f"http://127.0.0.1:{port}"
    server.should_exit = True
    thread.join()


def assert_is_an_answer(text):
    """In words, and not an echo of the call or of its result."""
    assert "23" in text and not any(mark in text for mark in ("{", "<", WEATHER["name"])), text


def test_through_the_openai_sdk(url):
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="none", timeout=1800)
    messages = [{"role": "user", "content": "How warm is it in Lisbon?"}]

    def turn():
        tools = [{"type": "function", "function": WEATHER | {"parameters": CITY}}]
        reply = client.chat.completions.create(model=MODEL, messages=messages, tools=tools, max_tokens=MOST_TOKENS)
        print(reply.choices[0], reply.usage)
        return reply.choices[0], reply.usage

    first, usage = turn()
    (call,) = first.message.tool_calls
    assert first.message.reasoning_content and first.finish_reason == "tool_calls"
    assert (call.function.name, json.loads(call.function.arguments)) == ("get_weather", {"city": "Lisbon"})
    messages += [first.message, {"role": "tool", "tool_call_id": call.id, "content": RESULT}]
    second, later = turn()
    assert_is_an_answer(second.message.content)
    assert second.finish_reason == "stop"
    assert later.prompt_tokens_details.cached_tokens > usage.prompt_tokens - 70


def test_streamed_and_with_a_budget_through_the_anthropic_sdk(url):
    client = anthropic.Anthropic(base_url=url, api_key="none", timeout=1800)
    messages = [{"role": "user", "content": "How warm is it in Oslo?"}]

    def turn():
        tools, thinking = [WEATHER | {"input_schema": CITY}], {"type": "enabled", "budget_tokens": BUDGET}
        with client.messages.stream(
            model=MODEL, messages=messages, tools=tools, thinking=thinking, max_tokens=MOST_TOKENS
        ) as stream:
            print(message := stream.get_final_message())
        return message

    first = turn()
    thought, call = first.content[0], first.content[-1]
    assert thought.thinking and first.stop_reason == "tool_use"
    assert (call.name, call.input) == ("get_weather", {"city": "Oslo"})
    result = {"type": "tool_result", "tool_use_id": call.id, "content": RESULT}
    messages += [{"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    second = turn()
    assert_is_an_answer(second.content[-1].text)
    assert second.stop_reason == "end_turn"
    assert second.usage.cache_read_input_tokens > first.usage.input_tokens + first.usage.cache_read_input_tokens - 70
