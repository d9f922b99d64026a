"""Where tensors come from. Layers ask by name and shape for the slice they need."""

import re
import zlib
from abc import ABC, abstractmethod
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from coppice_kernels.packing import Codes

from ..errors import ConfigError
from .packings import StoredMatrix, read_codes
from .quantise import quantise
from .schemes import Quantisation
from .shares import WEIGHT_SIZE, random_share, regroup
from .tensor_files import FLOATS, Index, TensorFiles

# Text decoding needs no vision tower, RoPE rates are computed, and an MTP head is read only if it drafts.
_UNUSED_PREFIXES = ("model.visual.", "visual.", "vision_tower.", "model.vision_tower.", "mm_projector.")
_UNUSED_SUFFIX = ".rotary_emb.inv_freq"
# In a quantised checkpoint: what rounds activations and caches, which stay in the model's dtype here, and
# compressed-tensors' note of a shape.
_READ_PAST = re.compile(
    r".*\.((input|output|activation|q|k|v|kv)_(scale|global_scale|zero_point)|[kv]_proj\.[kv]_bias|weight_shape)"
)


class Part(NamedTuple):
    """The rows and columns that one rank takes from a stored matrix."""

    name: str
    shape: tuple[int, int]
    rows: slice = slice(None)
    columns: slice = slice(None)
    delicate: bool = False  # small or sensitive, so never quantised by us
    expert: tuple[int, int] | None = None  # its number and the count, in a tensor that stacks them

    @property
    def slices(self) -> tuple[slice, slice]:
        return slice(*self.rows.indices(self.shape[0])[:2]), slice(*self.columns.indices(self.shape[1])[:2])


class Shrinking(NamedTuple):
    """What is done, as they load, to the matrices that a checkpoint stores unquantised."""

    quantise: str | None = None  # to fp8 or int4
    twelve_bits: bool = False  # for those that stay bfloat16


UNSHRUNK = Shrinking()


class Weights(ABC):
    def __init__(
        self,
        device: torch.device,
        dtype: torch.dtype,
        stored_as: Quantisation | None = None,
        shrinking: Shrinking = UNSHRUNK,
    ) -> None:
        self.device = device
        self.dtype = dtype
        self.shrinking = shrinking
        self._stored_as = stored_as
        self._on_meta: dict[object, Tensor | Codes] = {}

    def read(
        self,
        name: str,
        shape: tuple[int, ...],
        index: Index = (slice(None),),
        *,
        exact: bool = False,
        typical: float = 0.0,
    ) -> Tensor:
        """Part of a tensor, in the model's dtype or, if `exact`, in float32. Random weights lie around `typical`."""
        part = self._read(name, shape, index, typical)
        return part.to(self.device, torch.float32 if exact else self.dtype, copy=True).contiguous()

    def matrix(self, part: Part) -> Tensor | Codes:
        """On the meta device unpacking is slow and gives only shapes, so one head's rows stand for every other's."""
        if self.device.type != "meta":
            return self._matrix(part)
        rows, columns = part.slices
        key = part.name, part.shape, part.delicate, rows.stop - rows.start, columns.start, columns.stop
        if key not in self._on_meta:
            self._on_meta[key] = self._matrix(part)
        return self._on_meta[key]

    def _matrix(self, part: Part) -> Tensor | Codes:
        if part.expert:
            number, count = part.expert
            matrix = self.read(part.name, (count, *part.shape), (slice(number, number + 1), *part.slices))[0]
        elif self._stored_as and (codes := self._codes(part, self._stored_as)):
            return codes
        else:
            matrix = self.read(f"{part.name}.weight", part.shape, part.slices)
        if self.shrinking.quantise and not part.delicate:
            return quantise(self.shrinking.quantise, part.name, matrix)
        return matrix

    @abstractmethod
    def _read(self, name: str, shape: tuple[int, ...], index: Index, typical: float) -> Tensor: ...

    @abstractmethod
    def _codes(self, part: Part, form: Quantisation) -> Codes | None:
        """None if this matrix is not quantised."""

    @abstractmethod
    def has(self, name: str) -> bool:
        """For tensors that a checkpoint may lack."""

    @abstractmethod
    def check_like(self, part: Part, checked: Part) -> bool:
        """Whether `part` is stored just as one that was read. It then counts as read, at a hundredth of the cost."""

    @abstractmethod
    def refuse_unread(self, spare: tuple[str, ...] = (), within: str = "") -> None:
        """Fail if a tensor whose name starts with `within`, and with none of `spare`, was never asked for."""


