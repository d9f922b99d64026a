"""Where tensors come from. Layers ask by name and shape for the slice they need."""

import json
import zlib
from abc import ABC, abstractmethod
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ..errors import ConfigError

Index = tuple[slice, ...]
# Text decoding needs no vision tower or MTP head, and RoPE rates are computed.
_UNUSED_PREFIXES, _UNUSED_SUFFIX = ("model.visual.", "visual.", "mtp."), ".rotary_emb.inv_freq"


class Weights(ABC):
    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype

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

    @abstractmethod
    def _read(self, name: str, shape: tuple[int, ...], index: Index, typical: float) -> Tensor: ...

    @abstractmethod
    def refuse_unread(self, spare: tuple[str, ...] = ()) -> None:
        """Fail if a stored tensor, other than `spare`, was never asked for."""


class RandomWeights(Weights):
    """Seeded by name, so that every process makes the same tensor."""

    def _read(self, name: str, shape: tuple[int, ...], index: Index, typical: float) -> Tensor:
        tensor = torch.empty(shape, device=self.device, dtype=self.dtype)
        if self.device.type != "meta":
            tensor.normal_(typical, 0.02, generator=torch.Generator(self.device).manual_seed(zlib.crc32(name.encode())))
        return tensor[index]

    def refuse_unread(self, spare: tuple[str, ...] = ()) -> None:
        """Nothing is stored."""


class Checkpoint(Weights):
    """A folder of safetensors files. An int8 `X` is multiplied by its per-row `X_scale`."""

    def __init__(self, folder: Path, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype)
        self._folder = folder
        self._stored: dict[str, tuple[safe_open, str]] = {}
        for path in self._files():
            try:
                file = safe_open(path, "pt")
            except (OSError, SafetensorError) as error:
                raise ConfigError(f"{path} cannot be read ({error}); download it again") from None
            self._stored |= {key.replace("model.language_model.", "model.", 1): (file, key) for key in file.keys()}  # noqa: SIM118
        self._unread = set(self._stored)

    def _files(self) -> list[Path]:
        index = self._folder / "model.safetensors.index.json"
        if index.exists():
            return [self._folder / name for name in sorted(set(json.loads(index.read_text())["weight_map"].values()))]
        files = sorted(self._folder.glob("model*.safetensors")) or sorted(self._folder.glob("*.safetensors"))
        if not files:
            raise ConfigError(f"{self._folder} has no .safetensors file; add the weights, or set load_format to dummy")
        return files

    def _read(self, name: str, shape: tuple[int, ...], index: Index, typical: float) -> Tensor:
        if name not in self._stored:
            raise ConfigError(
                f"{self._folder}: tensor {name} is missing, and config.json wants it with shape {list(shape)}; "
                "use the config and the weights of one release"
            )
        file, key = self._stored[name]
        self._unread.discard(name)
        stored = file.get_slice(key)
        if tuple(stored.get_shape()) != shape:
            raise ConfigError(
                f"{self._folder}: tensor {key} has shape {stored.get_shape()}, and config.json wants {list(shape)}; "
                "use the config and the weights of one release"
            )
        if stored.get_dtype() not in ("F32", "F16", "BF16", "I8"):
            raise ConfigError(f"{self._folder}: tensor {key} is {stored.get_dtype()}; use an unquantised checkpoint")
        part = torch.empty(shape, device="meta")[index] if self.device.type == "meta" else stored[index]
        if stored.get_dtype() == "I8":
            return part * self._read(f"{name}_scale", (shape[0], 1), index[:1], typical).float()
        return part

    def refuse_unread(self, spare: tuple[str, ...] = ()) -> None:
        left = sorted(
            n
            for n in self._unread - set(spare)
            if not n.startswith(_UNUSED_PREFIXES) and not n.endswith(_UNUSED_SUFFIX)
        )
        if left:
            raise ConfigError(
                f"{self._folder}: config.json has no use for {len(left)} of the tensors ({', '.join(left[:4])}); "
                "the weights are of another architecture or release"
            )
