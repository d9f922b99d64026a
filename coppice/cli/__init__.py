"""The `coppice` command."""

import argparse
import logging
import sys
from collections.abc import Mapping, Sequence
from importlib.metadata import PackageNotFoundError, version

from ..errors import ConfigError, RequestError
from . import bench, deploy, doctor, generate, serve, train, verify
from .carry_over import translate

_TAKE_OTHER_SERVERS_FLAGS = ("serve", "generate", "verify", "doctor")


def _version(package: str) -> str:
    try:
        return f"{package} {version(package)}"
    except PackageNotFoundError:
        return f"{package} (not installed)"


def _make_parsers() -> tuple[argparse.ArgumentParser, Mapping[str, argparse.ArgumentParser]]:
    """The whole, and each command's."""
    parser = argparse.ArgumentParser(
        prog="coppice", description="Serve a model with DFlash drafts and tree verification."
    )
    versions = ", ".join(map(_version, ("coppice", "torch", "triton", "transformers", "ray")))
    parser.add_argument("--version", action="version", version=versions)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in (serve, deploy, generate, train, bench, verify, doctor):
        summary = module.__doc__
        command = commands.add_parser(module.__name__.rpartition(".")[2], help=summary, description=summary)
        if module is serve:  # for `scripts/serve --version`
            command.add_argument("--version", action="version", version=versions)
        module.configure(command)
    return parser, commands.choices


def parse(words: Sequence[str]) -> argparse.Namespace:
    parser, commands = _make_parsers()
    command = list(words[:1])
    rest = list(words[1:])
    names_no_benchmark = not rest or (rest[0].startswith("--") and rest[0] != "--help")
    if command == ["bench"] and names_no_benchmark:
        rest.insert(0, "http")
    if command and command[0] in _TAKE_OTHER_SERVERS_FLAGS:
        rest = translate(rest, commands[command[0]]._option_string_actions)
    return parser.parse_args(command + rest)


def main(arguments: Sequence[str] | None = None) -> int:
    logging.basicConfig(format="%(message)s")
    logging.getLogger("coppice").setLevel(logging.INFO)
    try:
        flags = parse(sys.argv[1:] if arguments is None else arguments)
        return flags.run(flags) or 0
    except (ConfigError, RequestError) as error:
        print(f"coppice: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
