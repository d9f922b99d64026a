"""What a worker's cache entries come from. The disk tier names them after it, since they outlive the worker."""

import hashlib
import json
import platform
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

import coppice_kernels

from ...config import EngineConfig
from ...errors import ConfigError
from ...pair import Pair, resolve
from ...steps.moves import Origin, Shard
from ...weights.hub import HEAD_FILE
from ...weights.tensor_files import weight_files
from .files import VERSION

# The settings that change what a prefix is computed to. The ranks and the types are in the shards' layouts.
_DECISIVE = ("hf_overrides", "quantization", "drafter_quantization", "load_format", "max_image_tokens")


def _checkpoint(pair: Pair, setting: str) -> list[object]:
    """Weights are too large to hash at each start. No write to a file leaves its change time as it was."""
    if pair.config.load_format == "dummy":
        return [getattr(pair.config, setting)]
    folder = pair.folder(setting)
    files = [*folder.glob("*config.json"), *folder.glob(HEAD_FILE), *weight_files(folder)]
    statuses = [(file.name, file.stat()) for file in sorted(files)]
    return [(name, status.st_size, status.st_mtime_ns, status.st_ctime_ns) for name, status in statuses]


def _checkpoints(pair: Pair) -> dict[str, Any] | None:
    """None while files are missing or half written."""
    settings = ("model", "drafter") if pair.speculation.method.dflash else ("model",)
    try:
        return {setting: _checkpoint(pair, setting) for setting in settings}
    except (OSError, ConfigError):
        return None


def _has_the_stored_configs(pair: Pair) -> bool:
    """They were read before the worker started, and perhaps by another process."""
    try:
        stored = resolve(pair.config)
    except (OSError, ConfigError):
        return False
    return (stored.target, stored.drafter) == (pair.target, pair.drafter)


def _rounding(config: EngineConfig, device: torch.device) -> list[object]:
    """All else that can change a last bit. Our own source stands for our version, which a clone's commits share."""
    source = hashlib.sha256()
    for package in (Path(__file__).parents[2], Path(coppice_kernels.__file__).parent):
        for file in sorted(package.rglob("*.py")):
            source.update(file.read_bytes())
    facts: list[object] = [config.pack_weights, source.hexdigest(), torch.__version__, version("transformers")]
    facts += [platform.machine(), torch.backends.cpu.get_cpu_capability()]  # rotary tables may be made on the host
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        return [*facts, card.name, card.multi_processor_count, torch.version.cuda, version("triton")]
    return [*facts, torch.get_num_threads()]


class Watch:
    """Make it before a worker reads its weights, and ask for the `origin` once it has them all."""

    def __init__(self, pair: Pair) -> None:
        self._pair = pair
        self._before = _checkpoints(pair) if pair.config.disk_cache_folder else None

    def origin(self, device: torch.device) -> Origin | None:
        """None with no disk tier, or if a file changed meanwhile, so that what was loaded is not known."""
        pair = self._pair
        if self._before is None or not _has_the_stored_configs(pair) or _checkpoints(pair) != self._before:
            return None
        rounding = _rounding(pair.config, device) if pair.config.exact else []
        return Origin(self._before, device.type == "cuda", rounding)


def identity(config: EngineConfig, shards: Sequence[Shard]) -> bytes | None:
    """It begins every key, so that no entry of other weights, formats or ranks is ever looked for.

    None unless all workers are known to have loaded the same files.
    """
    origins = [shard.origin for shard in shards if shard.origin]
    if len(origins) < len(shards) or any(origin.checkpoints != origins[0].checkpoints for origin in origins):
        return None
    facts = {name: getattr(config, name) for name in _DECISIVE} | origins[0].checkpoints
    if config.exact or config.kv_cache_dtype != "auto":
        facts["arithmetic"] = config.exact, config.kv_cache_dtype
    if config.exact:
        facts["rounding"] = [origin.rounding for origin in origins]
    layouts = [(shard.name, shard.page_bytes, shard.snapshot_bytes, shard.layout) for shard in shards]
    facts |= {"version": VERSION, "parts": layouts, "on_gpu": origins[0].on_gpu}
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).digest()
