"""Choosing experts, and adding up what they give."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..layouts import Routes


def route(
    logits: Tensor, bias: Tensor | None, k: int, normalise: bool, gain: float, gate: Tensor | None = None
) -> Routes:
    """Each row's k experts, from float32 logits [R, experts].

    Scores are a softmax or, with a bias, sigmoids; the bias affects the choice and not the weights. With a `gate`
    [R], each row has one more choice: an expert after all the others, whose weight is the gate's sigmoid.
    """
    scores = logits.softmax(1) if bias is None else logits.sigmoid()
    experts = (scores if bias is None else scores + bias).topk(k).indices
    weights = scores.gather(1, experts)
    if normalise:
        weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
    weights, count = weights * gain, logits.shape[1]
    if gate is not None:
        experts = F.pad(experts, (0, 1), value=count)
        weights, count = torch.cat([weights, gate.sigmoid()[:, None]], dim=1), count + 1
    return Routes(experts.int(), weights, *_in_tiles(experts.flatten(), count))


def _in_tiles(experts: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """`Routes.tiles` and `Routes.owners`, from each choice's expert."""
    length, width = Routes.tiles_shape(len(experts), count)
    experts, order = experts.sort(stable=True)
    choice, expert, tile = (torch.arange(n, device=experts.device) for n in (len(experts), count, length))
    before = torch.searchsorted(experts, expert)
    first_tiles = torch.minimum(before, expert + before // width)
    tiles = order.new_full((length * width,), -1)
    tiles[(first_tiles * width - before)[experts] + choice] = order
    return tiles.view(length, width).int(), torch.searchsorted(first_tiles, tile, right=True).int() - 1


def combine(outputs: Tensor, weights: Tensor, shared: Tensor | None, gate: Tensor | None) -> Tensor:
    """The sum of `outputs` [R * k, H] by `weights` [R, k], plus `shared` [R, H] times any sigmoid of `gate` [R]."""
    total = (outputs.unflatten(0, weights.shape) * weights[..., None]).sum(1)
    if shared is not None:
        total += shared if gate is None else shared * gate.sigmoid()[:, None]
    return total.to(outputs.dtype)
