"""What is being trained, and its loss on a batch."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from coppice_kernels import ops_for, reference

from ..devices import choose_dtype
from ..errors import ConfigError
from ..models.decoder import Target
from ..models.dflash import DFlash
from ..models.drafter_spec import DrafterSpec
from ..models.heads import Evidence, ParentHead, find_evidence
from ..models.optimisers import make_optimisers
from ..models.shards import Ranks
from ..pair import Pair
from ..weights.sources import RandomWeights
from .answers import Answer
from .blocks import Blocks, draft_blocks, make_blocks, tap
from .config import TrainConfig

_LOGITS_AT_ONCE = 2**28
_SCALING_TOKENS = 8192
_FRESH_RATE = 3e-3
_TUNING_RATE = 1e-4  # for weights that have been trained already


class Student:
    """A drafter, its head or both, beside the frozen target. `pair` has the drafter to start from, if there is one."""

    def __init__(
        self, config: TrainConfig, pair: Pair, spec: DrafterSpec, device: torch.device, sample: Sequence[Answer]
    ) -> None:
        self._config = config
        self.device = device
        self._dtype = choose_dtype(pair.config, device)
        target = Target(pair.target_weights(device, self._dtype), pair.target, Ranks())
        self._target = target
        target.vocabulary.keep_outputs()
        self._output = target.vocabulary.head_matrix()
        self._frozen = config.freeze_drafter
        fresh = RandomWeights(device, torch.float32)
        dtype = self._dtype if self._frozen else torch.float32
        drafter = DFlash(pair.drafter_weights(device, dtype) if pair.drafter else fresh, spec)
        self.drafter = drafter
        if drafter.output or drafter.embedding is not None:
            raise ConfigError(f"drafter {config.drafter} has its own embedding or head; start from a plain DFlash one")
        inherits_head = pair.drafter is not None and spec.head is not None and spec.head == pair.drafter.head
        self.head = None
        if spec.head and inherits_head:
            self.head = ParentHead(pair.head_weights(device, torch.float32), spec, spec.head)
        elif spec.head:
            self.head = ParentHead.untrained(spec, spec.head, device, torch.float32)
        is_tuning = inherits_head or (pair.drafter is not None and not self._frozen)
        self.learning_rate = config.learning_rate or (_TUNING_RATE if is_tuning else _FRESH_RATE)
        # Taps differ in size by orders of magnitude, so fc is trained on scaled ones and the scale is folded in after.
        self.tap_scale = torch.ones(1, device=device, dtype=self._dtype)
        if not self._frozen:
            few = 1 + int(np.searchsorted(np.cumsum([len(answer.tokens) for answer in sample]), _SCALING_TOKENS))
            self.tap_scale = tap(target, sample[:few], spec.taps).float().abs().mean(0).clamp(min=1e-6).to(self._dtype)
            if pair.drafter:
                drafter.fc.matrix().mul_(self.tap_scale)
            else:
                drafter.stack.norm.weight.copy_(target.stack.norm.weight)  # the frozen head expects this scale
        self.learning = nn.ModuleList()
        if not self._frozen:
            self.learning.append(drafter)
        if self.head:
            self.learning.append(self.head)
        self.learning.requires_grad_()
        self._depth_weights = np.exp(-np.arange(spec.depths) / config.gamma)
        self._weights = torch.tensor(self._depth_weights, dtype=torch.float32, device=device)

    def optimisers(self) -> list[torch.optim.Optimizer]:
        return make_optimisers(self.learning)

    def total_weight(self, answers: Sequence[Answer], anchors: np.ndarray) -> float:
        """The summed weight of every token that a batch predicts. A block near an answer's end has fewer."""
        ahead = np.array([len(answer.tokens) for answer in answers])[:, None] - anchors - 1
        return float(self._depth_weights.cumsum()[np.minimum(ahead, len(self._depth_weights)) - 1].sum())

    def losses(self, answers: Sequence[Answer], anchors: np.ndarray, total_weight: float) -> Tensor:
        """These sequences' part of the drafter's loss and of the head's, and the drafts that chains would get accepted.

        With gradients on, it also back-propagates.
        """
        spec = self.drafter.spec
        blocks = make_blocks(answers, anchors, spec, self.device)
        tapped = tap(self._target, answers, spec.taps)
        with torch.autocast(self.device.type, self._dtype, enabled=self._dtype != torch.float32):
            hidden = draft_blocks(self.drafter, self._target, tapped / self.tap_scale, blocks)
            has_label = blocks.labels >= 0
            weights = torch.where(has_label, self._weights / total_weight, 0)
            loss, gradient, found = self._through_output(hidden.detach(), blocks, weights)
            head_loss, guesses = (
                self._head_loss(hidden, blocks, found) if isinstance(found, Evidence) else (loss * 0, found)
            )
            head_loss = head_loss / total_weight
        if torch.is_grad_enabled():
            # The drafter's loss was differentiated by hand as far as `hidden`. This product carries that further back.
            (head_loss + (hidden * gradient).sum()).backward()
        return torch.stack([loss, head_loss.detach(), (guesses == blocks.labels).cumprod(1).sum().float()])

    @torch.no_grad()
    def _through_output(
        self, hidden: Tensor, blocks: Blocks, weights: Tensor
    ) -> tuple[Tensor, Tensor, Evidence | Tensor]:
        """The loss, its gradient for `hidden`, and the head's evidence or else the likeliest tokens.

        It works in chunks, since logits are large.
        """
        ops = ops_for(self.device)
        head = self.drafter.spec.head
        history = blocks.history
        blocks_that_fit = _LOGITS_AT_ONCE // len(self._output) // hidden.shape[1]
        count = max(blocks_that_fit // 16, 1) * 16
        losses = []
        gradient = torch.zeros_like(hidden)
        found = []
        likeliest = []
        for first in range(0, len(hidden), count):
            some = slice(first, first + count)
            logits = hidden[some].contiguous() @ self._output.T
            if head:
                theirs = history._replace(
                    slots=history.slots[some], lengths=history.lengths[some], anchors=history.anchors[some]
                )
                found.append(
                    find_evidence(ops, head, logits.float(), theirs, blocks.temperatures[some], blocks.seeds[some])
                )
            else:
                likeliest.append(logits.argmax(2))
            labels = blocks.labels[some].flatten().clamp(min=0)
            losses.append(ops.cross_entropy(logits.flatten(0, 1), labels, weights[some].flatten()))
            if not self._frozen:  # cross_entropy has overwritten the logits with their gradient
                gradient[some] = logits @ self._output
        evidence = Evidence(*map(torch.cat, zip(*found, strict=True))) if head else torch.cat(likeliest)
        return torch.cat(losses).sum(), gradient, evidence

    def _head_loss(self, hidden: Tensor, blocks: Blocks, evidence: Evidence) -> tuple[Tensor, Tensor]:
        """Given the true parent, at the depths that a tree of these candidates can reach; and the likeliest tokens."""
        assert self.head
        # For each depth: whether the true token is among the candidates, and which one it is.
        among, index = (evidence.ids == blocks.labels[..., None]).max(2)
        parent_is_among = torch.cat([torch.ones_like(among[:, :1]), among[:, :-1]], dim=1)
        reached = parent_is_among.cumprod(1).bool() & (blocks.labels >= 0)
        parents = torch.cat([torch.zeros_like(index[:, :1]), index[:, :-1]], dim=1)[..., None]
        scores = self.head(
            reference, self._target.vocabulary, hidden, evidence, blocks.history.anchors, blocks.temperatures, parents
        )
        none_of_them = evidence.ids.shape[2]  # the head's last score stands for every other token
        truth = torch.where(among, index, none_of_them)
        true_scores = scores[:, :, 0].gather(2, truth[..., None])[..., 0]
        weights = torch.where(reached, self._weights.sqrt(), 0)
        likeliest = evidence.ids.gather(2, scores[:, :, 0, :none_of_them].argmax(2, keepdim=True))[..., 0]
        return -(true_scores * weights).sum(), likeliest

    def drafter_tensors(self) -> dict[str, Tensor]:
        tensors = {name: tensor.detach() for name, tensor in self.drafter.stored().items()}
        return tensors | {"fc.weight": tensors["fc.weight"] / self.tap_scale}
