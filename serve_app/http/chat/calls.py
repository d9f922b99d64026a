"""Reading one tool call into a name and the JSON of its arguments: what the two forms share."""

import json
import re
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from coppice.text.chat import Tool

from .conversation import CALL, CALL_END
from .reader import Reader, Reading
from .values import Options, Values

FUNCTION = "<function="
FUNCTION_END = "</function>"
PARAMETER = "<parameter="
PARAMETER_END = "</parameter>"
# Models damage the end of a closing tag, as in `</parameter/>`, `</parameter1>` and `</parameter`. So a closing tag is
# known by its stem, and may have any such tail.
CALL_STEM = CALL_END.removesuffix(">")
FUNCTION_STEM = FUNCTION_END.removesuffix(">")
PARAMETER_STEM = "</param"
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


class Calls:
    OPENERS: tuple[str, ...] = (CALL,)  # the marks at which `read` takes over
    HEAD: str  # what comes after the opening tag in a real call, as against a mention of the tag
    LEFTOVERS: tuple[str, ...] = (CALL_STEM, as_spelt(CALL_STEM), FUNCTION_STEM, PARAMETER_STEM)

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
        while (yield from self._reader.take(CALL)):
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

    def _tail(self) -> Reading[str]:
        """The rest of a closing tag, after its stem."""
        tail = yield from self._reader.span(_TAIL)
        tail += yield from self._reader.span(_BLANKS)
        return tail + ((yield from self._reader.take(">", "/>")) or "")

    def _close(self) -> Reading[None]:
        self.unfinished = False
        yield from self._reader.span()
        if (yield from self._reader.take(CALL_STEM)):
            yield from self._tail()

    def skip_leftovers(self) -> Reading[str]:
        """Drops markup that closes a call once too often, and returns the blank space after it."""
        gap = yield from self._reader.span()
        while mark := (yield from self._reader.take(*self.LEFTOVERS)):
            if unspelt(mark).startswith("<"):
                yield from self._tail()
            gap = yield from self._reader.span()
        return gap
