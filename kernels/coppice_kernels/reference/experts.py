"""Products with the experts that each row chose."""

from torch import Tensor

from ..layouts import Routes
from ..packing import Packed, dequantise
from .pointwise import silu_mul


def expert_product(x: Tensor, weights: Tensor | Packed, routes: Routes, gated: bool = False) -> Tensor:
    """[R * k, N]: each choice's expert, of `weights` [experts, N, K], times its row of x, which is [R] or [R * k].

    If `gated`, it gives `silu_mul` of that.
    """
    experts = routes.experts.flatten()
    x = x.repeat_interleave(len(experts) // len(x), dim=0)
    out = x.new_empty(len(x), weights.outputs if isinstance(weights, Packed) else weights.shape[1])
    for expert in experts.unique().tolist():
        matrix = dequantise(weights.expert(expert)) if isinstance(weights, Packed) else weights[expert]
        out[experts == expert] = x[experts == expert] @ matrix.to(x.dtype).T
    return silu_mul(out) if gated else out
