"""API keys. Each is a tenant, which shares no cached prefix, stored response or learnt draft with another."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from .errors import ApiError
from .store import MOST_STORED_BYTES, ResponseStore


class Tenant(NamedTuple):
    name: str  # a digest of its key, or "" on a server that has none
    responses: ResponseStore


def _digest(key: bytes) -> str:
    return hashlib.sha256(b"coppice tenant\0" + key).hexdigest()


class Keys:
    def __init__(self, keys: Sequence[str]) -> None:
        # Only digests are compared, so the time taken says nothing of a key.
        names = {_digest(key.encode()) for key in keys} or {""}
        self._tenants = {name: Tenant(name, ResponseStore(MOST_STORED_BYTES // len(names))) for name in names}

    def tenant(self, headers: Mapping[str, str]) -> Tenant:
        """Whose request this is. A server with no key has one tenant, whatever is sent."""
        if "" in self._tenants:
            return self._tenants[""]
        scheme, _, token = headers.get("authorization", "").partition(" ")
        for key in (token if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")):
            # Headers are decoded as Latin-1, so this gives back the bytes that were sent.
            if tenant := self._tenants.get(_digest(key.encode("latin-1"))):
                return tenant
        message = "send the server's API key as `Authorization: Bearer KEY` or `x-api-key`"
        raise ApiError(401, message, code="invalid_api_key")
