"""The cluster's memory of replicas that failed to start.

Serve tries a replica three times, which for a fault in the config only reads the weights three times. And it does not
try again when the same version is deployed once more, though the user may have mended the cause.
"""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import ray
import torch
from ray.experimental.internal_kv import _internal_kv_get, _internal_kv_put

from coppice.errors import ConfigError

_NAMESPACE = "coppice-failed-starts"
_REMEMBERED_SECONDS = 180  # longer than Serve's retries take, and no more, since another program may free a GPU


def _last(engine: str) -> dict[str, Any]:
    return json.loads(_internal_kv_get(engine, namespace=_NAMESPACE) or "{}")


def next_attempt(engine: str) -> int:
    """A number that changes whenever a replica of this version has failed to start."""
    return _last(engine).get("attempt", -1) + 1


@contextmanager
def starting(engine: str, attempt: int) -> Iterator[None]:
    """Round a replica's start. A fault in the config that this node has just met is raised again at once."""
    last = _last(engine)
    here = {"attempt": attempt, "node": ray.get_runtime_context().get_node_id()}
    if here.items() <= last.items() and last["fault"] and time.time() - last["time"] < _REMEMBERED_SECONDS:
        raise ConfigError(last["fault"])
    try:
        yield
    except Exception as error:
        cause = getattr(error, "cause", error)  # Ray wraps what an actor raises
        fault = str(cause) if isinstance(cause, ConfigError) else None
        if isinstance(cause, torch.OutOfMemoryError):
            fault = "a GPU ran out of memory; end other programs that use it, or lower gpu_memory_utilization"
        _internal_kv_put(engine, json.dumps(here | {"fault": fault, "time": time.time()}), namespace=_NAMESPACE)
        if fault:
            raise ConfigError(fault) from None
        raise
