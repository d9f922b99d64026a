"""How much memory this process's container has. psutil knows only the machine's."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

from .errors import ConfigError

_GROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")


class Memory(NamedTuple):
    limit: int
    available: int


class _Names(NamedTuple):
    folder: str
    limit: str
    usage: str
    reclaimable: tuple[str, str]  # the lines of memory.stat that count cached files


# By a line's controllers in /proc/self/cgroup: none in version 2 of cgroups.
_NAMES = {
    "": _Names("", "memory.max", "memory.current", ("active_file", "inactive_file")),
    "memory": _Names(
        "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")
    ),
}


def _groups() -> Iterator[tuple[Path, _Names]]:
    """This process's control groups, and all above them."""
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else ():
        _, controllers, path = line.split(":", 2)
        if names := _NAMES.get(controllers):
            own = Path(path.lstrip("/"))
            for group in (own, *own.parents):
                yield _GROUPS / names.folder / group, names


def container_memory() -> Memory:
    machine = psutil.virtual_memory()
    limit, available = machine.total, machine.available
    for group, names in _groups():
        file = group / names.limit
        text = file.read_text().strip() if file.exists() else "max"
        if text == "max" or int(text) >= machine.total:
            continue
        statistics = group / "memory.stat"
        lines = dict(map(str.split, statistics.read_text().splitlines())) if statistics.exists() else {}
        used = int((group / names.usage).read_text()) - sum(int(lines.get(name, 0)) for name in names.reclaimable)
        limit = min(limit, int(text))
        available = min(available, int(text) - used)
    return Memory(limit, available)


def check_fits(setting: str, gib: float | str) -> None:
    """Raises ConfigError unless a size in GiB is `auto`, or less than all of the container's memory."""
    limit = container_memory().limit / 2**30
    if gib != "auto" and float(gib) >= limit:
        raise ConfigError(
            f"{setting} is {gib:g}, and this container has {limit:.1f} GiB of memory; lower it, or set it to auto"
        )
