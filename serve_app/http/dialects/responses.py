"""OpenAI's /v1/responses."""

import itertools
import json
import time
from collections.abc import Iterator
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Self

from pydantic import Field, model_validator

from coppice import RequestError, SamplingParams
from coppice.request import RequestLimits

from ..chat.conversation import Conversation
from ..chat.template import Template
from ..errors import ApiError
from ..keys import Tenant
from ..limits import check_body
from ..run import Run, Update
from ..store import ResponseStore
from .bodies import Chat, instructions
from .formats import Format
from .items import ID_PREFIXES, Input, as_messages
from .replies import Json, Reply, Section, SectionsReply, StreamedRefusal, gather, named_event, new_id
from .strict import Strict, Verbosity
from .toolbox import OfferedTool, Toolbox, custom_input

_EVENTS = {"reasoning": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}
_OVERFLOW = "context_length_exceeded"


class Keeping(NamedTuple):
    """Where a response is to be stored, and the items that came before it."""

    store: ResponseStore
    input: list[bytes]


def _content(section: Section) -> Json:
    if section.kind == "reasoning":
        return {"type": "reasoning_text", "text": section.text}
    return {"type": "output_text", "text": section.text, "annotations": [], "logprobs": []}


def _head(identity: str, model: str) -> Json:
    return {
        "id": identity,
        "object": "response",
        "created_at": int(time.time()),
        "model": model,
        "status": "in_progress",
        "output": [],
        **dict.fromkeys(("error", "incomplete_details", "usage")),
    }


def _item(section: Section, status: str, toolbox: Toolbox) -> Json:
    head = {"id": ID_PREFIXES[section.kind] + section.id, "status": status}
    if section.kind == "call":
        address = toolbox.address(section.name)
        call = {**head, "call_id": f"call_{section.id}", "name": address.name}
        if address.namespace:
            call["namespace"] = address.namespace
        if address.is_custom:
            return {"type": "custom_tool_call", **call, "input": custom_input(section.text)}
        return {"type": "function_call", **call, "arguments": section.text}
    content = [] if status == "in_progress" else [_content(section)]
    if section.kind == "reasoning":
        return {"type": "reasoning", **head, "summary": [], "content": content}
    return {"type": "message", **head, "role": "assistant", "content": content}


