"""Letting a request in: room for its body, a thread to parse it, a place among the open ones, a client to answer."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, asynccontextmanager, contextmanager, suppress
from typing import Self, TypeVar

from fastapi import Request as HttpRequest
from fastapi.responses import StreamingResponse
from starlette.requests import ClientDisconnect
from starlette.types import Message, Receive, Scope, Send

from .errors import ApiError

MOST_HELD_BYTES = 512 * 2**20  # of all the bodies that are arriving or waiting to be parsed
UPLOAD_SECONDS = 300
SOCKET_BYTES = 2**16  # a reply of this size fits the connection's own buffers, read or not
_LARGE_BYTES = 2**18
_UNREAD_SHARES = 4  # so many clients may each fill their places with replies that they do not read
_CLIENT_LEFT = 499  # nginx's status for it. Only the log sees it
T = TypeVar("T")
Closed = Callable[[], Awaitable[None]]
Unread = AbstractContextManager[None]
Client = tuple[str, str]  # its tenant and its address


def _client_left() -> ApiError:
    return ApiError(_CLIENT_LEFT, "the connection closed", code="client_left")


def _too_busy(message: str) -> ApiError:
    return ApiError(429, f"{message}; retry soon", code="rate_limit_exceeded")


class Intake:
    """Receives bodies and parses them. Large ones have threads of their own, so that small ones never wait for them."""

    def __init__(self) -> None:
        self._held_bytes = 0
        self._for_small = ThreadPoolExecutor(2, "parse-small")  # few, since each takes turns with the event loop
        self._for_large = ThreadPoolExecutor(2, "parse-large")
        self._for_images = ThreadPoolExecutor(4, "images")

    @asynccontextmanager
    async def body(self, http: HttpRequest, most_bytes: int) -> AsyncIterator[bytes]:
        body = bytearray()
        try:
            await self._receive(http, body, most_bytes)
            yield bytes(body)
        finally:
            self._held_bytes -= len(body)

    async def _receive(self, http: HttpRequest, body: bytearray, most_bytes: int) -> None:
        try:
            async with asyncio.timeout(UPLOAD_SECONDS):
                async for chunk in http.stream():
                    body += chunk
                    self._held_bytes += len(chunk)
                    if len(body) > most_bytes:
                        raise ApiError(413, f"the body is over {most_bytes} bytes; shorten it")
                    if self._held_bytes > MOST_HELD_BYTES and len(body) > _LARGE_BYTES:
                        raise _too_busy(f"over {MOST_HELD_BYTES} bytes of requests are waiting to be read")
        except TimeoutError:
            raise ApiError(408, f"the body did not arrive within {UPLOAD_SECONDS} s; send it again") from None
        except ClientDisconnect:
            raise _client_left() from None

    async def parse(self, body: bytes, work: Callable[[], T]) -> T:
        threads = self._for_large if len(body) > _LARGE_BYTES else self._for_small
        return await asyncio.get_running_loop().run_in_executor(threads, work)

    async def open_images(self, work: Callable[[], T]) -> T:
        """Even a small body's images can take seconds to fetch and decode, which no text should wait for."""
        return await asyncio.get_running_loop().run_in_executor(self._for_images, work)


def _client_of(scope: Scope) -> Client:
    host, _ = scope.get("client") or ("", 0)
    return scope["state"]["tenant"].name, host


class Places:
    """The count of open engine requests. A place is taken in the very turn of the event loop that finds it free.

    A finished reply that has not been read takes memory for as long as its connection lasts. It keeps its places, but
    they count only against its own client, so one that never reads cannot shut the others out. One with many addresses
    could thus hold any number, so there is a cap on all of them too.
    """

    def __init__(self, most: int) -> None:
        self._most = most
        self._taken = 0
        self._unread: Counter[Client] = Counter()

    def check(self, scope: Scope, count: int) -> None:
        unread = self._unread[_client_of(scope)]
        if sum(min(held, self._most) for held in self._unread.values()) >= _UNREAD_SHARES * self._most:
            raise _too_busy(
                f"{self._unread.total()} finished replies have not been read, and max_open_requests is {self._most}"
            )
        taken = self._taken + unread
        is_idle = taken == 0  # an idle server takes any request, however many choices it has
        if not is_idle and taken + count > self._most:
            cause = f", {unread} of them with replies that this client has not read," if unread else ""
            raise _too_busy(f"{taken} requests are open{cause} and max_open_requests is {self._most}")

    def take(self, scope: Scope, count: int) -> Callable[[], None]:
        """Returns the function that gives them back."""
        self.check(scope, count)
        self._taken += count

        def give_back() -> None:
            self._taken -= count

        return give_back

    @contextmanager
    def unread(self, scope: Scope, count: int) -> Iterator[None]:
        held = Counter({_client_of(scope): count})
        self._unread += held
        try:
            yield
        finally:
            self._unread -= held


async def _client_gone(receive: Receive) -> None:
    with suppress(Exception):  # Serve raises here when the proxy that held the connection has died
        while (await receive())["type"] != "http.disconnect":
            pass


async def while_connected(receive: Receive, work: Awaitable[T]) -> T:
    """`work`'s result. It is cancelled if the client goes first. The request's body must have been read."""
    working = asyncio.ensure_future(work)
    gone = asyncio.create_task(_client_gone(receive))
    try:
        await asyncio.wait([working, gone], return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise _client_left()
        return working.result()
    finally:
        gone.cancel()
        if working.cancel():
            await asyncio.wait([working])


class HeldReply(StreamingResponse):
    """A reply that is accounted for until the client has read it.

    `closed` is awaited once it has been sent, however that ends, and even if it never starts. But Serve's proxy takes
    all that it is sent, and keeps it for as long as the client does not read. It says that the connection is over only
    once the reply's end has gone out. That time is spent within `unread`.
    """

    def __init__(self, parts: AsyncIterator[str], headers: dict[str, str], closed: Closed, unread: Unread) -> None:
        super().__init__(parts, headers=headers)
        self._closed = closed
        self._unread = unread

    @classmethod
    def events(cls, events: AsyncIterator[str], closed: Closed, unread: Unread) -> Self:
        kind = "text/event-stream; charset=utf-8"
        headers = {"Content-Type": kind, "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        return cls(events, headers, closed, unread)

    @classmethod
    def whole(cls, ascii_json: str, closed: Closed, unread: Unread) -> Self:
        async def once() -> AsyncIterator[str]:
            yield ascii_json

        return cls(once(), {"Content-Type": "application/json", "Content-Length": str(len(ascii_json))}, closed, unread)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        sent = 0

        async def counting(message: Message) -> None:
            nonlocal sent
            sent += len(message.get("body", b""))
            await send(message)

        try:
            await while_connected(receive, self.stream_response(counting))
        except (ApiError, OSError):  # both mean that the client left
            return
        finally:
            await self._closed()
        if sent > SOCKET_BYTES:
            with self._unread:
                await _client_gone(receive)
