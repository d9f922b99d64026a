"""The optimisation loop. A step's batch depends only on the seed and the step, whoever computes which part of it."""

import logging
import time
from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path

import torch
from torch import Tensor

from ..models.shards import Ranks
from .answers import Answer
from .batches import Pool
from .checkpoints import Origin, read_checkpoint, refusal, write_checkpoint
from .config import TrainConfig
from .history import History
from .student import Student

_WARM_UP = 0.02
_REPORT_SECONDS = 15
_HELD_OUT_SEQUENCES = 32  # scored in each check, if there are so many; never fewer than two batches
_MOST_STEPS_BETWEEN_CHECKS = 25
log = logging.getLogger(__name__)


class Trainer:
    def __init__(
        self, config: TrainConfig, student: Student, checkpoint: Path, ranks: Ranks, origin: Origin | None = None
    ) -> None:
        self._config = config
        self._student = student
        self._path = checkpoint
        self._ranks = ranks
        self._origin = origin
        # These choose the held-out blocks. A resumed run keeps them, or its scores could not be compared.
        self._held_out_draws = {"batch_size": config.batch_size, "anchors": config.anchors, "seed": config.seed}
        self._optimisers = student.optimisers()
        self.step = 0
        self._seconds = 0.0
        self.tokens = 0  # of context, since this process began
        self.history = History()
        self._best: dict[str, Tensor] = {}  # the weights at `history.best_step`, in rank 0's host memory
        if checkpoint.exists():
            self._resume()

    def _resume(self) -> None:
        saved = read_checkpoint(self._path)
        try:
            self._student.learning.load_state_dict(saved["weights"])
            for optimiser, state in zip(self._optimisers, saved["optimisers"], strict=True):
                # Release 0.1.0 saved one group of the same parameters, in the same order.
                optimiser.load_state_dict(optimiser.state_dict() | {"state": state["state"]})
        except (RuntimeError, ValueError, KeyError) as error:
            raise refusal(self._path, error) from None
        self._student.tap_scale = saved["tap_scale"].to(self._student.tap_scale)
        self.step = saved["step"]
        self._seconds = saved["seconds"]
        self.history = History(saved.get("held_out", {}))
        self._held_out_draws = saved.get("held_out_draws", self._held_out_draws)
        self._best = saved.get("best_weights", {})
        self._say(f"resuming after step {self.step}")

    def _save(self) -> None:
        state = {
            "step": self.step,
            "seconds": self._seconds,
            "origin": self._origin and self._origin._asdict(),
            "weights": self._student.learning.state_dict(),
            "held_out": self.history.results,
            "held_out_draws": self._held_out_draws,
            "best_weights": self._best,
            "tap_scale": self._student.tap_scale,
            "optimisers": [optimiser.state_dict() for optimiser in self._optimisers],
        }
        write_checkpoint(self._path, state)

    def _losses(self, pool: Pool, step: int) -> Tensor:
        """This rank's part of `Student.losses`."""
        batch = pool.draw(step)
        total = self._student.total_weight(batch.answers, batch.anchors)
        parts = self._ranks.size * self._config.accumulate
        if torch.is_grad_enabled():  # held-out batches do not count towards the speed
            self.tokens += sum(max(len(batch.answers[i].tokens) for i in draw) for draw in batch.draws)
        losses = torch.zeros(3, device=self._student.device)
        for part in range(self._ranks.rank, parts, self._ranks.size):
            for numbers in batch.passes(part, parts):
                losses += self._student.losses([batch.answers[i] for i in numbers], batch.anchors[numbers], total)
        return losses

    def _progress(self) -> float:
        """From 0 to 1, by steps or by time, whichever is further on."""
        minutes = self._config.max_minutes
        return max(self.step / self._config.steps, self._seconds / 60 / minutes if minutes else 0)

    def _take_step(self, pool: Pool) -> Tensor | None:
        """None if the weights have diverged."""
        losses = self._losses(pool, self.step)
        progress = self._progress()
        self.step += 1
        parameters = list(self._student.learning.parameters())
        for parameter in parameters:
            if parameter.grad is None:  # a batch of a few long conversations had none for this rank
                parameter.grad = torch.zeros_like(parameter)
            self._ranks.sum(parameter.grad)
        if not torch.nn.utils.clip_grad_norm_(parameters, 1.0).isfinite():
            return None
        # The rate rises over the first part of the schedule, and then falls linearly to zero.
        rising = max(progress, self.step / self._config.steps) / _WARM_UP
        falling = 1 - progress
        for optimiser in self._optimisers:
            for group, rate in zip(optimiser.param_groups, self._student.rates, strict=True):
                group["lr"] = rate * min(rising, falling)
            optimiser.step()
            optimiser.zero_grad(set_to_none=False)  # made anew, they would split the blocks that features need
        return losses

    def _say(self, text: str) -> None:
        if self._ranks.rank == 0:
            log.info("%s", text)

    def _describe(self, losses: Tensor) -> str:
        drafter, head, _ = losses.tolist()
        return f"loss {drafter:.3f}" + (f" (head {head:.3f})" if self._student.has_head else "")

    def _report(self, losses: list[Tensor], tokens_per_second: float) -> None:
        done = min(self._progress(), 1)
        left = timedelta(seconds=round(self._seconds * (1 - done) / done))
        text = f"step {self.step} ({done:.0%}, at most {left} left): "
        text += f"{self._describe(self._ranks.sum(torch.stack(losses).mean(0)))}, {tokens_per_second:.0f} tokens/s"
        if self._student.device.type == "cuda":
            text += f", peak {torch.cuda.max_memory_reserved() / 2**30:.1f} GiB"
        self._say(text)

    @torch.no_grad()
    def _check(self, unseen: Pool) -> None:
        """Score the same held-out blocks as ever, and keep the weights if they are the best so far."""
        batches = range(max(-(-min(_HELD_OUT_SEQUENCES, len(unseen)) // unseen.batch_size), 2))
        losses = self._ranks.sum(torch.stack([self._losses(unseen, number) for number in batches]).mean(0))
        if not losses.isfinite().all():
            return
        tokens = 1 + losses[-1].item() / (unseen.batch_size * unseen.anchors)
        self.history.results[self.step] = tokens, losses[1 if self._student.has_head else 0].item()
        if self.history.best_step == self.step and self._ranks.rank == 0:
            self._best = {name: t.to("cpu", copy=True) for name, t in self._student.learning.state_dict().items()}
        self._say(f"step {self.step}, held out: {self._describe(losses)}, {tokens:.2f} tokens a round as a chain")

    def run(self, conversations: Sequence[Sequence[Answer]], held_out: Sequence[Sequence[Answer]]) -> bool:
        """Train until the schedule ends or held-out results stall, and leave rank 0's student at its best step.

        Returns False if it diverged with no such step.
        """
        config = self._config
        pool = Pool(conversations, config.batch_size, config.anchors, config.seed)
        unseen = Pool(held_out, **self._held_out_draws) if held_out else None
        if unseen and not self.step:
            self._check(unseen)
        between_checks = min(max(config.steps // 10, 1), _MOST_STEPS_BETWEEN_CHECKS)
        losses = []
        began = time.monotonic() - self._seconds
        reported = self._seconds
        reported_tokens = 0
        saved = self._seconds
        while self._progress() < 1:
            if self.history.has_stalled(config.patience):
                self._say(f"stopping after step {self.step}, since held-out results no longer improve")
                break
            if (latest := self._take_step(pool)) is None:
                self._say(f"stopping at step {self.step}, since the loss is no longer finite")
                return self._take_best()
            losses.append(latest)
            self._seconds = time.monotonic() - began
            if self._ranks.size > 1:  # every rank must report and stop at the same step
                self._seconds = self._ranks.broadcast(torch.tensor(self._seconds, device=self._student.device)).item()
            is_last = self._progress() >= 1
            if is_last or self._seconds - reported > _REPORT_SECONDS:
                self._report(losses, (self.tokens - reported_tokens) / (self._seconds - reported))
                reported_tokens = self.tokens
                reported = self._seconds
                losses = []
            if unseen and self.step % between_checks == 0:
                self._check(unseen)
            if self._seconds - saved > 60 * config.checkpoint_minutes and self._ranks.rank == 0:
                self._save()
                saved = self._seconds
        if unseen and self.step not in self.history.results:  # a resumed run may have taken no step
            self._check(unseen)
        return self._take_best() or not unseen

    def _take_best(self) -> bool:
        if self._best:
            self._student.learning.load_state_dict(self._best)
            self._say(self.history.plot())
        return bool(self._best)
