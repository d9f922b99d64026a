"""What tells one deployment of the application from the next.

Serve's controller imports this module, so it must not import the engine.
"""

import hashlib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

# The engine's settings that change only speed and memory. Any other is taken to change the output.
_SPEED_ONLY = frozenset(
    {
        *("drafter_head_revision", "drafter_window"),
        *("drafter", "drafter_revision", "drafter_head", "drafter_quantization", "speculation", "tree_nodes"),
        *("copy_drafts", "learn", "learned_dir", "learn_store_gb", "placement", "drafter_gpu", "transport"),
        *("max_num_seqs", "max_num_batched_tokens", "gpu_memory_utilization", "num_gpu_blocks_override"),
        *("enable_prefix_caching", "prefix_snapshots", "host_cache_gb", "disk_cache_dir", "disk_cache_gb"),
        *("check_kernels", "step_timeout"),
    }
)
Stamps = list[tuple[str, int, int]]


class Version(NamedTuple):
    """Of a `Router`. An `Api` sends requests only to those that give the output that it stands for."""

    output: str  # equal if the same prompt gets the same tokens
    engine: str  # equal if nothing at all differs, so that a running replica can be kept


def digest(*values: Any) -> str:
    return hashlib.sha256(repr(values).encode(errors="replace")).hexdigest()[:16]


def stamps(files: Iterable[Path]) -> Stamps:
    """The name, size and time of each of these files that exists, which change when one is replaced."""
    found = []
    for file in sorted(files):
        with suppress(OSError, ValueError):
            status = file.stat()
            found.append((file.name, status.st_size, status.st_mtime_ns))
    return found


def version_of(settings: Mapping[str, Any], model: Stamps, drafter: Stamps, code: Iterable[Path]) -> Version:
    """`code` are the folders of our own packages, so that an upgrade replaces every replica."""
    sources = [digest(file.read_bytes()) for folder in code for file in sorted(folder.rglob("*.py"))]
    output = digest(sources, model, {name: value for name, value in settings.items() if name not in _SPEED_ONLY})
    return Version(output, digest(output, drafter, settings))


def usable(versions: Mapping[Any, Version | None], wanted: Version) -> list[Any]:
    """The replicas of this version. While there is none, as in an update, those that give the same output."""
    same_output = {replica: found for replica, found in versions.items() if found and found.output == wanted.output}
    return [replica for replica, found in same_output.items() if found == wanted] or list(same_output)
