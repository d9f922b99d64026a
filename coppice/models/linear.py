"""Matrix products with stored weights, quantised or not."""

from collections.abc import Iterator, Sequence
from itertools import groupby

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from coppice_kernels import Ops
from coppice_kernels.packing import TILE, Packed, pack, unpack

from ..weights.formats import Codes
from ..weights.sources import Part, Weights

_MOST_CPU_ROWS = 128


def frozen(tensor: Tensor) -> nn.Parameter:
    return nn.Parameter(tensor, requires_grad=False)


def _cpu_product(x: Tensor, weight: Tensor) -> Tensor:
    """oneDNN builds and keeps a kernel for each number of rows, so it is shown only a few such numbers."""
    rows = len(x)
    if rows > _MOST_CPU_ROWS:
        return torch.cat([_cpu_product(part, weight) for part in x.split(_MOST_CPU_ROWS)])
    if padding := -rows % (1 if rows <= 4 else 4 if rows <= 32 else 16):
        x = F.pad(x, (0, 0, 0, padding))
    return torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")[:rows]


class Dense(nn.Module):
    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.weight, self.outputs = frozen(weight), weight.shape[-2]
        self._plain: Tensor | None = None
        self.thin = False

    def settle(self, keep: bool) -> None:
        """Store the weight in the order that products of a few rows read fastest. With `keep`, `matrix` still works."""
        weight = self.weight
        if weight.is_cuda and not (keep or self.thin):
            weight.data = weight.T.contiguous().T  # by input: all thread blocks then stream the same rows together
        elif weight.is_cpu and weight.dtype == torch.float32 and torch.backends.mkldnn.is_available():
            self._plain = weight.data if keep else None
            self.weight = frozen(torch.ops.mkldnn._reorder_linear_weight(weight, 16))  # BLAS repacks on every call

    def matrix(self) -> Tensor:
        return self.weight if self._plain is None else self._plain

    def forward(self, ops: Ops, x: Tensor, first: int = 0) -> Tensor:
        if self.weight.is_mkldnn:
            return _cpu_product(x, self.weight)[:, first:]
        if self.thin:
            return ops.thin_product(x, self.weight)[:, first:]
        return F.linear(x, self.weight[first:] if first else self.weight)


class Quantised(nn.Module):
    def __init__(self, packed: Packed, inputs: int, order: Tensor | None = None) -> None:
        super().__init__()
        self._held = nn.ParameterList(frozen(tensor) for tensor in packed[:2])
        self.packed, self.outputs, self.inputs, self.order = packed, packed.outputs, inputs, order

    def matrix(self) -> Tensor:
        matrix = unpack(self.packed, self.inputs)
        if self.order is None:
            return matrix
        return matrix.new_zeros(self.outputs, int(self.order.max()) + 1).index_add_(1, self.order, matrix)

    def forward(self, ops: Ops, x: Tensor, first: int = 0) -> Tensor:
        packed, tiles = self.packed, first // TILE
        if tiles:
            packed = Packed(packed.words[tiles:], packed.scales[tiles:], packed.outputs - tiles * TILE)
        out = ops.packed_product(x if self.order is None else x.index_select(1, self.order), packed)
        return out[:, first % TILE :] if first % TILE else out


def _form(matrix: Tensor | Codes) -> object:
    """Equal for matrices that can be stacked."""
    if isinstance(matrix, Tensor):
        return None
    order = matrix.order if matrix.order is None else matrix.order.tolist()
    return matrix.bits, matrix.group, matrix.scales.dtype, matrix.zeros is None, order


def stack(matrices: Sequence[Tensor | Codes]) -> list[Dense | Quantised]:
    """Neighbours of one form become one product."""
    blocks: list[Dense | Quantised] = []
    for _, group in groupby(matrices, _form):
        run = list(group)
        if dense := [matrix for matrix in run if isinstance(matrix, Tensor)]:
            blocks.append(Dense(torch.cat(dense) if dense[1:] else dense[0]))
            continue
        codes, scales, zeros, bits, sizes, orders = zip(*run, strict=True)
        packed = pack(
            torch.cat(codes), torch.cat(scales), None if zeros[0] is None else torch.cat(zeros), bits[0], sizes[0]
        )
        blocks.append(Quantised(packed, codes[0].shape[1], orders[0]))
    return blocks


class Linear(nn.Module):
    """Several stored matrices, stacked by output."""

    def __init__(self, blocks: Sequence[Dense | Quantised], parts: tuple[Part, ...] = ()) -> None:
        super().__init__()
        self.blocks, self._parts = list(blocks), parts
        self._registered = nn.ModuleList(blocks)
        for block in blocks[1:]:  # Gated DeltaNet's gates stay unquantised beside a quantised matrix
            if isinstance(block, Dense):
                block.thin = block.outputs <= TILE

    @classmethod
    def read(cls, weights: Weights, *parts: Part) -> "Linear":
        return cls(stack([weights.matrix(part) for part in parts]), parts)

    def settle(self) -> None:
        """A head keeps its rows, which may be the embedding too."""
        for block in self.blocks:
            if isinstance(block, Dense) and not block.weight.is_mkldnn:
                block.settle(keep=not self._parts)

    def matrix(self) -> Tensor:
        """Unquantised."""
        return torch.cat([block.matrix() for block in self.blocks]) if self.blocks[1:] else self.blocks[0].matrix()

    def forward(self, ops: Ops, x: Tensor, first_output: int = 0) -> Tensor:
        if len(self.blocks) == 1:
            return self.blocks[0](ops, x, first_output)
        return torch.cat([block(ops, x) for block in self.blocks], dim=1)[:, first_output:]

    def split(self, ops: Ops, x: Tensor, widths: Sequence[int]) -> list[Tensor]:
        """The result in pieces, each of which lies in one block. This spares joining the blocks."""
        outputs, pieces, at = [block(ops, x) for block in reversed(self.blocks)], [], 0
        for width in widths:
            if at == outputs[-1].shape[1]:
                outputs, at = outputs[:-1], 0
            pieces.append(outputs[-1].narrow(1, at, width))
            at += width
        return pieces

    def in_float32(self, ops: Ops, x: Tensor) -> Tensor:
        if x.is_cuda and x.dtype != torch.float32 and isinstance(self.blocks[0], Dense):
            return torch.mm(x, self.matrix().T, out_dtype=torch.float32)
        return self(ops, x).float()

    def stored(self) -> Iterator[tuple[str, Tensor]]:
        """The matrices under their checkpoint names. They must have been read whole."""
        pieces = self.matrix().split([part.shape[0] for part in self._parts])
        return ((f"{part.name}.weight", piece) for part, piece in zip(self._parts, pieces, strict=True))