class ResponseReply(SectionsReply):
    def __init__(self, run: Run, echoed: Json, toolbox: Toolbox, keeping: Keeping | None) -> None:
        super().__init__(run)
        sampling = run.choices[0].request.sampling
        self._numbers = itertools.count()
        self._toolbox = toolbox
        self._keeping = keeping
        self._head = _head(run.id, run.model) | {"temperature": sampling.temperature, "top_p": sampling.top_p} | echoed

    def _is_custom_call(self, section: Section) -> bool:
        return section.kind == "call" and self._toolbox.address(section.name).is_custom

    def _status(self, section: Section) -> str:
        reason = self._transcript.finish_reason
        is_broken_call = section.kind == "call" and reason == "stop"  # after whole calls the reason is tool_calls
        cut = reason == "length" or is_broken_call
        return "incomplete" if cut and section.last else "completed"

    def _finished_item(self, section: Section) -> Json:
        """It is stored before the client learns that it is whole."""
        item = _item(section, self._status(section), self._toolbox)
        if self._keeping:
            self._keeping.store.items.put(item["id"], json.dumps(item).encode())
        return item

    def _finished(self) -> Json:
        run = self._run
        output = list(map(self._finished_item, self._sections))
        if self._keeping:
            items = [*self._keeping.input, *(json.dumps(item).encode() for item in output)]
            self._keeping.store.conversations.put(run.id, b",".join(items))
        cut = self._transcript.finish_reason == "length"
        usage = {
            "input_tokens": run.prompt_tokens,
            "input_tokens_details": {"cached_tokens": run.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": run.output_tokens,
            "output_tokens_details": {"reasoning_tokens": run.reasoning_tokens},
            "total_tokens": run.prompt_tokens + run.output_tokens,
        }
        return self._head | {
            "status": "incomplete" if cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "output": output,
            "usage": usage,
            "speculation": run.speculation(),
        }

    def _whole(self, updates: list[Update]) -> Json:
        self._sections = gather(updates)
        return self._finished()

    def _event(self, kind: str, **fields: Any) -> str:
        return named_event({"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields})

    def _within(self, index: int, section: Section, kind: str, /, **fields: Any) -> str:
        place = {} if section.kind == "call" else {"content_index": 0}
        scores: Json = {"logprobs": []} if kind.startswith("output_text") else {}
        item = ID_PREFIXES[section.kind] + section.id
        return self._event(kind, item_id=item, output_index=index, **place, **scores, **fields)

    def _opening(self) -> str:
        return self._event("created", response=self._head) + self._keep_alive()

    def _keep_alive(self) -> str:
        return self._event("in_progress", response=self._head)

    def _begin(self, index: int, section: Section) -> Iterator[str]:
        yield self._event("output_item.added", output_index=index, item=_item(section, "in_progress", self._toolbox))
        if section.kind != "call":
            yield self._within(index, section, "content_part.added", part=_content(section))

    def _grow(self, index: int, section: Section, text: str) -> str:
        if self._is_custom_call(section):  # these are pieces of JSON, and the text within is sent at the end
            return ""
        return self._within(index, section, f"{_EVENTS[section.kind]}.delta", delta=text)

    def _end(self, index: int, section: Section) -> Iterator[str]:
        status = self._status(section)
        item = self._finished_item(section)
        done = f"{_EVENTS[section.kind]}.done"
        if section.kind != "call":
            yield self._within(index, section, done, text=section.text)
            yield self._within(index, section, "content_part.done", part=_content(section))
        elif status == "completed" and self._is_custom_call(section):
            yield self._within(index, section, "custom_tool_call_input.delta", delta=item["input"])
            yield self._within(index, section, "custom_tool_call_input.done", input=item["input"])
        elif status == "completed":
            yield self._within(index, section, done, name=item["name"], arguments=section.text)
        yield self._event("output_item.done", output_index=index, item=item)

    def _closing(self) -> str:
        response = self._finished()
        return self._event(response["status"], response=response, speculation=response["speculation"])

    def _failure(self, error: ApiError) -> str:
        reason = {"code": "server_error" if error.status >= 500 else "invalid_prompt", "message": error.message}
        return self._event("failed", response=self._head | {"status": "failed", "error": reason})


class TextOptions(Strict):
    format: Format | None = None
    verbosity: Verbosity | None = None


class CacheOptions(Strict):
    UNSUPPORTED: ClassVar = {"prewarm": (False,)}


class ImageOptions(Strict):
    UNSUPPORTED: ClassVar = {"context_compression": ("auto", "disabled")}


class ResponseBody(Chat, Input):
    ID_PREFIX = "resp_"
    UNSUPPORTED: ClassVar = Chat.UNSUPPORTED | {"context_management": ([],)}

    store: bool | None = None
    instructions: str | None = None
    max_output_tokens: int | None = Field(None, ge=1)
    tools: list[OfferedTool] | None = None
    tool_choice: Any = None
    parallel_tool_calls: bool | None = None
    text: TextOptions | None = None
    include: list[str] | None = None
    metadata: dict[str, str] | None = None
    prompt_cache_options: CacheOptions | None = None
    image: ImageOptions | None = None
    _keeping: Keeping | None = None

    @classmethod
    def parse(cls, body: bytes, tenant: Tenant) -> Self:
        parsed = super().parse(body, tenant)
        if parsed.store is False and not parsed.refers_back:
            return parsed
        items = parsed.whole_conversation(body, tenant.responses)
        if parsed.refers_back:
            whole = b'{"input": [%b]}' % b",".join(items)
            check_body(whole)
            parsed.input = Input.from_json(whole).input
        if parsed.store is not False:
            parsed._keeping = Keeping(tenant.responses, items)
        return parsed

    @model_validator(mode="after")
    def _one_limit(self) -> Self:
        self.max_tokens = self.max_output_tokens or self.max_tokens
        return self

    def field_name(self, name: str) -> str:
        names = {"max_tokens": "max_output_tokens", "response_format": "text.format"}
        return "input" if name in ("prompt", "messages") else names.get(name, name)

    @cached_property
    def toolbox(self) -> Toolbox:
        """Items add tools too. Of two with the same name, the later replaces the earlier."""
        tools = list(self.tools or ())
        places = {tool.name or tool.type: place for place, tool in enumerate(tools)}
        members = {place: {inner.name: inner for inner in tool.tools or ()} for place, tool in enumerate(tools)}
        for tool in (tool for item in self.input for tool in item.tools or ()):
            place = places.setdefault(tool.name or tool.type, len(tools))
            tools[place : place + 1] = [tool]
            # A namespace may come a part at a time.
            members.setdefault(place, {}).update((inner.name, inner) for inner in tool.tools or ())
        for place, tool in enumerate(tools):
            if tool.tools:
                tools[place] = tool.model_copy(update={"tools": list(members[place].values())})
        return Toolbox(tools)

    def conversation(self) -> Conversation:
        if "message.output_text.logprobs" in (self.include or ()):
            raise RequestError("include", "logprobs are not supported on this route; use /v1/chat/completions")
        if not self.input:
            raise RequestError("input", "is empty; send a string, or a list of items")
        text = self.text or TextOptions()
        return Conversation(
            messages=instructions(self.instructions, text.verbosity) + as_messages(self.input, self.toolbox),
            **self.toolbox.choice(self.tool_choice, self.parallel_tool_calls),
            answer_form=self.answer_form(text.format),
        )

    def prepare(self, model: str, template: Template, defaults: SamplingParams, limits: RequestLimits) -> Run:
        try:
            return super().prepare(model, template, defaults, limits)
        except RequestError as error:
            if self.stream and error.code == _OVERFLOW:
                raise self._overflow(model, error) from None
            raise

    def _overflow(self, model: str, error: RequestError) -> StreamedRefusal:
        """Codex shortens its conversation only after a failed response with this code, and never after a 400."""
        field = self.field_name(error.field)
        refusal = StreamedRefusal(400, f"{field}: {error.message}", field, _OVERFLOW)
        begun = _head(new_id(self.ID_PREFIX), model) | self._echoed()
        failed = begun | {"status": "failed", "error": {"code": _OVERFLOW, "message": refusal.message}}
        refusal.events = named_event({"type": "response.created", "sequence_number": 0, "response": begun})
        refusal.events += named_event({"type": "response.failed", "sequence_number": 1, "response": failed})
        return refusal

    def _echoed(self) -> Json:
        return {
            "instructions": self.instructions,
            "previous_response_id": self.previous_response_id,
            "store": self.store is not False,
            "max_output_tokens": self.max_tokens,
            "metadata": self.metadata or {},
            "tools": [tool.model_dump(exclude_unset=True) for tool in self.tools or ()],
            "tool_choice": self.tool_choice or "auto",
            "parallel_tool_calls": self.parallel_tool_calls is not False,
        }

    def reply(self, run: Run) -> Reply:
        return ResponseReply(run, self._echoed(), self.toolbox, self._keeping)
