"""The time of a round or a prefill on cards that are not at hand, from the real workers built on the meta device.

Each product and each attention layer takes the longer of reading its bytes and doing its arithmetic. Each product, the
small kernels and each sum over the ranks add a fixed cost.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import nn

from ..bench.forced import LoneRank
from ..link.member import OUR_WAYS, Timing
from ..models.experts import Experts
from ..models.linear import Dense, PackedBlock
from ..models.spec import StackSpec
from ..pair import Pair
from ..workers.group import Workers
from .findings import GIB

# Measured on an H100, and taken to be the same elsewhere, since waiting and not work makes them up.
SECONDS_FOR_EACH_PRODUCT = 12e-6
SECONDS_OF_SMALL_KERNELS = 1.7e-3 / 64  # for each layer
# Assumed: the shares of a card's stated bandwidth and arithmetic that a kernel gets.
BANDWIDTH_SHARE = 0.88
ARITHMETIC_SHARE = 0.7
# Counted: what a prefill's norms, activations and mixers read and write, for each layer and hidden value of a row.
SMALL_KERNELS_BYTES = 55
# Measured beside a stand-in peer: of a sum by our own ways, the shares that no other work hides.
_SHOWN_IN_A_ROUND, _SHOWN_IN_A_FULL_ROUND, _SHOWN_IN_A_PREFILL = 0.65, 0.8, 0.25


class Card(NamedTuple):
    name: str
    gib: float
    bytes_per_second: float
    flops: float  # in bfloat16


class Link(NamedTuple):
    """What a sum adds to a round of the 27B with 32 rows and with 128, and the rate of a prefill's sums."""

    round_seconds: float
    full_round_seconds: float
    bytes_per_second: float
    shown_in_a_prefill: float = _SHOWN_IN_A_PREFILL

    @classmethod
    def from_trial(cls, way: str, timing: Timing) -> "Link":
        if way not in OUR_WAYS:
            return cls(timing.round, timing.full_round, timing.bytes_per_second, shown_in_a_prefill=1)
        return cls(
            _SHOWN_IN_A_ROUND * timing.round, _SHOWN_IN_A_FULL_ROUND * timing.full_round, timing.bytes_per_second
        )

    def sum_seconds(self, values: int) -> float:
        rows = values / 5120
        slope = (self.full_round_seconds - self.round_seconds) / (128 - 32)
        return max(self.round_seconds + slope * (rows - 32), self.round_seconds / 3)


class Work(NamedTuple):
    """Of one kernel."""

    bytes: float
    flops: float


A6000 = Card("RTX A6000", 47.4, 768e9, 155e12)
PRO_6000 = Card("RTX PRO 6000", 94.9, 1792e9, 500e12)
H100 = Card("H100", 79.2, 3350e9, 989e12)
CARDS = (Card("RTX 3090", 23.6, 936e9, 71e12), A6000, H100, PRO_6000, Card("H200", 139.8, 4800e9, 989e12))
HOST_MEMORY = Link(20e-6, 70e-6, 16e9)  # on PCIe 4, as measured by scripts/bench/link.py


def nearest_card(size: int) -> Card:
    """The card that one of this many bytes is taken to be."""
    return min(CARDS, key=lambda card: abs(card.gib * GIB - size))


def on_meta(pair: Pair) -> Workers:
    """Rank 0 and the drafter, with the sizes that they have on a GPU."""
    pair = replace(pair, config=replace(pair.config, load_format="dummy"))
    return Workers.load(pair, torch.device("meta"), LoneRank(0, pair.config.tensor_parallel_size))


def products(module: nn.Module, rows: float, share_read: float = 1) -> Iterator[Work]:
    """Of a mixture's experts, rows are taken to choose at random."""
    if isinstance(module, PackedBlock):
        size = sum(tensor.nbytes for tensor in module.packed.tensors)
        yield Work(share_read * size, 2 * rows * module.outputs * module.packed.inputs)
    elif isinstance(module, Dense) and not module.thin:  # thin ones are among the small kernels
        yield Work(share_read * module.weight.nbytes, 2 * rows * module.outputs * module.weight.shape[-1])
    for child in module.children():
        if isinstance(module, Experts) and child in (module.gate_up, module.down):
            spec = module.spec
            yield from products(child, rows * spec.active, 1 - (1 - spec.active / spec.count) ** rows)
        else:
            yield from products(child, rows)


