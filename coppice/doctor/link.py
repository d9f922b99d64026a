"""The trial that a server makes of the link between its ranks, in processes of the doctor's own."""

import os
from collections.abc import Sequence

import torch

from ..errors import ConfigError
from ..link.member import Member, Timing
from ..link.processes import RankProcesses, visible_gpus
from ..link.trial import Link, advice, connect
from ..remembered import remembered
from . import projection
from .findings import Finding


class LinkTrials:
    """Each set of GPUs is tried at most once, whether or not its link works."""

    def __init__(self, setting: str, kind: type[Member] = Member) -> None:
        self._setting = setting
        self._kind = kind
        self._outcomes: dict[tuple[str, ...], Link | ConfigError] = {}

    def on(self, gpus: Sequence[str]) -> Link:
        """With a rank on each. An empty name is the CPU."""
        key = tuple(gpus)
        if key not in self._outcomes:
            try:
                with RankProcesses(gpus, self._kind) as ranks:
                    self._outcomes[key] = connect(ranks.start, self._setting, len(gpus), on_gpu=all(gpus))
            except ConfigError as error:
                self._outcomes[key] = error
        if isinstance(outcome := self._outcomes[key], ConfigError):
            raise outcome
        return outcome


def check_link(gpus: Sequence[str], trials: LinkTrials) -> Finding:
    try:
        link = trials.on(gpus)
    except ConfigError as error:
        return Finding("problem", "link", str(error))
    return Finding("warning", "link", f"{link}. {advice(link)}") if link.stalled else Finding("ok", "link", str(link))


def link_here(setting: str, trials: LinkTrials | None = None) -> projection.Link:
    """Between this machine's first two GPUs. It is tried once, so a redeploy beside a busy server finds the same."""

    def find() -> tuple[str, Timing]:
        link = (trials or LinkTrials(setting)).on(visible_gpus(2))
        return link.way.name, link.timing

    cards = [str(torch.cuda.get_device_properties(gpu).uuid) for gpu in range(2)]
    variables = {name: value for name, value in os.environ.items() if name.startswith("NCCL_")}
    way, timing = remembered("link", [cards, torch.__version__, setting, variables], find)
    return projection.Link.from_trial(way, Timing(*timing))
