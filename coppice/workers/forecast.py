"""What each process will hold on its GPU, from the real workers built on the meta device. No weights are read."""

from dataclasses import replace
from typing import NamedTuple

import torch

from ..models.shards import Ranks
from ..pair import Pair
from ..steps.reports import MemoryReport
from .base import Worker
from .group import load_drafter
from .images import ImageEncoder
from .memory import LATE_CUDA_BYTES
from .target import TargetWorker

_MIB = 2**20
_CONTEXT_BYTES = 600 * _MIB  # CUDA's own in each process, once the weights have loaded
_NCCL_BYTES = 600 * _MIB
_PACKING_BYTES = 768 * _MIB  # for the block of rows that is being packed or quantised
_META = torch.device("meta")


class Usage(NamedTuple):
    """One process's memory, in bytes."""

    weights: int
    states: int  # recurrent states, rings and a round's scratch
    graphs: int
    working: int  # for the longest prefill, or for capturing the largest graph
    cuda: int  # the context, the kernels' code and the graphs themselves
    nccl: int
    page_bytes: int  # for each page of the cache
    loading: int  # what loading takes beyond the weights, and gives back

    @property
    def fixed(self) -> int:
        """All but the cache."""
        return self.weights + self.states + self.graphs + self.working + self.cuda + self.nccl

    @property
    def while_loading(self) -> int:
        return self.weights + self.loading + _CONTEXT_BYTES + self.nccl

    def report(self, card: int, allowed_bytes: int) -> MemoryReport:
        """For `size_cache`, as if nothing had loaded yet."""
        return MemoryReport(str(card), True, allowed_bytes, self.fixed, self.page_bytes)


class Forecast(NamedTuple):
    ranks: list[Usage]
    drafter: Usage | None  # of the drafter's own process, if it has one


def _weight_bytes(*modules: torch.nn.Module) -> int:
    return sum(parameter.nbytes for parameter in torch.nn.ModuleList(modules).parameters())


def _usage(workers: list[Worker], weights: int, nccl: int, loading: int) -> Usage:
    states, graphs, working, page_bytes = map(sum, zip(*(worker.needs() for worker in workers), strict=True))
    cuda = _CONTEXT_BYTES + LATE_CUDA_BYTES * len(workers)
    return Usage(weights, states, graphs, working, cuda, nccl, page_bytes, loading + _PACKING_BYTES)


def forecast(pair: Pair) -> Forecast:
    config = replace(pair.config, load_format="dummy")
    pair = replace(pair, config=config)
    size = config.tensor_parallel_size
    nccl = _NCCL_BYTES if size > 1 else 0
    target = TargetWorker(pair, _META, Ranks(0, size))
    weights = _weight_bytes(target.model)
    head_bytes = pair.target.stack.vocab_size * pair.target.stack.hidden_size * target.dtype.itemsize
    by_rank = []
    # Ranks differ only in that the first taps hidden states and the last has the tower. This ends as rank 0.
    for rank in reversed(range(size)):
        target.ranks = Ranks(rank, size)
        target.images = ImageEncoder(pair, _META, target.dtype, target.ranks)
        by_rank.append(_usage([target], weights + target.images.weight_bytes, nccl, loading=head_bytes // size))
    first, *others = reversed(by_rank)
    if pair.drafter is None:
        return Forecast([first, *others], None)

    fused = config.placement == "fused"
    drafter = load_drafter(pair, _META, target.model.vocabulary if fused and size == 1 else None)
    modules = [value for value in vars(drafter).values() if isinstance(value, torch.nn.Module)]
    loading = 3 * head_bytes  # the embedding, the head, and its codes before they are packed
    if pair.speculation.method.copies_alone:
        loading = head_bytes // size
    if fused:
        weights = _weight_bytes(target.model, *modules) + target.images.weight_bytes
        first = _usage([target, drafter], weights, nccl, loading)
        return Forecast([first, *others], None)
    return Forecast([first, *others], _usage([drafter], _weight_bytes(*modules), 0, loading))
