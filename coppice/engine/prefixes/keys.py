"""Naming what the cache holds after the tokens that it was computed from."""

import hashlib
import struct
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from coppice_kernels.layouts import PAGE_SIZE

from ...vision.places import Image

KEY_BYTES = 20
_INTEGER = struct.Struct("i")
_RECENT_PROMPTS = 32
_PAGE_BYTES = PAGE_SIZE * _INTEGER.size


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


def _packed(tokens: Sequence[int]) -> bytes:
    return struct.pack(f"{len(tokens)}i", *tokens)


class _Prompt(NamedTuple):
    """With all that its pages' keys depend on."""

    root: bytes
    tokens: np.ndarray
    images: set[tuple[int, bytes]]  # each one's start and digest
    stable: int  # the tokens that its conversation's next turn will repeat

    def shared_tokens(self, other: "_Prompt") -> int:
        if self.root != other.root:
            return 0
        length = min(len(self.tokens), len(other.tokens))
        differs = self.tokens[:length] != other.tokens[:length]
        parting = int(differs.argmax()) if differs.any() else length
        return min((parting, *(start for start, _ in self.images ^ other.images)))


class RecentPrompts(deque[tuple[_Prompt, list[Entry]]]):
    """With their pages' entries. Comparing a turn with the one before is many times quicker than hashing it again."""

    def __init__(self) -> None:
        super().__init__(maxlen=_RECENT_PROMPTS)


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
        self.is_next_turn = False  # of a recent prompt's conversation

    def start_from(self, recent: RecentPrompts, tokens: np.ndarray, stable: int) -> None:
        """Take the entries of the prompt that shares most pages with these `tokens`, which then join the `recent`."""
        images = {(image.start, image.digest) for image in self._images}
        prompt = _Prompt(self._root, tokens, images, stable)
        for other, pages in recent:
            shared = prompt.shared_tokens(other)
            self.is_next_turn |= other.stable <= shared and other.stable < stable
            if min(shared // PAGE_SIZE, len(pages)) > len(self._pages):
                self._pages = pages[: shared // PAGE_SIZE]
        recent.append((prompt, self._pages))  # the list grows as more is hashed

    def upto(self, length: int) -> list[Entry]:
        """The whole pages within `length` tokens."""
        end = length // PAGE_SIZE * PAGE_SIZE
        if len(self._pages) * PAGE_SIZE < end:
            self._pages += self._entries(b"page", len(self._pages), end)
        return self._pages[: length // PAGE_SIZE]

    def tail(self, length: int) -> Entry:
        """The last 1 to 64 of `length` tokens, where a hybrid's answer ended. It is never the same as a whole page."""
        if length not in self._tails:
            page = (length - 1) // PAGE_SIZE
            if len(self._pages) < page:
                self.upto(length - 1)
            (self._tails[length],) = self._entries(b"tail", page, length)
        return self._tails[length]

    def _entries(self, kind: bytes, first_page: int, length: int) -> list[Entry]:
        """From that page on, to `length` tokens."""
        first = first_page * PAGE_SIZE
        tokens = _packed(self._tokens[first:length])
        images: dict[int, bytes] = {}  # by the page in which they begin
        for image in self._images:
            if image.start < length:
                page = image.start // PAGE_SIZE
                images[page] = images.get(page, b"") + image.digest + _INTEGER.pack(image.start)
        parent = self._pages[first_page - 1].key if first_page else self._root
        entries = []
        for page, at in enumerate(range(0, len(tokens), _PAGE_BYTES), first_page):
            end = min((page + 1) * PAGE_SIZE, length)
            key = _hash(kind + parent + _INTEGER.pack(end) + tokens[at : at + _PAGE_BYTES] + images.get(page, b""))
            entries.append(Entry(end, key, parent))
            parent = key
        return entries