def attention(stack: StackSpec, nodes: int, context: int) -> Iterator[Work]:
    """For one stream."""
    spec = stack.attention
    cached = math.prod(spec.planes) * spec.head_dim  # numbers for each position
    for layer in stack.layers:
        if not layer.recurrent:
            keys = min(layer.window or context, context)
            each_head = 2 * cached if spec.latent else 2 * spec.head_dim  # a key and a value
            yield Work(keys * cached * (1 if spec.int8_cache else 2), 2 * keys * each_head * nodes * spec.heads)


def _work(workers: Workers, nodes: int, context: int, streams: int) -> dict[str, tuple[list[Work], list[Work]]]:
    """For each part of a round, its products and its layers' attention."""
    target = workers.target.model
    work = {
        "products": (list(products(target, streams * nodes)), []),
        "attention": ([], streams * list(attention(target.stack.spec, nodes, context))),
    }
    if (drafter := workers.drafter) and nodes > 1 and not drafter.pair.speculation.method.copies_alone:
        first, rows = drafter.sources[0], drafter.spec.block_size
        runs = [(module, source.passes(nodes)) for source in drafter.in_use for module in source.weights()]
        runs.append((drafter.vocabulary, first.passes(nodes)))
        multiplied = [work for module, passes in runs for work in passes * list(products(module, streams * rows))]
        work["drafting"] = (
            multiplied,
            first.passes(nodes) * streams * list(attention(drafter.spec.stack, rows, context)),
        )
    return work


def bytes_read(workers: Workers, nodes: int, context: int, streams: int = 1) -> dict[str, float]:
    """By each part of a round, on rank 0's card."""
    parts = _work(workers, nodes, context, streams).items()
    return {part: sum(work.bytes for work in (*multiplied, *attended)) for part, (multiplied, attended) in parts}


def _seconds(works: Iterable[Work], card: Card, fixed: float = 0) -> float:
    bandwidth, flops = BANDWIDTH_SHARE * card.bytes_per_second, ARITHMETIC_SHARE * card.flops
    return sum(fixed + max(work.bytes / bandwidth, work.flops / flops) for work in works)


def project(
    workers: Workers, card: Card, link: Link | None, nodes: int, context: int, streams: int = 1
) -> dict[str, float]:
    """Milliseconds for each part of a round."""
    stack = workers.target.pair.target.stack
    seconds = {
        part: _seconds(multiplied, card, SECONDS_FOR_EACH_PRODUCT) + _seconds(attended, card)
        for part, (multiplied, attended) in _work(workers, nodes, context, streams).items()
    }
    seconds["other kernels"] = SECONDS_OF_SMALL_KERNELS * len(stack.layers)
    if link:
        sums = 2 * len(stack.layers) + 2  # and one each for the embedding and the sampler
        seconds["link"] = sums * link.sum_seconds(streams * nodes * stack.hidden_size)
    return {part: taken * 1e3 for part, taken in seconds.items()}


def project_prefill(workers: Workers, card: Card, link: Link | None, tokens: int, context: int = 0) -> float:
    """Milliseconds for the target to read this many new tokens. Each step unpacks the matrices."""
    layers, pair = workers.target.model.stack, workers.target.pair
    steps = -(-tokens // pair.capacity.step_tokens)
    values = tokens * len(layers.layers) * pair.target.stack.hidden_size
    packed = [block.packed for block in layers.modules() if isinstance(block, PackedBlock)]
    unpacking = sum(p.words.nbytes + 2 * p.outputs * p.inputs for p in packed if p.words.dim() == 5)  # not experts
    seconds = steps * _seconds([*products(layers, tokens / steps), Work(unpacking, 0)], card)
    seconds += _seconds(
        [*attention(layers.spec, tokens, context + tokens // 2), Work(SMALL_KERNELS_BYTES * values, 0)], card
    )
    if link:
        sending = 2 * values * torch.bfloat16.itemsize / link.bytes_per_second
        seconds = max(seconds, sending) + link.shown_in_a_prefill * min(seconds, sending)
    return seconds * 1e3
