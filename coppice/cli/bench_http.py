"""Compare servers and settings on your own prompts, over HTTP."""

import argparse
import asyncio
import json
import logging
import os
import signal
import sys
from dataclasses import fields
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..config import KEY_VARIABLES, EngineConfig
from ..errors import ConfigError
from ..pair import resolve
from ..text.prompts import Record, read_records
from ..text.samples import QUESTIONS, can_spell, sample_prompts
from ..text.tokenizer import Tokenizer
from .bench_flags import (
    add_request_flags,
    add_server_flags,
    count,
    counts,
    log_failures,
    request_fields,
    running_servers,
)

if TYPE_CHECKING:
    from ..bench.compare import Workload

FORMAT_VERSION = 1
_MODES = ("off", "mtp", "chain", "tree")
log = logging.getLogger(__name__)


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--prompts",
        type=Path,
        nargs="+",
        default=[],
        metavar="FILE",
        help="as for `coppice generate`; by default built in",
    )
    add_server_flags(parser)
    add(
        "--compare", metavar="MODES", help=f"start a server for each of {','.join(_MODES)}; with no --url, all that fit"
    )
    add("--tree-sizes", type=counts, default=[16, 32, 64], help="also try these (default 16,32,64; '' for none)")
    add("--concurrency", type=counts, metavar="COUNTS", help="clients at once (default 1,4)")
    add("--num-prompts", type=count, default=16, help="for each run, and at least two for a client (default 16)")
    add("--replay", action="store_true", help="send every turn of a conversation in order, not only the last")
    add_request_flags(parser, max_tokens=256)
    add("--output", type=Path, metavar="DIR", help="write results.json, best.yaml and plots.png there")
    add("--chat-template", default=argparse.SUPPRESS, help="this and the rest are for the servers that are started")
    EngineConfig.add_flags(parser)
    parser.set_defaults(run=run)


def _built_in_records(flags: argparse.Namespace, starts_servers: bool) -> list[Record]:
    """Questions to chat with, or their tokens if the model that we start cannot chat."""
    log.info("using %d built-in prompts; give --prompts FILE to measure your own work", len(QUESTIONS))
    if starts_servers:
        pair = resolve(EngineConfig.from_flags(flags).without_speculation())
        model = pair.config.tokenizer_source
        vocab_size = pair.target.stack.vocab_size
        if not (can_spell(model, vocab_size) and ("chat_template" in flags or Tokenizer(model).chat.source)):
            return [
                Record("a built-in prompt", [], raw=ids) for ids in sample_prompts(model, vocab_size, len(QUESTIONS))
            ]
    return [Record("a built-in prompt", [{"role": "user", "content": text}]) for text in QUESTIONS]


def _workload(flags: argparse.Namespace) -> "Workload":
    from ..bench.compare import Workload

    records = [record for path in flags.prompts for record in read_records(path)]
    if not flags.prompts:
        records = _built_in_records(flags, starts_servers=bool(flags.compare or not flags.url))
    levels = flags.concurrency or [clients for clients in (1, 4) if clients <= len(records)]
    if flags.request_rate and not flags.concurrency:  # no request waits for a free client
        levels = [min(flags.num_prompts, len(records))]
    if levels[-1] > len(records):
        raise ConfigError(f"concurrency is {levels[-1]} and there are {len(records)} prompts; give one for each client")
    common = request_fields(flags)
    return Workload(records, levels, flags.num_prompts, flags.replay, common, flags.tree_sizes, flags.request_rate)


def _to_start(flags: argparse.Namespace) -> dict[str, dict[str, Any]]:
    """The settings of each server to start, by its mode."""
    names = [item.name for item in fields(EngineConfig)]
    given = {name: getattr(flags, name) for name in [*names, "chat_template"] if name in flags}
    asked = [given["speculation"]] if "speculation" in given else []
    if flags.compare:
        asked = flags.compare.split(",")
    if flags.url and not flags.compare:
        if given:
            raise ConfigError(f"{next(iter(given))} is for servers that this command starts; add --compare, or drop it")
        return {}
    modes = {}
    for mode in asked or _MODES:
        settings = given | {"speculation": mode}
        try:
            resolve(EngineConfig.from_mapping({name: value for name, value in settings.items() if name in names}))
            modes[mode] = settings
        except ConfigError as error:
            if asked or mode == "off":
                raise
            log.warning("skipping %s: %s", mode, error)
    return modes


def _prepare(folder: Path) -> None:
    if (folder / "results.json").exists():
        raise ConfigError(f"output: {folder} already holds results; choose another folder")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ConfigError(f"output: {folder} cannot be made: {error.strerror}") from None
    if not find_spec("matplotlib"):
        log.warning("there will be no plots; they need `pip install matplotlib`")


def _present(flags: argparse.Namespace, work: "Workload", rows: list[dict[str, Any]]) -> None:
    from ..bench import report

    best = report.best(rows)
    results = {
        "format_version": FORMAT_VERSION,
        "prompts": [*map(str, flags.prompts)],
        "replay": work.replay,
        "request": work.fields,
        "request_rate": work.request_rate,
        "runs": rows,
        "best": best,
    }
    advice = report.best_as_yaml(best) if best else ""
    print(json.dumps(results) if flags.json else f"{report.table(rows)}\n\n{advice}".rstrip(), flush=True)
    log_failures(rows)
    if flags.output:
        (flags.output / "results.json").write_text(json.dumps(results, indent=1) + "\n")
        if advice:
            (flags.output / "best.yaml").write_text(advice)
        if find_spec("matplotlib"):
            report.plot(rows, flags.output / "plots.png")


def run(flags: argparse.Namespace) -> int:
    from ..bench.client import introduce  # the other commands run without httpx and prometheus_client
    from ..bench.compare import run_server, started

    work = _workload(flags)
    modes = _to_start(flags)
    running = running_servers(flags, taken_names=modes)
    for variable in KEY_VARIABLES:  # or the servers that we start would want that key
        os.environ.pop(variable, None)
    if flags.output:
        _prepare(flags.output)
    running = [asyncio.run(introduce(server, work.chat, work.fields)) for server in running]
    rows: list[dict[str, Any]] = []
    usual = signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that a server we started is stopped
    try:
        for server in running:
            rows += run_server(server, work)
        for mode, settings in modes.items():
            with started(mode, settings) as server:
                rows += run_server(server, work, settings)
    finally:
        signal.signal(signal.SIGTERM, usual)
        if rows:  # what was measured outlives an interruption
            _present(flags, work, rows)
    return int(any(row["failed"] for row in rows))
