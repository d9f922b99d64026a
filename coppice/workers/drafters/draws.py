"""How the target will draw each slot's tokens."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...devices import upload
from ...request import SamplingParams
from ...steps.plan import Admission

_HOTTEST = 1.0  # a source is told this temperature in place of any higher one


def _temperature(sampling: SamplingParams) -> float:
    has_one_choice = sampling.top_k == 1 or sampling.min_p == 1
    return 0 if has_one_choice else min(sampling.temperature, _HOTTEST)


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
