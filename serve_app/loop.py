"""The engine's loop on a thread of its own, where no request's cancellation can reach it."""

import asyncio
import logging
import threading
from collections.abc import AsyncGenerator
from contextlib import aclosing
from queue import SimpleQueue

from coppice import Delta, Engine, Request, RequestError

log = logging.getLogger(__name__)


class EngineDownError(RuntimeError):
    """The cause in one line. Its traceback is logged once, however many requests meet it."""


async def one_by_one(batches: AsyncGenerator[list[Delta], None]) -> AsyncGenerator[Delta, None]:
    async with aclosing(batches):
        async for batch in batches:
            for delta in batch:
                yield delta


class EngineLoop:
    """Make and use it on one event loop."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._failure: str | None = None
        self._inbox: SimpleQueue[Request | str] = SimpleQueue()  # a request to add, or an id to abort
        self._streams: dict[str, asyncio.Queue[Delta | Exception]] = {}
        self._events = asyncio.get_running_loop()
        threading.Thread(target=self._run, name="engine", daemon=True).start()

    def check(self) -> None:
        if self._failure:
            raise EngineDownError(self._failure)

    def generate(self, request: Request) -> AsyncGenerator[Delta, None]:
        """One delta a round. Closing the generator aborts the request."""
        return one_by_one(self.batches(request))

    async def batches(self, request: Request) -> AsyncGenerator[list[Delta], None]:
        """`generate`, with the deltas that pile up behind a slow reader in one list."""
        if request.sampling.constrained:  # compiled now, so that the engine's thread finds the grammar ready
            await asyncio.to_thread(self.engine.limits.check, request)
        self.check()
        if request.id in self._streams:
            raise RequestError("id", f"{request.id!r} is in use; give each request its own")
        stream = self._streams[request.id] = asyncio.Queue()
        self._inbox.put(request)
        try:
            while True:
                items = [await stream.get(), *(stream.get_nowait() for _ in range(stream.qsize()))]
                if deltas := [item for item in items if isinstance(item, Delta)]:
                    yield deltas
                    if deltas[-1].finish_reason:
                        return
                if isinstance(items[-1], Exception):
                    raise items[-1]
        finally:
            del self._streams[request.id]
            self._inbox.put(request.id)

    def _run(self) -> None:
        try:
            while True:
                while not (self.engine.busy and self._inbox.empty()):
                    match self._inbox.get():
                        case Request() as request:
                            try:
                                self.engine.add(request)
                            except RequestError as error:
                                self._events.call_soon_threadsafe(self._put, request.id, error)
                        case str(request_id):
                            self.engine.abort(request_id)
                if deltas := self.engine.step():
                    self._events.call_soon_threadsafe(self._deliver, deltas)
        except Exception as error:
            log.exception("the engine failed")
            self._events.call_soon_threadsafe(self._fail, error)

    def _put(self, request_id: str, item: Delta | Exception) -> None:
        if request_id in self._streams:
            self._streams[request_id].put_nowait(item)

    def _deliver(self, deltas: list[Delta]) -> None:
        for delta in deltas:
            self._put(delta.request_id, delta)

    def _fail(self, error: Exception) -> None:
        cause = getattr(error, "cause", None) or error  # Ray wraps what an actor raises
        self._failure = f"{type(cause).__name__}: {cause}".splitlines()[0]
        for stream in self._streams.values():
            stream.put_nowait(EngineDownError(self._failure))
