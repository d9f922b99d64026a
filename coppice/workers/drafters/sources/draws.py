"""How the target will draw each slot's tokens."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ....devices import upload
from ....steps.plan import Admission
from .source import Setting

_HOTTEST = 1.0  # a head is told this temperature in place of any higher one


class Draws:
    """From a request's temperature and seed, a head knows the noise that the target will add."""

    def __init__(self, setting: Setting) -> None:
        self._temperatures = torch.zeros(setting.slots, device=setting.device)
        self._seeds = torch.zeros(setting.slots, dtype=torch.int64, device=setting.device)

    def admit(self, admissions: Sequence[Admission]) -> None:
        device = self._seeds.device
        slots, seeds = upload(device, torch.tensor([(one.slot, one.seed) for one in admissions])).T
        temperatures = torch.tensor([min(one.sampling.temperature, _HOTTEST) for one in admissions])
        self._seeds[slots] = seeds
        self._temperatures[slots] = upload(device, temperatures.float())

    def of(self, slots: Tensor) -> tuple[Tensor, Tensor]:
        """Their temperatures and seeds."""
        return self._temperatures.index_select(0, slots), self._seeds.index_select(0, slots)
