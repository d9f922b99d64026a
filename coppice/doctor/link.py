"""The trial that a server makes of the link between its ranks, in processes of the doctor's own."""

from collections.abc import Sequence

from ..errors import ConfigError
from ..link.member import Member
from ..link.processes import RankProcesses
from ..link.trial import Link, advice, connect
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
