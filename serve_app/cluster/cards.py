"""How many GPUs a server takes, and whether they suffice. This is settled before any weights download."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from coppice.config import ServerConfig
from coppice.doctor.findings import GIB
from coppice.doctor.host import gpu_sizes
from coppice.doctor.memory import Fit, fewest_cards
from coppice.errors import ConfigError
from coppice.pair import resolve

from .nodes import live_nodes, on_nodes

_FORECAST_ERROR = GIB  # nearer than this, the memory that is free once the weights have loaded decides
log = logging.getLogger("coppice")


def names_a_size(keys: Iterable[Any]) -> bool:
    """Whether a file's args, or the flags that were given, hold tensor_parallel_size."""
    return any(str(key).replace("-", "_") == "tensor_parallel_size" for key in keys)


def fit_to_cards(
    config: ServerConfig, gpus: Sequence[int], *, choose_size: bool, log: logging.Logger = log
) -> ServerConfig:
    """`gpus` are the bytes of each card. Raises ConfigError if the forecast says that they cannot suffice."""
    if config.device == "cpu" or not gpus:
        return config
    if config.tensor_parallel_size > len(gpus):
        raise ConfigError(
            f"tensor_parallel_size is {config.tensor_parallel_size} and no node has more than {len(gpus)} GPUs; "
            "a replica stays on one node, so lower it"
        )
    pair = resolve(config)
    fit = fewest_cards(pair, gpus) if choose_size else Fit(pair, gpus)
    if choose_size and len(gpus) > 1:
        log.info("%s", fit.choice())
    for finding in fit.findings():
        if finding.level != "problem":
            log.info("forecast for %s: %s", finding.topic, finding.text)
        elif fit.lacking > _FORECAST_ERROR:
            raise ConfigError(f"{config.model} will not fit. {finding.topic}: {finding.text}")
        else:
            log.warning("warning: %s may not fit. %s: %s", config.model, finding.topic, finding.text)
    return replace(config, tensor_parallel_size=fit.pair.config.tensor_parallel_size)


def cluster_gpus() -> tuple[int, ...]:
    """The bytes of each card on the Ray node that has most. A task that is given no GPU still sees them all."""
    node = max(live_nodes(), key=lambda node: node.gpus)
    count = node.gpus
    if not count:
        return ()
    (sizes,) = on_nodes([node], gpu_sizes)
    if len(sizes) < count:
        logging.getLogger("ray.serve").warning(
            "Ray counts %d GPUs on a node where torch finds %d, so no memory is forecast and tensor_parallel_size "
            "is not chosen; set it yourself",
            count,
            len(sizes),
        )
        return ()
    return sizes[:count]
