"""OpenAI's /v1/chat/completions."""

from functools import cached_property
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from coppice import RequestError
from coppice.request import MOST_LOGPROBS
from coppice.text.chat import Ending
from coppice.text.messages import Schema

from ..chat.conversation import Conversation, past_call
from ..run import Run, Update
from .bodies import Chat, instructions
from .completions import Choices, CompletionReply, Extras, finite, scored
from .content import Parts, Unreadable
from .replies import Json, Reply, Section, gather, new_id
from .strict import Effort, Strict, ToolName, Verbosity
from .toolbox import CUSTOM_KEY, CustomFormat, OfferedTool, Toolbox, custom_input


def _reasoning(text: str) -> Json:
    return {"reasoning": text, "reasoning_content": text}  # clients read one or the other


class ChatReply(CompletionReply):
    WHOLE = "chat.completion"
    CHUNK = "chat.completion.chunk"

    def __init__(self, run: Run, extras: Extras, toolbox: Toolbox) -> None:
        super().__init__(run, extras)
        self._toolbox = toolbox
        self._calls = [0] * len(run.choices)
        self._custom_calls: dict[int, Section] = {}  # by choice. Each is sent when it is whole

    def _call(self, name: str, arguments: str) -> Json:
        if self._toolbox.address(name).is_custom:
            return {"id": new_id("call_"), "type": "custom", "custom": {"name": name, "input": custom_input(arguments)}}
        return {"id": new_id("call_"), "type": "function", "function": {"name": name, "arguments": arguments}}

    def _token_ids(self, choice: int, updates: list[Update]) -> Json:
        return {"token_ids": super()._token_ids(choice, updates)["token_ids"]}

    def _first_fields(self) -> Json:
        return {"prompt_token_ids": self._run.choices[0].request.prompt_token_ids} if self._extras.token_ids else {}

    def _whole_output(self, updates: list[Update]) -> Json:
        sections = gather(updates)
        text = "".join(section.text for section in sections if section.kind == "text")
        reasoning = "".join(section.text for section in sections if section.kind == "reasoning")
        calls = [self._call(section.name, section.text) for section in sections if section.kind == "call"]
        message: Json = {"role": "assistant", "content": text}
        if reasoning:
            message |= _reasoning(reasoning)
        if calls:
            message |= {"content": text or None, "tool_calls": calls}
        return {"message": message}

    def _begin_call(self, delta: Json, choice: int, name: str, arguments: str = "") -> None:
        delta.setdefault("tool_calls", []).append({"index": self._calls[choice], **self._call(name, arguments)})
        self._calls[choice] += 1

    def _end_custom_call(self, delta: Json, choice: int) -> None:
        if call := self._custom_calls.pop(choice, None):
            self._begin_call(delta, choice, call.name, call.text)

    def _streamed_output(self, update: Update) -> Json:
        choice = update.choice
        delta: Json = {} if choice in self._begun else {"role": "assistant"}
        for kind, text in update.pieces:
            if kind != "arguments":
                self._end_custom_call(delta, choice)
            if kind == "text":
                delta["content"] = delta.get("content", "") + text
            elif kind == "reasoning":
                delta |= _reasoning(text)
            elif kind == "call" and self._toolbox.address(text).is_custom:
                self._custom_calls[choice] = Section("call", text)
            elif kind == "call":
                self._begin_call(delta, choice, text)
            elif choice in self._custom_calls:
                self._custom_calls[choice].texts.append(text)
            else:  # more arguments for the latest call, which may have begun in an earlier chunk
                going_on = {"index": self._calls[choice] - 1, "function": {"arguments": ""}}
                delta.setdefault("tool_calls", [going_on])[-1]["function"]["arguments"] += text
        if update.finish_reason:
            self._end_custom_call(delta, choice)
        return {"delta": delta if delta.keys() - {"role"} else delta | {"content": ""}}

    def _entry(self, token: int, logprob: float) -> Json:
        spelt = self._run.tokenizer.token_bytes(token)
        return {"token": self._token(token), "logprob": finite(logprob), "bytes": list(spelt)}

    def _logprobs(self, choice: int, updates: list[Update]) -> Json:
        entries = [
            self._entry(token, chosen) | {"top_logprobs": [self._entry(*pair) for pair in top]}
            for token, (chosen, top) in scored(updates)
        ]
        return {"content": entries}


