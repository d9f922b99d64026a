"""A model's chat template: what it can do, and the prompt, grammar and parser that it gives a conversation."""

from bisect import bisect_left
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from coppice import RequestError
from coppice.grammar.constraint import CallMarks
from coppice.text.calls.form import Form
from coppice.text.calls.grammars import Grammar
from coppice.text.calls.parser import Parser, Start
from coppice.text.chat import begun_reasoning
from coppice.text.controls import THINK, THINK_END
from coppice.text.messages import Message, Tool
from coppice.text.results import in_order_of_calls
from coppice.text.tokenizer import Tokenizer
from coppice.vision.places import Image

from .conversation import Conversation, new_question
from .effort import EffortWords
from .images import ChatImages, position_among

EFFORT_BUDGETS = {"minimal": 256, "low": 2048}  # for templates that do not read `reasoning_effort` themselves
_QUESTION = {"role": "user", "content": "Hello"}
_ALL_TEXT = partial(Parser, "answer")


@dataclass(frozen=True)
class Prompt:
    """What the engine is asked for one prompt, and how its output is read."""

    token_ids: list[int]
    stable_tokens: int | None = None  # how many come before the answer's header, which the next turn may rewrite
    turn_start: int = 0  # within a tool loop, how many come before the first answer to the user's last message
    grammar: str | None = None
    grammar_field: str = "response_format"  # the request's field to name if the grammar fails
    reasoning_end: str | None = None
    thinking_budget: int | None = None
    call_marks: CallMarks | None = None
    banned: int | None = None  # a token that the output may not hold
    parser: Callable[..., Parser] = _ALL_TEXT  # it still takes `before_stop`
    tags: tuple[str, ...] = ()  # the markup that the parser reads
    mend: Callable[[str], str] | None = None  # see `AnswerForm`; the text is then held until it is whole
    hides_reasoning: bool = False  # from the reply
    images: tuple[Image, ...] = ()
    scored: bool = False  # its own tokens get log-probabilities
    answered: bool = True  # false if scores are all that is wanted


def _refuse_a_new_image(messages: list[Message]) -> None:
    """Someone who has just asked about an image is told. Any other gets a placeholder, so that the chat goes on."""
    question = new_question(messages)
    if question and isinstance(question["content"], list):
        reason = "the last message holds an image, and this model cannot see; send only text"
        raise RequestError("messages", reason, "unsupported_parameter")


