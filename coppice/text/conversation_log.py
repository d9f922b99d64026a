"""The conversation log: the server writes a JSON line for each answer, and `coppice train` reads them back."""

import json
import logging
import os
import sys
from collections.abc import Iterator
from functools import partial
from itertools import count
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, NamedTuple

from ..errors import ConfigError
from ..request import Request

_VERSION_KEY = "coppice_log_version"  # the first key of every line
_FORMAT_VERSION = 1
log = logging.getLogger(__name__)


class LogEntry(NamedTuple):
    """One answer. It is kept as token ids, so that tools and reasoning are exactly what the model saw."""

    prompt_token_ids: list[int]
    output_token_ids: list[int]
    temperature: float
    seed: int


def check_log(path: str) -> None:
    """Raises if the log cannot be written. It leaves no file, which would belong to the wrong user."""
    try:
        with open(path, "a+b") if os.path.exists(path) else TemporaryFile(dir=Path(path).parent):
            pass
    except OSError as error:
        raise ConfigError(f"log_conversations is {path}, which cannot be written: {error.strerror}") from None


class ConversationLog:
    def __init__(self, path: str) -> None:
        check_log(path)
        self._path = path

    def _append(self, line: bytes) -> None:
        # The file is opened for each line, so that it can be moved away while the server runs.
        with open(self._path, "a+b", opener=partial(os.open, mode=0o600)) as file:
            size = file.tell()
            # A kill or a full disk can leave half a line, which must not swallow this one.
            last_line_is_cut = size > 0 and os.pread(file.fileno(), 1, size - 1) != b"\n"
            file.write(b"\n" + line if last_line_is_cut else line)

    def write(self, request: Request, output: list[int]) -> None:
        record = {
            _VERSION_KEY: _FORMAT_VERSION,
            "prompt_token_ids": request.prompt_token_ids,
            "output_token_ids": output,
            "temperature": request.sampling.temperature,
            "seed": request.sampling.seed,
        }
        try:
            self._append(json.dumps(record, separators=(",", ":")).encode() + b"\n")
        except OSError as error:
            log.warning("log_conversations: an answer was not logged: %s", error)


def is_log(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return _VERSION_KEY.encode() in file.read(64)
    except OSError as error:
        raise ConfigError(f"conversations: {path} cannot be read: {error.strerror}") from None


def _entry(record: Any) -> LogEntry | None:
    match record:
        case {
            "prompt_token_ids": [_, *_] as prompt,
            "output_token_ids": list(output),
            "temperature": int() | float() as temperature,
            "seed": int(seed),
        } if record.get(_VERSION_KEY) == _FORMAT_VERSION and all(type(token) is int for token in prompt + output):
            return LogEntry(prompt, output, temperature, seed)
    return None


def read_log(path: Path, size: int | None = None) -> Iterator[LogEntry]:
    """With a `size`, as it was when it had that many bytes."""
    left = sys.maxsize if size is None else size
    with path.open("rb") as file:
        for number in count(1):
            if not (line := file.readline(left)):
                return
            left -= len(line)
            try:
                record = json.loads(line)
            except ValueError:  # the server may have been killed as it wrote
                if line.strip():
                    log.warning("%s, line %d is incomplete and was left out", path, number)
                continue
            entry = _entry(record)
            if entry is None:
                raise ConfigError(f"{path}, line {number}: not a record of {_VERSION_KEY} {_FORMAT_VERSION}; remove it")
            yield entry
