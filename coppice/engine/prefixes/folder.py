"""The entries that the disk tier's files stand for, at start-up."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from ...workers.offload.storage import StoredFile
from .keys import KEY_BYTES, Entry
from .tier import worth

_KEY = f"([0-9a-f]{{{2 * KEY_BYTES}}})"
_FILE_NAME = re.compile(rf"([ps])-([1-9][0-9]*)-{_KEY}-{_KEY}\.(rank[0-9]+|drafter)")


@dataclass
class Stored:
    size: int
    worth: float


def stored_entries(files: Iterable[StoredFile]) -> tuple[dict[Entry, Stored], set[str]]:
    """The entries of any identity, and the endings of their files. Files that are not named like ours are left out."""
    entries: dict[Entry, Stored] = {}
    endings = set()
    for file in files:
        if name := _FILE_NAME.fullmatch(file.name):
            kind, tokens, key, parent, ending = name.groups()
            entry = Entry(int(tokens), bytes.fromhex(key), bytes.fromhex(parent), kind == "s")
            entries.setdefault(entry, Stored(0, worth(entry.tokens, file.written_at))).size += file.size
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
