"""Encoding only what is new in a conversation, which a client sends again whole in every turn.

A tokenizer first splits a text at its special tokens, and encodes what lies between them apart. So the pieces that
begin at those tokens, encoded one by one, give just the tokens of the whole.
"""

import hashlib
import re
import threading
from array import array
from collections import OrderedDict
from collections.abc import Callable, Collection
from itertools import pairwise

from tokenizers import AddedToken

_MOST_TOKENS = 2**22  # 16 MiB: sixty-four conversations of 64k tokens
_TOKENS_AN_ENTRY = 64  # what an entry's key and headers take, in the same unit


def always_splits(token: AddedToken, added: Collection[AddedToken]) -> bool:
    """Whether its text is this token wherever it stands, and leaves the tokens before it as they would be alone."""
    text = token.content
    if not token.special or token.normalized or token.lstrip or token.single_word or text[0] not in "<[":
        return False
    overlaps = (
        text[0] in other.content[1:] or (other.content != text and other.content.startswith(text)) for other in added
    )
    return not any(overlaps)


class PieceCache:
    """The tokens of the pieces that were used last. Several threads may use it at once."""

    def __init__(self, encode: Callable[[str], list[int]], splitters: Collection[str]) -> None:
        self._encode = encode
        self._splitter = re.compile("|".join(map(re.escape, splitters)) or "(?!)")
        self._tokens: OrderedDict[bytes, array[int]] = OrderedDict()  # the oldest first
        self._size = 0
        self._lock = threading.Lock()

    def encode(self, text: str, owner: str) -> list[int]:
        """Owners share no piece, or the time taken would tell one what another has sent."""
        bounds = [0, *(found.start() for found in self._splitter.finditer(text)), len(text)]
        tokens = array("i")
        name = hashlib.sha256(owner.encode(errors="surrogatepass")).digest()
        for start, end in pairwise(bounds):
            tokens += self._piece(text[start:end], name)
        return tokens.tolist()

    def _piece(self, text: str, owner: bytes) -> "array[int]":
        key = hashlib.sha256(owner + text.encode()).digest()
        with self._lock:
            if key in self._tokens:
                self._tokens.move_to_end(key)
                return self._tokens[key]
        tokens = array("i", self._encode(text))
        with self._lock:
            if key not in self._tokens:
                self._tokens[key] = tokens
                self._size += len(tokens) + _TOKENS_AN_ENTRY
            while self._size > _MOST_TOKENS:
                self._size -= len(self._tokens.popitem(last=False)[1]) + _TOKENS_AN_ENTRY
        return tokens
