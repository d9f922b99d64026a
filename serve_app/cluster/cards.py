"""How many GPUs a server takes, and whether they suffice. This is settled before any weights download."""

import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from coppice.config import ServerConfig
from coppice.doctor.findings import GIB
from coppice.doctor.host import gpu_sizes
from coppice.doctor.link import link_here
from coppice.doctor.memory import Fit
from coppice.doctor.projection import Link
from coppice.doctor.ranks import choose_ranks
from coppice.errors import ConfigError
from coppice.pair import resolve

from .nodes import Node, live_nodes, on_nodes

_FORECAST_ERROR = GIB  # nearer than this, the memory that is free once the weights have loaded decides
log = logging.getLogger("coppice")


def names_a_size(keys: Iterable[Any]) -> bool:
    """Whether a file's args, or the flags that were given, hold tensor_parallel_size."""
    return any(str(key).replace("-", "_") == "tensor_parallel_size" for key in keys)


def fit_to_cards(
    config: ServerConfig,
    gpus: Sequence[int],
    find_link: Callable[[str], Link],
    *,
    choose_size: bool,
    log: logging.Logger = log,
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
    if choose_size and len(gpus) > 1:
        fit, reason = choose_ranks(pair, gpus, partial(find_link, config.link))
        log.info("%s", reason)
    else:
        fit = Fit(pair, gpus)
    for finding in fit.findings():
        if finding.level != "problem":
            log.info("forecast for %s: %s", finding.topic, finding.text)
        elif fit.lacking > _FORECAST_ERROR:
            raise ConfigError(f"{config.model} will not fit. {finding.topic}: {finding.text}")
        else:
            log.warning("warning: %s may not fit. %s: %s", config.model, finding.topic, finding.text)
    return replace(config, tensor_parallel_size=fit.pair.config.tensor_parallel_size)


def _fullest_node() -> Node:
    return max(live_nodes(), key=lambda node: node.gpus)


def cluster_link(setting: str) -> Link:
    """On the node of `cluster_gpus`."""
    return on_nodes([_fullest_node()], link_here, setting)[0]


def cluster_gpus() -> tuple[int, ...]:
    """The bytes of each card on the Ray node that has most. A task that is given no GPU still sees them all."""
    node = _fullest_node()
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
