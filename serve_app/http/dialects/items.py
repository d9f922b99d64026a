"""The input items of /v1/responses: fetching those that are stored, and making a chat's messages of them."""

import json
from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from coppice import RequestError

from ..chat.conversation import past_call
from ..limits import MOST_BODY_BYTES, too_long
from ..store import ResponseStore
from .content import Parts, Text, Unreadable
from .replies import Json
from .strict import Strict
from .toolbox import CUSTOM_KEY, OfferedTool, Toolbox

ID_PREFIXES = {"reasoning": "rs_", "text": "msg_", "call": "fc_"}
_NEEDS = {
    "message": ("role", "content"),
    "function_call": ("call_id", "name", "arguments"),
    "function_call_output": ("output",),
    "custom_tool_call": ("call_id", "name", "input"),
    "custom_tool_call_output": ("output",),
    "item_reference": ("id",),
}
_INSTRUCTIONS = ("configuration_update", "compaction_trigger", "reasoning_deadline")  # for the server, and no history
_HOLD_TOOLS = ("additional_tools", "tool_search_output")
_SAY_NOTHING = (*_HOLD_TOOLS, "tool_search_call", "web_search_call")
_GONE = "[An earlier part of the assistant's answer was left out here, as the server no longer holds it.]"


def _as_items(value: Any) -> Any:
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


def _is_reference(item: Json) -> bool:
    return item.get("type") == "item_reference" or (item.get("type") is None and "role" not in item and "id" in item)


class Item(Strict):
    type: str = "message"
    id: str | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Parts = None
    summary: Text = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: str | None = None
    input: str | None = None
    output: Parts = None
    tools: list[OfferedTool] | None = None
    current_time: Any = None

    @model_validator(mode="before")
    @classmethod
    def _own_fields(cls, item: Any) -> Any:
        """Other servers' items give the same names to other things."""
        if not isinstance(item, dict):
            return item
        kind = item.get("type")
        if _is_reference(item):
            return item | {"type": "item_reference"}
        if kind in _INSTRUCTIONS:
            raise ValueError(f"an item of type {kind} is not supported; leave it out")
        is_read = not isinstance(kind, str) or kind in (*_NEEDS, *_HOLD_TOOLS, "reasoning", "current_time_reminder")
        return item if is_read else {"type": kind}

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if missing := [name for name in _NEEDS.get(self.type, ()) if getattr(self, name) is None]:
            raise ValueError(f"a {self.type} item needs {missing[0]}")
        return self

    def note(self) -> str | None:
        """What the model is told in place of an item that is no part of a message."""
        if self.type == "item_reference":  # one that was found has been replaced
            return None if str(self.id).startswith(ID_PREFIXES["reasoning"]) else _GONE
        if self.type == "current_time_reminder":
            return f"The time is now {self.current_time}."
        return None if self.type in _SAY_NOTHING else str(Unreadable(f"an item of type {self.type!r:.80}"))


class Input(Strict):
    input: list[Item] = Field(default_factory=list)
    previous_response_id: str | None = None

    _listed = field_validator("input", mode="before")(_as_items)

    @property
    def refers_back(self) -> bool:
        return self.previous_response_id is not None or any(item.type == "item_reference" for item in self.input)

    def whole_conversation(self, body: bytes, store: ResponseStore) -> list[bytes]:
        """The JSON of the earlier items and of this body's, with each reference replaced by what it names."""
        texts = []
        if self.previous_response_id is not None:
            earlier = store.conversations.get(self.previous_response_id)
            if earlier is None:
                reason = "names no response that is stored here; send the whole conversation as input"
                raise RequestError("previous_response_id", reason, "previous_response_not_found")
            texts.append(earlier)
        for item in _as_items(json.loads(body).get("input", [])):
            stored = store.items.get(item["id"]) if _is_reference(item) else None
            texts.append(stored or json.dumps(item, ensure_ascii=False).encode())
        if sum(map(len, texts)) > MOST_BODY_BYTES:
            raise too_long(f"with what it refers to, it is over {MOST_BODY_BYTES} bytes")
        return texts


def _add_to_answer(answer: Json, item: Item, toolbox: Toolbox) -> None:
    if item.type == "message":
        answer["content"] += filter(None, item.content)
    elif item.type == "reasoning":
        texts = [piece for piece in item.content or () if isinstance(piece, str)] or [item.summary or ""]
        answer["reasoning_content"] = "\n".join(filter(None, [answer.get("reasoning_content"), *texts]))
    else:
        name = toolbox.name_for_model(item.name or "", item.namespace)
        arguments = item.arguments if item.type == "function_call" else {CUSTOM_KEY: item.input}
        answer.setdefault("tool_calls", []).append(past_call(item.call_id, name, arguments))


def as_messages(items: list[Item], toolbox: Toolbox) -> list[Json]:
    """An assistant's reasoning, text and calls are separate items here, and one message in a template."""
    messages: list[Json] = []
    for item in items:
        if item.type in ("function_call_output", "custom_tool_call_output"):
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": item.output})
        elif item.type == "message" and item.role != "assistant":
            messages.append({"role": "user" if item.role == "user" else "system", "content": item.content})
        elif item.type in ("message", "reasoning", "function_call", "custom_tool_call"):
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant", "content": []})
            _add_to_answer(messages[-1], item, toolbox)
        elif note := item.note():
            messages.append({"role": "system", "content": [note]})
    return messages
