"""Results of this machine's own trials, kept between starts in the user's cache folder."""

import hashlib
import json
import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

_FORMAT_VERSION = 1
log = logging.getLogger(__name__)


def remembered(topic: str, depends_on: Any, find: Callable[[], Any]) -> Any:
    """What `find` gave the last time that `depends_on` was the same, or else what it gives now. Both are JSON values.

    A file that is damaged, or is of another version, counts as absent. Deleting the folder repeats the trials.
    """
    key = json.dumps(depends_on, sort_keys=True)
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "coppice"
    file = folder / f"{topic}-{hashlib.sha256(key.encode()).hexdigest()[:16]}.json"
    try:
        stored = json.loads(file.read_bytes())
        if (stored["format_version"], stored["depends_on"]) == (_FORMAT_VERSION, json.loads(key)):
            return stored["result"]
    except (OSError, ValueError, KeyError, TypeError):
        pass
    result = find()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps({"format_version": _FORMAT_VERSION, "depends_on": depends_on, "result": result}))
    except OSError as error:
        log.warning("the %s trial will be repeated at each start, since its result cannot be kept: %s", topic, error)
    return result
