"""Which GPU each actor of a replica gets. A replica is one placement group, packed on one node."""

from dataclasses import dataclass
from typing import NamedTuple

from coppice.config import EngineConfig
from coppice.errors import ConfigError

# Ray's CPU counts are bookkeeping, not limits. A small one lets a replica start in a two-core container.
ROUTER_CPUS = 0.1
_SHARED_DRAFTER_GPUS = 0.25


class Place(NamedTuple):
    bundle: int
    gpus: float


@dataclass(frozen=True)
class Placement:
    bundles: list[dict[str, float]]  # the router takes the first
    target: Place
    drafter: Place | None  # None when there is no drafter actor


def place(config: EngineConfig, node_gpus: int) -> Placement:
    """`node_gpus` is the most GPUs that one node has. The drafter gets its own if there is one to spare."""
    split = config.placement == "split" and config.speculation != "off"
    router = {"CPU": ROUTER_CPUS}
    if config.device == "cuda" and not node_gpus:
        raise ConfigError("device is cuda, but no Ray node has a GPU; check `ray status`, or set device to cpu")
    if config.device == "cpu" or not node_gpus:
        return Placement([router], Place(0, 0), Place(0, 0) if split else None)
    if not split:
        return Placement([router, {"GPU": 1}], Place(1, 1), None)
    if node_gpus > 1:
        return Placement([router, {"GPU": 1}, {"GPU": 1}], Place(1, 1), Place(2, 1))
    return Placement([router, {"GPU": 1}], Place(1, 1 - _SHARED_DRAFTER_GPUS), Place(1, _SHARED_DRAFTER_GPUS))