class Function(Strict):
    name: ToolName
    description: str | None = None
    parameters: Schema | None = None
    strict: bool | None = None


class CustomGrammar(Strict):
    grammar: CustomFormat | None = None


class Custom(Strict):
    name: ToolName
    description: str | None = None
    format: CustomGrammar | None = None


class ChatTool(Strict):
    type: Literal["function", "custom"] = "function"
    function: Function | None = None
    custom: Custom | None = None

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if getattr(self, self.type) is None:
            raise ValueError(f"needs its definition under {self.type}")
        return self

    def offered(self) -> OfferedTool:
        fields: Json = vars(getattr(self, self.type)) | {"type": self.type}
        if self.type == "custom" and fields["format"]:
            fields["format"] = fields["format"].grammar
        return OfferedTool.model_construct(**fields)


class Called(Strict):
    name: str
    arguments: Any = None
    input: str | None = None  # a custom tool's


class ToolCall(Strict):
    id: str | None = None
    type: Literal["function", "custom"] | None = None
    function: Called | None = None
    custom: Called | None = None

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if not (self.function or self.custom):
            raise ValueError(f"needs the call under {self.type or 'function'}")
        return self

    def as_call(self) -> Json:
        if self.custom:
            return past_call(self.id, self.custom.name, {CUSTOM_KEY: self.custom.input or ""})
        assert self.function
        return past_call(self.id, self.function.name, self.function.arguments)


class Message(Strict):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Parts = None
    refusal: str | None = None
    audio: Any = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[ToolCall] | None = None
    function_call: Called | None = None  # the older form of a call, whose result has the role function

    @model_validator(mode="after")
    def _has_content(self) -> Self:
        if self.content is None and self.role not in ("assistant", "function"):
            raise ValueError(f"a {self.role} message needs content")
        return self

    def as_message(self) -> Json:
        calls = [call.as_call() for call in self.tool_calls or ()]
        if self.function_call:
            calls.append(past_call(None, self.function_call.name, self.function_call.arguments))
        more = [self.refusal, self.audio and Unreadable("an answer in audio")]
        return (self.model_extra or {}) | {
            "role": "tool" if self.role == "function" else self.role,
            "content": [*(self.content or ()), *filter(None, more)],
            "reasoning_content": self.reasoning_content or self.reasoning,
            "tool_calls": calls,
        }


class ChatBody(Chat, Choices):
    ID_PREFIX = "chatcmpl-"

    messages: list[Message] = Field(min_length=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    tools: list[ChatTool] | None = None
    tool_choice: Any = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: Effort | None = None
    verbosity: Verbosity | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = Field(None, ge=0, le=MOST_LOGPROBS)
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None

    @model_validator(mode="after")
    def _one_limit(self) -> Self:
        self.max_tokens = self.max_completion_tokens or self.max_tokens
        return self

    def field_name(self, name: str) -> str:
        if name == "max_tokens" and self.max_completion_tokens:
            return "max_completion_tokens"
        return "messages" if name == "prompt" else name

    def _logprobs(self) -> int | None:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs", "is set and logprobs is not; set logprobs to true")
        return (self.top_logprobs or 0) if self.logprobs else None

    def _ending(self) -> Ending:
        if not self.continue_final_message:
            return "bare" if self.add_generation_prompt is False else "header"
        if self.add_generation_prompt:
            raise RequestError("continue_final_message", "cannot go with add_generation_prompt; leave one out")
        return "continue"

    @cached_property
    def toolbox(self) -> Toolbox:
        return Toolbox([tool.offered() for tool in self.tools or ()])

    def conversation(self) -> Conversation:
        return Conversation(
            messages=instructions(None, self.verbosity) + [message.as_message() for message in self.messages],
            **self.toolbox.choice(self.tool_choice, self.parallel_tool_calls),
            answer_form=self.answer_form(self.response_format),
            effort=self.reasoning_effort,
            ending=self._ending(),
        )

    def reply(self, run: Run) -> Reply:
        return ChatReply(run, self._extras, self.toolbox)
