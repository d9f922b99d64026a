"""Showing a conversation's images to a model that can see."""

import logging
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise, takewhile

from coppice import RequestError
from coppice.request import RequestLimits
from coppice.text.chat import SHOWN_IMAGE, Content
from coppice.text.messages import Message
from coppice.text.tokenizer import Tokenizer
from coppice.vision.files import ImageReader
from coppice.vision.places import Image

from ..limits import MOST_IMAGES, too_long
from .conversation import new_question, past_call
from .image_urls import ImageSource

_SAMPLE_LOOP: list[Message] = [
    {"role": "user", "content": f"{SHOWN_IMAGE}What is this?"},
    {"role": "assistant", "content": "", "tool_calls": [past_call("call00001", "zoom", {})]},
    {"role": "tool", "tool_call_id": "call00001", "content": SHOWN_IMAGE},
]
_SYSTEM_IMAGES = "Attached to the system message:"
log = logging.getLogger(__name__)


@dataclass
class _Found:
    """One image of a conversation, on its way from a URL to an `Image`."""

    url: str | None
    name: str  # for errors
    is_asked_about: bool
    file: bytes = b""
    tokens: int = 0
    image: Image | None = None
    fault: str | None = None

    def attempt(self, step: Callable[["_Found"], None]) -> None:
        """Someone who has just sent a bad image is told. Any other is left out, or it would fail every later turn."""
        if self.fault:
            return
        try:
            step(self)
        except RequestError as error:
            if self.is_asked_about:
                raise RequestError("messages", f"{self.name} {error.message}", "invalid_image") from None
            self.fault = error.message

    def __str__(self) -> str:
        """As the message's text."""
        return f"[An image was left out here, because it {self.fault}.]" if self.fault else SHOWN_IMAGE


def _has_images(message: Message) -> bool:
    return isinstance(message.get("content"), list)


def _is_system(message: Message) -> bool:
    return message["role"] in ("system", "developer")


def _with_no_system_image(messages: list[Message]) -> list[Message]:
    """Templates refuse those. The leading messages' images get a user's message, and a later one becomes a user's."""
    leading = list(takewhile(_is_system, messages))
    images = []
    for place, message in enumerate(leading):
        if _has_images(message):
            images += [part for part in message["content"] if not isinstance(part, str)]
            leading[place] = message | {"content": "\n".join(p for p in message["content"] if isinstance(p, str))}
    shown = [{"role": "user", "content": [_SYSTEM_IMAGES, *images]}] if images else []
    later = (m | {"role": "user"} if _is_system(m) and _has_images(m) else m for m in messages[len(leading) :])
    return [*leading, *shown, *later]


def _as_text(parts: Sequence[str | _Found]) -> Content:
    """Texts get a line break between them, as they do with no image. Nothing is put round an image."""
    texts = [str(part) for part in parts]
    breaks = ["" if SHOWN_IMAGE in neighbours else "\n" for neighbours in pairwise(texts)]
    return "".join(text + after for text, after in zip(texts, [*breaks, ""], strict=True))


def position_among(images: Sequence[Image], position: int) -> int:
    """Where a position has moved to, now that each image before it has all of its tokens."""
    for image in images:
        if image.start < position:
            position += image.tokens - 1
    return position


class ChatImages:
    def __init__(self, tokenizer: Tokenizer, domains: Collection[str] = ()) -> None:
        self._tokenizer = tokenizer
        self._domains = domains
        self.limits: RequestLimits | None = None  # known once the engine is up

    def are_in(self, messages: Sequence[Message]) -> bool:
        """Whether the model has a tower and the messages an image for it."""
        return bool(self.limits and self.limits.vision) and any(map(_has_images, messages))

    @cached_property
    def _reader(self) -> ImageReader:
        assert self.limits and self.limits.vision
        return ImageReader(self.limits.vision)

    @cached_property
    def _roles(self) -> list[str]:
        """Those whose images the chat template writes. A template of one's own may write none."""
        assert self.limits and self.limits.vision
        roles: list[str] = []
        for role, sample in (("user", _SAMPLE_LOOP[:1]), ("tool", _SAMPLE_LOOP)):
            try:
                written = self._tokenizer.encode_chat(sample).count(self.limits.vision.image_token_id)
            except RequestError:
                written = 0
            if written != len(roles) + 1:
                log.warning("the chat template writes no image in a %s message, so the model is not shown those", role)
                break
            roles.append(role)
        return roles

    def open(self, messages: list[Message], tenant: str) -> tuple[list[Message], list[Image]]:
        """The messages with `SHOWN_IMAGE` for each image that the model will see, and those images in order."""
        if not self.are_in(messages):
            return messages, []
        question = new_question(messages)
        if self._roles:
            messages = _with_no_system_image(messages)
        found: list[_Found] = []
        contents: dict[int, list[str | _Found]] = {}  # by the message's place
        follows_tool = False  # then the message may be joined to the tool's result
        for place, message in enumerate(messages):
            follows_tool = message["role"] == "tool" or (follows_tool and message["role"] != "assistant")
            role = "tool" if follows_tool else message["role"]
            if not _has_images(message) or role not in self._roles:
                continue
            contents[place] = []
            for part in message["content"]:
                if not isinstance(part, str):
                    part = _Found(part.url, f"image {len(found) + 1}", is_asked_about=message is question)
                    found.append(part)
                contents[place].append(part)
        self._read_all(found, tenant)
        messages = list(messages)
        for place, parts in contents.items():
            messages[place] = messages[place] | {"content": _as_text(parts)}
        return messages, [each.image for each in found if each.image]

    def _read_all(self, found: list[_Found], tenant: str) -> None:
        """Every limit is checked before the first image is decoded."""
        assert self.limits
        if len(found) > MOST_IMAGES:
            raise too_long(f"it has {len(found)} images, and the limit is {MOST_IMAGES}")
        reader = self._reader
        source = ImageSource(self._domains)

        def measure(each: _Found) -> None:
            each.file = source.file(each.url)
            each.tokens = reader.measure(each.file)

        def decode(each: _Found) -> None:
            each.image = reader.read(each.file, tenant=tenant)

        for each in found:
            each.attempt(measure)
        tokens = sum(each.tokens for each in found)
        if tokens > self.limits.max_model_len:
            context = f"this model's maximum context length is {self.limits.max_model_len} tokens"
            raise too_long(f"its images alone take {tokens} tokens, and {context}")
        for each in found:
            each.attempt(decode)

    def place(self, tokens: list[int], images: list[Image]) -> tuple[list[int], tuple[Image, ...]]:
        return self._reader.place(tokens, images)
