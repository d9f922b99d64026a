"""Choosing experts, and adding up what they give."""

import torch
from torch import Tensor

from ..layouts import Routes


def route(logits: Tensor, bias: Tensor | None, k: int, normalise: bool, gain: float) -> Routes:
    """Each row's k experts, from float32 logits [R, experts].

    Scores are a softmax or, with a bias, sigmoids; the bias affects the choice and not the weights.
    """
    scores = logits.softmax(1) if bias is None else logits.sigmoid()
    experts = (scores if bias is None else scores + bias).topk(k).indices
    weights = scores.gather(1, experts)
    if normalise:
        weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
    order = experts.flatten().argsort(stable=True)
    bounds = torch.searchsorted(experts.flatten()[order], torch.arange(logits.shape[1] + 1, device=logits.device))
    return Routes(experts.int(), weights * gain, order.int(), bounds.int())


def combine(outputs: Tensor, weights: Tensor, shared: Tensor | None, gate: Tensor | None) -> Tensor:
    """The sum of `outputs` [R * k, H] by `weights` [R, k], plus `shared` [R, H] times any sigmoid of `gate` [R]."""
    total = (outputs.unflatten(0, weights.shape) * weights[..., None]).sum(1)
    if shared is not None:
        total += shared if gate is None else shared * gate.sigmoid()[:, None]
    return total.to(outputs.dtype)
