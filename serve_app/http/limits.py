"""How much a request may hold, and cheap checks to make before the costly work. docs/api.md lists every limit."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from coppice import RequestError
from coppice.text.tokenizer import Tokenizer

from .errors import ApiError

MOST_BODY_BYTES = 32 * 2**20
MOST_DEPTH = 200  # pydantic's own limit, so that it is the same for JSON within a string
MOST_CONTAINERS = 100_000
MOST_STRINGS = 500_000  # keys included
MOST_VALUES = 2_200_000  # nearly all of them token ids
MOST_MESSAGES = 16_384
MOST_TOOLS = 2_048
MOST_IMAGES = 256
MOST_IMAGE_BYTES_OF_ALL_CHOICES = 128 * 2**20
MOST_PROMPT_SCORES = 2**20
MOST_CHOICES = 128
MOST_SALT_CHARACTERS = 1_024
MOST_BIASES = 65_536
MOST_TOKENS_OF_ALL_CHOICES = 2**22
MOST_BYTES_A_TOKEN = 16  # of the context. Prose has 4 or 5
LEAST_PROMPT_BYTES = 2**20  # so that /tokenize can count texts far beyond a small context
MOST_BATCH_BYTES = 8 * 2**20
MOST_DETOKENIZED = 2**20

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},'))
_ONE_KIND_OF_BRACKET = bytes.maketrans(b"{}", b"[]")
_BLOCK = 2**20  # bytes looked at together, which bounds the memory and how long the GIL is held


class Shape(NamedTuple):
    """What a text would become if it were parsed as JSON."""

    containers: int
    strings: int
    values: int
    depth: int

    def excess(self) -> str | None:
        for count, most, what in (
            (self.depth, MOST_DEPTH, "levels of nesting"),
            (self.containers, MOST_CONTAINERS, "objects and arrays"),
            (self.strings, MOST_STRINGS, "strings and keys"),
            (self.values, MOST_VALUES, "values"),
        ):
            if count > most:
                return f"has over {most} {what}; send fewer"
        return None


def shape_of(text: bytes) -> Shape:
    """Counted without parsing, which takes a hundred times the memory. It stops counting at the first excess."""
    shape = Shape(0, 0, 0, 0)
    quotes = 0
    depth = 0
    escaping = b""  # a backslash that ended the last block
    for start in range(0, len(text), _BLOCK):
        block = (escaping + text[start : start + _BLOCK]).replace(b"\\\\", b"").replace(b'\\"', b"")
        escaping = b"\\" if block.endswith(b"\\") else b""
        marks = np.frombuffer(block.translate(_ONE_KIND_OF_BRACKET, _NOT_STRUCTURE), np.uint8)
        is_quote = marks == ord('"')
        outside_strings = marks[(quotes + is_quote.cumsum()) % 2 == 0]
        opens = outside_strings == ord("[")
        closes = outside_strings == ord("]")
        depths = depth + opens.cumsum() - closes.cumsum()
        opened = int(opens.sum())
        quotes += int(is_quote.sum())
        depth += opened - int(closes.sum())
        shape = Shape(
            containers=shape.containers + opened,
            strings=quotes // 2,
            values=shape.values + opened + int((outside_strings == ord(",")).sum()),
            depth=int(depths.max(initial=shape.depth)),
        )
        if shape.excess():
            break
    return shape


def check_body(body: bytes) -> None:
    if excess := shape_of(body).excess():
        raise ApiError(400, f"the body: {excess}", code="request_too_complex")


def check_past_arguments(arguments: Sequence[str]) -> None:
    """Past calls' arguments are JSON within strings, which `check_body` cannot see. Together they get its limits."""
    texts = [text.encode(errors="replace") for text in arguments]
    # Most are too small to be worth a closer look, so each of their bytes that could be structure counts as such.
    shapes = [shape_of(text) if len(text) > MOST_DEPTH else _at_most(text) for text in texts]
    total = Shape(
        containers=sum(shape.containers for shape in shapes),
        strings=sum(shape.strings for shape in shapes),
        values=sum(shape.values for shape in shapes),
        depth=max((shape.depth for shape in shapes), default=0),
    )
    if excess := total.excess():
        raise RequestError("messages", f"the JSON of the tool calls' arguments {excess}", "request_too_complex")


def _at_most(text: bytes) -> Shape:
    opened = text.count(b"[") + text.count(b"{")
    return Shape(opened, text.count(b'"') // 2, opened + text.count(b","), opened)


def too_long(reason: str) -> RequestError:
    """Agents look for this code, or for these first words, and then shorten the conversation."""
    return RequestError("prompt", f"the prompt is too long: {reason}; shorten it", "context_length_exceeded")


def most_prompt_bytes(max_model_len: int) -> int:
    return max(MOST_BYTES_A_TOKEN * max_model_len, LEAST_PROMPT_BYTES)


class BoundedTokenizer(Tokenizer):
    """Tokenising takes about 1.5 s and 200 MiB for each MiB, so a text far beyond the context is refused before it."""

    max_model_len = 0  # known once the engine is up

    def check(self, text: str, field: str) -> None:
        most = most_prompt_bytes(self.max_model_len)
        if len(text) > most or len(text.encode(errors="replace")) > most:
            context = f"this model's maximum context length is {self.max_model_len} tokens"
            raise too_long(f"its text is over {most} bytes, and {context}")
        super().check(text, field)
