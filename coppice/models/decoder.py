"""One decoder for every family: the config chooses each layer's mixer, MLP and products."""

from functools import partial

import torch
from torch import Tensor, nn

from coppice_kernels import Ops

from ..devices import drafter_dtype
from ..weights.sources import Weights
from .experts import Experts
from .latent import LatentAttention
from .layers import Attention, Batch, BlockConv, GatedDeltaNet, Mlp, Norm
from .rope import Rope
from .shards import Ranks, shard
from .spec import StackSpec, TargetSpec
from .vocabulary import Vocabulary


class Layer(nn.Module):
    def __init__(self, weights: Weights, name: str, spec: StackSpec, ranks: Ranks, number: int) -> None:
        super().__init__()
        kind = spec.layers[number]
        index = sum(earlier.recurrent == kind.recurrent for earlier in spec.layers[:number])  # its place in its cache
        self.mixer_norm, self.mlp_norm = (
            Norm(weights, f"{name}.{x}_layernorm", spec.hidden_size, spec.eps, spec.norm_offset)
            for x in ("input", "post_attention")
        )
        self.mixer = (
            GatedDeltaNet(weights, f"{name}.linear_attn", spec, ranks, index)
            if kind.recurrent
            else LatentAttention(weights, f"{name}.self_attn", spec, ranks, index)
            if spec.attention.latent
            else Attention(weights, f"{name}.self_attn", spec, ranks, kind, index)
        )
        self.mlp = (
            Experts(weights, f"{name}.mlp", spec, ranks)
            if kind.sparse
            else Mlp(weights, f"{name}.mlp", spec.mlp_size, spec.hidden_size, ranks)
        )
        self.mixer_conv, self.mlp_conv = (
            spec.conv and BlockConv(weights, f"{name}.{x}_conv", spec.conv, spec.hidden_size)
            for x in ("attention", "mlp")
        )

    def mix(self, batch: Batch, x: Tensor) -> Tensor:
        return self.mixer_conv(batch.ops, partial(self.mixer, batch), x) if self.mixer_conv else self.mixer(batch, x)

    def feed(self, ops: Ops, x: Tensor) -> Tensor:
        return self.mlp_conv(ops, partial(self.mlp, ops), x) if self.mlp_conv else self.mlp(ops, x)


class Stack(nn.Module):
    """Layers and the final norm."""

    def __init__(self, weights: Weights, prefix: str, spec: StackSpec, ranks: Ranks) -> None:
        super().__init__()
        self.spec, self.ranks = shard(spec, ranks.size), ranks
        self.rope = Rope(spec.attention, weights.device)
        self.layers = [Layer(weights, f"{prefix}layers.{i}", spec, ranks, i) for i in range(len(spec.layers))]
        self._registered = nn.ModuleList(self.layers)
        self.norm = Norm(weights, f"{prefix}norm", spec.hidden_size, spec.eps, spec.norm_offset)

    def forward(self, batch: Batch, x: Tensor, taps: tuple[int, ...] = ()) -> tuple[Tensor, Tensor | None]:
        """The normed output, and the residual stream after each tapped layer, side by side."""
        ops, residual, streams = batch.ops, None, {}
        for number, layer in enumerate(self.layers):
            x, residual = layer.mixer_norm(ops, x, residual)
            if number - 1 in taps:
                streams[number - 1] = residual
            x, residual = layer.mlp_norm(ops, self.ranks.sum(layer.mix(batch, x)), residual)
            x = self.ranks.sum(layer.feed(ops, x))
        x, streams[len(self.layers) - 1] = self.norm(ops, x, residual)
        streams[len(self.layers)] = x
        return x, torch.cat([streams[tap] for tap in taps], dim=1).to(drafter_dtype(x.dtype)) if taps else None


class Target(nn.Module):
    def __init__(self, weights: Weights, spec: TargetSpec, ranks: Ranks) -> None:
        super().__init__()
        self.stack = Stack(weights, "model.", spec.stack, ranks)
        self.vocabulary = Vocabulary.read(weights, spec, ranks)
        weights.refuse_unread(spare=("mtp.",))

    def forward(self, batch: Batch, tokens: Tensor, taps: tuple[int, ...]) -> tuple[Tensor, Tensor | None]:
        return self.stack(batch, self.vocabulary.embed(tokens), taps)
