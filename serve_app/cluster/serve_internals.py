"""All that we use of Serve's private parts. pyproject.toml holds Ray to the release that these were tested with."""

from typing import Any

import ray
from ray.serve._private.config import DeploymentConfig
from ray.serve.context import _get_global_client


class _KeepsItsVersion(DeploymentConfig):
    def __setattr__(self, name: str, value: Any) -> None:
        if name != "version":
            super().__setattr__(name, value)


def with_version(deployment: Any, version: str) -> Any:
    """Its replicas are replaced only when `version` changes. Serve's own version changes with any of the `args`."""
    config = deployment._deployment_config
    config.version = version
    object.__setattr__(config, "__class__", _KeepsItsVersion)
    return deployment


def http_host() -> str | None:
    """Where Serve's proxies listen, which a later config cannot change. None if Serve has not started."""
    client = _get_global_client(raise_if_no_controller_running=False)
    return client and client.http_config.host


def seconds_to_finish() -> float | None:
    """In a replica that has been told to stop, the time that it was given. Serve has no hook for that moment."""
    worker = ray._private.worker.global_worker
    replica = worker.actors[worker.actor_id]._replica_impl
    return replica._deployment_config.graceful_shutdown_timeout_s if replica._shutting_down else None
