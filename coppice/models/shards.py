"""How a model is dealt to tensor-parallel ranks."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from datetime import timedelta
from functools import partial, reduce
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from coppice_kernels import Ops

from ..errors import ConfigError
from .linear import Linear
from .spec import StackSpec


class Terms(NamedTuple):
    """A sum over the ranks. If there are two terms, the kernel that norms adds them."""

    ours: Tensor
    theirs: Tensor | None = None


PendingTerms = Callable[[], Terms]  # holds the device's later work until they have arrived


@dataclass(frozen=True)
class Ranks:
    """This process's place among the ranks, and their collectives by NCCL, or on CPU by gloo."""

    rank: int = 0
    size: int = 1
    # Whether to combine the ranks' parts in a fixed order. That of a library's all-reduce depends on the tensor's size.
    in_order: bool = field(default=False, kw_only=True)

    @classmethod
    def join(cls, rank: int, size: int, device: torch.device, meeting_file: str, seconds: float) -> "Ranks":
        """Ranks are on one node, so they meet through a file and talk over loopback."""
        if size > 1:
            for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
                os.environ.setdefault(name, "lo")
            os.environ.setdefault("NCCL_CUMEM_HOST_ENABLE", "0")  # that way to share host memory crashes in containers
            os.environ.setdefault("TORCH_NCCL_DUMP_ON_TIMEOUT", "0")  # it would poll the meeting file, which is deleted
            backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"  # NCCL starts when it is first used
            dist.init_process_group(backend, f"file://{meeting_file}", timedelta(seconds=seconds), size, rank)
        return cls(rank, size)

    def share(self, count: int, width: int = 1) -> slice:
        """This rank's part of `count` items, each `width` wide. Items fewer than the ranks are replicated."""
        each = max(count // self.size, 1)
        first = self.rank * count // self.size
        return slice(first * width, (first + each) * width)

    def is_mine(self, ranks: Tensor) -> Tensor:
        return ranks == self.rank

    def sum(self, x: Tensor) -> Tensor:
        if self.in_order and self.size > 2:  # two numbers have one sum
            return x.copy_(reduce(torch.add, self.gather(x[..., None]).float().unbind(-1)))
        if self.size > 1:
            dist.all_reduce(x)
        return x

    def terms(self, ops: Ops, x: Tensor, last: Linear | None) -> Terms:
        """Of the sum of x, or of its product with `last`, which a link may send while it is being computed."""
        return Terms(self.sum(last(ops, x) if last else x))

    def pieces(self, rows: int) -> int:
        """How many a step's rows should go in, for their sums to travel beside other work by `start_sum`."""
        return 1

    def start_sum(self, x: Tensor) -> PendingTerms:
        return partial(Terms, self.sum(x))

    def broadcast(self, x: Tensor) -> Tensor:
        """Rank 0's x."""
        if self.size > 1:
            dist.broadcast(x, 0)
        return x

    def gather(self, x: Tensor) -> Tensor:
        """Every rank's x, side by side on the last axis."""
        if self.size == 1:
            return x
        parts = [torch.empty_like(x) for _ in range(self.size)]
        dist.all_gather(parts, x)
        return torch.cat(parts, dim=-1)


def _divides(spec: StackSpec, size: int) -> bool:
    counts = [spec.attention.heads, spec.mlp_size, spec.vocab_size]
    if spec.delta:
        counts.append(spec.delta.key_heads)
    if spec.experts:
        counts += [spec.experts.size, spec.experts.shared_size]
    kv_heads = spec.attention.kv_heads
    kv_heads_fit = kv_heads % size == 0 or size % kv_heads == 0  # shared out, or each held by several ranks
    return kv_heads_fit and all(count % size == 0 for count in counts)


def possible_sizes(spec: StackSpec) -> list[int]:
    """The numbers of ranks that can share this stack, rising."""
    return [size for size in range(1, spec.attention.heads + 1) if _divides(spec, size)]


def shard(spec: StackSpec, size: int) -> StackSpec:
    """The sizes of one rank's share."""
    attention = spec.attention
    delta = spec.delta
    if not _divides(spec, size):
        sizes = ", ".join(map(str, possible_sizes(spec)))
        raise ConfigError(
            f"tensor_parallel_size is {size}, which does not divide this model's {attention.heads} query heads, "
            f"{attention.kv_heads} key heads and other sizes; these do: {sizes}"
        )
    if experts := spec.experts:
        shared = experts.shared and replace(experts.shared, size=experts.shared.size // size)
        spec = replace(spec, experts=replace(experts, size=experts.size // size, shared=shared))
    return replace(
        spec,
        vocab_size=spec.vocab_size // size,
        mlp_size=spec.mlp_size // size,
        attention=replace(attention, heads=attention.heads // size, kv_heads=max(attention.kv_heads // size, 1)),
        delta=delta and replace(delta, key_heads=delta.key_heads // size, value_heads=delta.value_heads // size),
    )
