"""The engine's loop on a thread of its own, where no request's cancellation can reach it."""

import asyncio
import logging
import threading
from collections.abc import AsyncGenerator
from dataclasses import replace
from queue import SimpleQueue

from coppice import Delta, Engine, Request

log = logging.getLogger(__name__)


class EngineLoop:
    """Make and use it on one event loop."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.failure: Exception | None = None
        self._inbox: SimpleQueue[Request | str] = SimpleQueue()  # a request to add, or an id to abort
        self._streams: dict[str, asyncio.Queue[Delta | None]] = {}
        self._events = asyncio.get_running_loop()
        threading.Thread(target=self._run, name="engine", daemon=True).start()

    def check(self) -> None:
        if self.failure:
            raise self.failure

    async def generate(self, request: Request) -> AsyncGenerator[Delta, None]:
        """Deltas that pile up behind a slow reader are joined. Closing the generator aborts the request."""
        self.check()
        self.engine.limits.check(request)
        stream = self._streams[request.id] = asyncio.Queue()
        self._inbox.put(request)
        try:
            while delta := await stream.get():
                while not stream.empty() and (later := stream.get_nowait()):
                    delta = replace(later, token_ids=delta.token_ids + later.token_ids)
                yield delta
                if delta.finish_reason:
                    return
                if self.failure:
                    break
            self.check()
        finally:
            del self._streams[request.id]
            self._inbox.put(request.id)

    def _run(self) -> None:
        try:
            while True:
                while not (self.engine.busy and self._inbox.empty()):
                    match self._inbox.get():
                        case Request() as request:
                            self.engine.add(request)
                        case str(request_id):
                            self.engine.abort(request_id)
                if deltas := self.engine.step():
                    self._events.call_soon_threadsafe(self._deliver, deltas)
        except Exception as error:
            log.exception("the engine failed")
            self._events.call_soon_threadsafe(self._fail, error)

    def _deliver(self, deltas: list[Delta]) -> None:
        for delta in deltas:
            if delta.request_id in self._streams:
                self._streams[delta.request_id].put_nowait(delta)

    def _fail(self, error: Exception) -> None:
        self.failure = error
        for stream in self._streams.values():
            stream.put_nowait(None)
