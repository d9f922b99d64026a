"""The engine's loop on a thread of its own, where no request's cancellation can reach it."""

import asyncio
import logging
import threading
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, aclosing, suppress
from queue import Empty, SimpleQueue

from coppice import Delta, Engine, Request, RequestError
from coppice.grammar.compiling import KEPT_GRAMMARS

from .resume import NotTakenError

_PAUSE_FOR_EACH_OTHER = 0.002
_LONGEST_PAUSE = 0.1
_COMPILE_POLL_SECONDS = 0.01
_IDLE_SECONDS = 0.05  # so that a client which asks again at once never waits for learning
log = logging.getLogger(__name__)


class EngineDownError(RuntimeError):
    """The cause in one line. Its traceback is logged once, however many requests meet it."""


class AlreadyDownError(EngineDownError, NotTakenError):
    """The engine had failed before the request came."""


class _AbandonedError(Exception):
    """Ends a stream with nothing more to send."""


class _ResetPrefixCache:
    pass


_Message = Request | str | _ResetPrefixCache  # a request to add, an id to abort, or that


def _in_one_line(error: Exception) -> str:
    cause = getattr(error, "cause", None) or error  # Ray wraps what an actor raises
    return f"{type(cause).__name__}: {cause}".splitlines()[0]


class _Stream:
    def __init__(self) -> None:
        self._items: asyncio.Queue[Delta | Exception] = asyncio.Queue()
        self.ended: asyncio.Future[None] = asyncio.Future()

    def put(self, item: Delta | Exception) -> None:
        self._items.put_nowait(item)
        if (isinstance(item, Exception) or item.finish_reason) and not self.ended.done():
            self.ended.set_result(None)

    async def take(self) -> list[Delta | Exception]:
        return [await self._items.get(), *(self._items.get_nowait() for _ in range(self._items.qsize()))]


class EngineLoop:
    """Make and use it on one event loop."""

    def __init__(self, engine: Engine, is_compiled: Callable[[str], bool] = lambda _: True) -> None:
        """`is_compiled` asks the workers whether they have a grammar ready, which sets them to compile it if not."""
        self.engine = engine
        self._is_compiled = is_compiled
        self._askers = ThreadPoolExecutor(4, "grammar-check")
        self._compiling: dict[str, asyncio.Task[None]] = {}  # by grammar
        # Workers keep only so many grammars, so only so many requests at a time may count on finding theirs.
        self._waiting_grammars = asyncio.Semaphore(KEPT_GRAMMARS // 2)
        self._failure: str | None = None
        self._inbox: SimpleQueue[_Message] = SimpleQueue()
        self._streams: dict[str, _Stream] = {}
        self._flowing: set[str] = set()  # the requests that have had tokens
        self._events = asyncio.get_running_loop()
        threading.Thread(target=self._run, name="engine", daemon=True).start()

    def check(self) -> None:
        if self._failure:
            raise AlreadyDownError(self._failure)

    async def batches(self, request: Request) -> AsyncGenerator[list[Delta], None]:
        """A request's deltas, with those that have piled up in one list. Closing the generator aborts the request.

        A list costs the ingress about a millisecond whatever its length, so many streams send fewer and longer ones.
        A request's first list and its last are never held back.
        """
        self.check()
        async with AsyncExitStack() as until_admitted:
            if request.sampling.constrained:
                await self._prepare_grammar(request, until_admitted)
            async with aclosing(self._batches(request)) as batches:
                async for deltas in batches:
                    await until_admitted.aclose()
                    yield deltas

    async def _prepare_grammar(self, request: Request, until_admitted: AsyncExitStack) -> None:
        """The slow work is done now, so that neither the engine's thread nor a step waits for it."""
        if not request.grammar_is_tried:
            await self._events.run_in_executor(self._askers, self.engine.limits.check, request)
        grammar = request.sampling.grammar
        if grammar is None:
            return
        await until_admitted.enter_async_context(self._waiting_grammars)
        if grammar not in self._compiling:
            self._compiling[grammar] = asyncio.create_task(self._compile(grammar))
        await asyncio.shield(self._compiling[grammar])

    async def _compile(self, grammar: str) -> None:
        """Each question delays the workers a little, so they come ever more seldom."""
        pause = _COMPILE_POLL_SECONDS
        try:
            while not await self._events.run_in_executor(self._askers, self._is_compiled, grammar):
                await asyncio.sleep(pause)
                pause *= 1.25
        except Exception as error:
            raise EngineDownError(_in_one_line(error)) from None
        finally:
            del self._compiling[grammar]

    async def _batches(self, request: Request) -> AsyncGenerator[list[Delta], None]:
        self.check()
        if request.id in self._streams:
            raise RequestError("id", f"{request.id!r} is in use; give each request its own")
        stream = self._streams[request.id] = _Stream()
        self._inbox.put(request)
        try:
            while True:
                items = await stream.take()
                if any(isinstance(item, _AbandonedError) for item in items):
                    return
                if deltas := [item for item in items if isinstance(item, Delta)]:
                    yield deltas
                    if deltas[-1].finish_reason:
                        return
                if isinstance(items[-1], Exception):
                    raise items[-1]
                self._flowing.add(request.id)
                if others := len(self._flowing) - 1:
                    pause = min(others * _PAUSE_FOR_EACH_OTHER, _LONGEST_PAUSE)
                    await asyncio.wait([stream.ended], timeout=pause)
        finally:
            self._flowing.discard(request.id)
            del self._streams[request.id]
            self._inbox.put(request.id)

    def reset_prefix_cache(self) -> None:
        """It is done before any later request is taken."""
        self.check()
        self._inbox.put(_ResetPrefixCache())

    def abandon(self, request_id: str) -> None:
        """Aborts a request whose generator no one may be left to close."""
        self._inbox.put(request_id)
        self._put(request_id, _AbandonedError())

    def _run(self) -> None:
        try:
            while True:
                # Take all that is in the inbox. An idle engine waits here for more.
                while not self.engine.busy or not self._inbox.empty():
                    match self._next_message():
                        case Request() as request:
                            try:
                                self.engine.add(request)
                            except RequestError as error:
                                self._events.call_soon_threadsafe(self._put, request.id, error)
                        case str(request_id):
                            self.engine.abort(request_id)
                        case _ResetPrefixCache():
                            self.engine.reset_prefix_cache()
                        case None if self._events.is_closed():
                            return
                if deltas := self.engine.step():
                    self._events.call_soon_threadsafe(self._deliver, deltas)
        except Exception as error:
            log.exception("the engine failed")
            self._events.call_soon_threadsafe(self._fail, error)

    def _next_message(self) -> _Message | None:
        """None if the engine has work of its own, or nobody is left. Meanwhile it learns, and watches the memory."""
        seconds = _IDLE_SECONDS
        may_learn = self.engine.learns
        while not self._events.is_closed():
            with suppress(Empty):
                return self._inbox.get(timeout=seconds)
            self.engine.follow_free_memory()
            if self.engine.busy:
                break
            may_learn = may_learn and self.engine.learn()
            seconds = 0 if may_learn else _IDLE_SECONDS
        return None

    def _put(self, request_id: str, item: Delta | Exception) -> None:
        if request_id in self._streams:
            self._streams[request_id].put(item)

    def _deliver(self, deltas: list[Delta]) -> None:
        for delta in deltas:
            self._put(delta.request_id, delta)

    def _fail(self, error: Exception) -> None:
        self._failure = _in_one_line(error)
        for stream in self._streams.values():
            stream.put(EngineDownError(self._failure))
