"""The tensors in which each library stores a quantised matrix [N, K]. Only one rank's share of them is read."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from coppice_kernels.packing import Codes

from .schemes import ALL, Packing, Scheme
from .shares import Share, group_count, regroup
from .tensor_files import FLOATS, Index, TensorFiles

_AWQ_PLACES = (0, 4, 1, 5, 2, 6, 3, 7)  # where in its word each of eight outputs lies
_EVERY = slice(None)


class StoredMatrix:
    """The tensors whose names start with `name`, and the rows and columns wanted from the matrix that they hold."""

    def __init__(
        self, files: TensorFiles, name: str, shape: tuple[int, int], slices: tuple[slice, slice], device: torch.device
    ) -> None:
        self.outputs, self.inputs = shape
        self.rows, self.columns = slices
        self._files = files
        self._name = name
        self._device = device

    def has(self, suffix: str) -> bool:
        return self._files.has(f"{self._name}.{suffix}")

    def read(self, suffix: str, shape: tuple[int, ...], kinds: tuple[str, ...], index: Index) -> Tensor:
        return self._files.read(f"{self._name}.{suffix}", shape, kinds, index).to(self._device)

    def refuse(self, suffix: str, problem: str) -> Exception:
        return self._files.refuse(f"{self._name}.{suffix}", problem, "use another release of these weights")

    def scales(self, suffix: str, block_rows: int, groups: int) -> Tensor:
        """[wanted rows, groups], from a scale for each block. Libraries differ on which axes of length 1 they keep."""
        name = f"{self._name}.{suffix}"
        height = self.outputs if block_rows == ALL else block_rows
        shape = -(-self.outputs // height), groups
        stored_shape = tuple(self._files.shape(name)) if self.has(suffix) else shape
        fits = [size for size in stored_shape if size != 1] == [size for size in shape if size != 1]
        blocks = self._files.read(name, stored_shape if fits else shape, FLOATS).reshape(shape)
        return blocks[torch.arange(self.rows.start, self.rows.stop, device=blocks.device) // height].to(self._device)

    def listed_groups(self, suffix: str, groups: int) -> Tensor | None:
        """Each wanted column's group, if listed. A check reads these too, since not every order is supported."""
        if not self.has(suffix):
            return None
        name = f"{self._name}.{suffix}"
        listed = self._files.read(name, (self.inputs,), ("I32", "I64"), (self.columns,), always=True)
        if listed.min() < 0 or listed.max() >= groups:
            raise self.refuse(suffix, f"names a group outside 0 to {groups - 1}")
        return listed.long()


