"""Training a copy of the head in short steps, and serving it once it is the better one."""

import copy
import math
from collections.abc import Generator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...models.heads import ParentHead, losses_with_no_head
from ...models.optimisers import make_optimisers
from ...models.vocabulary import Vocabulary
from .examples import Store, on_device

PASS_ROWS = 256  # one short step
_PASSES = 4  # for each update
_REUSE = 4  # how often a row is trained on, on average
_UPDATES = range(8, 65)  # between two trials
_TRIAL_ROWS = range(PASS_ROWS, 32 * PASS_ROWS + 1)
_RATE = 1e-3
# A few thousand requests are soon learnt by heart. So the matrices decay fast, and the correction of the hidden state,
# which could hold any text, moves slowly; the few numbers that weigh copies and clues move fast.
_WEIGHT_DECAY = 3.0
_CORRECTION_PACE, _GATE_PACE, _RUN_PACE = 0.1, 4.0, 40.0  # times the rate
_AVERAGED_UPDATES = 200
_DEPTH_SCALE = 10  # a row's weight falls by e over this many depths, as in `coppice train`
_LOST = 5.0  # the loss of a token that no tree would hold; a trial gives no credit for being less wrong than this
_STANDARD_ERRORS = 2  # by which a new head must win


class Trial(NamedTuple):
    """Losses on the latest held-out rows."""

    old_loss: float
    new_loss: float
    won: bool


class Learner:
    """The rate stays constant, since traffic has no end. What is tried is the running average of the weights."""

    def __init__(self, served: ParentHead, vocabulary: Vocabulary, training: Store, held_out: Store) -> None:
        self._served = served
        self._vocabulary = vocabulary
        self._training = training
        self._held_out = held_out
        like = next(served.parameters())
        self._device = like.device
        self._dtype = like.dtype
        self._average = copy.deepcopy(served).float()
        self._student = copy.deepcopy(self._average).requires_grad_()
        self._optimisers = make_optimisers(self._student, weight_decay=_WEIGHT_DECAY)
        out = self._student.tensors["out"]
        out_pace = torch.full_like(out[:, :1], _CORRECTION_PACE)
        out_pace[-ParentHead.GATES :] = _GATE_PACE
        self._paces = {"out": out_pace, "run_scores": out.new_tensor(_RUN_PACE)}
        self._random = np.random.default_rng(0)
        self._updates = 0
        self._rows_seen = 0  # of the training store's, when the credit was last reckoned
        self._credit = 0  # the rows that may still be trained on

    def warm_up(self, row: np.dtype) -> None:
        """Load every kernel and take all memory now, so that no request waits for that. No weight changes."""
        self._accumulate(np.zeros(PASS_ROWS, row), scale=0)
        self._update(rate=0)

    def due_updates(self) -> int:
        """0 while too little has been recorded since the last `train`."""
        self._credit += _REUSE * (self._training.added - self._rows_seen)
        self._credit = min(self._credit, _REUSE * len(self._training))
        self._rows_seen = self._training.added
        updates = min(self._credit // (_PASSES * PASS_ROWS), _UPDATES[-1])
        return updates if updates in _UPDATES and len(self._held_out) >= _TRIAL_ROWS[0] else 0

    def train(self, updates: int) -> Generator[None, None, Trial]:
        """Train, try the result, and serve it if it wins. It yields after each short step."""
        for _ in range(updates):
            for _ in range(_PASSES):
                ages = self._random.integers(len(self._training), size=PASS_ROWS)
                self._accumulate(self._training.at(ages), scale=1 / _PASSES)
                self._credit -= PASS_ROWS
                yield
            self._update(_RATE)
            self._updates += 1
            share = max(1 / _AVERAGED_UPDATES, 4 / (self._updates + 3))  # the first updates soon count for little
            for average, latest in zip(self._average.parameters(), self._student.parameters(), strict=True):
                average.lerp_(latest.detach(), share)
            yield

        losses = []
        rival = None if self._served.is_untrained else self._served
        tried = min(len(self._held_out), _TRIAL_ROWS[-1])
        for ages in np.arange(tried // PASS_ROWS * PASS_ROWS).reshape(-1, PASS_ROWS):
            rows = self._held_out.at(ages)
            losses.append(torch.stack([self._losses(head, rows, _LOST) for head in (rival, self._average)]).cpu())
            yield
        old, new = torch.cat(losses, dim=1)
        gains = old - new
        won = bool(gains.mean() > _STANDARD_ERRORS * gains.std() / len(gains) ** 0.5)  # false if one is not finite
        if won:
            self._served.load_state_dict(self._average.state_dict())  # in place, where the graphs read it
        return Trial(old.mean().item(), new.mean().item(), won)

    def _losses(self, head: ParentHead | None, rows: np.ndarray, most: float = math.inf) -> Tensor:
        questions, truths, depths = on_device(rows, self._device, self._dtype)
        if head is None:
            losses = losses_with_no_head(questions, truths[:, None])
        else:
            with torch.autocast(self._device.type, self._dtype, enabled=self._dtype != torch.float32):
                losses, _ = head.losses(self._vocabulary, questions, truths[:, None])
        return losses[:, 0].clamp(max=most) * torch.exp(-depths / _DEPTH_SCALE)

    def _accumulate(self, rows: np.ndarray, scale: float) -> None:
        with torch.enable_grad():
            (self._losses(self._student, rows).mean() * scale).backward()

    def _update(self, rate: float) -> None:
        is_finite = torch.nn.utils.clip_grad_norm_(self._student.parameters(), 1.0).isfinite().item()
        weights = {name: self._student.tensors[name].data for name in self._paces}
        before = {name: weight.clone() for name, weight in weights.items()}
        for optimiser in self._optimisers:
            if is_finite:
                optimiser.param_groups[0]["lr"] = rate
                optimiser.step()
            optimiser.zero_grad(set_to_none=False)
        for name, pace in self._paces.items():
            weights[name].copy_(before[name].lerp(weights[name], pace))
