"""The same prompts against several servers and settings, one at a time."""

import asyncio
import json
import logging
import random
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import ConfigError
from ..text.prompts import Record
from .client import Body, Server, introduce, measure, warm_up

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Workload:
    records: list[Record]
    concurrencies: list[int]
    num_prompts: int
    replay: bool
    fields: Body  # of every request
    tree_sizes: list[int]
    request_rate: float | None = None

    @property
    def chat(self) -> bool:
        return self.records[0].raw is None

    def levels(self) -> dict[int, list[Record]]:
        """Each concurrency has records of its own while they last, since not every prefix cache heeds a salt."""
        records = random.Random(0).sample(self.records, len(self.records))
        start = 0
        levels = {}
        for concurrency in self.concurrencies:
            least = concurrency if self.request_rate else 2 * concurrency
            count = min(max(self.num_prompts, least), len(records))
            levels[concurrency] = [records[(start + index) % len(records)] for index in range(count)]
            start += count
        return levels


def flags_for(settings: Mapping[str, Any]) -> list[str]:
    def flag(name: str, value: Any) -> str:
        if isinstance(value, dict):
            value = json.dumps(value)
        if isinstance(value, bool):
            return f"--{name}" if value else f"--no-{name}"
        return f"--{name}={value}"

    return [flag(name.replace("_", "-"), value) for name, value in settings.items()]


@contextmanager
def started(name: str, settings: Mapping[str, Any]) -> Iterator[Server]:
    """`coppice serve` on a free port of loopback."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    log.info("starting a server with speculation %s", name)
    command = [sys.executable, "-m", "coppice", "serve", f"--port={port}", *flags_for(settings)]
    with tempfile.NamedTemporaryFile() as output:
        process = subprocess.Popen(command, stdout=output, stderr=subprocess.STDOUT)
        try:
            while "is serving" not in (said := Path(output.name).read_text(errors="replace")):
                if process.poll() is not None:
                    raise ConfigError(f"the server with speculation {name} did not start:\n{said[-1500:]}")
                time.sleep(0.2)
            yield Server(name, f"http://127.0.0.1:{port}/v1")
        finally:
            process.terminate()
            process.wait()


def _variants(server: Server, work: Workload, settings: Body | None) -> dict[str, Body]:
    """Request fields to try, which are named as the settings that they stand for."""
    sizes = {f"{size} nodes": {"tree_nodes": size} for size in work.tree_sizes}
    as_it_is: dict[str, Body] = {"": {}}
    if settings is not None:  # we started it, and start another server for each other kind of speculation
        return as_it_is | sizes if settings["speculation"] == "tree" else as_it_is
    if server.is_coppice:
        return as_it_is | {"off": {"speculation": "off"}} | sizes
    return as_it_is


def run_server(server: Server, work: Workload, settings: Body | None = None) -> Iterator[Body]:
    """A row for each variant and concurrency. `settings` are those that we started the server with."""
    if settings is not None:
        server = asyncio.run(introduce(server, work.chat, work.fields))
    levels = work.levels()
    if not server.is_coppice and sum(map(len, levels.values())) > len(work.records):
        log.warning(
            "%s sees some prompts again at a later concurrency, which its prefix cache may flatter", server.name
        )
    for label, variant in _variants(server, work, settings).items():
        name = ", ".join(filter(None, (server.name, label)))
        fields = work.fields | variant
        if variant and (refusal := asyncio.run(warm_up(server, work.chat, fields))).status == 400:
            log.warning("skipping %s: %s", name, refusal.error)
            continue
        for concurrency, records in levels.items():
            log.info("%s: %d prompts at concurrency %d", name, len(records), concurrency)
            yield {
                "name": name,
                "url": server.url if settings is None else None,
                "model": server.model,
                "settings": (settings or {}) | variant if server.is_coppice else None,
                "concurrency": concurrency,
                **asyncio.run(measure(server, records, concurrency, work.replay, fields, work.request_rate)),
            }
