"""The pieces of a decoder layer. Each reads its own shard of the weights when it is built.

A mixer takes the results of its `first_product`, and stops short of its matrix `out`. The layer applies both, since it
has other work to start after the first, and sums the last over the ranks.
"""

from collections.abc import Callable, Iterator
from typing import Protocol

import torch
from torch import Tensor, nn

from coppice_kernels import Ops
from coppice_kernels.layouts import DeltaGates

from ..weights.sources import Part, Weights
from .linear import Linear, frozen
from .shards import Ranks, shard
from .spec import ConvSpec, LayerSpec, StackSpec


class LatentLayer(Protocol):
    """What a batch needs of a latent-attention layer. latent.py holds the layer itself."""

    index: int
    scale: float

    def turn(self, q: Tensor, entry: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]: ...


class Batch(Protocol):
    """How rows relate to each other and to the caches: a prefill, a round's trees, or training blocks."""

    ops: Ops

    def attend(self, layer: "Attention", qkv: Tensor, gate: Tensor | None) -> Tensor: ...

    def attend_latent(self, layer: LatentLayer, q: Tensor, entry: Tensor) -> Tensor: ...

    def recur(self, layer: "GatedDeltaNet", x: Tensor, gates: DeltaGates) -> Tensor: ...


class Norm(nn.Module):
    def __init__(self, weights: Weights, name: str, size: int, eps: float, offset: float = 0.0) -> None:
        super().__init__()
        self._name = f"{name}.weight"
        self._offset = offset
        self.eps = eps
        self.weight = frozen(weights.read(self._name, (size,), exact=True, typical=1 - offset) + offset)

    def forward(
        self, ops: Ops, x: Tensor, residual: Tensor | None, theirs: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        return ops.add_norm(x, residual, self.weight, self.eps, theirs)

    def stored(self) -> Iterator[tuple[str, Tensor]]:
        yield self._name, self.weight - self._offset


class Mlp(nn.Module):
    def __init__(self, weights: Weights, name: str, size: int, hidden: int, ranks: Ranks) -> None:
        super().__init__()
        mine = ranks.share(size)
        shape = (size, hidden)
        self.gate_up = Linear.read(
            weights, Part(f"{name}.gate_proj", shape, mine), Part(f"{name}.up_proj", shape, mine)
        )
        self.down = Linear.read(weights, Part(f"{name}.down_proj", shape[::-1], columns=mine))

    def forward(self, ops: Ops, x: Tensor) -> Tensor:
        return self.down(ops, self.gate_up.silu_mul(ops, x))


class BlockConv(nn.Module):
    """A short causal convolution within each block, before and after a sublayer. The sublayer's input adjusts both."""

    def __init__(self, weights: Weights, name: str, spec: ConvSpec, hidden: int) -> None:
        super().__init__()
        self._spec = spec
        groups = hidden // spec.group
        self.base = frozen(weights.read(f"{name}.base_kernel", (2, spec.width, hidden)).unflatten(2, (groups, -1)))
        self.adjust = Linear.read(
            weights, Part(f"{name}.kernel_projection", (2 * spec.width * groups, hidden), delicate=True)
        )

    def _convolve(self, x: Tensor, kernel: Tensor) -> Tensor:
        x = x.unflatten(0, kernel.shape[:2])
        out = x * kernel[:, :, 0]
        for back in range(1, self._spec.width):
            out[:, back:].addcmul_(x[:, :-back], kernel[:, back:, back])
        return out.flatten(0, 1)

    def forward(self, ops: Ops, sublayer: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        changes = self.adjust(ops, x).reshape(-1, self._spec.block_size, *self.base.shape[:3], 1)
        before, after = (self.base + changes).flatten(4).unbind(2)
        return self._convolve(sublayer(self._convolve(x, before)), after)


class Attention(nn.Module):
    def __init__(self, weights: Weights, name: str, spec: StackSpec, ranks: Ranks, kind: LayerSpec, index: int) -> None:
        super().__init__()
        whole = spec.attention
        hidden = spec.hidden_size
        dim = spec.attention.head_dim
        self.spec = shard(spec, ranks.size).attention
        self.kind = kind
        self.index = index
        self.eps = spec.eps
        mine = ranks.share(whole.heads)
        if whole.gated:  # each head's query rows are followed by its gate rows
            halves = [
                Part(f"{name}.q_proj", (2 * whole.heads * dim, hidden), slice(i * dim, (i + 1) * dim))
                for i in range(2 * mine.start, 2 * mine.stop)
            ]
            queries = halves[::2]
            gates = halves[1::2]
        else:
            queries = [Part(f"{name}.q_proj", (whole.heads * dim, hidden), ranks.share(whole.heads, dim))]
            gates = []
        kv = [Part(f"{name}.{x}_proj", (whole.kv_heads * dim, hidden), ranks.share(whole.kv_heads, dim)) for x in "kv"]
        self.qkv = Linear.read(weights, *queries, *kv, *gates)
        self.out = Linear.read(
            weights, Part(f"{name}.o_proj", (hidden, whole.heads * dim), columns=ranks.share(whole.heads, dim))
        )
        self.q_norm, self.k_norm = (
            Norm(weights, f"{name}.{x}_norm", dim, spec.eps, spec.norm_offset) if whole.head_norm else None
            for x in "qk"
        )

    @property
    def head_norms(self) -> tuple[Tensor | None, Tensor | None, float]:
        """The norm arguments of `rotate_store`."""
        if self.q_norm is None or self.k_norm is None:
            return None, None, self.eps
        return self.q_norm.weight, self.k_norm.weight, self.eps

    def keys_and_values(self, ops: Ops, x: Tensor) -> Tensor:
        """[rows, 2 * kv_heads, head_dim], before norm and rotation. A drafter's context needs no queries."""
        spec = self.spec
        return self.qkv(ops, x, spec.heads * spec.head_dim).unflatten(1, (-1, spec.head_dim))[:, : 2 * spec.kv_heads]

    def first_product(self, ops: Ops, x: Tensor) -> list[Tensor]:
        return [self.qkv(ops, x)]

    def forward(self, batch: Batch, projected: Tensor) -> Tensor:
        spec = self.spec
        width = (spec.heads + 2 * spec.kv_heads) * spec.head_dim
        qkv, gate = (projected[:, :width], projected[:, width:]) if spec.gated else (projected, None)
        return batch.attend(self, qkv.unflatten(1, (-1, spec.head_dim)), gate)


class GatedDeltaNet(nn.Module):
    def __init__(self, weights: Weights, name: str, spec: StackSpec, ranks: Ranks, index: int) -> None:
        super().__init__()
        whole = spec.delta
        mine = shard(spec, ranks.size).delta
        hidden = spec.hidden_size
        assert whole and mine
        self.spec = mine
        self.index = index
        key_width = whole.key_heads * whole.key_dim
        value_width = whole.value_heads * whole.value_dim
        heads = ranks.share(whole.value_heads)
        keys = ranks.share(key_width)
        values = ranks.share(value_width)
        channels = [
            slice(base + cut.start, base + cut.stop)
            for base, cut in ((0, keys), (key_width, keys), (2 * key_width, values))
        ]
        parts = []
        for output in "qkvzab":
            tensor, height, rows = whole.stored_rows(output, ranks.share(whole.key_heads))
            parts += [Part(f"{name}.{tensor}", (height, hidden), run, delicate=output in "ab") for run in rows]
        self.project = Linear.read(weights, *parts)
        self._widths = [mine.channels, mine.value_heads * mine.value_dim, mine.value_heads, mine.value_heads]
        filters = [
            weights.read(f"{name}.conv1d.weight", (whole.channels, 1, whole.conv_width), (cut,), exact=True)
            for cut in channels
        ]
        self.conv = frozen(torch.cat(filters)[:, 0].T.contiguous())
        self.a_log, self.dt_bias = (
            frozen(weights.read(f"{name}.{x}", (whole.value_heads,), (heads,), exact=True))
            for x in ("A_log", "dt_bias")
        )
        self.norm = Norm(weights, f"{name}.norm", whole.value_dim, spec.eps)
        self.out = Linear.read(weights, Part(f"{name}.out_proj", (hidden, value_width), columns=values))

    def first_product(self, ops: Ops, x: Tensor) -> list[Tensor]:
        return self.project.split(ops, x, self._widths)

    def forward(self, batch: Batch, qkv: Tensor, z: Tensor, a: Tensor, b: Tensor) -> Tensor:
        mixed = batch.recur(self, qkv, DeltaGates(a, b, self.a_log, self.dt_bias))
        return batch.ops.gated_norm(mixed, z, self.norm.weight, self.norm.eps)
