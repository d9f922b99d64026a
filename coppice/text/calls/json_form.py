"""Reading a call whose arguments are a JSON object, or nearly one."""

import re
from typing import ClassVar

from .form import Form
from .literals import read_literal, string_body
from .parameters import types
from .reader import Reading, Sink

_QUOTES = ('"', "'")
_OPENING = ("{", "[", "(")
_CLOSING = ("}", "]", ")")
_SCALAR = re.compile(r"[\w.+-]*")
_HEX_DIGITS = re.compile(r"[0-9a-fA-F]*")


def _or_empty(arguments: str) -> str:
    return "{}" if arguments in ("", "null", "None") else arguments


class JsonForm(Form):
    LEFTOVERS: ClassVar[tuple[str, ...]] = (*Form.LEFTOVERS, "}")

    @property
    def _whole_ends(self) -> tuple[str, ...]:
        """The tags at which even broken JSON ends."""
        return tuple(end if end.endswith(">") else f"{end}>" for end in self.CALL_ENDS)

    def _string(self, quote: str, sink: Sink) -> Reading[bool]:
        """After its opening quote. It reaches `sink` as JSON, whatever quotes, escapes and line breaks it had."""
        reader = self._reader
        sink('"')
        while (mark := (yield from reader.until(lambda text: sink(string_body(text)), quote, "\\"))) == "\\":
            escaped = yield from reader.character()
            if escaped in ("u", "x"):
                escaped += yield from reader.span(_HEX_DIGITS)
            if (yield from reader.peek()):
                sink(string_body(mark + escaped))
        sink('"' if mark else "")
        return bool(mark)

    def _value(self, sink: Sink) -> Reading[bool]:
        """Whether there was a value, and it ended."""
        reader = self._reader
        depth = 0
        mark = yield from reader.take(*_OPENING, *_QUOTES)
        if not mark:
            scalar = yield from reader.span(_SCALAR)
            sink(scalar)
            return bool(scalar and (yield from reader.peek()))
        while mark and mark not in self._whole_ends:
            if mark not in _QUOTES:
                sink(mark)
                depth += 1 if mark in _OPENING else -1
            elif not (yield from self._string(mark, sink)):
                return False
            if depth == 0:
                return True
            mark = yield from reader.until(sink, *_OPENING, *_CLOSING, *_QUOTES, *self._whole_ends)
        return False

    def _whole(self) -> Reading[str | None]:
        """A value's text, or the text that it holds if it is a string."""
        pieces: list[str] = []
        if not (yield from self._value(pieces.append)):
            return None
        return read_literal("".join(pieces)) if pieces[0] == '"' else "".join(pieces)

    def _after(self, *marks: str) -> Reading[str | None]:
        yield from self._reader.span()
        if mark := (yield from self._reader.take(*marks)):
            yield from self._reader.span()
        return mark

    def _argument(self, key: str) -> Reading[bool]:
        """A string is passed on as it arrives. Any other value is held, since its type depends on all of it."""
        options = self._values.member(self._values.shapes, key)
        if types(options) & {"string", "any"} and (yield from self._reader.peek()) in _QUOTES:
            self._write_key(key)
            return (yield from self._value(self._write))
        pieces: list[str] = []
        has_ended = yield from self._value(pieces.append)
        text = "".join(pieces)
        if has_ended and text.startswith('"') and not text[1:-1].strip():
            self._write_blank(key, options)
        else:
            self._write_key(key)
            self._write(self._values.from_literal(text, options) if has_ended else text)
        return has_ended

    def _arguments(self) -> Reading[bool]:
        """After the opening brace. Returns whether the call's own object is still open."""
        reader = self._reader
        self._write("{")
        while not (mark := (yield from self._after("}", *self.CALL_ENDS))):
            read: list[str] = []
            is_key = yield from self._value(read.append)
            if not (is_key and (yield from self._after(":"))):
                yield from self._pass_on_the_rest("".join(read))
                return False
            key = read_literal("".join(read)) if read[0] == '"' else "".join(read)
            if not (yield from self._argument(key)):
                return False
            yield from reader.span()
            yield from reader.take(",")
        self._write("}")
        self.unfinished = False
        yield from self._tail(mark)  # of a tag, if the model forgot the closing braces
        return mark == "}"

    def _pass_on_the_rest(self, start: str) -> Reading[None]:
        """Arguments that make no sense go to the client as they are, so that it can tell the model."""
        rest = [start]
        if (yield from self._reader.until(rest.append, *self._whole_ends)):
            self._write("".join(rest).rstrip().removesuffix("}"))
            self.unfinished = False

    def _write_whole(self, arguments: str) -> None:
        typed = self._values.from_literal(arguments, self._values.shapes)
        self._write(typed if typed.startswith("{") else arguments)

    def _key(self) -> Reading[str | None]:
        key = yield from self._whole()
        return key if key is not None and (yield from self._after(":")) else None

    def _all_arguments(self) -> Reading[bool]:
        """Those of a call that has begun. Returns whether any object round them is still open."""
        if (yield from self._reader.take("{")):
            return (yield from self._arguments())
        if (text := (yield from self._whole())) is None:
            return False
        self._write_whole(_or_empty(text))
        self.unfinished = False
        return True

    def _named_object(self) -> Reading[None]:
        """`"name": NAME, "arguments": {...}}` after its opening brace, with the keys in either order."""
        named = False
        # None until they are read. Arguments that come before the name wait here; streamed ones leave it empty.
        arguments: str | None = None
        mark: str | None = "{"
        while mark in ("{", ","):
            mark = None
            if (key := (yield from self._key())) is None:
                break
            is_arguments = key in ("arguments", "parameters") and arguments is None
            if is_arguments and named and (yield from self._reader.take("{")):
                if not (yield from self._arguments()):
                    return
                arguments = ""
            elif (value := (yield from self._whole())) is None:
                break
            elif is_arguments:
                arguments = _or_empty(value)
                if named:
                    self._write_whole(arguments)
            elif key == "name" and value and not named:
                named = True
                self._begin(value)
                if arguments:
                    self._write_whole(arguments)
            mark = yield from self._after(",", "}")
        if named and (mark or arguments is not None):
            if not mark:  # there may have been a comma before the last brace
                yield from self._reader.take("}")
            self._write("{}" if arguments is None else "")
            yield from self._close()
