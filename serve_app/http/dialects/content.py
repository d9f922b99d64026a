"""A message's content, which each API sends as a string or as a list of parts.

Clients send their whole history again in each turn, so a refusal of any of it would end the conversation for good. What
the model cannot read is therefore refused only in a new question, and elsewhere becomes a sentence that says so.
"""

import codecs
import json
import mimetypes
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any
from urllib.request import DataHandler, Request

from pydantic import BeforeValidator

from coppice import RequestError
from coppice.text.chat import Image, joined, without_billing_line
from coppice.text.messages import Message, Tool

from ..chat.conversation import new_question

_TEXT_TYPES = ("text", "input_text", "output_text", "reasoning_text", "summary_text")
_IMAGE_TYPES = ("image_url", "input_image", "image")  # in chat completions, Responses and Messages
_HOST_NAME_CODECS = ("punycode", "idna")  # Python takes them as charsets, and they take quadratic time
_TEXT_MEDIA = re.compile(r"text/|application/([\w.-]+\+)?(json|xml|(x-)?(yaml|toml|sh|javascript|ndjson))\b", re.I)


@dataclass(frozen=True)
class Unreadable:
    """A part that the model cannot be given as it was sent."""

    name: str  # as in "a part of type 'input_audio'"
    stand_in: str | None = None

    def __str__(self) -> str:
        return self.stand_in or f"[Left out here, as this model cannot read it: {self.name}.]"


@dataclass(frozen=True)
class ToolReference:
    """It loads a tool whose definition was deferred."""

    name: str


Piece = str | Image | Unreadable | ToolReference


def _unreadable(part: dict[str, Any], title: Any = None) -> Unreadable:
    return Unreadable(f"a part of type {part['type']!r:.80}" + (f" ({title!s:.200})" if title else ""))


def text_of(value: Any) -> Any:
    """Content that is a list of text parts, as one string."""
    if not isinstance(value, list):
        return value
    for part in value:
        kind = part.get("type") if isinstance(part, dict) else type(part).__name__
        if kind not in _TEXT_TYPES:
            raise ValueError(f"a part of type {kind!r:.80} is not supported here; send text")
        if not isinstance(part.get("text"), str):
            raise ValueError(f"a part of type {kind!r} needs a string as its text")
    return "\n".join(part["text"] for part in value)


def _image(part: dict[str, Any]) -> Image:
    match part:
        case {"image_url": str(url) | {"url": str(url)}} | {"source": {"url": str(url)}}:
            return Image(url)
        case {"source": {"media_type": str(media_type), "data": str(data)}}:
            return Image(f"data:{media_type};base64,{data}")
        case {"file_id": str()} | {"source": {"file_id": str()}}:
            return Image(None)
    raise ValueError(f"a part of type {part['type']!r} needs the image's URL or its data")


def _file_content(url: str) -> list[Piece] | None:
    """Of a `data:` URL that holds a text or an image. Nothing else is decoded."""
    media_type = url.removeprefix("data:")[:200]
    if media_type.startswith("image/"):
        return [Image(url)]
    if not _TEXT_MEDIA.match(media_type):
        return None
    try:
        with DataHandler().data_open(Request(url)) as file:
            data = file.read()
        charset = codecs.lookup(file.headers.get_content_charset() or json.detect_encoding(data)).name
        return None if charset in _HOST_NAME_CODECS else [data.decode(charset, "replace")]
    except (ValueError, LookupError):
        return None


def _document_content(part: dict[str, Any]) -> list[Piece] | None:
    match part:
        case {"source": {"type": "text", "data": str(text)} | {"type": "content", "content": str(text)}}:
            return [text]
        case {"source": {"type": "content", "content": list(parts)}} | {"content": list(parts)}:
            return _content(parts)
        case {"source": {"media_type": str(media_type), "data": str(data)}}:
            return _file_content(f"data:{media_type};base64,{data}")
        case {"file_data": str(url)} | {"file_url": str(url)} if url.startswith("data:"):
            return _file_content(url)
        case {"file_data": str(data), "filename": str(name)}:
            return _file_content(f"data:{mimetypes.guess_type(name)[0]};base64,{data}")
    return None


def _document(part: dict[str, Any]) -> list[Piece]:
    if isinstance(part.get("file"), dict):  # a chat nests the file's fields
        part = part["file"] | {"type": part["type"]}
    title = part.get("title") or part.get("filename")
    content = _document_content(part)
    if content is None:
        return [_unreadable(part, title)]
    labels = {"Document": title, "Source": part.get("source"), "Context": part.get("context")}
    heading = "\n".join(f"{label}: {text}" for label, text in labels.items() if text and isinstance(text, str))
    citations = part.get("citations")
    if isinstance(citations, dict) and citations.get("enabled"):
        return [Unreadable("a request for citations", heading or "Document:"), *content]
    return [heading, *content] if heading else content


def _pieces(part: Any) -> list[Piece]:
    match part:
        case {"type": str(kind)} if kind in _TEXT_TYPES:
            return [text_of([part])]
        case {"type": str(kind)} if kind in _IMAGE_TYPES:
            return [_image(part)]
        case {"type": "refusal", "refusal": str(text)}:
            return [text]
        case {"type": "document" | "search_result" | "file" | "input_file"}:
            return _document(part)
        case {"type": "tool_reference", "tool_name": str(name)}:
            return [ToolReference(name)]
        case {"type": str()}:
            return [_unreadable(part)]
    raise ValueError("each part should be an object with a type")


def _content(value: Any) -> list[Piece] | None:
    if isinstance(value, list):
        return [piece for part in value for piece in _pieces(part)]
    if value is None or isinstance(value, str):
        return None if value is None else [value]
    raise ValueError("should be a string, or a list of parts")


Parts = Annotated[Any, BeforeValidator(_content)]  # it holds a list of `Piece`, or None
Text = Annotated[str | None, BeforeValidator(text_of)]


def _shown(piece: Piece, tools: Mapping[str, Tool], defined: set[str]) -> str | Image:
    """A deferred tool is defined where it is first loaded, so that the prompt before that stays cached."""
    if not isinstance(piece, ToolReference):
        return piece if isinstance(piece, Image) else str(piece)
    tool = tools.get(piece.name)
    if tool is None or not tool.deferred or tool.name in defined:
        return f"[The tool {piece.name} can now be called.]"
    defined.add(tool.name)
    return f"[The tool {piece.name} can now be called.]\n{json.dumps(tool.for_template(), ensure_ascii=False)}"


def readable(messages: list[Message], tools: Sequence[Tool]) -> list[Message]:
    """From messages whose content is a list of pieces, to those that hold only text and images."""
    question = new_question(messages)
    for piece in question["content"] if question else ():
        if isinstance(piece, Unreadable):
            reason = f"the last message holds {piece.name}, which is not supported; send text or an image"
            raise RequestError("messages", reason, "unsupported_parameter")
    by_name = {tool.name: tool for tool in tools}
    defined: set[str] = set()
    done = []
    for message in messages:
        parts = [_shown(piece, by_name, defined) for piece in message["content"]]
        if message["role"] in ("system", "developer"):  # the billing line may start any part
            parts = [without_billing_line(part) if isinstance(part, str) else part for part in parts]
            if message["content"] != [""] and not (parts := list(filter(None, parts))):
                continue
        done.append(message | {"content": joined(parts)})
    return done
