"""`coppice doctor --speed`."""

import json
import logging

from ..config import EngineConfig
from ..doctor.host import Host
from ..doctor.link import link_here
from ..doctor.memory import Fit
from ..doctor.projection import HOST_MEMORY
from ..doctor.ranks import choose_ranks
from ..doctor.speed import Load, in_words, machine, measured, projected
from ..errors import ConfigError
from ..pair import Pair, resolve

log = logging.getLogger(__name__)


def fit_to(pair: Pair, host: Host, *, size_given: bool, is_planned: bool) -> Fit:
    """With the ranks that a server would take. With `is_planned`, the host's cards are not really there."""
    config = pair.config
    if config.tensor_parallel_size > len(host.gpus):
        raise ConfigError(
            f"tensor_parallel_size is {config.tensor_parallel_size} and there are {len(host.gpus)} GPUs; lower it"
        )
    if size_given or len(host.gpus) == 1:
        fit = Fit(pair, host.gpus)
    else:
        fit, _ = choose_ranks(pair, host.gpus, lambda: HOST_MEMORY if is_planned else link_here(config.link))
    if not fit.tokens:
        raise ConfigError(f"{config.model} will not fit these GPUs; {fit.advice()}")
    return fit


def run(config: EngineConfig, load: Load, host: Host, *, size_given: bool, is_planned: bool, as_json: bool) -> None:
    pair = resolve(config)
    longest = pair.capacity.longest
    on_gpu = bool(host.gpus) and (is_planned or config.device != "cpu")
    if on_gpu:
        fit = fit_to(pair, host, size_given=size_given, is_planned=is_planned)
        pair, longest = fit.pair, fit.tokens
    context = load.tokens(longest, on_gpu)
    if is_planned:
        report = projected(pair, load, context, host.gpus[0])
    else:
        log.info("loading the model to time its rounds; nothing else should be using the device")
        report = measured(pair, load, context)
    print(json.dumps(report | machine(host)) if as_json else "\n".join(in_words(report)))
