"""The `coppice` command."""

import argparse
import logging
import sys
from collections.abc import Sequence

from ..errors import ConfigError, RequestError
from . import bench, doctor, generate, serve, train, verify


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="coppice", description="Serve a model with DFlash drafts and tree verification."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in (serve, generate, train, bench, verify, doctor):
        summary = module.__doc__
        module.configure(commands.add_parser(module.__name__.rpartition(".")[2], help=summary, description=summary))
    words = list(sys.argv[1:] if arguments is None else arguments)
    if len(words) > 1 and words[0] == "bench" and words[1].startswith("--") and words[1] != "--help":
        words.insert(1, "http")
    flags = parser.parse_args(words)
    logging.basicConfig(format="%(message)s")
    logging.getLogger("coppice").setLevel(logging.INFO)
    try:
        return flags.run(flags) or 0
    except (ConfigError, RequestError) as error:
        print(f"coppice: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
