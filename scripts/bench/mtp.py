"""An MTP head's tree against its chain, and beside a DFlash drafter, on a model that has no such head. It needs a GPU.

    python -m scripts.bench.mtp --train train_*.jsonl --evaluate eval_*.jsonl

A stand-in head is trained on the target's own answers, and is not kept. Rounds with no copies are then replayed over
the answers to the evaluation prompts: as they are, and after 4k to 8k tokens of answered training prompts. If the
drafter has a head, that is left out. Engine flags pass through.
"""

import argparse
import random
import shutil
import time
from dataclasses import replace
from itertools import chain
from pathlib import Path
from statistics import mean

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.nn.attention import sdpa_kernel

from coppice import EngineConfig, SamplingParams
from coppice.bench.replay import read, replay
from coppice.devices import choose_device, choose_dtype, upload
from coppice.engine.executor import LocalExecutor
from coppice.models.decoder import Target
from coppice.models.drafter_spec import mtp_spec
from coppice.models.layers import Attention, Norm
from coppice.models.linear import Linear
from coppice.models.mtp import Mtp
from coppice.models.optimisers import make_optimisers
from coppice.models.shards import Ranks
from coppice.models.weaver import ATTENTION_BACKENDS
from coppice.pair import Pair, resolve
from coppice.speculation import Speculation
from coppice.train.answers import Answer, answer_prompts
from coppice.train.blocks import BlockBatch
from coppice.train.config import TrainConfig
from coppice.train.data import distinct_prompts
from coppice.train.features import tap
from coppice.train.losses import distilled, expected_rows, output_losses
from coppice.weights.sources import RandomWeights
from coppice.workers.group import Workers
from coppice_kernels import reference
from coppice_kernels.reference.kv import rotate
from scripts.bench.copies import Answered, answer
from scripts.bench.harness import Parser, free_memory, prompts_of, report, training_prompts, working_folder
from scripts.bench.learning import without_head

LONG = (4096, 7680)
STEP_TEXTS = (512, 512, LONG[1])  # steps take turns at texts of these lengths, and all have as many tokens
TRAINED_DEPTHS = 3
TEMPERATURE = 0.5  # of the distribution that it learns; the bundled drafter learnt answers from 0 to 0.7
RATE = 3e-3


class Chain(Pair):
    """Its MTP head gives one child for each node."""

    @property
    def speculation(self) -> Speculation:
        whole = super().speculation
        return replace(whole, method=whole.method._replace(branches=False))


