"""The `Router` deployment: the engine, and the actors that it drives."""

import asyncio
import logging
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

import ray
from ray import serve

from actors.executor import RayExecutor
from actors.placement import Placement
from coppice import Delta, Engine, Request
from coppice.config import ServerConfig
from coppice.pair import resolve
from coppice.progress import show_progress
from coppice.request import RequestLimits

from .callers import Callers
from .cluster.failed_starts import starting
from .cluster.summary import summarise
from .loop import AlreadyDownError, EngineDownError, EngineLoop
from .shared_call import SharedCall
from .versions import Version

STATUS_SECONDS = 8
log = logging.getLogger("coppice")


class Router:
    """Runs the tree-verify loop for all requests. Its actors share its placement group and end with it."""

    def __init__(self, config: ServerConfig, placement: Placement, version: Version, attempt: int) -> None:
        show_progress()
        self._version = version
        with starting(version.engine, attempt):
            self._executor = RayExecutor(resolve(config), placement, ray.util.get_current_placement_group())
            log.info("warming up")
            self._loop = EngineLoop(Engine(config, _executor=self._executor), self._executor.is_compiled)
        self._callers = Callers(self._loop.abandon)
        self._ping = SharedCall(self._executor.whereabouts)

    async def record_replica_metadata(self) -> dict[str, str]:
        """Serve hands this to the ingress, which chooses among replicas by it."""
        return self._version._asdict()

    def _check_version(self, version: Version | None) -> None:
        """A config can replace our choice of replica with another, which knows nothing of versions."""
        if version and version.output != self._version.output:
            raise AlreadyDownError("the replica belongs to another version of the application")

    async def limits(self, version: Version | None = None) -> tuple[Version, RequestLimits]:
        self._check_version(version)
        return self._version, self._loop.engine.limits

    async def whereabouts(self) -> dict[str, dict[str, Any]]:
        return await self._ping()

    async def summary(self) -> str:
        return summarise(self._executor.pair, self._executor.size, await self._ping(), self._executor.link)

    async def check_health(self) -> None:
        """No fault here mends itself. Serve replaces a replica at once for a RayActorError, but else checks thrice."""
        try:
            self._loop.check()
            await self._ping()
        except Exception as error:
            raise ray.exceptions.RayActorError(error_msg=str(error)) from error

    async def status(self) -> tuple[str, Version, dict[str, int]]:
        await asyncio.wait_for(self.check_health(), STATUS_SECONDS)
        return serve.get_replica_context().replica_id.unique_id, self._version, self._loop.engine.counts()

    async def reset_prefix_cache(self) -> None:
        self._loop.reset_prefix_cache()

    async def generate(
        self, request: Request, caller: str = "", version: Version | None = None
    ) -> AsyncGenerator[list[Delta] | EngineDownError, None]:
        """A `caller`, which is an actor's id, first gets an empty list to say that a live engine has the request."""
        try:
            self._check_version(version)
            self._loop.check()
            if caller:
                yield []
            with self._callers.waiting_for(request.id, caller):
                async with aclosing(self._loop.batches(request)) as batches:
                    async for deltas in batches:
                        yield deltas
        except EngineDownError as error:  # were it raised, Serve would log a traceback for each request and retry
            yield error
