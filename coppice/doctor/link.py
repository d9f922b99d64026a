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


def measure_link(gpus: Sequence[str], setting: str, kind: type[Member] = Member) -> Link:
    """With a rank on each of `gpus`. An empty name is the CPU."""
    with RankProcesses(gpus, kind) as ranks:
        return connect(ranks.start, setting, len(gpus), on_gpu=all(gpus))


def check_link(gpus: Sequence[str], setting: str, kind: type[Member] = Member) -> Finding:
    try:
        link = measure_link(gpus, setting, kind)
    except ConfigError as error:
        return Finding("problem", "link", str(error))
    return Finding("warning", "link", f"{link}. {advice(link)}") if link.stalled else Finding("ok", "link", str(link))


def link_here(setting: str) -> projection.Link:
    """Between this machine's first two GPUs. It is tried once, so a redeploy beside a busy server finds the same."""

    def find() -> tuple[str, Timing]:
        link = measure_link(visible_gpus(2), setting)
        return link.way.name, link.timing

    cards = [str(torch.cuda.get_device_properties(gpu).uuid) for gpu in range(2)]
    variables = {name: value for name, value in os.environ.items() if name.startswith("NCCL_")}
    way, timing = remembered("link", [cards, torch.__version__, setting, variables], find)
    return projection.Link.from_trial(way, Timing(*timing))
