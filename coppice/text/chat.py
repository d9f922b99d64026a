"""A conversation as the text of a prompt. The server, prompt files and training all render it here."""

import json
import re
import secrets
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import lru_cache
from inspect import signature
from itertools import takewhile
from pathlib import Path
from typing import Any, Literal, NamedTuple

import jinja2

from ..errors import ConfigError, RequestError
from .calls.form import Form
from .calls.forms import FORMS, form_shown_in
from .controls import MARK, THINK, THINK_END, markers
from .messages import Message, Tool
from .results import in_order_of_calls

# How the text ends: with the header of a new answer, inside the last message, or just after the last message.
Ending = Literal["header", "continue", "bare"]

_MOST_REMEMBERED_CHARACTERS = 4096
_REFUSALS = (jinja2.TemplateError, TypeError, ValueError, LookupError, AttributeError, ArithmeticError)
_TAG_ENDS = ("%}", "}}", "#}")
_GO_TAG = re.compile(r"\{\{-?\s*((if|range|with)\s+)?[.$]\w")  # as in {{ .System }} and {{- range $i, $m := ...
_QUESTION = {"role": "user", "content": "Is this question kept?"}
_ANSWER = {"role": "assistant", "content": "This is its answer."}
_SAMPLE_TOOL = Tool("look", "Looks a word up.", {"type": "object", "properties": {"word": {"type": "string"}}})
_SAMPLE_WORD = "coppice"
_SAMPLE_CALL = {
    "id": "call00001",
    "type": "function",
    "function": {"name": "look", "arguments": {"word": _SAMPLE_WORD}},
}
_SAMPLE_LOOP: list[Message] = [
    _QUESTION,
    {"role": "assistant", "content": "", "tool_calls": [_SAMPLE_CALL]},
    {"role": "tool", "tool_call_id": "call00001", "content": "A small wood."},
]
_LAST_BLOCK = re.compile(rf"{THINK}(?P<gap>\s*+)({THINK_END}\s*+)?\Z")  # open, or closed and empty
_REMINDER_TAGS = ("<system-reminder>", "</system-reminder>")  # round what an agent adds in its user's name
_ATTACHMENTS = re.compile(r"Attached \S+ from tool result:")  # how OpenCode sends a tool's images, in that name too
# Claude Code starts its system prompt with this line. It changes with each request, so would defeat the cache.
_BILLING_LINE = re.compile(r"\s*x-anthropic-billing-header:[^\n]*(\n(\r?\n)*|$)", re.IGNORECASE)
UNSEEN_IMAGE = "[An image was left out here: this model cannot see images.]"
# In a message's text, this stands for an image that the template is to write. It is random so that no text holds it.
SHOWN_IMAGE = secrets.token_hex(16)


@dataclass(frozen=True)
class Image:
    url: str | None  # a `data:` URL or an address, neither yet opened; None for a file that another server holds


Content = str | list[str | Image]  # a list only if it holds an image


def joined(parts: list[str | Image]) -> Content:
    texts = [part for part in parts if isinstance(part, str)]
    return "\n".join(texts) if len(texts) == len(parts) else parts


def without_images(content: Content) -> str:
    if isinstance(content, str):
        return content
    return "\n".join(part if isinstance(part, str) else UNSEEN_IMAGE for part in content)


def without_billing_line(system_text: str) -> str:
    line = _BILLING_LINE.match(system_text)
    return system_text[line.end() :] if line else system_text


def _arguments_as_object(arguments: Any) -> dict[str, Any]:
    """Templates need an object. Broken arguments are kept whole in one, as refusing them would end the session."""
    parsed = arguments or {}
    if isinstance(arguments, str):
        try:
            parsed = json.loads(arguments.strip() or "{}")
        except (ValueError, RecursionError):
            parsed = None
    return parsed if isinstance(parsed, dict) else {"arguments": arguments}


def _call_for_template(call: dict[str, Any]) -> dict[str, Any]:
    function = call["function"]
    opened = {"name": function["name"], "arguments": _arguments_as_object(function.get("arguments"))}
    return {"id": call.get("id"), "type": "function", "function": opened}


