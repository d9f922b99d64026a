"""What is being trained, and its loss on a batch."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from coppice_kernels import ops_for, reference
from coppice_kernels.layouts import Noise

from ..devices import choose_dtype
from ..models.decoder import Target
from ..models.dflash import DFlash
from ..models.drafter_spec import DrafterSpec, HeadSpec
from ..models.heads import Evidence, ParentHead, Ranked, examples, find_evidence
from ..models.layers import Norm
from ..models.optimisers import make_optimisers
from ..models.shards import Ranks
from ..models.vocabulary import Vocabulary
from ..models.weaver import Weaver
from ..pair import Pair
from ..weights.sources import RandomWeights
from .answers import Answer
from .blocks import Blocks, draft_blocks, make_blocks
from .config import TrainConfig
from .export import weaver_spec
from .features import FeatureSource, LiveFeatures
from .losses import distilled, expected_rows, output_losses
from .recording import Recording

_CONTEXT_ROWS_AT_ONCE = 8192
_MOST_ACTIVATION_BYTES = 2**32  # of the answers whose blocks go through the drafter together
_SCALING_TOKENS = 8192
_DISTILLED_TEMPERATURE = 0.6  # of the target's distribution, as a Weaver head learns it
_SURE_NODE = -2.5  # a path of this log-probability is surely in a tree
_UNREACHED_WEIGHT = 0.1
_FRESH_RATE = 3e-3
_TUNING_RATE = 1e-4  # for weights that have been trained already


def taps_for(spec: DrafterSpec, pair: Pair) -> tuple[int, ...]:
    """A Weaver head also reads the target's last hidden state."""
    return (*spec.taps, len(pair.target.stack.layers)) if spec.own_weaver else spec.taps


def inherits_head(config: TrainConfig, given: DrafterSpec, spec: DrafterSpec) -> bool:
    """Whether the head that `spec` asks for is that of the drafter which training starts from."""
    if spec.own_weaver:
        return given.weaver is not None and config.head_rank in (None, given.weaver.width)
    return spec.head is not None and spec.head == given.head


def _weights_by_reach(losses: Tensor) -> Tensor:
    """A token counts as far as a tree would hold its parent, by the head's own `losses` [B, depths] along the path."""
    parents = losses - losses.cumsum(1)
    return _UNREACHED_WEIGHT + ((parents - _SURE_NODE) / 2).exp().clamp(max=1)


