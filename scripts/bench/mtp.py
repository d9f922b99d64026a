"""An MTP head's tree against its chain, and beside a DFlash drafter, on a model that has no such head. It needs a GPU.

    python -m scripts.bench.mtp --train train_*.jsonl --evaluate eval_*.jsonl

A stand-in head is trained on the target's own answers, and is not kept. Rounds with no copies are then replayed over
the answers to the evaluation prompts: as they are, and after 4k to 8k tokens of other training prompts. If the drafter
has a head, that is left out. Engine flags pass through.
"""

import random
import shutil
import tempfile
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
from coppice.devices import choose_device, choose_dtype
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
from coppice.train.features import tap
from coppice.weights.sources import RandomWeights
from coppice.workers.group import Workers
from coppice_kernels import reference
from coppice_kernels.reference.kv import rotate
from scripts.bench.copies import answer
from scripts.bench.harness import Parser, free_memory, prompts_of, report
from scripts.bench.learning import without_head

NODES = 32
LONG = (4096, 7680)
TRAINED_DEPTHS = 3
TOKENS_A_STEP = 16384
RATE = 3e-3


class Chain(Pair):
    """Its MTP head gives one child for each node."""

    @property
    def speculation(self) -> Speculation:
        whole = super().speculation
        return replace(whole, method=whole.method._replace(branches=False))


