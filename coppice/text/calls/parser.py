"""Splitting a chat's output into reasoning, text and tool calls, with one result however the text is cut."""

import re
from collections.abc import Callable, Sequence
from typing import Literal

from ..controls import THINK, THINK_END
from ..messages import Tool
from .form import Form, Piece, unspelt
from .markdown import Markdown
from .reader import Reader, Reading

# Where the output begins. With `either`, the model may open a reasoning block itself.
Start = Literal["reasoning", "mid-reasoning", "either", "answer"]
_LINE_BREAKS = re.compile(r"[\r\n]*")


class Parser:
    """Feed it, end it, and take its `pieces` whenever you like."""

    def __init__(
        self,
        start: Start,
        form: type[Form] = Form,
        tools: Sequence[Tool] = (),
        one_call: bool = False,
        before_stop: Callable[[str], str] = str,
    ) -> None:
        """All that comes after the reasoning passes through `before_stop`, which may hold some back or cut it."""
        self._before_stop = before_stop
        self._answering = False
        self._form = form
        self._tools = tools
        self._one_call = one_call
        self._reader = Reader()
        self._calls = form(self._reader, tools, self._emit_of_call)
        self._markdown = Markdown()
        self._doubted: list[Piece] | None = None  # the pieces of a call that may yet prove to be talk
        self._openers = self._calls.OPENERS if tools else ()
        self._space: list[str] = []  # held, as it is dropped at the end of reasoning and around calls
        self._last = "reasoning" if start == "mid-reasoning" else None  # the kind of the last reasoning or text
        self._broken = False  # some call's arguments never ended
        self.pieces: list[Piece] = []
        self.thinking = start in ("reasoning", "mid-reasoning")
        self.done = False  # any further text would be dropped
        self._reading = self._read(start)

    @property
    def called(self) -> bool:
        """There are calls, and all are whole."""
        return bool(self._calls.count) and not self._broken

    def feed(self, text: str) -> None:
        self._reader.add(self._before_stop(text) if self._answering else text)
        next(self._reading, None)

    def end(self, cut: bool) -> None:
        self._reader.ended = True
        self._reader.cut = cut
        next(self._reading, None)

    def _emit(self, piece: Piece) -> None:
        if piece.text:
            self.pieces.append(Piece(piece.kind, unspelt(piece.text)))

    def _emit_of_call(self, piece: Piece) -> None:
        if self._doubted is None:
            self._reader.record = None
            self._emit(piece)
        else:
            self._doubted.append(piece)

    def _say(self, text: str) -> None:
        """Passes on reasoning or text, but holds back the blank space at its end."""
        if self._tools and self._form.IS_EVER_QUOTED:
            self._markdown.add(text)
        kind: Literal["reasoning", "text"] = "reasoning" if self.thinking else "text"
        if body := text.rstrip():
            whole = "".join(self._space) + body
            begins_a_stretch = self._last != kind
            if begins_a_stretch and (self.thinking or self._calls.count):
                whole = whole.lstrip()
            self._emit(Piece(kind, whole))
            self._last = kind
            self._space.clear()
        self._space.append(text[len(body) :])

    def _read(self, start: Start) -> Reading[None]:
        reader = self._reader
        if start in ("reasoning", "either"):
            self._say((yield from reader.span()))
            if (yield from reader.take(THINK)):
                self.thinking = True
        if self.thinking:
            yield from self._reasoning()
        if start != "answer":
            self._markdown = Markdown()
        self._begin_answer()
        if self._openers:
            yield from self._answer()
        else:
            while (yield from reader.peek()):
                self._emit(Piece("text", reader.rest()))
        if not self._calls.count:
            self._emit(Piece("text", "".join(self._space)))
        self.done = True

    def _begin_answer(self) -> None:
        """What has already arrived of the answer has not yet been searched for stop strings."""
        arrived = "".join(self._space) + self._reader.rest()
        self._space.clear()
        self._answering = True
        self._reader.add(self._before_stop(arrived))

    def _reasoning(self) -> Reading[None]:
        """Reads to the end of the block. From the start of a call on, the text is held.

        It is a real call only if no answer comes after the block; otherwise the model was thinking about one.
        """
        reader = self._reader
        held: list[str] = []
        openings = [self._form.OPENING] if self._tools and self._form.marks() else []
        while (opening := (yield from reader.until(self._say, THINK_END, *openings))) and opening != THINK_END:
            if self._markdown.shows_next_tag():
                self._say(opening)
                continue
            gap = yield from reader.span()
            if head := (yield from reader.take(self._calls.HEAD)):
                held = [opening, gap, head]
                yield from reader.until(held.append, THINK_END)
                break
            self._say(opening + gap)
        self.thinking = False
        yield from reader.span(_LINE_BREAKS)
        while (yield from reader.take(THINK, THINK_END)):  # SmolLM3 may open its answer with one, and never close it
            yield from reader.span(_LINE_BREAKS)
        gap = ""
        if held:
            gap = yield from reader.span()
            answered = yield from reader.peek()
            self._settle("".join(held), may_call=not answered and not reader.cut)
        self._space = [gap]

    def _settle(self, held: str, may_call: bool) -> None:
        """Passes on the held end of a reasoning block: its whole calls if it `may_call`, and the rest as reasoning."""
        inner = Parser("answer", self._form, self._tools, self._one_call)
        if may_call:
            inner._markdown = self._markdown
            inner.feed(held)
            inner.end(cut=False)
        self.thinking = True
        self._say("".join(piece.text for piece in inner.pieces if piece.kind == "text") if inner.called else held)
        self.thinking = False
        if inner.called:
            self.pieces += [piece for piece in inner.pieces if piece.kind != "text"]
            self._calls.count = inner._calls.count

    def _answer(self) -> Reading[None]:
        reader = self._reader
        while opener := (yield from reader.until(self._say, *self._openers)):
            if self._markdown.shows_next_tag():
                self._say(opener)
            elif (yield from self._call(opener)):
                if self._one_call:
                    return
                self._space.append((yield from self._calls.skip_leftovers()))
                self._markdown = Markdown()
        if self._markdown.shows_next_tag():
            self._say(reader.dropped)

    def _call(self, opener: str) -> Reading[bool]:
        """Whether there was one. If not, all that was read is passed on as text."""
        reader = self._reader
        calls = self._calls
        count_before = calls.count
        record = [opener]
        reader.record = record
        self._doubted = [] if self._markdown.in_a_sentence else None
        yield from calls.read(opener)
        if self._doubted and (yield from self._sentence_goes_on(record)):
            calls.count = count_before
        reader.record = None
        if calls.count > count_before:
            for piece in self._doubted or ():
                self._emit(piece)
            self._broken |= calls.unfinished
            return True
        text = "".join(record)
        is_a_stray_tag = (
            calls.count and text.strip() == calls.OPENING
        )  # written in place of the last call's closing tag
        if (yield from reader.peek()) or not (reader.cut or is_a_stray_tag):
            self._say(text)
        return False

    def _sentence_goes_on(self, record: list[str]) -> Reading[bool]:
        """Whether words follow on the line on which a call ended. Then the model wrote about it."""
        yield from self._reader.span()
        text = "".join(record)
        line_has_ended = "\n" in text[len(text.rstrip()) :]
        if line_has_ended or not (yield from self._reader.peek()):
            return False
        return not (yield from self._reader.sees(*self._form.NEXT_CALL))
