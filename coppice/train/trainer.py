"""The optimisation loop."""

import logging
import time
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from coppice_kernels import ops_for

from ..models.decoder import Target
from ..models.dflash import DFlash
from ..models.drafter_spec import DrafterSpec
from ..weights.sources import RandomWeights
from .answers import Answer
from .blocks import draft_blocks, make_blocks, tap
from .config import TrainConfig

_LOGITS_AT_ONCE = 2**28
_WARM_UP = 0.02
_REPORT_SECONDS = 15
log = logging.getLogger(__name__)


class Trainer:
    def __init__(self, config: TrainConfig, target: Target, spec: DrafterSpec, answers: Sequence[Answer]) -> None:
        self._config, self._target, self._answers = config, target, answers
        self._head = target.vocabulary.head.weight
        self._device = self._head.device
        self._drafter = drafter = DFlash(RandomWeights(self._device, torch.float32), spec)
        drafter.stack.norm.weight.copy_(target.stack.norm.weight)  # the frozen head expects this scale
        drafter.requires_grad_()
        self._depth_weights = (-torch.arange(spec.block_size - 1, device=self._device) / config.gamma).exp()
        # Taps differ in size by orders of magnitude, so fc is trained on scaled ones and the scale is folded in after.
        self._tap_scale = tap(target, answers[: config.batch_size], spec.taps).float().abs().mean(0).clamp(min=1e-6)
        matrices, vectors = ([p for p in drafter.parameters() if p.ndim == n] for n in (2, 1))
        self._optimisers = [
            torch.optim.Muon(matrices, weight_decay=0.1, adjust_lr_fn="match_rms_adamw"),
            torch.optim.AdamW(vectors, betas=(0.9, 0.95), weight_decay=0.0),
        ]

    def _loss(self, answers: Sequence[Answer], random: np.random.Generator) -> Tensor:
        """The mean loss on a batch drawn from `answers`. With gradients on, it also back-propagates."""
        config, spec = self._config, self._drafter.spec
        choices = np.array([len(answer.tokens) - answer.prompt_length - 1 for answer in answers])
        picked = random.choice(len(answers), config.batch_size, p=choices / choices.sum())
        batch = [answers[i] for i in picked]
        # One anchor from each equal stretch of the answer.
        spread = (np.arange(config.anchors) + random.random((len(batch), config.anchors))) / config.anchors
        anchors = np.array([answer.prompt_length for answer in batch])[:, None] + (
            spread * choices[picked, None]
        ).astype(int)
        blocks = make_blocks(batch, anchors, spec, self._device)
        tapped = tap(self._target, batch, spec.taps) / self._tap_scale.to(self._head.dtype)
        with torch.autocast(self._device.type, self._head.dtype, enabled=self._head.dtype != torch.float32):
            hidden = draft_blocks(self._drafter, self._target, tapped, blocks)
        weights = ((blocks.labels >= 0) * self._depth_weights).flatten()
        loss, gradient = self._through_head(
            hidden.detach(), blocks.labels.flatten().clamp(min=0), weights / weights.sum()
        )
        if hidden.requires_grad:
            hidden.backward(gradient)
        return loss

    def _through_head(self, hidden: Tensor, labels: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """The loss and its gradient for `hidden`, in chunks, so that all the logits never exist at once."""
        rows = max(_LOGITS_AT_ONCE // len(self._head) // 256, 1) * 256
        losses, gradients = [], []
        for chunk, *rest in zip(hidden.split(rows), labels.split(rows), weights.split(rows), strict=True):
            logits = chunk @ self._head.T
            losses.append(ops_for(self._device).cross_entropy(logits, *rest))
            gradients.append(logits @ self._head)
        return torch.cat(losses).sum(), torch.cat(gradients)

    @torch.no_grad()
    def _held_out_loss(self, answers: Sequence[Answer]) -> float:
        random = np.random.default_rng(0)
        return torch.stack([self._loss(answers, random) for _ in range(4)]).mean().item()

    def run(self, held_out: Sequence[Answer]) -> int:
        """Train to the end of the schedule, and return the steps taken."""
        config, random = self._config, np.random.default_rng(self._config.seed)
        began = reported = time.monotonic()
        step, progress, losses = 0, 0.0, []
        while progress < 1:
            losses.append(self._loss(self._answers, random))
            step += 1
            torch.nn.utils.clip_grad_norm_(self._drafter.parameters(), 1.0)
            rate = config.learning_rate * min(max(progress, step / config.steps) / _WARM_UP, 1 - progress)
            for optimiser in self._optimisers:
                optimiser.param_groups[0]["lr"] = rate
                optimiser.step()
                optimiser.zero_grad()
            now = time.monotonic()
            progress = max(step / config.steps, (now - began) / 60 / config.max_minutes if config.max_minutes else 0)
            if progress >= 1 or now - reported > _REPORT_SECONDS:
                unseen = f", held out {self._held_out_loss(held_out):.3f}" if held_out else ""
                log.info(
                    "step %d (%.0f%%, %.0f s): loss %.3f%s",
                    step,
                    100 * progress,
                    now - began,
                    torch.stack(losses).mean(),
                    unseen,
                )
                reported, losses = time.monotonic(), []
        return step

    def tensors(self) -> dict[str, Tensor]:
        tensors = {name: tensor.detach() for name, tensor in self._drafter.stored().items()}
        tensors["fc.weight"] = tensors["fc.weight"] / self._tap_scale.to(self._head.dtype)
        return tensors
