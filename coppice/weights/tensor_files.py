"""The safetensors files of one checkpoint. A tensor is given out only with the shape and type that were asked for."""

import json
import mmap
import os
import weakref
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ..errors import ConfigError
from ..progress import Progress
from .config_file import ConfigFile
from .schemes import text_name

Index = tuple[slice, ...]
FLOATS = ("F32", "F16", "BF16")
_DTYPES = {
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "U8": torch.uint8,
    "I8": torch.int8,
    "I32": torch.int32,
    "I64": torch.int64,
}
_ONE_RELEASE = "use the config and the weights of one release"


def weight_files(path: Path, on_hub: Collection[str] = ()) -> list[Path]:
    """As in transformers, model.safetensors goes before an index of other files. Those `on_hub` count as present."""
    single = path / "model.safetensors"
    index = path / "model.safetensors.index.json"
    present = sorted(path / name for name in on_hub if "/" not in name) or sorted(path.glob("*"))
    if index.exists():
        config = ConfigFile(index)
        names = config.section("weight_map").values.values()
        if not names or not all(isinstance(name, str) for name in names):
            raise config.refuse("weight_map", "must give the file of each tensor; download it again")
        listed = [path / name for name in sorted(set(names))]
        return [single] if single in present and single not in listed else listed
    stored = [file for file in present if file.suffix == ".safetensors"]
    files = [path] if path.is_file() else [file for file in stored if file.name.startswith("model")] or stored
    if not files:
        raise ConfigError(f"{path} has no .safetensors file; add the weights, or set load_format to dummy")
    return files


class _Stored(NamedTuple):
    """One tensor of a file."""

    file: "_File"
    key: str
    kind: str  # safetensors' name for its dtype
    shape: tuple[int, ...]
    start: int
    size: int

    def bytes(self) -> Tensor:
        """Mapped, so that only the pages of a rank's share are ever read."""
        if not self.size:
            return torch.empty(0, dtype=torch.uint8)
        lead = self.start % mmap.ALLOCATIONGRANULARITY
        pages = mmap.mmap(self.file.descriptor, lead + self.size, access=mmap.ACCESS_COPY, offset=self.start - lead)
        return torch.frombuffer(pages, dtype=torch.uint8, offset=lead)

    def tensor(self) -> Tensor:
        dtype = _DTYPES[self.kind]
        data = self.bytes().clone() if self.start % dtype.itemsize else self.bytes()
        return data.view(dtype).view(self.shape)


class _File:
    """safetensors checks it, but cannot read it: its `mmap` backend maps the whole file for writing, which Linux
    refuses beyond the host's memory, and `pread` reads a whole tensor for each slice of it.
    """

    def __init__(self, path: Path) -> None:
        self.name = path.name
        try:
            safe_open(path, "pt", backend="pread")
            self.descriptor = os.open(path, os.O_RDONLY)
        except (OSError, SafetensorError) as error:
            raise ConfigError(f"{path} cannot be read ({error}); download it again") from None
        weakref.finalize(self, os.close, self.descriptor)

    def tensors(self) -> list[_Stored]:
        length = int.from_bytes(os.pread(self.descriptor, 8, 0), "little")
        header = json.loads(os.pread(self.descriptor, length, 8))
        header.pop("__metadata__", None)
        return [
            _Stored(self, key, entry["dtype"], tuple(entry["shape"]), 8 + length + start, end - start)
            for key, entry in header.items()
            for start, end in [entry["data_offsets"]]
        ]


class TensorFiles:
    """Tensors go by their `text_name`. With `headers_only`, they come as meta tensors."""

    def __init__(self, path: Path, *, headers_only: bool) -> None:
        self.path = path
        self._headers_only = headers_only
        copies = defaultdict(list)
        for file in weight_files(path):
            for stored in _File(file).tensors():
                copies[text_name(stored.key)].append(stored)
        self._copies: dict[str, list[_Stored]] = dict(copies)
        self._suffixes = defaultdict(list)  # of each module's tensors
        for name in sorted(copies):
            module, _, suffix = name.rpartition(".")
            self._suffixes[module].append(suffix)
        self.unread = set(copies)
        self._progress = Progress(f"loading {path}", sum(stored[0].size for stored in copies.values()))

    def has(self, name: str) -> bool:
        return name in self._copies

    def names(self) -> list[str]:
        return list(self._copies)

    def shape(self, name: str) -> list[int]:
        return list(self._copies[name][0].shape)

    def refuse(self, name: str, problem: str, fix: str = _ONE_RELEASE) -> ConfigError:
        key = self._copies[name][0].key if self.has(name) else name
        return ConfigError(f"{self.path}: tensor {key} {problem}; {fix}")

    def _mark_read(self, name: str) -> None:
        if name not in self.unread:
            return
        first, *others = self._copies[name]
        for other in others:
            if (first.kind, first.shape) != (other.kind, other.shape) or not torch.equal(first.bytes(), other.bytes()):
                problem = (
                    f"in {first.file.name} differs from {other.key} in {other.file.name}, which is the same weight"
                )
                raise self.refuse(name, problem, "remove the one that is out of date")
        self.unread.remove(name)
        if not self._headers_only:
            self._progress.advance(first.size)

    def _headers(self, module: str) -> list[tuple[str, str, tuple[int, ...]]]:
        tensors = ((suffix, self._copies[f"{module}.{suffix}"][0]) for suffix in self._suffixes[module])
        return [(suffix, stored.kind, stored.shape) for suffix, stored in tensors]

    def check_like(self, module: str, checked: str) -> bool:
        """Whether two modules' tensors agree in name, type and shape. If so, what was read of one counts for both."""
        if self._headers(module) != self._headers(checked):
            return False
        for suffix in self._suffixes[checked]:
            if f"{checked}.{suffix}" not in self.unread:
                self._mark_read(f"{module}.{suffix}")
        return True

    def read(
        self, name: str, shape: tuple[int, ...], kinds: tuple[str, ...], index: Index = (), *, always: bool = False
    ) -> Tensor:
        """`kinds` are safetensors' names for the dtypes that will do. With `always`, `headers_only` has no say."""
        if not self.has(name):
            raise self.refuse(name, f"is missing, and config.json wants it with shape {list(shape)}")
        self._mark_read(name)
        stored = self._copies[name][0]
        if stored.kind not in kinds:
            raise self.refuse(name, f"is {stored.kind}, and config.json wants {' or '.join(kinds)}")
        if stored.shape != shape:
            raise self.refuse(name, f"has shape {list(stored.shape)}, and config.json wants {list(shape)}")
        if self._headers_only and not always:
            return torch.empty(shape, device="meta", dtype=_DTYPES[stored.kind])[index]
        return stored.tensor()[index]
