"""Logged conversations, in OpenAI's or ShareGPT's keys, as the chat API's messages. Bad ones raise ValueError."""

import json
from typing import Any

from .messages import Message

_SPEAKERS = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bard", "bing", "model", "assistant", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "tool", "function", "function_response", "ipython"), "tool"),
}


def is_turn(value: Any) -> bool:
    return isinstance(value, dict) and ("role" in value or ("from" in value and "value" in value))


def _parsed(name: str, value: Any) -> Any:
    """Data sets often hold JSON as a string."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except json.JSONDecodeError as error:
        raise ValueError(f"{name} is a string that is not JSON ({error.msg})") from None


def _call(call: Any, fallback_id: str) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise ValueError("a tool call needs a function's name")
    arguments = function.get("arguments") or {}
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    named = {"name": function["name"], "arguments": text}
    return {"id": call.get("id") or fallback_id, "type": "function", "function": named}


def _text(part: Any) -> str:
    if isinstance(part, dict) and isinstance(part.get("text"), str):
        return part["text"]
    kind = part.get("type") if isinstance(part, dict) else type(part).__name__
    raise ValueError(
        f"its content has a part of type {kind!r:.80}, and only text parts are read; give calls as `tool_calls`, "
        "results as turns of role `tool` and reasoning as `reasoning_content`, and remove any other part"
    )


def _content(content: Any) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise ValueError("its content must be a string or a list of text parts")
    return "\n".join(map(_text, content))


def _message(turn: Any, number: int) -> Message:
    if not is_turn(turn):
        raise ValueError("give an object with role and content, or with from and value")
    key = "role" if "role" in turn else "from"
    speaker = str(turn[key]).strip().lower()
    if speaker not in _SPEAKERS:  # a template may drop such a turn in silence
        raise ValueError(f"{key} is {turn[key]!r}; it must be one of {', '.join(_SPEAKERS)}")
    if key == "from":
        turn = {"tool_calls" if speaker == "function_call" else "content": turn["value"]}
    message = {name: value for name, value in turn.items() if value is not None}
    message["role"] = _SPEAKERS[speaker]
    if calls := _parsed("the tool call", message.pop("tool_calls", None) or None):
        calls = calls if isinstance(calls, list) else [calls]
        message["tool_calls"] = [_call(call, f"call_{number}_{index}") for index, call in enumerate(calls)]
    if message["role"] == "assistant":  # it may have only called tools
        message.setdefault("content", "")
    message["content"] = _content(message.get("content"))
    return message


def as_messages(turns: Any, system: Any = None) -> list[Message]:
    if not isinstance(turns, list):
        raise ValueError("the conversation must be a list of turns")
    messages = []
    unanswered: list[str] = []  # ids of the latest calls; a result that names none takes the next
    for number, turn in enumerate(turns, 1):
        try:
            message = _message(turn, number)
        except ValueError as error:
            raise ValueError(f"turn {number}: {error}") from None
        messages.append(message)
        if message["role"] == "assistant":
            unanswered = [call["id"] for call in message.get("tool_calls", ())]
        elif message["role"] == "tool" and unanswered:
            message.setdefault("tool_call_id", unanswered.pop(0))
    if all(message["role"] == "assistant" for message in messages):
        raise ValueError("the conversation has no turn to answer; add a user's")
    if system and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": _content(system)})
    return messages


def _tool(tool: Any) -> dict[str, Any]:
    function = tool.get("function", tool) if isinstance(tool, dict) else None
    if not (isinstance(function, dict) and "name" in function):
        raise ValueError("tools must be a list of functions, each with a name")
    if schema := function.pop("input_schema", None):  # Anthropic's name for the parameters
        function["parameters"] = function.get("parameters") or schema
    return {"type": "function", "function": function}


def as_tools(tools: Any) -> list[dict[str, Any]] | None:
    tools = _parsed("tools", tools or None)
    if not tools:
        return None
    if not isinstance(tools, list):
        raise ValueError("tools must be a list of functions, each with a name")
    return [_tool(tool) for tool in tools]
