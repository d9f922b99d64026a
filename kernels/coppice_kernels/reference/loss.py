"""The training loss."""

import torch
from torch import Tensor


def cross_entropy(logits: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
    """Each row's weighted loss [R]. To save memory, logits [R, V] are overwritten with the gradient of the sum."""
    rows = torch.arange(len(logits), device=logits.device)
    log_probs = logits.float().log_softmax(1)
    gradient = log_probs.exp()
    gradient[rows, labels] -= 1
    logits.copy_(gradient * weights[:, None])
    return -log_probs[rows, labels] * weights
