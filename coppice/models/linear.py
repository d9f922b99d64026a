"""Matrix products with stored weights."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..weights.sources import Weights


class Part(NamedTuple):
    """The rows and columns that one rank takes from a stored matrix."""

    name: str
    shape: tuple[int, int]
    rows: slice = slice(None)
    columns: slice = slice(None)


def frozen(tensor: Tensor) -> nn.Parameter:
    return nn.Parameter(tensor, requires_grad=False)


class Linear(nn.Module):
    def __init__(self, weight: Tensor, parts: tuple[Part, ...] = ()) -> None:
        super().__init__()
        self.weight, self._parts = frozen(weight), parts

    @classmethod
    def read(cls, weights: Weights, *parts: Part) -> "Linear":
        """One product for several stored matrices, stacked by output."""
        pieces = [weights.read(f"{part.name}.weight", part.shape, (part.rows, part.columns)) for part in parts]
        return cls(torch.cat(pieces) if len(pieces) > 1 else pieces[0], parts)

    def pack(self) -> None:
        """Store the weight in the order that products of a few rows read fastest."""
        weight = self.weight
        if weight.is_cuda and self._parts:
            weight.data = weight.T.contiguous().T  # by input: all thread blocks then stream the same rows together
        elif (
            weight.is_cpu
            and weight.dtype == torch.float32
            and not weight.is_mkldnn
            and torch.backends.mkldnn.is_available()
        ):
            self.weight = frozen(torch.ops.mkldnn._reorder_linear_weight(weight, 16))  # BLAS repacks on every call

    def forward(self, x: Tensor, first_output: int = 0) -> Tensor:
        if self.weight.is_mkldnn:
            return torch.ops.mkldnn._linear_pointwise(x, self.weight, None, "none", [], "")[:, first_output:]
        return F.linear(x, self.weight[first_output:] if first_output else self.weight)

    def in_float32(self, x: Tensor) -> Tensor:
        if x.is_cuda and x.dtype != torch.float32:
            return torch.mm(x, self.weight.T, out_dtype=torch.float32)
        return self(x).float()

    def stored(self) -> Iterator[tuple[str, Tensor]]:
        """The matrices under their checkpoint names. They must have been read whole."""
        pieces = self.weight.split([part.shape[0] for part in self._parts])
        return ((f"{part.name}.weight", piece) for part, piece in zip(self._parts, pieces, strict=True))
