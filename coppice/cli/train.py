"""Train a DFlash drafter, or a head for one, on the target's own answers."""

import argparse
import logging
from pathlib import Path

from ..errors import ConfigError
from ..train.config import TrainConfig
from ..train.run import Job, optimise, train


def configure(parser: argparse.ArgumentParser) -> None:
    for name, meaning in (
        ("prompts", "for the target to answer"),
        ("conversations", "whose answers are learnt as they are"),
    ):
        parser.add_argument(f"--{name}", type=Path, nargs="+", default=[], metavar="FILE", help=meaning)
    parser.add_argument("--output", type=Path, required=True, metavar="DIR", help="where the drafter is written")
    TrainConfig.add_flags(parser)
    parser.set_defaults(run=run)


def _on_workers(job: Job) -> None:
    from serve_app.cluster.private_ray import started_ray

    def quieten() -> None:
        """This logger complains every second that our Ray has no dashboard."""
        name = "ray.train.v2._internal.execution.controller.placement_group_cleaner"
        logging.getLogger(name).addFilter(lambda record: "State API" not in record.getMessage())

    with started_ray(runtime_env={"worker_process_setup_hook": quieten}):
        from actors.training import optimise_on_workers

        optimise_on_workers(job)


def run(flags: argparse.Namespace) -> None:
    if not (flags.prompts or flags.conversations):
        raise ConfigError("there is nothing to learn from; give --prompts or --conversations")
    config = TrainConfig.from_flags(flags)
    train(config, flags.prompts, flags.conversations, flags.output, _on_workers if config.workers > 1 else optimise)