def _message_for_template(message: Message) -> Message:
    """Clients have several ways to say one thing, and templates read only one of them."""
    result = {name: value for name, value in message.items() if value is not None}
    result["content"] = without_images(result.get("content", ""))
    if result["role"] == "developer":
        result["role"] = "system"
    reasoning = result.pop("reasoning", None)
    if reasoning := result.pop("reasoning_content", None) or reasoning:
        result["reasoning_content"] = reasoning
    if calls := result.pop("tool_calls", None):
        result["tool_calls"] = [_call_for_template(call) for call in calls]
    return result


def _messages_for_template(messages: Sequence[Message]) -> Iterator[Message]:
    for message in map(_message_for_template, in_order_of_calls(messages)):
        if message["role"] != "system" or not message["content"]:
            yield message
        elif text := without_billing_line(message["content"]):
            yield message | {"content": text}


def _inline_reasoning_length(answer: Message) -> int:
    """Some clients keep an answer's reasoning at the start of its content. Any other `</think>` there is quoted."""
    before, end, after = answer["content"].partition(THINK_END)
    stands_alone = end and before[-1:] in ("", "\n") and after[:1] in ("", "\n")
    is_markup = "reasoning_content" not in answer and (before.lstrip().startswith(THINK) or stands_alone)
    return len(before + end) if is_markup else 0


def begun_reasoning(message: Message) -> str | None:
    """For a last message that is to be continued: its text from `<think>` on, if it starts so or is only reasoning."""
    message = _message_for_template(message)
    if message["role"] != "assistant" or "tool_calls" in message:
        return None
    if "reasoning_content" in message:
        return None if message["content"] else THINK + message["reasoning_content"]
    return message["content"].lstrip() if message["content"].lstrip().startswith(THINK) else None


def _is_agents_own(text: str) -> bool:
    """Whether a user's message was written by the agent program, and by no person."""
    if _ATTACHMENTS.match(text):
        return True
    opening, closing = _REMINDER_TAGS
    *reminders, after = text.split(closing)
    return bool(reminders) and not after.strip() and all(part.lstrip().startswith(opening) for part in reminders)


def _with_image_parts(message: Message) -> Message:
    if SHOWN_IMAGE not in message["content"]:
        return message
    pieces = filter(None, re.split(f"({SHOWN_IMAGE})", message["content"]))
    parts = [{"type": "image"} if piece == SHOWN_IMAGE else {"type": "text", "text": piece} for piece in pieces]
    return message | {"content": parts}


def _with_calls_as_text(message: Message, form: type[Form]) -> Message:
    functions = [call["function"] for call in message.get("tool_calls", ())]
    texts = [message["content"], *(form.written(each["name"], each["arguments"]) for each in functions)]
    return message | {"content": "\n".join(filter(None, texts))} if functions else message


def _is_inline(setting: str) -> bool:
    return "{{" in setting or "{%" in setting


def _read_template(path: str) -> str:
    try:
        return Path(path).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise ConfigError(
            f"chat_template is {path!r}, which is neither a Jinja template nor a readable file: {error}"
        ) from None


def _without_blank_tail(source: str) -> str:
    """Editors leave blank space after the last tag. After literal text it is meant, as in a header's line break."""
    stripped = source.rstrip()
    return stripped if stripped.endswith(_TAG_ENDS) else source


class Calling(NamedTuple):
    """What a template does about tool calls."""

    form: type[Form] | None  # the one that it teaches, if the parser reads it
    writes_past_calls: bool = True