class Template:
    def __init__(
        self,
        tokenizer: Tokenizer,
        default_variables: Mapping[str, Any] | None = None,
        media_domains: Collection[str] = (),
    ) -> None:
        self.tokenizer = tokenizer
        self.images = ChatImages(tokenizer, media_domains)
        self._effort_words = EffortWords(tokenizer.chat, dict(default_variables or {}))
        self._source = tokenizer.chat.source

    def _callable(self, chat: Conversation, form: type[Form] | None) -> list[Tool]:
        """The tools that the answer may call."""
        if chat.tool_choice == "none":
            return []
        if chat.tools and not form:
            raise RequestError(
                "tools",
                "this model's chat template teaches no known form of call; leave them out, or set chat_template",
                "unsupported_parameter",
            )
        if len({tool.name for tool in chat.tools}) < len(chat.tools):
            raise RequestError("tools", "two have the same name; give each its own")
        if lacking := sorted((chat.allowed_tools or set()) - {tool.name for tool in chat.tools}):
            raise RequestError("tool_choice", f"names {lacking[0]:.256}; add that tool to tools")
        tools = [tool for tool in chat.tools if chat.allowed_tools is None or tool.name in chat.allowed_tools]
        if chat.tool_choice == "required" and not tools:
            raise RequestError("tool_choice", "asks for a call; add a tool to tools")
        return tools

    def _render(self, chat: Conversation) -> str:
        return self.tokenizer.chat.render(chat.messages, chat.tools, chat.variables, chat.ending)

    def _history_and_header(self, chat: Conversation) -> tuple[str, str]:
        """The prompt's text, split where the header of the new answer begins."""
        text = self._render(chat)
        if chat.ending != "header":
            return text, ""
        # Nearly every template has one header for all conversations, which spares a second render of a long one.
        with suppress(RequestError):
            short = replace(chat, messages=[_QUESTION], tools=[])
            header = self._header(short, self._render(short))
            if header and text.endswith(header):
                return text.removesuffix(header), header
        header = self._header(chat, text)
        return text.removesuffix(header), header

    def _header(self, chat: Conversation, text: str) -> str:
        bare = self._render(replace(chat, ending="bare"))
        # A binary search for the first character at which the two differ.
        return text[bisect_left(range(len(bare)), True, key=lambda last: not text.startswith(bare[: last + 1])) :]

    def _since_user_spoke(self, chat: Conversation, text: str) -> str | None:
        """Within a tool loop, the text after the user's last message. Their next one strips the reasoning from it."""
        messages = self.tokenizer.chat.arranged(chat.messages)
        roles = [message["role"] for message in messages]
        in_tool_loop = roles[-1] == "tool" and "user" in roles
        if not in_tool_loop or THINK_END not in self._source:
            return None
        last_user = max(index for index, role in enumerate(roles) if role == "user")
        asked = replace(chat, messages=messages[: last_user + 1], ending="header")
        history, _ = self._history_and_header(asked)
        return text.removeprefix(history)

    def _start(self, chat: Conversation, header: str) -> Start:
        """Whether the output begins inside a reasoning block, after one, or may open one itself."""
        if chat.ending == "continue":
            begun = begun_reasoning(chat.messages[-1])
            if begun is None or THINK_END in begun:
                return "answer"
            return "mid-reasoning" if begun.removeprefix(THINK).strip() else "reasoning"
        if header.rfind(THINK) > header.rfind(THINK_END):
            return "reasoning"
        reasoning_is_over = THINK_END in header
        model_reasons = THINK_END in self._source
        return "either" if model_reasons and not reasoning_is_over else "answer"

    def _alternatives(
        self, grammar: Grammar, chat: Conversation, form: type[Form] | None, tools: list[Tool]
    ) -> list[str]:
        """The forms that the answer may take, as expressions of `grammar`; none, if it is free."""
        alternatives = []
        if chat.answer_form and chat.tool_choice != "required":
            alternatives.append(grammar.rule(chat.answer_form.rule))
        may_write_text = chat.tool_choice == "auto" and not alternatives
        calls_are_free = may_write_text and len(tools) == len(chat.tools) and not any(tool.strict for tool in tools)
        if form and tools and not calls_are_free:
            calls = form.after_text if may_write_text else form.calls
            alternatives.append(calls(grammar, tools, chat.parallel_calls))
        return alternatives

    def _thinking_budget(self, chat: Conversation) -> int | None:
        template_reads_effort = "reasoning_effort" in self._source
        if chat.thinking_budget is not None or template_reads_effort:
            return chat.thinking_budget
        return EFFORT_BUDGETS.get(chat.effort or "")

    def _tokens_before(self, tail: str, token_ids: list[int], owner: str) -> int:
        return max(len(token_ids) - len(self.tokenizer.encode_rendered(tail, owner)), 0)

    def prompt(self, chat: Conversation) -> Prompt:
        messages, images = self.images.open(in_order_of_calls(chat.messages), chat.tenant)  # images move with results
        prompt = self._prompt(replace(chat, messages=messages))
        if not images:
            return prompt
        token_ids, placed = self.images.place(prompt.token_ids, images)
        return replace(
            prompt,
            token_ids=token_ids,
            images=placed,
            stable_tokens=position_among(placed, prompt.stable_tokens or 0),
            turn_start=position_among(placed, prompt.turn_start),
        )

    def _prompt(self, chat: Conversation) -> Prompt:
        """With one token for each image that is shown."""
        _refuse_a_new_image(chat.messages)
        variables = self._effort_words.variables(chat.thinking, chat.effort, chat.variables)
        form = self.tokenizer.chat.calling(variables).form if chat.tools else None
        tools = self._callable(chat, form)
        chat = replace(chat, variables=variables, tools=chat.tools if form else [])
        history, header = self._history_and_header(chat)
        grammar = Grammar(self.tokenizer.added_id)
        alternatives = self._alternatives(grammar, chat, form, tools)
        start = self._start(chat, header)
        if alternatives and chat.ending == "continue" and start == "answer":
            raise RequestError("messages", "an answer with a required form cannot be continued; end on a user's turn")

        budget = self._thinking_budget(chat)
        # For a grammar or a budget the engine must know that reasoning comes first, so the block is opened here.
        is_constrained = bool(alternatives) or budget is not None
        if start == "either" and is_constrained and self._effort_words.switch:
            start = "reasoning"
            header += THINK  # with no line break: by what it writes next, a model chooses whether and how to reason
        elif (
            header
            and start == "reasoning"
            and variables.get("enable_thinking") is False
            and not self._effort_words.switch
        ):
            start = "answer"  # the template always opens the block
            header += f"\n{THINK_END}\n\n"
        thinks = start in ("reasoning", "mid-reasoning")

        text = history + header
        token_ids = self.tokenizer.encode_rendered(text, chat.owner)
        turn = self._since_user_spoke(chat, text)
        is_all_text = not tools and start == "answer"
        return Prompt(
            token_ids,
            stable_tokens=self._tokens_before(header, token_ids, chat.owner),
            turn_start=0 if turn is None else self._tokens_before(turn, token_ids, chat.owner),
            grammar=grammar.text(alternatives, thinks) if alternatives else None,
            grammar_field=chat.answer_form.field if chat.answer_form and chat.tool_choice != "required" else "tools",
            reasoning_end=THINK_END if thinks else None,
            thinking_budget=budget if thinks else None,
            banned=self.tokenizer.added_id(form.OPENING) if form and not tools else None,
            call_marks=form.marks() if form and thinks and tools else None,
            parser=partial(Parser, start, form or Form, tools, not chat.parallel_calls),
            mend=chat.answer_form.mend if chat.answer_form else None,
            tags=() if is_all_text else (THINK, THINK_END, *(form.TAGS if form else ())),
        )
