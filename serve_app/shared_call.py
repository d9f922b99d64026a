"""One blocking call for all who want its answer at the same time."""

import asyncio
from collections.abc import Callable
from contextvars import Context
from typing import Generic, TypeVar

T = TypeVar("T")


class SharedCall(Generic[T]):
    """A blocking call that callers join while it lasts, or a hung actor would leave a thread waiting for each."""

    def __init__(self, function: Callable[[], T]) -> None:
        self._function = function
        self._task: asyncio.Task[T] | None = None

    async def __call__(self) -> T:
        if self._task is None or self._task.done():  # it belongs to no one request, hence the empty context
            self._task = asyncio.create_task(asyncio.to_thread(self._function), context=Context())
        return await asyncio.shield(self._task)