class ChatRenderer:
    """A chat template, which is checked as it is loaded. `tokenizer` is one of transformers'."""

    def __init__(self, tokenizer: Any, chat_template: str | None = None, allow_control_tokens: bool = False) -> None:
        """`chat_template` is the setting: a template or the path of one, to use in place of the model's own."""
        self._tokenizer = tokenizer
        self.date: datetime | None = None  # what templates are told in place of today's
        self._reserved_names = {"messages", "conversations", *signature(tokenizer.apply_chat_template).parameters}
        guarded = () if allow_control_tokens else tokenizer.added_tokens_decoder.values()
        self._as_text, self._as_answered = markers(guarded, [tag for form in FORMS.values() for tag in form.TAGS])
        if chat_template is None:
            templates = tokenizer.chat_template
            subject = "the model's own chat template"
            fix = "fetch the model's files again, or set chat_template"
        else:
            inline = _is_inline(chat_template)
            templates = chat_template if inline else _read_template(chat_template)
            subject = "chat_template" if inline else f"chat_template {chat_template}"
            fix = "give a whole Jinja template, or leave chat_template out to use the model's own"

        if isinstance(templates, dict):  # a model may have several, such as one more for tools
            tokenizer.chat_template = {name: _without_blank_tail(source) for name, source in templates.items()}
            self.source = "\n".join(tokenizer.chat_template.values())
        else:
            self.source = _without_blank_tail(templates or "")  # empty for a model that has no template
            tokenizer.chat_template = self.source
        if templates is not None and (fault := self._fault()):
            raise ConfigError(f"{subject} {fault}; {fix}")
        self._takes_late_system = self._keeps_a_late_system_message()
        self._usual_calling = lru_cache(maxsize=64)(self._find_calling)

    def _probe(self, *messages: Message, header: bool = False) -> str | None:
        """The text of a made-up conversation, or None if the template refuses it. A syntax error is let through."""
        try:
            return self._tokenizer.apply_chat_template(list(messages), tokenize=False, add_generation_prompt=header)
        except jinja2.TemplateSyntaxError:
            raise
        except _REFUSALS:
            return None

    def _fault(self) -> str | None:
        """What is wrong with the template, as the rest of a sentence."""
        if not self.source.strip():
            return "is empty"
        try:
            prompt = self._probe(_QUESTION, header=True)
        except jinja2.TemplateSyntaxError as error:
            if _GO_TAG.search(self.source):
                return "is in Ollama's (Go) syntax, and not Jinja"
            return f"is cut off or is not Jinja (line {error.lineno}: {error.message})"
        if prompt is None:  # it may need a system message, tools or a variable
            return None
        if _QUESTION["content"] not in prompt:
            return "leaves out the user's message, so it is cut off or is no chat template"
        if self.source.endswith("{") or self._lacks_answer_header(prompt):
            return "never opens the assistant's turn (add_generation_prompt), so it seems to be cut off"
        return None

    def _lacks_answer_header(self, prompt: str) -> bool:
        """Whether past answers open with a special token, such as <|im_start|>, that the prompt stops short of."""
        answered = self._probe(_QUESTION, _ANSWER) or ""
        if "add_generation_prompt" in self.source or not answered.startswith(prompt):
            return False
        header, found, _ = answered.removeprefix(prompt).partition(_ANSWER["content"])
        added_tokens = self._tokenizer.added_tokens_decoder.values()
        return bool(found) and any(token.special and token.content in header for token in added_tokens)

    def _keeps_a_late_system_message(self) -> bool:
        first = {"role": "system", "content": "The first instruction."}
        late = {"role": "system", "content": "A later instruction."}
        return late["content"] in (self._probe(first, _QUESTION, late, _QUESTION) or "")

    def accepts(self, variables: dict[str, Any]) -> bool:
        try:
            self.render([_QUESTION], variables=variables)
        except RequestError:
            return False
        return True

    def _find_calling(self, variables: str) -> Calling:
        try:
            text = self._apply(_SAMPLE_LOOP, [_SAMPLE_TOOL], json.loads(variables), "header")
        except RequestError:  # the template needs more, such as a system message
            return Calling(form_shown_in(self.source))
        return Calling(form_shown_in(text), _SAMPLE_WORD in text)

    def calling(self, variables: dict[str, Any]) -> Calling:
        """A variable may choose the form. A made-up conversation shows which, so that no one's text has a say."""
        text = json.dumps(variables, default=str)
        return self._usual_calling(text) if len(text) < _MOST_REMEMBERED_CHARACTERS else self._find_calling(text)

    def arranged(self, messages: Sequence[Message]) -> list[Message]:
        """The messages as the template gets them, such that a longer conversation keeps a shorter one's tokens.

        The leading system messages are joined, and later ones stay in place. An aside after a tool's result joins that
        result: as a user's message it would end the turn, and templates drop the reasoning of turns that have ended.
        """
        messages = list(_messages_for_template(messages))
        leading = list(takewhile(lambda message: message["role"] == "system", messages))
        arranged = []
        asides: dict[int, list[str]] = {}  # by the place of the result that they join
        if leading:
            arranged.append(leading[0] | {"content": "\n\n".join(message["content"] for message in leading)})
        for message in messages[len(leading) :]:
            becomes_users = message["role"] == "system" and not self._takes_late_system
            is_aside = becomes_users or (message["role"] == "user" and _is_agents_own(message["content"]))
            if is_aside and arranged and arranged[-1]["role"] == "tool":
                asides.setdefault(len(arranged) - 1, []).append(message["content"])
            else:
                arranged.append(message | {"role": "user"} if becomes_users else message)
        for at, texts in asides.items():
            arranged[at]["content"] = "\n\n".join([arranged[at]["content"], *texts])
        return arranged

    def _marked(self, message: Message) -> Message:
        if message["role"] != "assistant":
            return self._as_text(_with_image_parts(message))
        inline = message["content"][: _inline_reasoning_length(message)]
        marked = self._as_answered(message | {"content": message["content"].removeprefix(inline)})
        # The block's own two tags stay markup.
        block = re.fullmatch(rf"(\s*{THINK}|)(.*?)({THINK_END}|)", inline, re.DOTALL)
        assert block
        if "tool_calls" in message:  # what an argument holds is never markup
            marked["tool_calls"] = self._as_text(message["tool_calls"])
        return marked | {"content": block[1] + self._as_answered(block[2]) + block[3] + marked["content"]}

    def _with_begun_reasoning(self, prompt: str, message: Message, begun: str) -> str:
        """Templates close the block of every message, or open one of their own, so it is written here."""
        block = _LAST_BLOCK.search(prompt)
        start = prompt[: block.start()] if block else prompt
        if not message.get("content"):
            gap = block["gap"][:1] if block else "\n"
            return start + THINK + gap + self._as_answered(begun.removeprefix(THINK))
        return start + self._marked({"role": "assistant", "content": begun})["content"]

    def render(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool] = (),
        variables: dict[str, Any] | None = None,
        ending: Ending = "header",
    ) -> str:
        """Text for `Tokenizer.encode_rendered`. `variables` are the template's own, such as `enable_thinking`."""
        if not self.source:
            raise RequestError("messages", "this model has no chat template; send a plain prompt, or set chat_template")
        variables = variables or {}
        if ending == "continue" and (begun := begun_reasoning(messages[-1])):
            return self._with_begun_reasoning(self.render(messages[:-1], tools, variables), messages[-1], begun)
        tools = [tool for tool in tools if not tool.deferred] or tools  # with none, a template teaches no calls
        shown = list(map(self._marked, self.arranged(messages)))
        has_calls = tools or any("tool_calls" in message for message in shown)
        form, writes_past_calls = self.calling(variables) if has_calls else Calling(None)
        if form:
            variables = variables | (form.variables(tools) if tools else {})
            shown = form.history(shown)
        if form and not writes_past_calls:
            shown = [_with_calls_as_text(message, form) for message in shown]
        return self._apply(shown, tools, variables, ending)

    def _apply(self, marked: list[Message], tools: Sequence[Tool], variables: dict[str, Any], ending: Ending) -> str:
        if reserved := sorted(self._reserved_names.intersection(variables)):
            raise RequestError("chat_template_kwargs", f"{reserved[0]} is not a template variable; leave it out")
        try:
            return self._tokenizer.apply_chat_template(
                marked,
                tools=[self._as_text(tool.for_template()) for tool in tools] or None,
                add_generation_prompt=ending == "header",
                continue_final_message=ending == "continue",
                tokenize=False,
                **self._as_text(variables) | ({"strftime_now": self.date.strftime} if self.date else {}),
            )
        except _REFUSALS as error:
            reason = str(error).replace(MARK, "")
            raise RequestError("messages", f"the chat template refused them: {reason}") from None
