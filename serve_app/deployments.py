"""The Ray Serve application: an API ingress in front of a router that drives the actors."""

import asyncio
from collections import Counter
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from contextvars import Context
from typing import Any

import ray
from fastapi import FastAPI
from ray import serve
from ray.serve.config import RequestRouterConfig

from actors.executor import RayExecutor
from actors.placement import ROUTER_CPUS, Placement, most_node_gpus, place
from coppice import Delta, Engine, Request
from coppice.config import ServerConfig
from coppice.pair import resolve
from coppice.request import RequestLimits
from coppice.text import Tokenizer

from .api import create_app
from .loop import EngineLoop

_MOST_OPEN_REQUESTS = 4096  # the engine queues requests itself
_STATUS_SECONDS = 8
_TOTALS = ("rounds", "preemptions")


class Router:
    """Runs the tree-verify loop for all requests. Its actors share its placement group and end with it."""

    def __init__(self, config: ServerConfig, placement: Placement) -> None:
        self._executor = RayExecutor(resolve(config), placement, ray.util.get_current_placement_group())
        self._loop = EngineLoop(Engine(config, _executor=self._executor))
        self._ping: asyncio.Future[dict[str, dict[str, Any]]] | None = None

    async def limits(self) -> RequestLimits:
        return self._loop.engine.limits

    async def whereabouts(self) -> dict[str, dict[str, Any]]:
        """Callers share a ping, or a hung actor would leave a thread waiting for each."""
        if self._ping is None or self._ping.done():
            self._ping = asyncio.ensure_future(asyncio.to_thread(self._executor.whereabouts))
        return await asyncio.shield(self._ping)

    async def check_health(self) -> None:
        """Serve replaces the replica at once when an actor's death is raised here."""
        await self.whereabouts()
        self._loop.check()

    async def status(self) -> tuple[str, dict[str, int]]:
        await asyncio.wait_for(self.check_health(), _STATUS_SECONDS)
        return serve.get_replica_context().replica_id.unique_id, self._loop.engine.counts()

    async def generate(self, request: Request) -> AsyncGenerator[list[Delta], None]:
        async with aclosing(self._loop.batches(request)) as batches:
            async for deltas in batches:
                yield deltas


class Api:
    """Parses HTTP and tokenises, away from the router's process. It is the routes' `Backend`."""

    def __init__(self, config: ServerConfig, router: Any) -> None:
        self._config, self._router, self._streams = config, router, router.options(stream=True)
        self._limits: RequestLimits | None = None
        self._totals: dict[str, dict[str, int]] = {}  # of every replica so far, so that the sums never fall

    def __serve_build_asgi_app__(self) -> FastAPI:
        return create_app(self._config, self)

    async def limits(self) -> RequestLimits:
        limits = self._limits = self._limits or await self._router.limits.remote()
        return limits

    async def status(self) -> dict[str, Any]:
        """Counts summed over the replicas that answer. It raises if none does."""
        # The public `results_async` gives nothing until all have answered, and one on a lost node never does.
        calls = await self._router.broadcast("status")._fetch_replica_results_async()
        answers = await asyncio.gather(
            *(asyncio.wait_for(call.get_async(), _STATUS_SECONDS) for call in calls), return_exceptions=True
        )
        healthy = dict(answer for answer in answers if not isinstance(answer, BaseException))
        if not healthy:
            raise answers[0]
        sums: Counter[str] = Counter(replicas=len(healthy))
        for replica, counts in healthy.items():
            sums.update(counts)
            self._totals[replica] = {name: counts[name] for name in _TOTALS}
        return {**sums, **{name: sum(totals[name] for totals in self._totals.values()) for name in _TOTALS}}

    async def generate(self, request: Request) -> AsyncGenerator[Delta, None]:
        # In the HTTP request's context, all of its choices would share one Serve request id.
        response, finished = Context().run(self._streams.generate.remote, request), False
        try:
            async for deltas in response:
                finished = deltas[-1].finish_reason is not None
                for delta in deltas:
                    yield delta
        finally:
            if not finished:
                response.cancel()


def application(config: ServerConfig) -> Any:
    resolve(config)
    Tokenizer(config.model, config.chat_template)  # a bad template is reported before any weights load
    placement = place(config, most_node_gpus())
    common = {"max_ongoing_requests": _MOST_OPEN_REQUESTS, "logging_config": {"enable_access_log": False}}
    router = serve.deployment(
        Router,
        ray_actor_options={"num_cpus": ROUTER_CPUS},
        placement_group_bundles=placement.bundles,
        placement_group_strategy="STRICT_PACK",
        request_router_config=RequestRouterConfig(
            request_router_class="serve_app.affinity.ConversationRouter",
            request_router_kwargs={"slots": config.max_num_seqs},
        ),
        health_check_period_s=2,
        health_check_timeout_s=config.step_timeout + 10,
        **common,
    )
    # The ingress holds open streams' tokens, so it goes on the one node whose loss ends the cluster anyway.
    on_head = {"num_cpus": ROUTER_CPUS, "resources": {"node:__internal_head__": 0.001}}
    api = serve.deployment(serve.ingress()(Api), ray_actor_options=on_head, **common)
    return api.bind(config, router.bind(config, placement))


def build(args: Mapping[str, Any]) -> Any:
    """The `import_path` of cluster.yaml; `args` are `coppice serve`'s flags."""
    return application(ServerConfig.from_mapping(args))
