"""Reading prompt files: JSON lines, each with `messages`, `prompt` or `prompt_token_ids`."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from .errors import ConfigError
from .text import Tokenizer


class Prompt(NamedTuple):
    origin: str  # file and line, for messages
    token_ids: list[int]


def _is_message(message: Any) -> bool:
    return isinstance(message, dict) and isinstance(message.get("role"), str) and "content" in message


def _tokens(record: Any, tokenizer: Callable[[], Tokenizer]) -> list[int]:
    match record:
        case {"prompt_token_ids": list(ids)} if all(type(token) is int for token in ids):
            return ids
        case {"messages": list(messages)} if messages and all(map(_is_message, messages)):
            return tokenizer().encode_chat(messages)
        case {"prompt": str(text)}:
            return tokenizer().encode(text)
    raise ValueError(
        "give an object with `messages` (a list of objects with role and content), `prompt` (a string) "
        "or `prompt_token_ids` (a list of whole numbers)"
    )


def read_prompts(path: Path, tokenizer: Callable[[], Tokenizer]) -> list[Prompt]:
    """`tokenizer` is called only if some line holds text."""
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except (OSError, UnicodeDecodeError) as error:
        raise ConfigError(f"prompts: {path} cannot be read as UTF-8 text: {error}") from None
    prompts = []
    for number, line in enumerate(lines, 1):
        origin = f"{path}, line {number}"
        try:
            if line.strip():
                prompts.append(Prompt(origin, _tokens(json.loads(line), tokenizer)))
        except json.JSONDecodeError as error:
            raise ConfigError(
                f"{origin}: not JSON ({error.msg} at column {error.colno}); put one object on each line"
            ) from None
        except ValueError as error:
            raise ConfigError(f"{origin}: {error}") from None
    if not prompts:
        raise ConfigError(f"prompts: {path} is empty; put one JSON object on each line")
    return prompts
