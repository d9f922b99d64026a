"""The causal depthwise convolution of a Gated DeltaNet layer, along each row's ancestry."""

import torch
import torch.nn.functional as F
from torch import Tensor


def inputs_at(x: Tensor, tails: Tensor, slots: Tensor, sources: Tensor) -> Tensor:
    """[R, K, C]: a row of x for each source that is one, and an entry of the slot's tail for each negative one."""
    return torch.where(sources[..., None] >= 0, x[sources.clamp(min=0)], tails[slots[:, None], sources.clamp(max=-1)])


def tree_conv(
    x: Tensor,
    weight: Tensor,
    tails: Tensor,
    slots: Tensor,
    history: Tensor,
    key_heads: int,
    key_dim: int,
    stash: Tensor | None,
) -> Tensor:
    """Convolve x [R, C] with weight [width, C], apply SiLU, normalise each query and key head, and scale the queries.

    `tails` [slots, width - 1, C] holds each slot's last inputs and is only read. `slots` is [R]. x is copied to the
    first rows of `stash`.
    """
    if stash is not None:
        stash[: len(x)] = x
    return convolve(inputs_at(x, tails, slots, history), x, weight, key_heads, key_dim)


def convolve(earlier: Tensor, x: Tensor, weight: Tensor, key_heads: int, key_dim: int) -> Tensor:
    y = F.silu((earlier.float() * weight[:-1]).sum(1) + x.float() * weight[-1])
    qk = y[:, : 2 * key_heads * key_dim].unflatten(1, (2, key_heads, key_dim))
    qk *= (qk.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
    qk[:, 0] *= key_dim**-0.5
    return y.to(x.dtype)


def commit_conv(tails: Tensor, x: Tensor, slots: Tensor, history: Tensor, last: Tensor, counts: Tensor) -> None:
    """Move the tail of each of `slots` [B] on to end at row `last`, unless its count is 0.

    `tails` and x have a leading axis of layers.
    """
    slots = slots[counts > 0]
    last = last[counts > 0]
    sources = torch.cat([history[last, 1:], last[:, None]], dim=1)
    for layer_tails, layer_x in zip(tails, x, strict=True):
        layer_tails[slots] = inputs_at(layer_x, layer_tails, slots, sources)
