"""One decoder for every family: the config chooses each layer's mixer, MLP and products."""

from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor, nn

from coppice_kernels.packing import MOST_FEW_ROWS

from ..devices import drafter_dtype, side_by_side
from ..weights.sources import Weights
from .experts import Experts
from .latent import LatentAttention
from .layers import Attention, Batch, BlockConv, GatedDeltaNet, Mlp, Norm
from .linear import unpacked_once
from .residual import Residual
from .rope import Rope
from .shards import Ranks, shard
from .spec import StackSpec, TargetSpec
from .vocabulary import Vocabulary


class Layer(nn.Module):
    def __init__(self, weights: Weights, name: str, spec: StackSpec, ranks: Ranks, number: int) -> None:
        super().__init__()
        self._is_shard = ranks.size > 1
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

    def _whole_mixer(self, batch: Batch, x: Tensor) -> Tensor:
        return self.mixer.out(batch.ops, self.mixer(batch, *self.mixer.first_product(batch.ops, x)))

    def forward(self, batch: Batch, x: Tensor, residual: Residual) -> None:
        """x is the stream after `mixer_norm`. Only the mixer needs all rows at once."""
        ops = batch.ops
        if self.mixer_conv and self.mlp_conv:
            residual.add(self.mixer_conv(ops, partial(self._whole_mixer, batch), x))
            residual.add(self.mlp_conv(ops, partial(self.mlp, ops), residual.normed(self.mlp_norm)))
            return
        with ExitStack() as unpacked:
            projected = self.mixer.first_product(ops, x)
            if self._is_shard and len(x) > MOST_FEW_ROWS:  # one rank alone has better uses for the memory
                # All pieces share one unpacking. It is bound by memory, which the mixer leaves idle.
                later = unpacked_once(ops, x.dtype, self.mixer.out, self.mlp)
                with side_by_side(x.device, partial(unpacked.enter_context, later)):
                    mixed = self.mixer(batch, *projected)
            else:
                mixed = self.mixer(batch, *projected)
            del projected
            for piece in residual.in_pieces(mixed):
                residual.add(piece, self.mixer.out)
            for _ in range(residual.pieces):
                x = residual.normed(self.mlp_norm)
                if isinstance(self.mlp, Mlp):
                    residual.add(self.mlp.gate_up.silu_mul(ops, x), self.mlp.down)
                else:
                    residual.add(self.mlp(ops, x))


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
        tap_dtype = drafter_dtype(x.dtype)
        most_pieces = 2 if self.spec.experts else 4  # each piece reads nearly all experts again
        residual, streams = Residual(batch.ops, self.ranks, x, most_pieces), {}
        for number, norm in enumerate([*(layer.mixer_norm for layer in self.layers), self.norm]):
            x = residual.all_normed(norm)
            if number - 1 in taps:
                streams[number - 1] = residual.value().to(tap_dtype)
            if number < len(self.layers):
                self.layers[number](batch, x, residual)
        if len(self.layers) in taps:
            streams[len(self.layers)] = x.to(tap_dtype)
        return x, torch.cat([streams[tap] for tap in taps], dim=1) if taps else None


class Target(nn.Module):
    def __init__(self, weights: Weights, spec: TargetSpec, ranks: Ranks) -> None:
        super().__init__()
        self.stack = Stack(weights, "model.", spec.stack, ranks)
        self.vocabulary = Vocabulary.read(weights, spec, ranks)
        weights.refuse_unread(spare=("mtp.",))

    def forward(self, batch: Batch, tokens: Tensor, taps: tuple[int, ...]) -> tuple[Tensor, Tensor | None]:
        return self.stack(batch, self.vocabulary.embed(tokens), taps)