def _words(wanted: slice, bits: int, word_bits: int = 32) -> slice:
    """The words that hold the `wanted` values."""
    return slice(wanted.start * bits // word_bits, -(-wanted.stop * bits // word_bits))


def _word_count(values: int, bits: int) -> int:
    return _words(slice(0, values), bits).stop


def _unpack(words: Tensor, wanted: slice, bits: int, places: Sequence[int] = ()) -> Tensor:
    """The `wanted` values along the last axis, from the words that `_words` names. The lowest bits come first."""
    places = places or range(8 * words.itemsize // bits)
    values = torch.stack([(words >> bits * place & 2**bits - 1).to(torch.uint8) for place in places], dim=-1)
    return values.flatten(-2)[..., wanted.start % len(places) :][..., : wanted.stop - wanted.start]


def _qzeros(matrix: StoredMatrix, scheme: Scheme, places: Sequence[int] = ()) -> Tensor | None:
    """GPTQ's and AWQ's zero points, or None if all are the middle code. Their libraries use them even under `sym`."""
    if scheme.symmetric and not matrix.has("qzeros"):
        return None
    shape = group_count(scheme, matrix.inputs), _word_count(matrix.outputs, scheme.bits)
    words = matrix.read("qzeros", shape, ("I32",), (_EVERY, _words(matrix.rows, scheme.bits)))
    if scheme.symmetric and words.is_meta:
        return None
    stored = _unpack(words, matrix.rows, scheme.bits, places).T
    middle = 2 ** (scheme.bits - 1)
    # A symmetric quantiser's zero point is the middle code, whether or not its writer took GPTQ's 1 from it.
    if scheme.symmetric and any((stored == middle - offset).all() for offset in {scheme.zero_offset, 0}):
        return None
    return stored + scheme.zero_offset & 2**scheme.bits - 1


def _gptq(matrix: StoredMatrix, scheme: Scheme) -> Share:
    """Words of inputs, [K, N]."""
    groups = group_count(scheme, matrix.inputs)
    shape = _word_count(matrix.inputs, scheme.bits), matrix.outputs
    words = matrix.read("qweight", shape, ("I32",), (_words(matrix.columns, scheme.bits), matrix.rows))
    return Share(
        codes=_unpack(words.T, matrix.columns, scheme.bits),
        scales=matrix.read("scales", (groups, matrix.outputs), FLOATS, (_EVERY, matrix.rows)).T,
        zeros=_qzeros(matrix, scheme),
        groups=matrix.listed_groups("g_idx", groups),
    )


def _awq(matrix: StoredMatrix, scheme: Scheme) -> Share:
    """Words of interleaved outputs, [K, N]."""
    groups = group_count(scheme, matrix.inputs)
    shape = matrix.inputs, _word_count(matrix.outputs, scheme.bits)
    words = matrix.read("qweight", shape, ("I32",), (matrix.columns, _words(matrix.rows, scheme.bits)))
    return Share(
        codes=_unpack(words, matrix.rows, scheme.bits, _AWQ_PLACES).T,
        scales=matrix.read("scales", (groups, matrix.outputs), FLOATS, (_EVERY, matrix.rows)).T,
        zeros=_qzeros(matrix, scheme, _AWQ_PLACES),
    )


def _bytes(matrix: StoredMatrix, kind: str) -> Tensor:
    """Of a matrix that is stored with a byte for each weight."""
    weight = matrix.read("weight", (matrix.outputs, matrix.inputs), (kind,), (matrix.rows, matrix.columns))
    return weight.view(torch.uint8)


def _compressed_int(matrix: StoredMatrix, scheme: Scheme) -> Share:
    """Words of inputs, with zero points in words of outputs; or else both as signed bytes."""
    bits = scheme.bits
    groups = group_count(scheme, matrix.inputs)
    zeros = None
    if matrix.has("weight_packed"):
        shape = matrix.outputs, _word_count(matrix.inputs, bits)
        words = matrix.read("weight_packed", shape, ("I32",), (matrix.rows, _words(matrix.columns, bits)))
        codes = _unpack(words, matrix.columns, bits)
        if not scheme.symmetric:
            shape = _word_count(matrix.outputs, bits), groups
            words = matrix.read("weight_zero_point", shape, ("I32",), (_words(matrix.rows, bits),))
            zeros = _unpack(words.T, matrix.rows, bits).T
    else:
        middle = 2 ** (bits - 1)
        codes = _bytes(matrix, "I8") + middle
        if not scheme.symmetric:
            signed = matrix.read("weight_zero_point", (matrix.outputs, groups), ("I8",), (matrix.rows,))
            zeros = signed.view(torch.uint8) + middle
    scales = matrix.scales("weight_scale", scheme.block_rows, groups)
    return Share(codes, scales, zeros, groups=matrix.listed_groups("weight_g_idx", groups))


def _fp8(matrix: StoredMatrix, scheme: Scheme) -> Share:
    """The scale multiplies, under either name."""
    suffix = "weight_scale_inv" if scheme.packing == "inverse-fp8" else "weight_scale"
    return Share(
        _bytes(matrix, "F8_E4M3"), matrix.scales(suffix, scheme.block_rows, group_count(scheme, matrix.inputs))
    )


def _fp4(matrix: StoredMatrix, scheme: Scheme) -> Share:
    """Two inputs to a byte. ModelOpt multiplies by the matrix's own scale, and compressed-tensors divides by it."""
    is_modelopt = scheme.packing == "modelopt-fp4"
    index = matrix.rows, _words(matrix.columns, 4, word_bits=8)
    pairs = matrix.read(
        "weight" if is_modelopt else "weight_packed", (matrix.outputs, matrix.inputs // 2), ("U8",), index
    )
    shape = matrix.outputs, group_count(scheme, matrix.inputs)
    scales = matrix.read("weight_scale", shape, ("F8_E4M3",), (matrix.rows,)).float()
    if not scales.is_meta and not (scales >= 0).all():
        raise matrix.refuse("weight_scale", "holds a scale that is negative or NaN")
    own = matrix.scales("weight_scale_2" if is_modelopt else "weight_global_scale", ALL, 1)[:, 0].float()
    return Share(_unpack(pairs, matrix.columns, 4), scales, row_scales=own if is_modelopt else 1 / own)


# Each packing's reader, and a tensor that only a quantised matrix has.
_PACKINGS: dict[Packing, tuple[Callable[[StoredMatrix, Scheme], Share], str]] = {
    "gptq": (_gptq, "qweight"),
    "awq": (_awq, "qweight"),
    "compressed-int": (_compressed_int, "weight_scale"),
    "compressed-fp4": (_fp4, "weight_scale"),
    "modelopt-fp4": (_fp4, "weight_scale"),
    "fp8": (_fp8, "weight_scale"),
    "inverse-fp8": (_fp8, "weight_scale_inv"),
}


def read_codes(matrix: StoredMatrix, scheme: Scheme) -> Codes | None:
    """None if this matrix was left unquantised."""
    read, marker = _PACKINGS[scheme.packing]
    if not matrix.has(marker):
        return None
    return regroup(read(matrix, scheme), scheme, matrix.inputs, matrix.columns)
