"""The tilings that `coppice doctor --tune` has stored. There is one file for a kind of card, whatever the model."""

import hashlib
import logging
import os
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

import coppice_kernels
from coppice_kernels import tuning

from ..errors import ConfigError
from ..remembered import file_of, recall, remember

_TOPIC = "tilings"
log = logging.getLogger(__name__)


def card_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device)


def kernel_build(card: str) -> dict[str, Any]:
    """All that decides the machine code of a kernel with given sizes and tiling."""
    sources = b"".join(file.read_bytes() for file in sorted(Path(coppice_kernels.__path__[0]).rglob("*.py")))
    return {
        "card": card,
        "compiled_as": os.environ.get("TRITON_OVERRIDE_ARCH"),
        "triton": metadata.version("triton"),
        "kernels": hashlib.sha256(sources).hexdigest(),
    }


def use_stored_tilings(card: str) -> None:
    """In this process, for all that is launched or captured from now on."""
    build = kernel_build(card)
    stored, file = recall(_TOPIC, build), file_of(_TOPIC, build)
    tuning.winners = stored or {}
    if stored:
        log.info("using the %d tuned tilings in %s", len(stored), file)
    elif stored is None and any(file.parent.glob(f"{_TOPIC}-*.json")):
        log.info("no stored tilings are for these kernels on %s; `coppice doctor --tune` makes them again", card)


def store_tilings(card: str) -> Path:
    build = kernel_build(card)
    try:
        remember(_TOPIC, build, tuning.winners)
    except OSError as error:
        raise ConfigError(f"the tilings cannot be stored: {error}; set XDG_CACHE_HOME, for the server too") from None
    return file_of(_TOPIC, build)
