"""What /v1/responses remembers for one tenant, in memory: items by their ids, and each response's conversation."""

import threading
from collections import OrderedDict

MOST_STORED_BYTES = 512 * 2**20  # shared out evenly among the tenants
_BYTES_AN_ENTRY = 256  # beside its text


class Store:
    """Texts by id, of which the least recently used go first. Any thread may use it."""

    def __init__(self, most_bytes: int) -> None:
        self._room = most_bytes
        self._most_bytes = most_bytes
        self._texts: OrderedDict[str, bytes] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, identity: str) -> bytes | None:
        with self._lock:
            if identity in self._texts:
                self._texts.move_to_end(identity)
            return self._texts.get(identity)

    def put(self, identity: str, text: bytes) -> None:
        size = len(text) + _BYTES_AN_ENTRY
        with self._lock:
            if identity in self._texts or size > self._most_bytes:
                return
            self._texts[identity] = text
            self._room -= size
            while self._room < 0:
                self._room += len(self._texts.popitem(last=False)[1]) + _BYTES_AN_ENTRY


class ResponseStore:
    """Conversations are far larger than items, and so have room of their own."""

    def __init__(self, most_bytes: int = MOST_STORED_BYTES) -> None:
        self.items = Store(most_bytes // 4)  # each as JSON
        self.conversations = Store(most_bytes - most_bytes // 4)  # their items, with commas between