class Student:
    """A drafter, its head or both. `pair` has the drafter to start from, if there is one.

    With a `recording`, only the embedding and the output head of the target are loaded.
    """

    def __init__(
        self,
        config: TrainConfig,
        pair: Pair,
        spec: DrafterSpec,
        device: torch.device,
        sample: Sequence[Answer],
        recording: Recording | None = None,
    ) -> None:
        self._config = config
        self.device = device
        self._dtype = choose_dtype(pair.config, device)
        target_weights = pair.target_weights(device, self._dtype)
        self._features: FeatureSource
        if recording:
            self._vocabulary = Vocabulary.read(target_weights, pair.target, Ranks())
            self._features = partial(recording.read, device)
        else:
            target = Target(target_weights, pair.target, Ranks())
            self._vocabulary = target.vocabulary
            self._features = LiveFeatures(target, taps_for(spec, pair))
        self._vocabulary.keep_outputs()
        self._output, _ = self._vocabulary.output_rows()
        self._width = len(spec.taps) * spec.stack.hidden_size  # of the features that the drafter reads
        self._frozen = config.freeze_drafter
        fresh = RandomWeights(device, torch.float32)
        dtype = self._dtype if self._frozen else torch.float32
        drafter = DFlash(pair.drafter_weights(device, dtype) if pair.drafter else fresh, spec)
        self.drafter = drafter
        inherits = pair.drafter is not None and inherits_head(config, pair.drafter, spec)
        self.head = None
        if spec.head and inherits:
            self.head = ParentHead(pair.head_weights(device, torch.float32), spec, spec.head)
        elif spec.head:
            self.head = ParentHead.untrained(spec, spec.head, device, torch.float32)
        self.weaver = None
        if spec.own_weaver and inherits:
            self.weaver = pair.weaver(device, torch.float32)
        elif spec.own_weaver:
            self.weaver = Weaver.untrained(weaver_spec(config, spec), device)
        self.has_head = bool(self.head or self.weaver)
        # Taps differ in size by orders of magnitude, so fc is trained on scaled ones and the scale is folded in after.
        self.tap_scale = torch.ones(1, device=device, dtype=self._dtype)
        if not self._frozen:
            few = 1 + int(np.searchsorted(np.cumsum([len(answer.tokens) for answer in sample]), _SCALING_TOKENS))
            tapped = self._features(sample[:few]).tapped[-2 * _SCALING_TOKENS :, : self._width]
            self.tap_scale = tapped.abs().mean(0, dtype=torch.float32).clamp(min=1e-6).to(self._dtype)
            if pair.drafter:
                drafter.fc.matrix().mul_(self.tap_scale)
            else:
                stack = pair.target.stack
                last_norm = Norm(target_weights, "model.norm", stack.hidden_size, stack.eps, stack.norm_offset)
                drafter.stack.norm.weight.copy_(last_norm.weight)  # the frozen head expects this scale
        starts_trained: dict[nn.Module, bool] = {} if self._frozen else {drafter: pair.drafter is not None}
        if head := self.head or self.weaver:
            starts_trained[head] = inherits
        self.learning = nn.ModuleList(starts_trained).requires_grad_()
        self.rates = [  # for each of `learning`
            config.learning_rate or (_TUNING_RATE if trained else _FRESH_RATE) for trained in starts_trained.values()
        ]
        self._depth_weights = np.exp(-np.arange(spec.depths) / config.gamma)
        self._weights = torch.tensor(self._depth_weights, dtype=torch.float32, device=device)

    def optimisers(self) -> list[torch.optim.Optimizer]:
        return make_optimisers(*self.learning)

    def total_weight(self, answers: Sequence[Answer], anchors: np.ndarray) -> float:
        """The summed weight of every token that a batch predicts. A block near an answer's end has fewer."""
        ahead = np.array([len(answer.tokens) for answer in answers])[:, None] - anchors - 1
        return float(self._depth_weights.cumsum()[np.minimum(ahead, len(self._depth_weights)) - 1].sum())

    def losses(self, answers: Sequence[Answer], anchors: np.ndarray, total_weight: float) -> Tensor:
        """These sequences' part of the drafter's loss and of the head's, and the drafts that chains would get accepted.

        With gradients on, it also back-propagates. The context's keys and values are computed once for all, and
        gather their gradient from a few answers at a time. Only then are they computed again, to pass it on. So no
        activations are kept for a long context.
        """
        tapped, rows = self._features(answers)
        last_states = tapped[:, self._width :]
        pieces = tapped[:, : self._width].div_(self.tap_scale).split(_CONTEXT_ROWS_AT_ONCE)
        with torch.no_grad():
            context = [torch.cat(layer) for layer in zip(*map(self._context, pieces), strict=True)]
        trains_context = torch.is_grad_enabled() and not self._frozen
        for layer in context:
            layer.requires_grad_(trains_context)
        count = self._answers_at_once(max(map(len, rows)), anchors.shape[1])
        losses = torch.zeros(3, device=self.device)
        for first in range(0, len(answers), count):
            some = slice(first, first + count)
            blocks = make_blocks(answers[some], anchors[some], self.drafter.spec, self.device, rows[some])
            losses += self._block_losses(context, last_states, blocks, total_weight)
        if trains_context:
            gradients = [layer.grad.split(_CONTEXT_ROWS_AT_ONCE) for layer in context if layer.grad is not None]
            for piece, *gradient in zip(pieces, *gradients, strict=True):
                torch.autograd.backward(self._context(piece), gradient)
        return losses

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, self._dtype, enabled=self._dtype != torch.float32)

    def _context(self, tapped: Tensor) -> list[Tensor]:
        with self._autocast():
            return self.drafter.context(reference, tapped)

    def _answers_at_once(self, length: int, anchors: int) -> int:
        """From a rough count of the bytes that the backward pass keeps, for the blocks and for the keys they read."""
        spec = self.drafter.spec
        stack = spec.stack
        attention = stack.attention
        rows = anchors * spec.block_size
        in_a_layer = rows * (8 * stack.mlp_size + 24 * stack.hidden_size)
        in_a_layer += length * 12 * attention.kv_heads * attention.head_dim
        biases = 4 * length * rows * attention.heads // attention.kv_heads
        return max(_MOST_ACTIVATION_BYTES // (len(stack.layers) * in_a_layer + biases), 1)

    def _block_losses(self, context: list[Tensor], last_states: Tensor, blocks: Blocks, total_weight: float) -> Tensor:
        with self._autocast():
            hidden = draft_blocks(self.drafter, self._vocabulary, context, blocks)
            weights = torch.where(blocks.labels >= 0, self._weights, 0)
            each, guesses, evidence = self._through_output(hidden, blocks)
            loss = (each * weights).sum() / total_weight
            head_losses = torch.zeros_like(each)
            if self.head and evidence:
                questions, truths, reached = examples(hidden, evidence, blocks.history.anchors, blocks.labels)
                each, guesses = self.head.losses(self._vocabulary, questions, truths)
                head_losses = each * reached * weights.sqrt()
            elif self.weaver:
                corrected = hidden + self._corrections(self.weaver, hidden, last_states, blocks)
                each, guesses = output_losses(corrected, self._output, blocks.labels)
                expected = expected_rows(last_states[blocks.predicting_rows], self._output, _DISTILLED_TEMPERATURE)
                head_losses = distilled(each, corrected, self._output, blocks.labels, expected[blocks.predicted_by])
                head_losses = head_losses * (blocks.labels >= 0) * _weights_by_reach(each.detach())
            head_loss = head_losses.sum() / total_weight
        if torch.is_grad_enabled():
            (loss + head_loss).backward()
        return torch.stack([loss, head_loss, (guesses == blocks.labels).cumprod(1).sum().float()]).detach()

    def _corrections(self, weaver: Weaver, hidden: Tensor, last_states: Tensor, blocks: Blocks) -> Tensor:
        """Along each block's true path. `last_states` are the target's, for every row of the features."""
        before_anchors = blocks.rows.gather(1, blocks.positions[..., 0].long() - 1).flatten()
        path = torch.cat([blocks.history.anchors[:, None], blocks.labels[:, :-1].clamp(min=0)], dim=1)
        depths = torch.arange(path.shape[1], device=self.device)
        return weaver(
            weaver.prefix(last_states[before_anchors], hidden),
            weaver.about_tokens(self._vocabulary.embed(path)),
            depths.expand_as(path),
            (depths[:, None] >= depths)[None],
        )

    def _through_output(self, hidden: Tensor, blocks: Blocks) -> tuple[Tensor, Tensor, Evidence | None]:
        """The drafter's losses, its likeliest tokens, and the evidence for a head of our own kind."""
        head = self.drafter.spec.head
        if head is None:
            return *output_losses(hidden, self._output, blocks.labels), None
        found: list[Evidence] = []

        def look(logits: Tensor, some: slice) -> None:
            found.append(self._evidence(head, logits.float(), blocks, some))

        each, likeliest = output_losses(hidden, self._output, blocks.labels, look)
        return each, likeliest, Evidence(*map(torch.cat, zip(*found, strict=True)))

    def _evidence(self, head: HeadSpec, logits: Tensor, blocks: Blocks, some: slice) -> Evidence:
        ops = ops_for(self.device)
        whole = blocks.history
        history = whole._replace(slots=whole.slots[some], lengths=whole.lengths[some], anchors=whole.anchors[some])
        copy = ops.find_copy(history, logits.shape[1]) if head.copies else None
        best = Ranked.of(ops, logits, head.candidates)
        noise = Noise(history.lengths, blocks.temperatures[some], blocks.seeds[some])
        return find_evidence(ops, head, logits, best, history, copy, noise)

    def drafter_tensors(self) -> dict[str, Tensor]:
        tensors = {name: tensor.detach() for name, tensor in self.drafter.stored().items()}
        return tensors | {"fc.weight": tensors["fc.weight"] / self.tap_scale}
