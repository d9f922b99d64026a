"""Naming what the cache holds after the tokens that it was computed from."""

import hashlib
from array import array
from collections.abc import Sequence
from typing import NamedTuple

from coppice_kernels.layouts import PAGE_SIZE

from ...vision.places import Image

KEY_BYTES = 20


class Entry(NamedTuple):
    """The page in which a prefix ends, or a snapshot of the recurrent state at that end."""

    tokens: int  # the prefix's length
    key: bytes  # a hash of the whole prefix
    parent: bytes  # the key of the page before
    is_snapshot: bool = False

    @property
    def snapshot(self) -> "Entry":
        return Entry(self.tokens, self.key, self.parent, is_snapshot=True)

    @property
    def name(self) -> str:
        return f"{'s' if self.is_snapshot else 'p'}-{self.tokens}-{self.key.hex()}-{self.parent.hex()}"


def _hash(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()[:KEY_BYTES]


class Keys:
    """The entries for the pages of a growing token list.

    All images have the same token, so the page in which one begins is also named after its file and its place.
    """

    def __init__(
        self, tokens: list[int], identity: bytes, tenant: str, salt: str, images: Sequence[Image] = ()
    ) -> None:
        """`identity` stands for all else that the cached values depend on, such as the weights.

        Lists of different tenants or salts share no entry. A client chooses its salt, which thus cannot spell a tenant.
        """
        self._tokens = tokens
        self._images = images
        owner = b"tenant" + _hash(tenant.encode(errors="surrogatepass")) if tenant else b"root"
        self._root = _hash(owner + identity + salt.encode(errors="surrogatepass"))
        self._pages: list[Entry] = []
        self._tails: dict[int, Entry] = {}  # by length

    def upto(self, length: int) -> list[Entry]:
        """The whole pages within `length` tokens."""
        for page in range(len(self._pages), length // PAGE_SIZE):
            self._pages.append(self._entry(b"page", page, (page + 1) * PAGE_SIZE))
        return self._pages[: length // PAGE_SIZE]

    def tail(self, length: int) -> Entry:
        """The last 1 to 64 of `length` tokens, where a hybrid's answer ended. It is never the same as a whole page."""
        if length not in self._tails:
            self._tails[length] = self._entry(b"tail", len(self.upto(length - 1)), length)
        return self._tails[length]

    def _entry(self, kind: bytes, page: int, end: int) -> Entry:
        start = page * PAGE_SIZE
        parent = self._pages[page - 1].key if page else self._root
        content = array("i", [end, *self._tokens[start:end]]).tobytes()
        for image in self._images:
            if start <= image.start < end:
                content += image.digest + array("i", [image.start]).tobytes()
        return Entry(end, _hash(kind + parent + content), parent)
