"""What the replies of all the APIs share."""

import json
import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Iterable, Iterator
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Any

from coppice.text.calls.form import Piece

from ..errors import ApiError
from ..run import Run, Update

Json = dict[str, Any]
Updates = AsyncGenerator[Update | None, None]


def new_id(prefix: str) -> str:
    return f"{prefix}{uuid.uuid4().hex}"


def named_event(data: Json) -> str:
    return f"event: {data['type']}\ndata: {json.dumps(data)}\n\n"


class StreamedRefusal(ApiError):
    """A refusal that is sent as the only events of a stream, for clients that look for it nowhere else."""

    events = ""


@dataclass
class Section:
    """A stretch of reasoning or of text, or a call."""

    kind: str
    name: str = ""  # a call's
    texts: list[str] = field(default_factory=list)
    id: str = field(default_factory=lambda: new_id(""))
    last: bool = False  # the output ended in it

    @property
    def text(self) -> str:
        """For a call, this is its arguments."""
        return "".join(self.texts)


def _section_begun(sections: list[Section], piece: Piece) -> Section | None:
    if piece.kind == "call":
        return Section("call", piece.text)
    continues_the_last = piece.kind == "arguments" or (sections and sections[-1].kind == piece.kind)
    return None if continues_the_last else Section(piece.kind)


def gather(updates: Iterable[Update]) -> list[Section]:
    sections: list[Section] = []
    for piece in (piece for update in updates for piece in update.pieces):
        if section := _section_begun(sections, piece):
            sections.append(section)
        if piece.kind != "call":
            sections[-1].texts.append(piece.text)
    if sections:
        sections[-1].last = True
    return sections


class Reply(ABC):
    """One API's reply, written whole or as a stream. Methods that return a string return server-sent events."""

    def __init__(self, run: Run) -> None:
        self._run = run

    @abstractmethod
    def _whole(self, updates: list[Update]) -> Json: ...

    def _opening(self) -> str:
        return ""

    @abstractmethod
    def _update(self, update: Update) -> str: ...

    @abstractmethod
    def _keep_alive(self) -> str: ...

    @abstractmethod
    def _closing(self) -> str: ...

    @abstractmethod
    def _failure(self, error: ApiError) -> str: ...

    async def whole(self, updates: Updates) -> Json:
        async with aclosing(updates):
            return self._whole([update async for update in updates if update])

    async def events(self, updates: Updates) -> AsyncGenerator[str, None]:
        if opening := self._opening():
            yield opening
        quiet = True  # nothing was sent since the last keep-alive cue
        try:
            async with aclosing(updates):
                async for update in updates:
                    if update is None:
                        if quiet:
                            yield self._keep_alive()
                        quiet = True
                    elif text := self._update(update):
                        quiet = False
                        yield text
            yield self._closing()
        except ApiError as error:
            yield self._failure(error)


class SectionsReply(Reply):
    """One choice, streamed as sections that each begin, grow and end."""

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._sections: list[Section] = []
        self._transcript = run.choices[0].transcript

    @abstractmethod
    def _begin(self, index: int, section: Section) -> Iterator[str]: ...

    @abstractmethod
    def _grow(self, index: int, section: Section, text: str) -> str: ...

    @abstractmethod
    def _end(self, index: int, section: Section) -> Iterator[str]: ...

    def _update(self, update: Update) -> str:
        sections = self._sections
        events: list[str] = []
        for piece in update.pieces:
            if section := _section_begun(sections, piece):
                if sections:
                    events += self._end(len(sections) - 1, sections[-1])
                sections.append(section)
                events += self._begin(len(sections) - 1, section)
            if piece.kind != "call":
                sections[-1].texts.append(piece.text)
                events.append(self._grow(len(sections) - 1, sections[-1], piece.text))
        if update.finish_reason and sections:
            sections[-1].last = True
            events += self._end(len(sections) - 1, sections[-1])
        return "".join(events)
