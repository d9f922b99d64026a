"""Matrix products with stored weights, packed or not."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from coppice_kernels import Ops, ops_for
from coppice_kernels.packing import TILE, Codes, Packed, pack
from coppice_kernels.twelve_bits import pack_twelve_bits

from ..devices import store_tightly
from ..weights.sources import Part, Weights

_MOST_CPU_ROWS = 128
LEAST_WEIGHTS_FOR_TWELVE_BITS = 2**23  # a smaller product's time goes to launching it, not to reading it
log = logging.getLogger(__name__)


def frozen(tensor: Tensor) -> nn.Parameter:
    return nn.Parameter(tensor, requires_grad=False)


def _cpu_product(x: Tensor, weight: Tensor) -> Tensor:
    """oneDNN builds and keeps a kernel for each number of rows, so it is shown only a few such numbers."""
    rows = len(x)
    if rows > _MOST_CPU_ROWS:
        return torch.cat([_cpu_product(part, weight) for part in x.split(_MOST_CPU_ROWS)])
    multiple = 1 if rows <= 4 else 4 if rows <= 32 else 16
    if padding := -rows % multiple:
        x = F.pad(x, (0, 0, 0, padding))
    return torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")[:rows]


class Dense(nn.Module):
    """A matrix in the model's dtype. With `keep_rows`, its rows can still be read after `settle`."""

    def __init__(self, weight: Tensor, *, keep_rows: bool = False, thin: bool = False) -> None:
        super().__init__()
        self.weight = frozen(weight)
        self.outputs = weight.shape[-2]
        self.keep_rows = keep_rows
        self.thin = thin
        self._rows: Tensor | None = None

    def settle(self) -> None:
        """Store the weight in the order that products of a few rows read fastest."""
        weight = self.weight
        if weight.is_mkldnn:
            return
        if weight.is_cuda and not (self.keep_rows or self.thin):
            weight.data = weight.T.contiguous().T  # by input: all thread blocks then stream the same rows together
        elif weight.is_cpu and weight.dtype == torch.float32 and torch.backends.mkldnn.is_available():
            self._rows = weight.data if self.keep_rows else None
            self.weight = frozen(torch.ops.mkldnn._reorder_linear_weight(weight, 16))  # BLAS repacks on every call

    def matrix(self) -> Tensor:
        return self.weight if self._rows is None else self._rows

    def forward(self, ops: Ops, x: Tensor, first: int = 0) -> Tensor:
        if self.weight.is_mkldnn:
            return _cpu_product(x, self.weight)[:, first:]
        if self.thin:
            return ops.thin_product(x, self.weight)[:, first:]
        return ops.dense_product(x, self.weight[first:] if first else self.weight)

    def in_float32(self, ops: Ops, x: Tensor) -> Tensor:
        if self.weight.is_mkldnn:
            return self(ops, x)
        return (ops.thin_product if self.thin else ops.dense_product)(x, self.weight, torch.float32)


class PackedBlock(nn.Module):
    """A matrix in one of the formats of `coppice_kernels.packing`. `order` is the input that each column stands for."""

    def __init__(self, packed: Packed, order: Tensor | None = None) -> None:
        super().__init__()
        self.packed = packed
        self.outputs = packed.outputs
        self.order = order
        self._counted = nn.ParameterList(frozen(tensor) for tensor in packed.tensors)

    def matrix(self) -> Tensor:
        dtype = torch.bfloat16 if self.packed.format == "bf12" else torch.float32
        matrix = ops_for(self.packed.words.device).unpack(self.packed, dtype)
        if self.order is None:
            return matrix
        return matrix.new_zeros(self.outputs, int(self.order.max()) + 1).index_add_(1, self.order, matrix)

    def _ordered(self, x: Tensor) -> Tensor:
        return x if self.order is None else x.index_select(1, self.order)

    def forward(self, ops: Ops, x: Tensor, first: int = 0) -> Tensor:
        strip, skipped = divmod(first, TILE)
        out = ops.packed_product(self._ordered(x), self.packed.from_strip(strip) if strip else self.packed)
        return out[:, skipped:] if skipped else out

    def in_float32(self, ops: Ops, x: Tensor) -> Tensor:
        return ops.packed_product(self._ordered(x), self.packed, torch.float32)

    def silu_mul(self, ops: Ops, x: Tensor) -> Tensor:
        return ops.packed_silu_mul(self._ordered(x), self.packed)


Block = Dense | PackedBlock


def _form(matrix: Tensor | Codes) -> object:
    """Equal for matrices that can be stacked."""
    if isinstance(matrix, Tensor):
        return None
    order = None if matrix.order is None else matrix.order.tolist()
    return matrix.format, matrix.group, matrix.scales.dtype, order


def _joined(tensors: Sequence[Tensor | None]) -> Tensor | None:
    present = [tensor for tensor in tensors if tensor is not None]
    return torch.cat(present) if present else None


def stack(matrices: Sequence[Tensor | Codes]) -> list[Block]:
    """Neighbours of one form become one product."""
    blocks: list[Block] = []
    for _, group in groupby(matrices, _form):
        run = list(group)
        if dense := [matrix for matrix in run if isinstance(matrix, Tensor)]:
            blocks.append(Dense(torch.cat(dense) if dense[1:] else dense[0]))
            continue
        coded = [matrix for matrix in run if isinstance(matrix, Codes)]
        whole = coded[0]._replace(
            codes=torch.cat([matrix.codes for matrix in coded]),
            scales=torch.cat([matrix.scales for matrix in coded]),
            zeros=_joined([matrix.zeros for matrix in coded]),
            row_scales=_joined([matrix.row_scales for matrix in coded]),
        )
        blocks.append(PackedBlock(pack(whole), whole.order))
    return blocks


