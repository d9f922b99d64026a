"""The target on as many cards as it needs, while it answers prompts, is recorded, or measures a drafter."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ..config import EngineConfig
from ..devices import choose_device
from ..engine.engine import Engine
from ..engine.executor import LocalExecutor
from ..engine.process_executor import ProcessExecutor, Rank
from ..errors import ConfigError
from ..link.member import Member
from ..link.processes import RankProcesses, visible_gpus
from ..link.trial import LinkError, connect
from ..models.decoder import Target
from ..models.shards import Ranks, possible_sizes
from ..pair import Pair
from ..weights.sources import RandomWeights, Shrinking
from ..workers.group import Workers

RANK_SECONDS = 1800  # for a rank to load, or to compile its kernels
_MOST_FOR_WEIGHTS = 0.7  # of a card; the rest is for the cache, a prefill and the drafter that is measured


def card_sizes(config: EngineConfig) -> list[int]:
    """The bytes of each GPU that may be used."""
    count = torch.cuda.device_count() if choose_device(config).type == "cuda" else 0
    return [torch.cuda.get_device_properties(gpu).total_memory for gpu in range(count)]


def free_memory() -> None:
    """Of the engines and students that are done with. Ray Train's workers cannot use what this process has cached."""
    gc.collect()
    torch.cuda.empty_cache()


def target_bytes(pair: Pair) -> int:
    shrinking = Shrinking(pair.numerics.quantization, twelve_bits=False)
    weights = RandomWeights(torch.device("meta"), torch.bfloat16, pair.target.quantisation, shrinking)
    return sum(weight.nbytes for weight in Target(weights, pair.target, Ranks()).parameters())


def fewest_ranks(pair: Pair, cards: list[int]) -> int:
    """That hold the target with room to work; or else as many as there can be."""
    if len(cards) < 2:
        return 1
    needed = target_bytes(pair) / _MOST_FOR_WEIGHTS
    sizes = [size for size in possible_sizes(pair.target.stack) if size <= len(cards)]
    return next((size for size in sizes if size * min(cards[:size]) >= needed), sizes[-1])


@contextmanager
def connected_ranks(config: EngineConfig, kind: type[Member]) -> Iterator[RankProcesses]:
    size = config.tensor_parallel_size
    on_gpu = choose_device(config).type == "cuda"
    try:
        with RankProcesses(visible_gpus(size) if on_gpu else [""] * size, kind) as ranks:
            connect(ranks.start, config.link, size, on_gpu)
            yield ranks
    except LinkError as error:
        raise ConfigError(f"the target failed on its {size} ranks: {error}") from None


@contextmanager
def running_engine(pair: Pair) -> Iterator[Engine]:
    if pair.config.tensor_parallel_size == 1:
        yield Engine(pair.config, _executor=LocalExecutor(Workers.load(pair)))
        return
    with connected_ranks(pair.config, Rank) as ranks:
        yield Engine(pair.config, _executor=ProcessExecutor(ranks, pair))
