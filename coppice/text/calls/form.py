"""What a form of tool call must say of itself, and what reading a call into a name and JSON arguments always takes."""

import json
import re
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Literal, NamedTuple

from ...grammar.constraint import CallMarks
from ..messages import Message, Tool
from .grammars import Grammar
from .reader import Reader, Reading
from .values import Options, Values

CALL, CALL_END = "<tool_call>", "</tool_call>"  # several forms have these
# Models damage the end of a closing tag, as in `</parameter/>`, `</parameter1>` and `</parameter`. So a closing tag is
# known by its stem, and may have any such tail.
CALL_STEM = CALL_END.removesuffix(">")
_TAIL = re.compile(r"""[\w/="'-]*""")
_BLANKS = re.compile(r"[ \t]*")
_SPELT = "\udc3c"  # half of a surrogate pair, which no decoded text holds


def as_spelt(tag: str) -> str:
    """A tag that is only quoted, changed so that no parser takes it for markup. Its length stays the same."""
    return tag.replace("<", _SPELT, 1)


def unspelt(text: str) -> str:
    return text.replace(_SPELT, "<")


class Piece(NamedTuple):
    kind: Literal["reasoning", "text", "call", "arguments"]  # a call's text is its name, and its arguments come next
    text: str


class Form:
    """The class says how a model is shown calls and held to them. An instance reads those of one output."""

    OPENING: ClassVar[str]  # the mark with which the model begins to call
    HEAD: ClassVar[str] = ""  # what comes after it in a real call, as against a mention of the mark
    CLOSING: ClassVar[str] = ""  # the mark that ends what it began, if there is one
    TAGS: ClassVar[tuple[str, ...]] = ()  # the marks for which a model may have tokens
    OPENERS: ClassVar[tuple[str, ...]]  # the marks at which `read` takes over
    CALL_ENDS: ClassVar[tuple[str, ...]] = (CALL_STEM,)  # the marks, or their stems, that end one call
    LEFTOVERS: ClassVar[tuple[str, ...]] = (
        CALL_STEM,
        as_spelt(CALL_STEM),
        "</function",
        "</param",
    )  # see `skip_leftovers`
    NEXT_CALL: ClassVar[tuple[str, ...]] = ("<",)  # what may follow a call on its line, and be no word about it
    IS_EVER_QUOTED: ClassVar[bool] = True  # then a call in a code block or in mid-sentence is only text

    @classmethod
    def is_shown_in(cls, text: str) -> bool:
        """`text` is the prompt of a made-up tool loop, or the source of a template that refuses one."""
        raise NotImplementedError

    @classmethod
    def variables(cls, tools: Sequence[Tool]) -> dict[str, Any]:
        """Any that the template needs to declare the tools."""
        return {}

    @classmethod
    def history(cls, messages: list[Message]) -> list[Message]:
        """The messages as this form's templates need them. Results are in the order of their calls."""
        return messages

    @classmethod
    def written(cls, name: str, arguments: dict[str, Any]) -> str:
        """A past call, for a template that teaches this form and leaves past calls out."""
        raise NotImplementedError

    @classmethod
    def after_opening(cls, grammar: Grammar, tools: Sequence[Tool], several: bool) -> str:
        """An expression for all that follows the first `OPENING`, in one call or in `several`."""
        raise NotImplementedError

    @classmethod
    def calls(cls, grammar: Grammar, tools: Sequence[Tool], several: bool) -> str:
        return f"{grammar.tag(cls.OPENING)} {cls.after_opening(grammar, tools, several)}"

    @classmethod
    def after_text(cls, grammar: Grammar, tools: Sequence[Tool], several: bool) -> str:
        """Any text that `read` would take for no call, and then perhaps `calls`."""
        tags = (mark for mark in cls.OPENERS if mark.startswith("<") and mark != cls.OPENING)
        return grammar.after_text(cls.OPENING, cls.after_opening(grammar, tools, several), *tags)

    @classmethod
    def _each_in_its_tags(cls, grammar: Grammar, body: str, several: bool) -> str:
        rest = f"{grammar.rule(body)} {grammar.tag(cls.CLOSING)}"
        return f'{rest} ("\\n" {grammar.tag(cls.OPENING)} {rest})*' if several else rest

    @classmethod
    def marks(cls) -> CallMarks | None:
        """By which a call is known within reasoning. A form with no closing mark makes none there."""
        return CallMarks(cls.OPENING, cls.HEAD, cls.CLOSING) if cls.CLOSING else None

    def __init__(self, reader: Reader, tools: Sequence[Tool], emit: Callable[[Piece], None]) -> None:
        self._reader = reader
        self._emit = emit
        self._tools = {tool.name: tool for tool in tools}
        self._values_by_tool: dict[str, Values] = {}
        self._tool = Tool("", None, {})  # of the last call
        self._keys: set[str] = set()  # of the arguments that were written so far
        self.count = 0
        self.unfinished = False  # the last call's arguments have not ended

    def read(self, opener: str) -> Reading[None]:
        """If `count` does not go up, what was read was no call."""
        raise NotImplementedError

    def _skip_repeated_openers(self) -> Reading[None]:
        yield from self._reader.span()
        while (yield from self._reader.take(self.OPENING)):
            yield from self._reader.span()

    def _begin(self, name: str) -> None:
        self.count += 1
        self.unfinished = True
        self._tool = self._tools.get(name) or Tool(name, None, {})
        if name not in self._values_by_tool:
            self._values_by_tool[name] = Values(self._tool)
        self._keys = set()
        self._emit(Piece("call", name))

    @property
    def _values(self) -> Values:
        return self._values_by_tool[self._tool.name]

    def _write(self, text: str) -> None:
        self._emit(Piece("arguments", text))

    def _write_key(self, key: str) -> None:
        separator = ", " if self._keys else ""
        self._write(f"{separator}{json.dumps(key, ensure_ascii=False)}: ")
        self._keys.add(key)

    @property
    def _required(self) -> list[str]:
        required = self._tool.parameters.get("required")
        return list(map(str, required)) if isinstance(required, list) else []

    def _write_blank(self, key: str, options: Options) -> None:
        """An argument that was left empty, though its schema allows no empty string."""
        if text := self._values.from_blank(options, key in self._required):
            self._write_key(key)
            self._write(text)

    def _tail(self, stem: str) -> Reading[str]:
        """The rest of a closing tag. There is none after a whole tag, or after a mark that is no tag."""
        if stem.endswith(">") or "<" not in unspelt(stem):
            return ""
        tail = yield from self._reader.span(_TAIL)
        tail += yield from self._reader.span(_BLANKS)
        return tail + ((yield from self._reader.take(">", "/>")) or "")

    def _close(self) -> Reading[None]:
        self.unfinished = False
        yield from self._reader.span()
        if mark := (yield from self._reader.take(*self.CALL_ENDS)):
            yield from self._tail(mark)

    def skip_leftovers(self) -> Reading[str]:
        """Drops markup that closes a call once too often, and returns the blank space after it."""
        gap = yield from self._reader.span()
        while mark := (yield from self._reader.take(*self.LEFTOVERS)):
            yield from self._tail(mark)
            gap = yield from self._reader.span()
        return gap
