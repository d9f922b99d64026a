"""The Ray Serve application: an API ingress in front of a router that drives the actors."""

import logging
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

from ray import serve
from ray.serve.config import RequestRouterConfig
from ray.serve.exceptions import RayServeException

import actors
import coppice
import coppice_kernels
from actors.placement import ROUTER_CPUS, most_node_gpus, place
from coppice.config import EngineConfig, ServerConfig
from coppice.errors import ConfigError
from coppice.pair import pinned

from .cluster.cards import cluster_gpus, cluster_link, fit_to_cards, names_a_size
from .cluster.checkup import settings_in
from .cluster.failed_starts import next_attempt
from .cluster.nodes import HEAD, live_nodes, on_nodes
from .cluster.preflight import access_problem, prepare_head, prepare_node
from .cluster.serve_internals import http_host, with_version
from .ingress import Api
from .router import Router
from .stopping import GRACE_SECONDS, LAST_WORD_SECONDS
from .versions import digest, version_of

_MOST_OPEN_REQUESTS = 4096  # the engine queues requests itself
_CODE = [Path(__file__).parent, *(Path(package.__path__[0]) for package in (actors, coppice, coppice_kernels))]


class _RefusedError(ConfigError, RayServeException):
    """Serve reports its own kind of error with no traceback, and does not build the application again for it."""


def application(config: ServerConfig) -> Any:
    """Serve stops the old version only after this has returned, so all that can be checked is checked here."""
    nodes = live_nodes()
    ((config, api_files),) = on_nodes([node for node in nodes if node.is_head], prepare_head, config)
    if problem := access_problem(http_host(), config):
        raise ConfigError(problem)
    config = pinned(config)  # Serve keeps it for every replica that it starts later
    placement = place(config, most_node_gpus())
    gpus = sum(bundle.get("GPU", 0) for bundle in placement.bundles)
    settings = {item.name: getattr(config, item.name) for item in fields(EngineConfig)}
    engine_config = ServerConfig(**settings)  # a router outlives a change to the API's settings, so it gets none
    files, *_ = on_nodes([node for node in nodes if node.gpus >= gpus], prepare_node, engine_config)
    version = version_of(settings, *files, _CODE)
    attempt = next_attempt(version.engine)

    common = {
        "max_ongoing_requests": _MOST_OPEN_REQUESTS,
        "graceful_shutdown_timeout_s": GRACE_SECONDS + LAST_WORD_SECONDS,
        "logging_config": {"enable_access_log": False},
    }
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
    on_head = {"num_cpus": ROUTER_CPUS, "resources": {HEAD: 0.001}}
    api = serve.deployment(serve.ingress()(Api), ray_actor_options=on_head, **common)
    routers = with_version(router, digest(version, attempt)).bind(engine_config, placement, version, attempt)
    return with_version(api, digest(version, vars(config), api_files)).bind(config, routers, version)


def build(args: Mapping[str, Any]) -> Any:
    """The `import_path` of cluster.yaml; `args` are `coppice serve`'s flags."""
    serve_log = logging.getLogger("ray.serve")
    settings = settings_in(args)
    try:
        config = ServerConfig.from_mapping(settings)
        if not settings:  # Ray drops a misspelt `args` before we see it
            serve_log.warning(
                "args is missing, misspelt or empty in the config file, so the default model (%s) is served with the "
                "default settings; check the file with `coppice doctor FILE`",
                config.model,
            )
        if config.device != "cpu":
            config = fit_to_cards(
                config, cluster_gpus(), cluster_link, choose_size=not names_a_size(args), log=serve_log
            )
        return application(config)
    except ConfigError as error:
        raise _RefusedError(str(error)) from None
