"""Check a Serve config before it is deployed. No weights are downloaded."""

import argparse
from pathlib import Path


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", type=Path, help="a file such as cluster.yaml")
    parser.set_defaults(run=run)


def run(flags: argparse.Namespace) -> None:
    from serve_app.checkup import check_file

    for config in check_file(flags.config):
        print(f"{flags.config}: {config.model} can be deployed with speculation {config.speculation}")
