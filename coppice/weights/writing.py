"""Writing a drafter's files, so that each appears whole or not at all."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A file to write, which then takes the place of `path`."""
    partial = path.with_suffix(f".{os.getpid()}.partial")  # replicas may share a folder
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_config(folder: Path, values: dict[str, Any]) -> None:
    with replacing(folder / "config.json") as partial:
        partial.write_text(json.dumps(values, indent=2) + "\n")


def write_weights(path: Path, tensors: dict[str, Tensor], storage: str, **metadata: str) -> None:
    """With int8 storage fc stays in bfloat16: it reads raw hidden states, whose outliers would magnify rounding."""
    stored = {}
    for name, tensor in tensors.items():
        is_matrix = tensor.shape[1:] > (1,)  # as against a vector or a single column
        if storage == "int8" and is_matrix and name != "fc.weight":
            scale = tensor.abs().amax(1, keepdim=True).clamp(min=1e-12) / 127
            stored[name] = (tensor / scale).round().to(torch.int8)
            stored[f"{name}_scale"] = scale
        else:
            stored[name] = tensor.to(torch.bfloat16, copy=True)
    path.parent.mkdir(exist_ok=True)
    with replacing(path) as partial:
        tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in stored.items()}
        save_file(tensors, partial, {"format": "pt"} | metadata)
        partial.chmod(path.parent.stat().st_mode & 0o666)  # safetensors makes it private