def _in_twelve_bits(block: Block, name: str) -> Block:
    """Or the block as it is, if it would gain nothing."""
    if not isinstance(block, Dense) or block.weight.numel() < LEAST_WEIGHTS_FOR_TWELVE_BITS:
        return block
    packed = pack_twelve_bits(block.weight.data)
    if packed is None:
        log.info("%s stays in 16 bits, since too many of its weights are far smaller than their row's largest", name)
        return block
    return PackedBlock(packed)


def read_matrix(weights: Weights, part: Part) -> Tensor:
    """In the model's dtype, however it is stored."""
    (block,) = stack([weights.matrix(part)])
    return block.matrix().detach().to(weights.dtype)


class Linear(nn.Module):
    """Several stored matrices, stacked by output."""

    def __init__(self, blocks: Sequence[Block], parts: tuple[Part, ...] = ()) -> None:
        super().__init__()
        self.blocks = list(blocks)
        self.outputs = sum(block.outputs for block in blocks)
        self._parts = parts
        self._registered = nn.ModuleList(blocks)
        for block in blocks[1:]:  # Gated DeltaNet's gates stay unquantised beside a quantised matrix
            if isinstance(block, Dense):
                block.thin = block.outputs <= TILE

    @classmethod
    def read(cls, weights: Weights, *parts: Part, keep_rows: bool = False) -> "Linear":
        blocks = stack([weights.matrix(part) for part in parts])
        if weights.shrinking.twelve_bits:
            blocks = [_in_twelve_bits(block, parts[0].name) for block in blocks]
        for block in blocks:
            if isinstance(block, Dense):
                block.keep_rows = keep_rows
        linear = cls(blocks, parts)
        store_tightly(linear.parameters())
        return linear

    @property
    def packed(self) -> Packed | None:
        """The matrix, if the whole product is one `ops.packed_product`."""
        block, *others = self.blocks
        return block.packed if isinstance(block, PackedBlock) and block.order is None and not others else None

    def settle(self) -> None:
        for block in self.blocks:
            if isinstance(block, Dense):
                block.settle()

    def matrix(self) -> Tensor:
        """Unpacked."""
        return torch.cat([block.matrix() for block in self.blocks]) if self.blocks[1:] else self.blocks[0].matrix()

    def forward(self, ops: Ops, x: Tensor, first_output: int = 0) -> Tensor:
        if len(self.blocks) == 1:
            return self.blocks[0](ops, x, first_output)
        return torch.cat([block(ops, x) for block in self.blocks], dim=1)[:, first_output:]

    def split(self, ops: Ops, x: Tensor, widths: Sequence[int]) -> list[Tensor]:
        """The result in pieces. Only a piece that lies in several blocks costs a copy."""
        outputs = [block(ops, x) for block in self.blocks]
        pieces = []
        for width in widths:
            taken = []
            while width:
                taken.append(outputs[0][:, :width])
                outputs[0] = outputs[0][:, width:]
                width -= taken[-1].shape[1]
                if not outputs[0].shape[1]:
                    del outputs[0]
            pieces.append(torch.cat(taken, dim=1) if taken[1:] else taken[0])
        return pieces

    def silu_mul(self, ops: Ops, x: Tensor) -> Tensor:
        """`ops.silu_mul` of the result, which a packed matrix's kernel does itself."""
        block, *others = self.blocks
        if isinstance(block, PackedBlock) and not others:
            return block.silu_mul(ops, x)
        return ops.silu_mul(self(ops, x))

    def in_float32(self, ops: Ops, x: Tensor) -> Tensor:
        """The result, not rounded to the dtype of x."""
        (block,) = self.blocks
        return block.in_float32(ops, x)

    def stored(self) -> Iterator[tuple[str, Tensor]]:
        """The matrices under their checkpoint names. They must have been read whole."""
        pieces = self.matrix().split([part.shape[0] for part in self._parts])
        return ((f"{part.name}.weight", piece) for part, piece in zip(self._parts, pieces, strict=True))


def _packed_blocks(*modules: nn.Module) -> list[PackedBlock]:
    return [block for module in modules for block in module.modules() if isinstance(block, PackedBlock)]


@contextmanager
def unpacked_once(ops: Ops, dtype: torch.dtype, *modules: nn.Module) -> Iterator[None]:
    """Within this, the modules' products share one unpacking of each matrix, however many pieces the rows come in."""
    before = {block: block.packed for block in _packed_blocks(*modules) if block.packed.words.dim() == 5}  # no experts
    try:
        for block, packed in before.items():
            block.packed = packed._replace(unpacked=ops.unpack(packed, dtype))
        yield
    finally:
        for block, packed in before.items():
            block.packed = packed


def _twelve_bit_blocks(model: nn.Module) -> dict[PackedBlock, int]:
    """With the bytes of each when unpacked."""
    blocks = [block for block in _packed_blocks(model) if block.packed.format == "bf12"]
    return {block: block.packed.words.nbytes * 16 // 12 for block in blocks}


def unpackable_bytes(model: nn.Module) -> int:
    return sum(_twelve_bit_blocks(model).values())


def keep_unpacked(ops: Ops, model: nn.Module, budget: int) -> None:
    """Keep 12-bit matrices in 16 bits as well, as far as these bytes go."""
    for block, size in _twelve_bit_blocks(model).items():
        if size <= budget:
            block.packed = block.packed._replace(unpacked=ops.unpack(block.packed, torch.bfloat16))
            budget -= size
