"""Replay coding agents against running servers: conversations that grow to a long context in short turns."""

import argparse
import asyncio
import json
import logging
import secrets
from dataclasses import asdict
from typing import Any

from ..errors import ConfigError
from .bench_flags import (
    add_request_flags,
    add_server_flags,
    count,
    counts,
    log_failures,
    request_fields,
    running_servers,
)

FORMAT_VERSION = 1
log = logging.getLogger(__name__)


def configure(parser: argparse.ArgumentParser) -> None:
    add_server_flags(parser)
    add = parser.add_argument
    add("--concurrency", type=counts, default=[1, 4, 8], metavar="COUNTS", help="agents at once (default 1,4,8)")
    add("--system-tokens", type=count, help="about so many in a system prompt that all agents share (default none)")
    add("--start-tokens", type=count, default=16_384, help="about so many in a first prompt (default 16384)")
    add("--turn-tokens", type=count, default=500, help="about so many are added by an average turn (default 500)")
    add("--context", type=count, default=65_536, help="a conversation ends before it passes this (default 65536)")
    add_request_flags(parser, max_tokens=128)
    parser.set_defaults(run=run)


def _check(flags: argparse.Namespace, max_tokens: Any) -> None:
    if not flags.url:
        raise ConfigError("no server is given; start one, and name it as in --url http://127.0.0.1:8000")
    if not flags.concurrency:
        raise ConfigError("concurrency is empty; give numbers of agents, such as 1,4,8")
    if type(max_tokens) is not int:
        raise ConfigError(f"extra_body has max_tokens {max_tokens!r}; leave it out, and give --max-tokens")
    opening = (flags.system_tokens or 0) + flags.start_tokens
    if opening + flags.turn_tokens + max_tokens > flags.context:
        raise ConfigError(
            f"context is {flags.context}, which leaves no room for a turn after a first prompt of {opening} tokens; "
            "raise it, or lower start_tokens or system_tokens"
        )


def run(flags: argparse.Namespace) -> int:
    from ..bench import report  # the other commands run without httpx and prometheus_client
    from ..bench.agents import AgentLoad, measure_agents
    from ..bench.client import introduce

    fields = request_fields(flags)
    _check(flags, fields["max_tokens"])
    nonce = f"{secrets.randbelow(10**8):08}"
    load = AgentLoad(
        flags.start_tokens, flags.turn_tokens, flags.context, flags.request_rate, fields, nonce, flags.system_tokens
    )
    servers = [asyncio.run(introduce(server, True, fields)) for server in running_servers(flags)]
    rows = []
    try:
        for server in servers:
            for agents in flags.concurrency:
                log.info("%s: %d at once, until each has %d tokens", server.name, agents, load.context)
                figures = asyncio.run(measure_agents(server, load, agents))
                rows.append({"name": server.name, "url": server.url, "model": server.model, "concurrency": agents})
                rows[-1] |= figures
    finally:
        if rows:  # what was measured outlives an interruption
            results = {"format_version": FORMAT_VERSION, "load": asdict(load), "runs": rows}
            print(json.dumps(results) if flags.json else report.agents_table(rows), flush=True)
            log_failures(rows)
    return int(any(row["failed"] for row in rows))
