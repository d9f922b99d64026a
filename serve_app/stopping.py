"""Ending open requests with an error of their own, just before Serve would cut them off by killing the ingress."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

GRACE_SECONDS = 20  # for open requests to finish
LAST_WORD_SECONDS = 5  # after that, for their errors to reach the clients
_POLL_SECONDS = 0.2


class StoppingError(RuntimeError):
    def __init__(self) -> None:
        super().__init__("the server is stopping, or is being replaced")


class Deadline:
    """Make and use it on one event loop."""

    def __init__(self, seconds_to_finish: Callable[[], float | None]) -> None:
        """`seconds_to_finish` gives None until the process is told to stop, and then the time until it is killed."""
        self._passed = False
        self._waits: set[asyncio.Timeout] = set()
        self._watching = asyncio.create_task(self._watch(seconds_to_finish))

    async def _watch(self, seconds_to_finish: Callable[[], float | None]) -> None:
        while (seconds := seconds_to_finish()) is None:
            await asyncio.sleep(_POLL_SECONDS)
        await asyncio.sleep(max(seconds - LAST_WORD_SECONDS, seconds / 2))
        self._passed = True
        for wait in self._waits:
            wait.reschedule(0)

    @asynccontextmanager
    async def bound(self) -> AsyncIterator[None]:
        """Raises StoppingError once the time is up, even in the middle of a wait."""
        if self._passed:
            raise StoppingError
        try:
            async with asyncio.timeout(None) as wait:
                self._waits.add(wait)
                try:
                    yield
                finally:
                    self._waits.remove(wait)
        except TimeoutError:
            if wait.expired():
                raise StoppingError from None
            raise
