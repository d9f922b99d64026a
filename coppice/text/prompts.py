"""Reading prompt files as people save them: JSON lines, a JSON array or plain text, in any Unicode encoding."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import ConfigError
from .chat import Ending
from .conversations import as_messages, as_tools, is_turn
from .messages import Message, Tool
from .tokenizer import Tokenizer

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_REFUSED_SUFFIXES = (".csv", ".tsv", ".yaml", ".yml")  # their lines would be taken for questions
_JSON_START = re.compile(r'\s*(\[\s*[\[{"]|\{\s*")')
_JSON_RECORD = re.compile(r'^\{.*"(messages|conversations?|prompt|prompt_token_ids)" *:', re.MULTILINE)
# Files that were joined keep their byte-order marks, and Windows' `copy` ends them with Ctrl-Z.
_JOIN_MARKS = "\ufeff\x1a"
_VALUE_START = re.compile(rf"[^\s,{_JOIN_MARKS}]")
_TURN_KEYS = ("messages", "conversations", "conversation")


class InputPrompt(NamedTuple):
    """A prompt that the user gave to a command."""

    origin: str  # file and line, for messages
    token_ids: list[int]


class Record(NamedTuple):
    """A conversation in the chat API's form, with any assistant turns that were logged, or else a raw prompt."""

    origin: str
    messages: list[Message]
    tools: list[dict[str, Any]] | None = None
    raw: str | list[int] | None = None
    bare: bool = False  # a line of text, which a model with no chat template takes as it is

    def turns(self) -> list[list[Message]]:
        """What a client sent for each answer, the one still to come included."""
        turns = []
        for end, message in enumerate(self.messages, 1):
            answer_comes_next = end == len(self.messages) or self.messages[end]["role"] == "assistant"
            if message["role"] != "assistant" and answer_comes_next:
                turns.append(self.messages[:end])
        return turns

    def encode_messages(self, tokenizer: Tokenizer, count: int, ending: Ending) -> list[int]:
        """The first `count` messages, with the record's tools. What earlier calls encoded is not encoded again."""
        tools = [Tool.from_function(tool["function"]) for tool in self.tools or ()]
        return tokenizer.encode_chat(self.messages[:count], tools, ending, owner="")

    def encode(self, tokenizer: Callable[[], Tokenizer]) -> list[int]:
        """The prompt of the last answer."""
        if isinstance(self.raw, list):
            return self.raw
        if self.raw is not None:
            return tokenizer().encode(self.raw)
        if self.bare:
            return tokenizer().encode_question(self.messages[0]["content"])
        return self.encode_messages(tokenizer(), len(self.turns()[-1]), "header")


def _record(origin: str, value: Any) -> Record:
    match value:
        case str(text) if text.strip():
            return Record(origin, [{"role": "user", "content": text}], bare=True)
        case [_, *_]:
            return Record(origin, as_messages(value))
        case {"prompt_token_ids": list(ids)} if all(type(token) is int for token in ids):
            return Record(origin, [], raw=ids)
        case dict() if key := next((key for key in _TURN_KEYS if value.get(key) is not None), None):
            return Record(origin, as_messages(value[key], value.get("system")), as_tools(value.get("tools")))
        case {"prompt": str(text)}:
            return Record(origin, [], raw=text)
    raise ValueError(
        "give an object with `messages` or `conversations` (a list of turns), `prompt` (a string) "
        "or `prompt_token_ids` (a list of whole numbers)"
    )


def _text(path: Path) -> str:
    try:
        text = path.read_text(encoding=json.detect_encoding(path.read_bytes()))
    except OSError as error:
        raise ConfigError(f"prompts: {path} cannot be read: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{path}, line {line}: not {error.encoding} text; save the file as UTF-8") from None
    if "\0" in text or path.suffix.lower() in _REFUSED_SUFFIXES:
        raise ConfigError(f"prompts: {path} is not JSON or plain text; export it as JSON lines")
    return text


def _json_values(path: Path, text: str, line: int = 1) -> Iterator[tuple[int, Any, str]]:
    """Each of the JSON values in `text`, which begins on `line`: the line that it starts on, the value and its text."""
    decoder = json.JSONDecoder()
    start = 0
    end = 0
    while found := _VALUE_START.search(text, end):
        line += text.count("\n", start, found.start())
        start = found.start()
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            where = f"column {error.colno}" if error.lineno == line else f"line {error.lineno}, column {error.colno}"
            raise ConfigError(
                f"{path}, line {line}: not JSON ({error.msg.removesuffix(' at')} at {where}); "
                "give one object a line, or a whole array of them"
            ) from None
        except RecursionError:
            raise ConfigError(f"{path}, line {line}: the JSON is nested too deeply") from None
        yield line, value, text[start:end]


def _json_records(path: Path, text: str) -> Iterator[tuple[int, Any]]:
    for line, value, source in _json_values(path, text):
        is_array_of_records = isinstance(value, list) and not (value and is_turn(value[0]))
        if is_array_of_records:  # what is between its brackets is read again, to learn each record's line
            for item_line, item, _ in _json_values(path, source[1:-1], line):
                yield item_line, item
        else:
            yield line, value


def _plain_records(text: str) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(text.split("\n"), 1):
        if question := line.strip(_JOIN_MARKS).strip():
            yield number, question


def read_records(path: Path) -> list[Record]:
    text = _text(path)
    is_json = path.suffix.lower() in _JSON_SUFFIXES or _JSON_START.match(text) or _JSON_RECORD.search(text)
    records = []
    on_line: Counter[int] = Counter()  # a whole array can be on one line
    for line, value in _json_records(path, text) if is_json else _plain_records(text):
        on_line[line] += 1
        origin = f"{path}, line {line}"
        if on_line[line] > 1:
            origin += f", record {on_line[line]}"
        try:
            records.append(_record(origin, value))
        except ValueError as error:
            raise ConfigError(f"{origin}: {error}") from None
    if not records:
        raise ConfigError(f"prompts: {path} is empty; put one JSON object on each line")
    return records


def read_prompts(path: Path, tokenizer: Callable[[], Tokenizer]) -> list[InputPrompt]:
    """`tokenizer` is called once, and only if some record holds text."""
    tokenizer = cache(tokenizer)
    prompts = []
    for record in read_records(path):
        try:
            prompts.append(InputPrompt(record.origin, record.encode(tokenizer)))
        except ValueError as error:
            raise ConfigError(f"{record.origin}: {error}") from None
    return prompts