class RandomWeights(Weights):
    """Seeded by name, so that every process makes the same tensor."""

    _embedding_size = WEIGHT_SIZE

    def _generator(self, name: str) -> torch.Generator | None:
        return (
            None if self.device.type == "meta" else torch.Generator(self.device).manual_seed(zlib.crc32(name.encode()))
        )

    def _read(self, name: str, shape: tuple[int, ...], index: Index, typical: float) -> Tensor:
        tensor = torch.empty(shape, device=self.device, dtype=self.dtype)
        if generator := self._generator(name):
            size = self._embedding_size if name == "model.embed_tokens.weight" else WEIGHT_SIZE
            tensor.normal_(typical, size, generator=generator)
        return tensor[index]

    def _codes(self, part: Part, form: Quantisation) -> Codes | None:
        scheme = form.scheme(part.name)
        is_left_by_releases = part.delicate and part.name != "lm_head"
        if scheme is None or is_left_by_releases or form.skips(part.name):
            return None
        share = random_share(scheme, part.shape, part.slices, self.device, self._generator(part.name))
        return regroup(share, scheme, part.shape[1], part.slices[1])

    def has(self, name: str) -> bool:
        return False

    def check_like(self, part: Part, checked: Part) -> bool:
        return True

    def refuse_unread(self, spare: tuple[str, ...] = (), within: str = "") -> None:
        """Nothing is stored."""


class RandomMixtureWeights(RandomWeights):
    """For a mixture of experts. With an embedding of the usual size, a step's rows grow alike within a few layers and
    all choose the same experts, so a round would read too little. With this one each token chooses its own.
    """

    _embedding_size = 32.0


class Checkpoint(Weights):
    """A safetensors file, or a folder of them. An int8 `X` is multiplied by its per-row `X_scale`."""

    def __init__(
        self,
        path: Path,
        device: torch.device,
        dtype: torch.dtype,
        stored_as: Quantisation | None = None,
        shrinking: Shrinking = UNSHRUNK,
    ) -> None:
        super().__init__(device, dtype, stored_as, shrinking)
        self._files = TensorFiles(path, headers_only=device.type == "meta")

    def shapes(self) -> dict[str, list[int]]:
        return {name: self._files.shape(name) for name in self._files.names()}

    def has(self, name: str) -> bool:
        return self._files.has(name)

    def check_like(self, part: Part, checked: Part) -> bool:
        form = self._stored_as
        same_scheme = form is None or form.scheme(part.name) == form.scheme(checked.name)
        return same_scheme and self._files.check_like(part.name, checked.name)

    def _read(self, name: str, shape: tuple[int, ...], index: Index, typical: float) -> Tensor:
        part = self._files.read(name, shape, (*FLOATS, "I8", "I64"), index)
        if part.dtype == torch.int8:
            return part * self._files.read(f"{name}_scale", (shape[0], 1), FLOATS, index[:1]).float()
        return part

    def _codes(self, part: Part, form: Quantisation) -> Codes | None:
        scheme = form.scheme(part.name)
        if scheme is None:
            return None
        return read_codes(StoredMatrix(self._files, part.name, part.shape, part.slices, self.device), scheme)

    def refuse_unread(self, spare: tuple[str, ...] = (), within: str = "") -> None:
        left = sorted(
            name
            for name in self._files.unread
            if name.startswith(within)
            and not name.startswith(spare + _UNUSED_PREFIXES)
            and not name.endswith(_UNUSED_SUFFIX)
            and not (self._stored_as and _READ_PAST.fullmatch(name))
        )
        if left:
            raise ConfigError(
                f"{self._files.path}: config.json has no use for {len(left)} of the tensors ({', '.join(left[:4])}); "
                "the weights are of another architecture or release"
            )
