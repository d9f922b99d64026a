"""Anthropic's /v1/messages."""

import json
from collections.abc import Iterator
from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from coppice.request import RequestLimits
from coppice.text.messages import Schema, Tool

from ..chat.conversation import Conversation, past_call
from ..chat.template import Prompt
from ..errors import ApiError
from ..run import Run, Update
from .bodies import Chat
from .content import Parts
from .formats import Format
from .replies import Json, Reply, Section, SectionsReply, gather, named_event
from .strict import Effort, StopStrings, Strict, ToolName
from .toolbox import described

_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
# The blocks that are no part of a message's content, with the role that each belongs to and the fields that it needs.
_OWN_BLOCKS = {
    "thinking": ("assistant", ("thinking",)),
    "redacted_thinking": ("assistant", ()),
    "tool_use": ("assistant", ("id", "name")),
    "tool_result": ("user", ("tool_use_id",)),
}
_STATES = {"failed": "[The call failed.]", "running": "[The call is still running.]"}


def _input(arguments: str) -> Json:
    """A call's arguments as an object, which is empty if the call was cut off."""
    try:
        parsed = json.loads(arguments)
        json.dumps(parsed, allow_nan=False)
    except (ValueError, RecursionError):
        return {}
    return parsed if isinstance(parsed, dict) else {}


def _block(section: Section) -> Json:
    if section.kind == "call":
        return {"type": "tool_use", "id": f"toolu_{section.id}", "name": section.name, "input": _input(section.text)}
    if section.kind == "reasoning":
        return {"type": "thinking", "thinking": section.text, "signature": section.id if section.texts else ""}
    return {"type": "text", "text": section.text}


class MessageReply(SectionsReply):
    def __init__(self, run: Run, max_tokens: int | None) -> None:
        super().__init__(run)
        self._max_tokens = max_tokens
        self._head: Json = {"id": run.id, "type": "message", "role": "assistant", "model": run.model}

    def _usage(self) -> Json:
        run = self._run
        return {
            "input_tokens": run.prompt_tokens - run.cached_tokens,
            "cache_read_input_tokens": run.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": run.output_tokens,
        }

    def _ending(self) -> Json:
        transcript = self._transcript
        if transcript.finish_reason == "length":
            reason = "max_tokens" if transcript.tokens == self._max_tokens else "model_context_window_exceeded"
        elif transcript.finish_reason == "tool_calls":
            reason = "tool_use"
        else:
            reason = "stop_sequence" if transcript.stop_string else "end_turn"
        return {"stop_reason": reason, "stop_sequence": transcript.stop_string if reason == "stop_sequence" else None}

    def _totals(self) -> Json:
        return {"usage": self._usage(), "speculation": self._run.speculation()}

    def _whole(self, updates: list[Update]) -> Json:
        return {**self._head, "content": list(map(_block, gather(updates))), **self._ending(), **self._totals()}

    def _opening(self) -> str:
        message = self._head | dict.fromkeys(("stop_reason", "stop_sequence")) | {"content": [], "usage": self._usage()}
        return named_event({"type": "message_start", "message": message})

    def _keep_alive(self) -> str:
        return named_event({"type": "ping"})

    def _begin(self, index: int, section: Section) -> Iterator[str]:
        yield named_event({"type": "content_block_start", "index": index, "content_block": _block(section)})

    def _delta(self, index: int, kind: str, key: str, text: str) -> str:
        return named_event({"type": "content_block_delta", "index": index, "delta": {"type": kind, key: text}})

    def _grow(self, index: int, section: Section, text: str) -> str:
        return self._delta(index, *_DELTAS[section.kind], text)

    def _end(self, index: int, section: Section) -> Iterator[str]:
        if section.kind == "reasoning":  # some clients send back only the thinking that has one
            yield self._delta(index, "signature_delta", "signature", section.id)
        yield named_event({"type": "content_block_stop", "index": index})

    def _closing(self) -> str:
        last = named_event({"type": "message_delta", "delta": self._ending(), **self._totals()})
        return last + named_event({"type": "message_stop"})

    def _failure(self, error: ApiError) -> str:
        return named_event(error.anthropic_body())


class Block(Strict):
    type: str
    thinking: str | None = None
    id: str | None = None
    name: str | None = None
    input: dict[str, Any] | None = None
    tool_use_id: str | None = None
    is_error: bool | None = None
    status: Literal["running", "completed", "failed"] | None = None
    content: Parts = None

    @model_validator(mode="before")
    @classmethod
    def _as_content(cls, block: Any) -> Any:
        """Any other block is one part of the message's content."""
        is_a_part = isinstance(block, dict) and isinstance(block.get("type"), str) and block["type"] not in _OWN_BLOCKS
        return {"type": "part", "content": [block]} if is_a_part else block

    @model_validator(mode="after")
    def _complete(self) -> Self:
        _, needed = _OWN_BLOCKS.get(self.type, ("", ()))
        if missing := [name for name in needed if getattr(self, name) is None]:
            raise ValueError(f"a {self.type} block needs {missing[0]}")
        return self

    def as_result(self) -> Json:
        state = _STATES.get("failed" if self.is_error else self.status or "")
        content = [*([state] if state else []), *(self.content or ())]
        return {"role": "tool", "tool_call_id": self.tool_use_id, "content": content}


