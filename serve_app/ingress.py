"""The `Api` deployment: HTTP and text, in front of the routers of its own version."""

import asyncio
from collections import Counter
from collections.abc import AsyncGenerator
from contextvars import Context
from typing import Any

import ray
from fastapi import FastAPI

from coppice import ConfigError, Delta, Request
from coppice.config import ServerConfig
from coppice.request import RequestLimits

from .cluster.preflight import access_problem
from .cluster.serve_internals import http_host, seconds_to_finish
from .http.api import create_app
from .loop import EngineDownError
from .resume import NotTakenError
from .router import STATUS_SECONDS
from .shared_call import SharedCall
from .stopping import Deadline, StoppingError
from .versions import Version, usable

_TOTALS = ("rounds", "mixed_steps", "preemptions", "learning_rounds", "learning_heads")


class Api:
    """Parses HTTP and tokenises, away from the router's process. It is the routes' `Backend`."""

    def __init__(self, config: ServerConfig, router: Any, version: Version) -> None:
        if problem := access_problem(http_host(), config):  # a program may build the application before Serve starts
            raise ConfigError(problem)
        self._version = version
        self._deadline = Deadline(seconds_to_finish)
        self._config = config
        self._router = router
        self._streams = router.options(stream=True)
        self._actor_id = ray.get_runtime_context().get_actor_id()
        self._limits: RequestLimits | None = None
        self._totals: dict[str, dict[str, int]] = {}  # of every replica so far, so that the sums never fall
        self._statuses = SharedCall(self._ask_replicas)

    def __serve_build_asgi_app__(self) -> FastAPI:
        return create_app(self._config, self)

    async def limits(self) -> RequestLimits:
        if self._limits:
            return self._limits
        async with self._deadline.bound(), asyncio.timeout(self._config.recovery_timeout):
            version, limits = await self._router.limits.remote(version=self._version)
        if version == self._version:  # and not that of a replica that only stands in
            self._limits = limits
        return limits

    async def summary(self) -> str:
        return await self._router.summary.remote()

    def _ask_replicas(self) -> list[Any]:
        """At its timeout, `results` keeps the answers that came, whereas `results_async` drops them all."""
        return self._router.broadcast("status").results(timeout_s=STATUS_SECONDS, return_exceptions=True)

    async def status(self) -> dict[str, Any]:
        """Counts summed over the replicas that answer, of those that requests may go to. It raises if none does."""
        answers = await self._statuses()
        answered = [answer for answer in answers if not isinstance(answer, BaseException)]
        ours = usable({replica: version for replica, version, _ in answered}, self._version)
        healthy = {replica: counts for replica, _, counts in answered if replica in ours}
        if not healthy:
            raise EngineDownError("no replica of this version is running") if answered else answers[0]
        sums: Counter[str] = Counter(replicas=len(healthy))
        for replica, counts in healthy.items():
            sums.update(counts)
            self._totals[replica] = {name: counts[name] for name in _TOTALS if name in counts}
        totals: Counter[str] = Counter()
        for counts in self._totals.values():
            totals.update(counts)
        return {**sums, **totals}

    async def reset_prefix_cache(self) -> None:
        """On every replica. It raises if one does not answer."""
        await asyncio.to_thread(lambda: self._router.broadcast("reset_prefix_cache").results(timeout_s=STATUS_SECONDS))

    async def generate(self, request: Request) -> AsyncGenerator[Delta, None]:
        # In the HTTP request's context, all of its choices would share one Serve request id.
        response = Context().run(self._streams.generate.remote, request, self._actor_id, version=self._version)
        taken = False
        finished = False
        try:
            while True:
                async with self._deadline.bound():
                    deltas = await anext(response, None)
                if deltas is None:
                    return
                if finished := isinstance(deltas, EngineDownError):
                    raise deltas
                taken = True
                for delta in deltas:
                    finished = delta.finish_reason is not None
                    yield delta
        except Exception as error:
            if taken or isinstance(error, StoppingError):
                raise
            raise NotTakenError(str(error)) from error
        finally:
            if not finished:
                response.cancel()
