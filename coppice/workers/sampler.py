"""Each slot's sampling settings, and drawing tokens from logits that may be sharded by vocabulary."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from coppice_kernels import Ops

from ..devices import upload
from ..messages import Admission
from ..models.shards import Ranks
from ..request import SamplingParams

_COLDEST = 1e-5  # below this a temperature is greedy, since dividing by it would overflow
_LEADERS = 64


class Sampler:
    """Every rank draws from the same gathered numbers with the same noise, so ranks cannot disagree."""

    def __init__(self, ranks: Ranks, vocab_size: int, slots: int, device: torch.device) -> None:
        self._ranks, self._vocab_size, self._device = ranks, vocab_size, device
        self._settings = torch.zeros(slots, 3, device=device)
        self._seeds = torch.zeros(slots, dtype=torch.int64, device=device)
        self._ids = torch.arange(vocab_size, dtype=torch.int32, device=device)[ranks.share(vocab_size)].clone()
        self._unfiltered = torch.tensor([[1.0, 0, 0], [0, 0, 1]], device=device)  # a factor and a term for settings
        self._gathering_slots: set[int] = set()

    def _row(self, sampling: SamplingParams) -> tuple[float, int, float]:
        temperature = min(sampling.temperature, 1e30) if sampling.temperature >= _COLDEST else 0
        return temperature, sampling.top_k if sampling.top_k < self._vocab_size else 0, max(sampling.top_p, 1e-30)

    def admit(self, admissions: Sequence[Admission], slots: Tensor) -> None:
        rows = [self._row(admission.sampling) for admission in admissions]
        self._settings[slots] = upload(self._device, torch.tensor(rows, dtype=torch.float32))
        self._seeds[slots] = upload(self._device, torch.tensor([admission.seed for admission in admissions]))
        for admission, (temperature, k, p) in zip(admissions, rows, strict=True):
            self._gathering_slots.discard(admission.slot)
            if self._ranks.size > 1 and temperature and (k >= _LEADERS or (p < 1 and not k)):
                self._gathering_slots.add(admission.slot)

    def must_gather(self, slots: Iterable[int]) -> bool:
        """Whether some slot's cutoff can lie below every rank's leading tokens, so that all logits are needed."""
        return bool(self._gathering_slots) and not self._gathering_slots.isdisjoint(slots)

    def draw(self, ops: Ops, logits: Tensor, slots: Tensor, positions: Tensor, gather: bool) -> Tensor:
        """`logits` are this rank's share."""
        settings, seeds = self._settings.index_select(0, slots), self._seeds.index_select(0, slots)
        if gather or self._ranks.size == 1:
            return ops.sample(self._ranks.gather(logits), settings, seeds, positions)
        # A rank enters its leading tokens, which settle top-k, and its winner of the race with no cutoff.
        values, leaders, _ = ops.top_k(logits, min(_LEADERS, logits.shape[1]))
        unfiltered = settings * self._unfiltered[0] + self._unfiltered[1]
        winner = ops.sample(logits, unfiltered, seeds, positions, self._ids.expand_as(logits))[:, None]
        extra = logits.gather(1, winner.long()).masked_fill((leaders == winner).any(1, keepdim=True), -torch.inf)
        ids = torch.cat([leaders, winner], dim=1) + self._ids[0]
        entries = self._ranks.gather(torch.stack([torch.cat([values, extra], dim=1).view(torch.int32), ids]))
        column = ops.sample(entries[0].view(torch.float32), settings, seeds, positions, entries[1])
        return entries[1].gather(1, column.long()[:, None])[:, 0]
