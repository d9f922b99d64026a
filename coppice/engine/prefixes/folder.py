"""The disk tier's folder at start-up: which entries it holds, and which of them can be this server's."""

import hashlib
import json
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ...pair import Pair
from ...steps.moves import Part
from ...weights.hub import HEAD_FILE
from ...weights.tensor_files import weight_files
from ...workers.offload.files import VERSION
from .keys import KEY_BYTES, Entry
from .tier import worth

_KEY = f"([0-9a-f]{{{2 * KEY_BYTES}}})"
_FILE_NAME = re.compile(rf"([ps])-([1-9][0-9]*)-{_KEY}-{_KEY}\.(rank[0-9]+|drafter)")
# The settings that change what a prefix is computed to. The ranks and the types are in the parts' layouts.
_DECISIVE = ("hf_overrides", "quantization", "drafter_quantization", "load_format", "max_image_tokens")


def _checkpoint(pair: Pair, setting: str) -> list[object]:
    """Weights are too large to hash at each start. No write to a file leaves its change time as it was."""
    if pair.config.load_format == "dummy":
        return [getattr(pair.config, setting)]
    folder = pair.folder(setting)
    files = [*folder.glob("*config.json"), *folder.glob(HEAD_FILE), *weight_files(folder)]
    statuses = [(file.name, file.stat()) for file in sorted(files)]
    return [(name, status.st_size, status.st_mtime_ns, status.st_ctime_ns) for name, status in statuses]


def identity(pair: Pair, parts: Sequence[Part], on_gpu: bool) -> bytes:
    """It begins every key, so that no entry of other weights, formats or ranks is ever looked for."""
    config = pair.config
    facts = {name: getattr(config, name) for name in _DECISIVE}
    if config.exact or config.kv_cache_dtype != "auto":
        facts["arithmetic"] = config.exact, config.kv_cache_dtype
    facts |= {"version": VERSION, "parts": parts, "on_gpu": on_gpu, "model": _checkpoint(pair, "model")}
    if pair.speculation.method.dflash:
        facts["drafter"] = _checkpoint(pair, "drafter")
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).digest()


@dataclass
class Stored:
    size: int
    worth: float


def scan(folder: Path) -> tuple[dict[Entry, Stored], set[str]]:
    """The entries of any identity, and the endings of their files. Files that are not named like ours are left out."""
    entries: dict[Entry, Stored] = {}
    endings = set()
    for file in os.scandir(folder):
        if name := _FILE_NAME.fullmatch(file.name):
            kind, tokens, key, parent, ending = name.groups()
            entry = Entry(int(tokens), bytes.fromhex(key), bytes.fromhex(parent), kind == "s")
            with suppress(FileNotFoundError):  # another replica has just erased it
                status = file.stat(follow_symlinks=False)
                entries.setdefault(entry, Stored(0, worth(entry.tokens, status.st_mtime))).size += status.st_size
                endings.add(ending)
    _hand_worth_down(entries)
    return entries, endings


def _hand_worth_down(entries: dict[Entry, Stored]) -> None:
    """A page was written once, but is worth as much as the best entry that depends on it."""
    by_key: dict[bytes, float] = {}
    for entry in sorted(entries, key=lambda entry: (entry.tokens, entry.is_snapshot), reverse=True):
        stored = entries[entry]
        if not entry.is_snapshot:
            stored.worth = max(stored.worth, by_key.get(entry.key, 0))
        needs = entry.key if entry.is_snapshot else entry.parent
        by_key[needs] = max(stored.worth, by_key.get(needs, 0))
