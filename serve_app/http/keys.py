"""API keys. Each is a tenant, which shares no cached prefix, stored response or learnt draft with another."""

import hashlib
from collections.abc import Mapping, Sequence

from .errors import ApiError


def _digest(key: bytes) -> str:
    return hashlib.sha256(b"coppice tenant\0" + key).hexdigest()


class Keys:
    def __init__(self, keys: Sequence[str]) -> None:
        # Only digests are compared, so the time taken says nothing of a key.
        self._tenants = {_digest(key.encode()) for key in keys}

    def tenant(self, headers: Mapping[str, str]) -> str:
        """Whose request this is. It is "" on a server that has no key, whatever was sent."""
        if not self._tenants:
            return ""
        scheme, _, token = headers.get("authorization", "").partition(" ")
        for key in (token if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")):
            # Headers are decoded as Latin-1, so this gives back the bytes that were sent.
            if (tenant := _digest(key.encode("latin-1"))) in self._tenants:
                return tenant
        message = "send the server's API key as `Authorization: Bearer KEY` or `x-api-key`"
        raise ApiError(401, message, code="invalid_api_key")
