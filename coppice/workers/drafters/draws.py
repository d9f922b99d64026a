"""How the target will draw each slot's tokens."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...devices import upload
from ...request import SamplingParams
from ...steps.plan import Admission

_HOTTEST = 1.0  # a source is told this temperature in place of any higher one
# A request that cuts off the unlikely tokens leaves the noise less to decide, so a source is told of a part of it.
_SHARE_WITH_NO_TAIL = 0.7


def _temperature(sampling: SamplingParams) -> float:
    if sampling.top_k == 1 or sampling.min_p == 1:
        return 0
    has_no_tail = sampling.top_p <= 0.95 or 0 < sampling.top_k <= 20 or sampling.min_p >= 0.05
    return min(sampling.temperature, _HOTTEST) * (_SHARE_WITH_NO_TAIL if has_no_tail else 1)


class Draws:
    """From a request's temperature and seed, a source knows the noise that the target will add to its logits."""

    def __init__(self, slots: int, device: torch.device) -> None:
        """Until it is admitted, a slot is greedy."""
        self._temperatures = torch.zeros(slots, device=device)
        self._seeds = torch.zeros(slots, dtype=torch.int64, device=device)

    def admit(self, admissions: Sequence[Admission]) -> None:
        device = self._seeds.device
        slots, seeds = upload(device, torch.tensor([(one.slot, one.seed) for one in admissions])).T
        temperatures = torch.tensor([_temperature(one.sampling) for one in admissions])
        self._seeds[slots] = seeds
        self._temperatures[slots] = upload(device, temperatures.float())

    def of(self, slots: Tensor) -> tuple[Tensor, Tensor]:
        """Their temperatures and seeds."""
        return self._temperatures.index_select(0, slots), self._seeds.index_select(0, slots)
