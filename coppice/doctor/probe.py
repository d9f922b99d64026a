"""How well a drafter's weights predict the target's own text, under any config of their sizes."""

import random
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain, cycle, islice

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from coppice_kernels.layouts import PAGE_SIZE

from ..devices import choose_device, choose_dtype, drafter_dtype
from ..engine.engine import Engine
from ..engine.executor import LocalExecutor
from ..models.decoder import Target
from ..models.dflash import DFlash
from ..models.drafter_spec import DrafterSpec
from ..models.rope import Rope
from ..offline import generate
from ..pair import Pair
from ..request import SamplingParams
from ..text.samples import sample_prompts
from ..train.answers import Answer
from ..train.blocks import BlockBatch, make_blocks
from ..train.features import tap
from ..weights.sources import Weights
from ..workers.group import Workers

_ANSWER_TOKENS = 64
_MOST_PROMPTS = 16
_LONG_ON_GPU = 5120
_LONG_ON_CPU = 1024
_BLOCKS = 8  # in one sample
_SCORED_DEPTHS = 4  # later ones are mostly noise


class Probe:
    """A sample is a few blocks of one answer. Each answer gives two, which share its tapped states."""

    def __init__(self, pair: Pair, prompts: Sequence[list[int]] = ()) -> None:
        """Only the pair's target is used."""
        self.device = choose_device(pair.config)
        self.dtype = drafter_dtype(choose_dtype(pair.config, self.device))
        self.layers = len(pair.target.stack.layers)
        longest = min(_LONG_ON_GPU if self.device.type == "cuda" else _LONG_ON_CPU, pair.target.max_positions)
        self._answer_tokens = min(_ANSWER_TOKENS, longest // 2)
        config = replace(pair.config, speculation="off", tensor_parallel_size=1, enable_prefix_caching=False)
        config = replace(config, max_model_len=longest, max_num_seqs=8, max_num_batched_tokens=1024)
        config = replace(config, num_gpu_blocks_override=2 * -(-longest // PAGE_SIZE))
        workers = Workers.load(Pair(config, pair.target, None))
        self._engine = Engine(config, _executor=LocalExecutor(workers))
        self._target: Target = workers.target.model
        self._room = longest - self._answer_tokens
        prompts = prompts[:_MOST_PROMPTS] or sample_prompts(
            config.tokenizer_source, pair.target.stack.vocab_size, chat_template=config.own_template
        )
        self._answers = self._answer([prompt[-self._room :] for prompt in prompts])
        self._states = [self._tap([answer], tuple(range(self.layers))) for answer in self._answers]
        self.samples = 2 * len(self._answers)

    def _answer(self, prompts: list[list[int]]) -> list[Answer]:
        done = generate(self._engine, prompts, SamplingParams(max_tokens=self._answer_tokens, ignore_eos=True), 8)
        return [Answer(np.array(p + d.token_ids), len(p)) for p, d in zip(prompts, done, strict=True)]

    def _tap(self, answers: list[Answer], taps: tuple[int, ...]) -> Tensor:
        return tap(self._target, answers, taps).unflatten(1, (len(taps), -1))

    @cached_property
    def long_answer(self) -> Answer:
        """To the first prompt, after as much other text as there is room for."""
        first = self._answers[0]
        others = (answer.tokens.tolist() for answer in self._answers[1:] or self._answers)
        filler = islice(cycle(chain.from_iterable(others)), self._room - first.prompt_length)
        return self._answer([[*filler, *first.tokens[: first.prompt_length].tolist()]])[0]

    @property
    def embedding(self) -> Tensor:
        return self._target.vocabulary.embedding

    def magnitudes(self) -> Tensor:
        """[layers, hidden_size]: how large each value of the residual stream tends to be."""
        return torch.stack([states.float().abs().mean(0) for states in self._states]).mean(0)

    def load(self, weights: Weights, spec: DrafterSpec) -> None:
        self.drafter = DFlash(weights, spec)
        self._long_states = dict[tuple[int, ...], Tensor]()
        self._head = (
            self.drafter.output.matrix().to(self.dtype)
            if self.drafter.output
            else self._target.vocabulary.head_matrix().to(self.dtype)
        )

    def hidden(self, spec: DrafterSpec, sample: int, long: bool, mask: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The states that predict each depth, and the labels. `mask` stands in for the mask token's embedding."""
        drafter = self.drafter
        number = sample % len(self._answers)
        if long and spec.taps not in self._long_states:
            self._long_states = {spec.taps: self._tap([self.long_answer], spec.taps)}
        answer = self.long_answer if long else self._answers[number]
        tapped = self._long_states[spec.taps] if long else self._states[number][:, list(spec.taps)]
        choices = range(answer.prompt_length, len(answer.tokens) - _SCORED_DEPTHS)
        anchors = choices[sample % 4 :: 4] if long else choices[sample // len(self._answers) :: 2]
        anchors_ = np.array([random.Random(sample).sample(anchors, min(_BLOCKS, len(anchors)))])
        blocks = make_blocks([answer], anchors_, spec, self.device)
        drafter.spec = spec
        drafter.stack.rope = Rope(spec.stack.attention, self.device)
        for attention, kind in zip(drafter.attentions, spec.stack.layers, strict=True):
            attention.kind = kind
        x = F.embedding(blocks.inputs, self.embedding if drafter.embedding is None else drafter.embedding)
        x = x.to(self.dtype)
        if mask is not None:
            x = torch.cat([x[:, :, :1], mask.to(x.dtype).expand_as(x[:, :, 1:])], dim=2)
        with torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32):
            context = drafter.context(BlockBatch.ops, tapped.flatten(1))
            hidden, _ = drafter.stack(BlockBatch(drafter, context, blocks), x.flatten(0, 2))
        return drafter.predicting(hidden).to(self.dtype), blocks.labels.long()

    def _logits(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """With the token of each column."""
        logits = F.linear(hidden, self._head).float()
        ids = self.drafter.token_ids
        return logits, torch.arange(logits.shape[2], device=self.device) if ids is None else ids

    def losses(self, spec: DrafterSpec, sample: int, long: bool = False, mask: Tensor | None = None) -> Tensor:
        """For each block, the mean of -log(the chance of acceptance) at its first depths."""
        hidden, labels = (x[:, :_SCORED_DEPTHS] for x in self.hidden(spec, sample, long, mask))
        logits, ids = self._logits(hidden)
        known, columns = (ids == labels[..., None]).max(2)
        return (F.cross_entropy(logits.mT, columns, reduction="none") * known).mean(1)

    @torch.no_grad()
    def is_finite(self, spec: DrafterSpec) -> bool:
        return all(self.hidden(spec, sample, False)[0].isfinite().all() for sample in range(len(self._answers)))

    @torch.no_grad()
    def tokens_per_round(self, spec: DrafterSpec) -> float:
        """What a chain would get, on average over the first samples' anchors."""
        lengths = []
        for sample in range(len(self._answers)):
            hidden, labels = self.hidden(spec, sample, False)
            logits, ids = self._logits(hidden)
            lengths.append(1 + (ids[logits.argmax(2)] == labels).cumprod(1).sum(1))
        return torch.cat(lengths).float().mean().item()