class ChainBatch(BlockBatch):
    """A chain from every position of whole texts, one depth in each pass.

    As when serving, a row sees the first depth's rows up to its own position, and then its own chain.
    """

    def __init__(self, head: Mtp, texts: int, length: int, device: torch.device) -> None:
        self._rope = head.stack.rope
        self._texts = texts
        self._positions = torch.arange(length, device=device)
        self._earlier: list[Tensor] = []  # each depth's keys and values

    def attend(self, layer: Attention, qkv: Tensor, gate: Tensor | None) -> Tensor:
        spec = layer.spec
        q_norm, k_norm, eps = layer.head_norms
        positions = self._positions
        depth = len(self._earlier)
        turns = self._rope.at(positions.repeat(self._texts) + depth)
        q, k, v = qkv.split([spec.heads, spec.kv_heads, spec.kv_heads], dim=1)
        parts = rotate(q, q_norm, eps, *turns), rotate(k, k_norm, eps, *turns), v
        q, k, v = (x.repeat_interleave(spec.heads // x.shape[1], 1).unflatten(0, (self._texts, -1)) for x in parts)
        self._earlier.append(torch.stack([k, v]))
        keys, values = torch.cat(self._earlier, dim=2).transpose(2, 3)
        visible = torch.cat([positions[:, None] >= positions, *[positions[:, None] == positions] * depth], dim=1)
        with sdpa_kernel(ATTENTION_BACKENDS):
            out = F.scaled_dot_product_attention(q.transpose(1, 2), keys, values, visible)
        out = out.transpose(1, 2).reshape(len(qkv), -1)
        return out if gate is None else out * gate.sigmoid()


def joined(answers: list[Answer], length: int, chance: random.Random) -> list[int]:
    """Whole prompts with their answers, until there are at least so many tokens."""
    text: list[int] = []
    while len(text) < length:
        text += chance.choice(answers).tokens.tolist()
    return text


def loss_of(head: Mtp, target: Target, texts: np.ndarray) -> Tensor:
    """Each depth is fed the head's own states from the depth before, and learns the target's distribution."""
    output = target.vocabulary.head_matrix()
    length = texts.shape[1] - TRAINED_DEPTHS - 1
    with torch.autocast(output.device.type, enabled=False):
        tapped = tap(target, [Answer(text, 0) for text in texts], (len(target.stack.layers),))
    expected = expected_rows(tapped, output, TEMPERATURE).unflatten(0, texts.shape)
    states = tapped.unflatten(0, texts.shape)[:, :length].flatten(0, 1)
    ids = upload(output.device, torch.from_numpy(texts))
    batch = ChainBatch(head, len(texts), length, output.device)
    losses = []
    for depth in range(1, TRAINED_DEPTHS + 1):
        rows = slice(depth, depth + length)
        states = head.stack(batch, head.join(reference, target.vocabulary.embed(ids[:, rows].flatten()), states))[0]
        labels = ids[:, 1:][:, rows].reshape(-1, 1)
        each, _ = output_losses(states[:, None], output, labels)
        losses.append(distilled(each, states[:, None], output, labels, expected[:, rows].flatten(0, 1)[:, None]).mean())
    return torch.stack(losses).mean()


def train_stand_in(flags: argparse.Namespace, config: EngineConfig, answers: list[Answer], folder: Path) -> None:
    """Write a copy of the model with a head."""
    pair = resolve(config.without_speculation())
    device = choose_device(config)
    dtype = choose_dtype(config, device)
    target = Target(pair.target_weights(device, dtype), pair.target, Ranks())
    head = Mtp(RandomWeights(device, torch.float32), mtp_spec(pair.target).stack)
    head.stack.norm.weight.copy_(target.stack.norm.weight)  # the frozen output head expects this scale
    optimisers = make_optimisers(head.requires_grad_())
    chance = random.Random(0)
    seconds = 60 * (flags.max_minutes or np.inf)
    began = time.monotonic()
    step = 0
    while (progress := max(step / flags.steps, (time.monotonic() - began) / seconds)) < 1:
        length = STEP_TEXTS[step % len(STEP_TEXTS)]
        tokens = length + TRAINED_DEPTHS + 1
        texts = np.array([joined(answers, tokens, chance)[:tokens] for _ in range(max(STEP_TEXTS) // length)])
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            loss = loss_of(head, target, texts)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(head.parameters(), 1.0)
        step += 1
        for optimiser in optimisers:
            optimiser.param_groups[0]["lr"] = RATE * min(step / 20, 1 - progress)
            optimiser.step()
            optimiser.zero_grad()
    report(steps=step, last_loss=round(loss.item(), 3))
    shutil.copytree(pair.folder("model"), folder, copy_function=shutil.copyfile)
    stored = (item for module in head.modules() if isinstance(module, Linear | Norm) for item in module.stored())
    own = {name: tensor.detach().to("cpu", torch.bfloat16, copy=True) for name, tensor in stored}
    save_file(load_file(pair.folder("model") / "model.safetensors") | own, folder / "model.safetensors")


def variants(config: EngineConfig) -> dict[str, Pair]:
    dflash = resolve(config)
    target, mtp = dflash.target, replace(dflash.config, speculation="mtp")
    return {
        "MTP chain": Chain(replace(mtp, tree_nodes=mtp_spec(target).depths + 1), target, mtp_spec(target)),
        "MTP tree": Pair(mtp, target, mtp_spec(target)),
        "DFlash": dflash,
        "both": Pair(replace(dflash.config, speculation="both"), target, dflash.drafter),
    }


def tokens_per_round(name: str, pair: Pair, answers: list[Answered]) -> float:
    free_memory()
    workers = LocalExecutor(Workers.load(pair)).workers
    assert workers.drafter
    readings = [read(workers.target, *one) for one in answers]
    rounds = replay(workers.drafter, readings, int(pair.config.tree_nodes))
    by_length: tuple[list[int], list[int]] = [], []
    for reading, own in zip(readings, rounds, strict=True):
        by_length[reading.prompt_length >= LONG[0]].extend(own)
    tokens = mean(chain(*rounds))
    on_short, on_long = (round(mean(own), 3) for own in by_length)
    report(variant=name, tokens_per_round=round(tokens, 3), short=on_short, long=on_long)
    return tokens


def main() -> None:
    flags, config = Parser(__doc__).parse_for_training(
        steps=600, each=24, max_num_seqs=12, max_model_len=8192, max_num_batched_tokens=8192
    )
    chance = random.Random(0)
    with working_folder(flags.folder) as folder:
        settings = TrainConfig(model=config.model, max_tokens=flags.max_tokens, max_num_seqs=768)
        longest = 2 * flags.max_tokens
        prompts = distinct_prompts(settings, [training_prompts(flags, config, folder)], longest)
        trained_on = answer_prompts(settings, prompts, longest, 0, folder)
        unseen = [prompt for path in flags.evaluate for prompt in prompts_of(path, config)[: flags.each]]
        lengths = [chance.randint(LONG[0], LONG[1] - longest) for _ in unseen]
        mix = unseen + [joined(trained_on, n - len(one), chance) + one for one, n in zip(unseen, lengths, strict=True)]
        chance.shuffle(mix)
        free_memory()
        answers = answer(config, mix, SamplingParams(max_tokens=flags.max_tokens))
        free_memory()
        if not (folder / "model").exists():
            train_stand_in(flags, config, trained_on, folder / "model")
        plain = without_head(config, folder / "plain")
        config = replace(config, model=str(folder / "model"), revision=None, drafter=plain)
        tokens = {name: tokens_per_round(name, pair, answers) for name, pair in variants(config).items()}
    report(
        tree_over_chain=round(tokens["MTP tree"] / tokens["MTP chain"], 3),
        both_over_the_better=round(tokens["both"] / max(tokens["MTP tree"], tokens["DFlash"]), 3),
    )


if __name__ == "__main__":
    main()