class Turn(Strict):
    role: Literal["user", "assistant", "system"]
    content: list[Block]

    @field_validator("content", mode="before")
    @classmethod
    def _listed(cls, value: Any) -> Any:
        return [{"type": "text", "text": value}] if isinstance(value, str) else value

    @model_validator(mode="after")
    def _in_place(self) -> Self:
        for block in self.content:
            role, _ = _OWN_BLOCKS.get(block.type, (self.role, ()))
            if self.role != role:
                raise ValueError(f"a {block.type} block belongs in a message of the {role}")
        return self

    def for_template(self) -> Iterator[Json]:
        def blocks(kind: str) -> list[Block]:
            return [block for block in self.content if block.type == kind]

        yield from (result.as_result() for result in blocks("tool_result"))
        pieces = [piece for block in blocks("part") for piece in block.content]
        if pieces or not blocks("tool_result"):
            extra = {
                "reasoning_content": "\n".join(block.thinking or "" for block in blocks("thinking")),
                "tool_calls": [past_call(block.id, block.name or "", block.input) for block in blocks("tool_use")],
            }
            yield {"role": self.role, "content": pieces, **{name: value for name, value in extra.items() if value}}


class ClientTool(Strict):
    type: Literal["custom"] | None = None
    name: ToolName
    description: str | None = None
    input_schema: Schema
    input_examples: list[dict[str, Any]] | None = None
    strict: bool | None = None
    defer_loading: bool | None = None
    allowed_callers: list[str] | None = None

    def tool(self) -> Tool:
        description = described(self.description, "Examples of its arguments", self.input_examples)
        return Tool(self.name, description, self.input_schema, bool(self.strict), bool(self.defer_loading))


class ToolChoice(Strict):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None

    @model_validator(mode="after")
    def _named(self) -> Self:
        if self.type == "tool" and not self.name:
            raise ValueError("the type tool needs a name")
        return self


class OutputConfig(Strict):
    effort: Effort | None = None
    format: Format | None = None


class MessageBody(Chat):
    ID_PREFIX = "msg_"

    messages: list[Turn] = Field(min_length=1)
    system: Parts = None
    stop_sequences: StopStrings = None
    tools: list[ClientTool] | None = None
    tool_choice: ToolChoice | None = None
    output_config: OutputConfig | None = None
    output_format: Format | None = None  # the older place of output_config.format

    def field_name(self, name: str) -> str:
        form = "output_format" if self.output_format else "output_config.format"
        return {"prompt": "messages", "response_format": form}.get(name, name)

    def _stops(self) -> list[str]:
        return self.stop_sequences or []

    def _most_tokens(self, prompt: Prompt, limits: RequestLimits) -> int | None:
        """This API requires max_tokens, and clients send a large one, so it is cut to fit."""
        length = len(prompt.token_ids)
        limit = limits.max_model_len
        if length >= limit:  # clients look for these very words, and then shorten the conversation
            raise ApiError(400, f"prompt is too long: {length} tokens > {limit - 1} maximum, in a context of {limit}")
        return self.max_tokens and min(self.max_tokens, limit - length)

    def conversation(self) -> Conversation:
        system = [{"role": "system", "content": self.system}] if any(self.system or ()) else []
        messages = [message for turn in self.messages for message in turn.for_template()]
        choice = self.tool_choice or ToolChoice()
        output = self.output_config or OutputConfig()
        thinks = self.thinking is not None and self.thinking.type != "disabled"
        last = messages[-1]
        has_words = any(last["content"]) or "reasoning_content" in last
        answer_has_begun = last["role"] == "assistant" and has_words and "tool_calls" not in last
        return Conversation(
            messages=system + messages,
            tools=[tool.tool() for tool in self.tools or () if "direct" in (tool.allowed_callers or ["direct"])],
            tool_choice="required" if choice.type == "any" or choice.type == "tool" else choice.type,
            allowed_tools=frozenset([choice.name or ""]) if choice.type == "tool" else None,
            parallel_calls=not choice.disable_parallel_tool_use and choice.type != "tool",
            answer_form=self.answer_form(self.output_format or output.format),
            thinking=thinks,
            effort=output.effort if thinks else "none",
            ending="continue" if answer_has_begun else "header",
        )

    def reply(self, run: Run) -> Reply:
        return MessageReply(run, self.max_tokens)
