"""What the benchmarks over HTTP share: the flags that name servers, and those that shape requests."""

import argparse
import json
import logging
import math
import re
from collections.abc import Collection
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from ..errors import ConfigError

if TYPE_CHECKING:
    from ..bench.client import Server

log = logging.getLogger(__name__)


def count(text: str) -> int:
    if not (text.strip().isdecimal() and int(text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least 1")
    return int(text)


def counts(text: str) -> list[int]:
    return sorted({count(word) for word in text.split(",") if word})


def _object(text: str) -> dict[str, Any]:
    try:
        return {**json.loads(text)}
    except (ValueError, TypeError):
        raise argparse.ArgumentTypeError(f'{text!r} is not a JSON object such as {{"top_k": 20}}') from None


def _rate(text: str) -> float | None:
    """As in vLLM's benchmark, `inf` is no limit."""
    with suppress(ValueError):
        if (rate := float(text)) > 0:
            return None if rate == math.inf else rate
    raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0")


def add_server_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--url", action="append", default=[], metavar="[NAME=]URL", help="a running server; repeat it for several")
    add("--api-key", action="append", default=[], help="once for all URLs, or once for each ('' for none)")
    add("--served-model-name", action="append", default=[], help="likewise; by default each server's first model")


def add_request_flags(parser: argparse.ArgumentParser, max_tokens: int) -> None:
    add = parser.add_argument
    add("--request-rate", type=_rate, metavar="RATE", help="requests a second, at random times; by default no limit")
    add("--max-tokens", type=count, default=max_tokens, help=f"for each answer (default {max_tokens})")
    add("--temperature", type=float, default=0.0, help="default 0, which is greedy")
    add("--extra-body", type=_object, default={}, metavar="JSON", help="more fields for every request")
    add("--json", action="store_true", help="print one JSON object instead of the table")


def request_fields(flags: argparse.Namespace) -> dict[str, Any]:
    return {"max_tokens": flags.max_tokens, "temperature": flags.temperature, "seed": 0} | flags.extra_body


def running_servers(flags: argparse.Namespace, taken_names: Collection[str] = ()) -> "list[Server]":
    from ..bench.client import Server, api_root

    def for_each(name: str) -> list[Any]:
        if len(values := getattr(flags, name) or [None]) not in (1, len(flags.url)):
            raise ConfigError(f"--{name.replace('_', '-')} is given {len(values)} times; give it once, or once a --url")
        return values * len(flags.url) if len(values) == 1 else values

    servers = []
    for text, key, model in zip(flags.url, for_each("api_key"), for_each("served_model_name"), strict=True):
        name, url = text.split("=", 1) if re.match(r"[^/=]+=", text) else ("", text)
        root = api_root(url)
        servers.append(Server(name or root.partition("//")[2].removesuffix("/v1"), root, key, model))
    if len({*taken_names, *(server.name for server in servers)}) < len(taken_names) + len(servers):
        raise ConfigError("two servers have the same name; give each its own, as --url NAME=URL")
    return servers


def log_failures(rows: list[dict[str, Any]]) -> None:
    for row in rows:
        if row["failed"]:
            log.error("%s failed %d requests; the first was %s", row["name"], row["failed"], row["first_error"])
