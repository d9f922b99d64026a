"""A Weaver head's file: a torch pickle of `config` and `state_dict`, in either of the layouts that Mirai has used."""

import pickle
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..errors import ConfigError
from ..weights.config_file import ConfigFile
from ..weights.writing import replacing

WEAVER_FILES = ("*.pth",)
_SIZES = {
    "hidden_size": "d_model",
    "width": "d_rank",
    "layers": "num_layers",
    "heads": "num_heads",
    "mlp_size": "mlp_dim",
    "depths": "K",
    "candidates": "candidate_pool_size",
}


@dataclass(frozen=True)
class WeaverSpec:
    hidden_size: int  # the target's
    width: int
    layers: int
    heads: int
    mlp_size: int
    depths: int
    candidates: int  # at each depth
    rope_base: float | None  # None in the first layout, which has learnt positions, and GELU in place of SwiGLU


def weaver_file(setting: str, folder: Path) -> Path:
    """Hidden files do not count: macOS leaves a `._` twin of each that it copies."""
    found = (file.relative_to(folder) for file in folder.rglob(WEAVER_FILES[0]))
    files = sorted(str(file) for file in found if not any(part.startswith(".") for part in file.parts))
    if len(files) != 1:
        names = f" ({', '.join(files[:4])})" if files else ""
        raise ConfigError(f"{setting}: {folder} holds {len(files)} .pth files{names}; give a folder with Weaver's one")
    return folder / files[0]


def read_weaver(path: Path) -> tuple[WeaverSpec, dict[str, Tensor]]:
    """No code in the file is run, and its tensors are mapped rather than read."""
    try:
        saved = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError:
        raise ConfigError(f"{path} holds more than tensors and plain values; save only those two") from None
    except (OSError, RuntimeError, ValueError, EOFError):
        raise ConfigError(f"{path} is not a whole file of torch.save; download it again") from None
    if not isinstance(saved, dict) or not all(isinstance(saved.get(name), dict) for name in ("config", "state_dict")):
        raise ConfigError(f"{path} lacks config or state_dict, so it is no Weaver head; give another drafter_head")
    ConfigFile(path, saved).expect("coppice_format_version", 1)
    tensors = _with_joined_projections(saved["state_dict"])
    config = ConfigFile(path, saved["config"])
    is_rotary = "pos_emb" not in tensors
    config.expect("encoder_mode", 3)
    config.expect("score_head", 4)
    config.expect("activation", "swiglu" if is_rotary else "gelu")
    config.expect("d_embed", config.number("d_model"))
    sizes = {ours: config.number(theirs) for ours, theirs in _SIZES.items()}
    if sizes["width"] % (2 * sizes["heads"]):
        raise config.refuse("num_heads", f"is {sizes['heads']}; it must split d_rank into heads of an even size")
    return WeaverSpec(**sizes, rope_base=config.positive("rope_base", 10_000) if is_rotary else None), tensors


def _with_joined_projections(stored: dict[str, Tensor]) -> dict[str, Tensor]:
    """Some files store queries, keys and values apart."""
    tensors = dict(stored)
    for name in stored:
        parts = [name.replace(".q_proj.", f".{x}_proj.") for x in "qkv"]
        if ".q_proj." in name and all(part in stored and stored[part].shape == stored[name].shape for part in parts):
            tensors[name.replace(".q_proj.", ".qkv_proj.")] = torch.cat([tensors.pop(part) for part in parts])
    return tensors


def write_weaver(path: Path, spec: WeaverSpec, tensors: dict[str, Tensor]) -> None:
    config: dict[str, Any] = {theirs: getattr(spec, ours) for ours, theirs in _SIZES.items()}
    config |= {"d_embed": spec.hidden_size} | ({"rope_base": spec.rope_base} if spec.rope_base else {})
    stored = {name: tensor.detach().to("cpu", torch.bfloat16) for name, tensor in tensors.items()}
    path.parent.mkdir(exist_ok=True)
    with replacing(path) as partial:
        torch.save({"coppice_format_version": 1, "config": config, "state_dict": stored}, partial)
