"""Norms and activations."""

import torch.nn.functional as F
from torch import Tensor


def add_norm(
    x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, theirs: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Add x [R, H] to the float32 residual stream. Returns its RMS norm in x's dtype, and the new stream.

    `theirs` is another rank's term of x. Their sum is rounded to the dtype of x, as an all-reduce would round it.
    """
    if theirs is not None:
        x = x + theirs
    stream = x.float() if residual is None else residual + x
    return F.rms_norm(stream, weight.shape, weight, eps).to(x.dtype), stream


def silu_mul(x: Tensor) -> Tensor:
    """SiLU of the first half of each row, times the second half."""
    gate, up = x.chunk(2, dim=-1)
    return F.silu(gate) * up


def gated_norm(x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
    """RMS-norm each head of x [R, heads, D] and multiply by SiLU of gate [R, heads * D]. Returns the gate's shape."""
    return (F.rms_norm(x.float(), weight.shape, weight, eps).flatten(1) * F.silu(gate.float())).to(x.dtype)
