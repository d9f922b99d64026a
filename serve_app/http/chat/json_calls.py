"""The JSON form of a call: `{"name": NAME, "arguments": {...}}`, with the keys in either order."""

import re

from .calls import CALL_STEM, Calls
from .conversation import CALL_END
from .literals import read_literal, string_body
from .parameters import types
from .reader import Reading, Sink

_QUOTES = ('"', "'")
_OPENING = ("{", "[", "(")
_CLOSING = ("}", "]", ")")
_SCALAR = re.compile(r"[\w.+-]*")
_HEX_DIGITS = re.compile(r"[0-9a-fA-F]*")


class JsonCalls(Calls):
    HEAD = "{"
    LEFTOVERS = (*Calls.LEFTOVERS, "}")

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
        while mark and mark != CALL_END:
            if mark not in _QUOTES:
                sink(mark)
                depth += 1 if mark in _OPENING else -1
            elif not (yield from self._string(mark, sink)):
                return False
            if depth == 0:
                return True
            mark = yield from reader.until(sink, *_OPENING, *_CLOSING, *_QUOTES, CALL_END)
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
        while not (mark := (yield from self._after("}", CALL_STEM))):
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
        if mark == CALL_STEM:  # the model forgot the closing braces
            yield from self._tail()
        return mark == "}"

    def _pass_on_the_rest(self, start: str) -> Reading[None]:
        """Arguments that make no sense go to the client as they are, so that it can tell the model."""
        rest = [start]
        if (yield from self._reader.until(rest.append, CALL_END)):
            self._write("".join(rest).rstrip().removesuffix("}"))
            self.unfinished = False

    def _write_whole(self, arguments: str) -> None:
        typed = self._values.from_literal(arguments, self._values.shapes)
        self._write(typed if typed.startswith("{") else arguments)

    def read(self, opener: str) -> Reading[None]:
        named = False
        # None until they are read. Arguments that come before the name wait here; streamed ones leave it empty.
        arguments: str | None = None
        yield from self._skip_repeated_openers()
        mark = yield from self._after("{")
        while mark in ("{", ","):
            key = yield from self._whole()
            mark = None
            if key is None or not (yield from self._after(":")):
                break
            is_arguments = key in ("arguments", "parameters") and arguments is None
            if is_arguments and named and (yield from self._reader.take("{")):
                if not (yield from self._arguments()):
                    return
                arguments = ""
            elif (value := (yield from self._whole())) is None:
                break
            elif is_arguments:
                arguments = "{}" if value in ("", "null", "None") else value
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
