"""Results of this machine's own trials, kept between starts in the user's cache folder.

A result and what it depends on are JSON values. Deleting the folder repeats the trials.
"""

import hashlib
import json
import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

_FORMAT_VERSION = 1
log = logging.getLogger(__name__)


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def file_of(topic: str, depends_on: Any) -> Path:
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "coppice"
    return folder / f"{topic}-{_digest(depends_on)}.json"


def recall(topic: str, depends_on: Any) -> Any:
    """None if there is no file, or if it is damaged, of another version, or about something else."""
    try:
        stored = json.loads(file_of(topic, depends_on).read_bytes())
        if (stored["format_version"], stored["checksum"]) == (_FORMAT_VERSION, _digest([depends_on, stored["result"]])):
            return stored["result"]
    except (OSError, ValueError, KeyError, TypeError):
        pass
    return None


def remember(topic: str, depends_on: Any, result: Any) -> None:
    """A reader finds the old file or the new one, whole."""
    file = file_of(topic, depends_on)
    file.parent.mkdir(parents=True, exist_ok=True)
    stored = {"format_version": _FORMAT_VERSION, "depends_on": depends_on, "result": result}
    unfinished = file.with_suffix(f".{os.getpid()}")
    try:
        unfinished.write_text(json.dumps(stored | {"checksum": _digest([depends_on, result])}))
        unfinished.replace(file)
    finally:
        unfinished.unlink(missing_ok=True)


def remembered(topic: str, depends_on: Any, find: Callable[[], Any]) -> Any:
    """What `find` gave the last time that `depends_on` was the same, or else what it gives now."""
    if (result := recall(topic, depends_on)) is not None:
        return result
    result = find()
    try:
        remember(topic, depends_on, result)
    except OSError as error:
        log.warning("the %s trial will be repeated at each start, since its result cannot be kept: %s", topic, error)
    return result
