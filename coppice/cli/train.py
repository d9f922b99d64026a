"""Train a DFlash drafter on the target's own answers to prompts."""

import argparse
from pathlib import Path

from ..train.config import TrainConfig
from ..train.run import train


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--prompts", type=Path, nargs="+", required=True, metavar="FILE", help="as for `coppice generate`"
    )
    parser.add_argument("--output", type=Path, required=True, metavar="DIR", help="where the drafter is written")
    TrainConfig.add_flags(parser)
    parser.set_defaults(run=lambda flags: train(TrainConfig.from_flags(flags), flags.prompts, flags.output))