class CausalBatch(BlockBatch):
    """Whole texts of one length."""

    def __init__(self, head: Mtp, texts: int, length: int, device: torch.device) -> None:
        self._texts = texts
        self._turns = head.stack.rope.at(torch.arange(length, device=device).repeat(texts))

    def attend(self, layer: Attention, qkv: Tensor, gate: Tensor | None) -> Tensor:
        spec = layer.spec
        q_norm, k_norm, eps = layer.head_norms
        q, k, v = qkv.split([spec.heads, spec.kv_heads, spec.kv_heads], dim=1)
        parts = rotate(q, q_norm, eps, *self._turns), rotate(k, k_norm, eps, *self._turns), v
        q, k, v = (x.repeat_interleave(spec.heads // x.shape[1], 1).unflatten(0, (self._texts, -1)) for x in parts)
        with sdpa_kernel(ATTENTION_BACKENDS):
            out = F.scaled_dot_product_attention(
                q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), is_causal=True
            )
        out = out.transpose(1, 2).reshape(len(qkv), -1)
        return out if gate is None else out * gate.sigmoid()


def after_filler(prompt: list[int], others: list[list[int]], chance: random.Random) -> list[int]:
    filler = list(chain(*chance.choices(others, k=LONG[1] // min(map(len, others)) + 1)))
    return filler[: chance.randint(*LONG) - len(prompt)] + prompt


def loss_of(head: Mtp, target: Target, answers: list[Answer]) -> Tensor:
    """Each depth is fed the head's own states from the depth before, as in DeepSeek-V3."""
    tapped = tap(target, answers, (len(target.stack.layers),)).split([len(one.tokens) for one in answers])
    states = torch.nn.utils.rnn.pad_sequence(list(tapped), batch_first=True)
    texts, length, _ = states.shape
    tokens = np.zeros((texts, length + TRAINED_DEPTHS + 1), np.int64)
    is_answer = np.zeros_like(tokens, bool)
    for row, one in enumerate(answers):
        tokens[row, : len(one.tokens)] = one.tokens
        is_answer[row, one.prompt_length + 1 : len(one.tokens)] = True
    ids, scored = (torch.from_numpy(array).to(states.device) for array in (tokens, is_answer))
    batch = CausalBatch(head, texts, length, states.device)
    states = states.flatten(0, 1)
    losses = []
    for depth in range(1, TRAINED_DEPTHS + 1):
        embedded = target.vocabulary.embed(ids[:, depth : depth + length].flatten())
        states = head.stack(batch, head.join(reference, embedded, states))[0]
        labels, kept = (table[:, depth + 1 : depth + 1 + length].flatten() for table in (ids, scored))
        losses.append(F.cross_entropy(states[kept] @ target.vocabulary.head_matrix().T, labels[kept]) / depth)
    return torch.stack(losses).sum()


def with_stand_in(config: EngineConfig, groups: list[list[Answer]], steps: int, folder: Path) -> str:
    """A copy of the model with a head. One step in eight takes the second group of answers, which are the long ones."""
    pair = resolve(config.without_speculation())
    device = choose_device(config)
    dtype = choose_dtype(config, device)
    target = Target(pair.target_weights(device, dtype), pair.target, Ranks())
    head = Mtp(RandomWeights(device, torch.float32), mtp_spec(pair.target).stack)
    head.stack.norm.weight.copy_(target.stack.norm.weight)  # the frozen output head expects this scale
    optimisers = make_optimisers(head.requires_grad_())
    chance = random.Random(0)
    for step in range(steps):
        answers = groups[step % 8 == 7]
        count = max(TOKENS_A_STEP // max(len(one.tokens) for one in answers), 1)
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            loss = loss_of(head, target, chance.choices(answers, k=count))
        loss.backward()
        torch.nn.utils.clip_grad_norm_(head.parameters(), 1.0)
        for optimiser in optimisers:
            optimiser.param_groups[0]["lr"] = RATE * min((step + 1) / 20, 1 - step / steps)
            optimiser.step()
            optimiser.zero_grad()
    report(steps=steps, last_loss=round(loss.item(), 3))
    shutil.copytree(pair.folder("model"), folder)
    stored = (item for module in head.modules() if isinstance(module, Linear | Norm) for item in module.stored())
    own = {name: tensor.detach().to("cpu", torch.bfloat16, copy=True) for name, tensor in stored}
    save_file(load_file(pair.folder("model") / "model.safetensors") | own, folder / "model.safetensors")
    return str(folder)


def variants(config: EngineConfig) -> dict[str, Pair]:
    dflash = resolve(config)
    target, mtp = dflash.target, replace(dflash.config, speculation="mtp")
    return {
        "MTP chain": Chain(replace(mtp, tree_nodes=mtp_spec(target).depths + 1), target, mtp_spec(target)),
        "MTP tree": Pair(mtp, target, mtp_spec(target)),
        "DFlash": dflash,
        "both": Pair(replace(dflash.config, speculation="both"), target, dflash.drafter),
    }


def main() -> None:
    parser = Parser(__doc__)
    parser.add_argument("--train", nargs="+", type=Path, required=True)
    parser.add_argument("--evaluate", nargs="+", type=Path, required=True)
    parser.add_argument("--prompts", type=int, default=8000, help="to train on; one in a hundred is made long")
    parser.add_argument("--each", type=int, default=8, help="prompts of each file to evaluate on")
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--max-tokens", type=int, default=192)
    flags, config = parser.parse_with_engine(
        tree_nodes=NODES, drafter_quantization="none", max_num_seqs=8, max_model_len=8192
    )
    chance = random.Random(0)
    prompts = [prompt for path in flags.train for prompt in prompts_of(path, config) if len(prompt) <= 256]
    prompts = chance.sample(prompts, min(flags.prompts, len(prompts)))
    unseen = [prompt for path in flags.evaluate for prompt in prompts_of(path, config)[: flags.each]]
    sampling = SamplingParams(max_tokens=flags.max_tokens)
    mix = unseen + [after_filler(prompt, prompts, chance) for prompt in unseen]
    chance.shuffle(mix)
    answers = answer(config, mix, sampling)

    tokens = {}
    with tempfile.TemporaryDirectory() as scratch:
        settings = TrainConfig(model=config.model, max_tokens=flags.max_tokens, max_num_seqs=1024)
        short = answer_prompts(settings, prompts, 256 + flags.max_tokens, 0, Path(scratch))
        long = answer(config, [after_filler(one, prompts, chance) for one in prompts[::100]], sampling)
        groups = [short, [Answer(np.array(prompt + text), len(prompt)) for prompt, text, _ in long]]
        model = with_stand_in(config, groups, flags.steps, Path(scratch, "model"))
        config = replace(config, model=model, revision=None, drafter=without_head(config, Path(scratch, "plain")))
        for name, pair in variants(replace(config, max_num_batched_tokens=8192)).items():
            free_memory()
            workers = LocalExecutor(Workers.load(pair)).workers
            assert workers.drafter
            readings = [read(workers.target, *one) for one in answers]
            rounds = replay(workers.drafter, readings, int(pair.config.tree_nodes))
            by_length: tuple[list[int], list[int]] = [], []
            for reading, own in zip(readings, rounds, strict=True):
                by_length[reading.prompt_length >= LONG[0]].extend(own)
            tokens[name] = mean(chain(*rounds))
            on_short, on_long = (round(mean(own), 3) for own in by_length)
            report(variant=name, tokens_per_round=round(tokens[name], 3), short=on_short, long=on_long)
    report(
        tree_over_chain=round(tokens["MTP tree"] / tokens["MTP chain"], 3),
        both_over_the_better=round(tokens["both"] / max(tokens["MTP tree"], tokens["DFlash"]), 3),
    )


if __name__ == "__main__":
    main()
