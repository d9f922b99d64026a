"""How a model is dealt to tensor-parallel ranks."""

import os
from dataclasses import dataclass, field, replace
from datetime import timedelta
from functools import reduce

import torch
import torch.distributed as dist
from torch import Tensor

from ..errors import ConfigError
from .spec import StackSpec


@dataclass(frozen=True)
class Ranks:
    """This process's place among the ranks, and their collectives."""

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
            backend = "nccl" if device.type == "cuda" else "gloo"
            timeout = timedelta(seconds=seconds)
            dist.init_process_group(backend, f"file://{meeting_file}", timeout, size, rank)
        ranks = cls(rank, size)
        ranks.sum(torch.zeros(1, device=device)).item()  # a broken link shows now, not after the weights load
        return ranks

    def share(self, count: int, width: int = 1) -> slice:
        """This rank's part of `count` items, each `width` wide. Items fewer than the ranks are replicated."""
        each = max(count // self.size, 1)
        first = self.rank * count // self.size
        return slice(first * width, (first + each) * width)

    def sum(self, x: Tensor) -> Tensor:
        if self.in_order and self.size > 2:  # two numbers have one sum
            return x.copy_(reduce(torch.add, self.gather(x[..., None]).float().unbind(-1)))
        if self.size > 1:
            dist.all_reduce(x)
        return x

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
    return replace(
        spec,
        vocab_size=spec.vocab_size // size,
        mlp_size=spec.mlp_size // size,
        attention=replace(attention, heads=attention.heads // size, kv_heads=max(attention.kv_heads // size, 1)),
        delta=delta and replace(delta, key_heads=delta.key_heads // size, value_heads=delta.value_heads // size),
    )
