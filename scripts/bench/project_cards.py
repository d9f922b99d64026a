"""A projection of Qwen3.6-27B's round time on cards that it has not run on, as the table in docs/performance.md.

The models are built on the meta device, so it needs no GPU. Each product and each attention layer takes the longer of
reading its bytes and doing its arithmetic. Each product, the small kernels and each sum over the ranks add a fixed
cost.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from coppice import EngineConfig
from coppice.bench.forced import LoneRank
from coppice.models.layers import Attention
from coppice.models.linear import Dense, PackedBlock
from coppice.pair import resolve
from coppice.workers.group import Workers
from scripts.bench.harness import SHAPES, Parser

CONTEXTS = (1024, 65_536)
# Measured on an H100, and taken to be the same elsewhere, since waiting and not work makes them up.
SECONDS_FOR_EACH_PRODUCT = 12e-6
SECONDS_OF_SMALL_KERNELS = 1.7e-3
# Assumed: the shares of a card's stated bandwidth and arithmetic that a kernel gets.
BANDWIDTH_SHARE = 0.92
ARITHMETIC_SHARE = 0.7


class Card(NamedTuple):
    bytes_per_second: float
    flops: float  # in bfloat16


class Link(NamedTuple):
    """For one all-reduce."""

    seconds: float
    bytes_per_second: float


class Work(NamedTuple):
    """Of one kernel."""

    bytes: int
    flops: int


A6000 = Card(768e9, 155e12)
SETUPS = {
    "two A6000s, PCIe 4": (A6000, Link(25e-6, 20e9)),
    "the same, no peer-to-peer": (A6000, Link(22e-6, 6.07e9)),  # 76 us for 320 KiB and 130 for 640, on two RTX 3090s
    "the same, NVLink": (A6000, Link(12e-6, 45e9)),
    "one A6000, the drafter on the other": (A6000, None),
    "one RTX PRO 6000": (Card(1792e9, 500e12), None),
    "one H100, to check the method": (Card(3350e9, 989e12), None),
}
FORMATS = {
    "bfloat16": ("qwen3.6-27b", None),
    "FP8": ("qwen3.6-27b", "fp8"),
    "int4": ("qwen3.6-27b-int4", None),
}


def load(shapes: str, quantization: str | None, ranks: int) -> Workers:
    config = EngineConfig(
        model=str(SHAPES / shapes),
        drafter=str(SHAPES / "qwen3.6-27b-dflash"),
        load_format="dummy",
        quantization=quantization,
        drafter_quantization="int4",
        tensor_parallel_size=ranks,
    )
    return Workers.load(resolve(config), torch.device("meta"), LoneRank(0, ranks))


def passes(workers: Workers, nodes: int) -> Iterator[tuple[torch.nn.Module, int]]:
    """Every module that rank 0's card runs in a round, with its rows."""
    assert workers.drafter
    yield from ((module, nodes) for module in workers.target.model.modules())
    for model in (workers.drafter.model, workers.drafter.vocabulary):
        yield from ((module, workers.drafter.spec.block_size) for module in model.modules())


def products(workers: Workers, nodes: int) -> Iterator[Work]:
    for module, rows in passes(workers, nodes):
        if isinstance(module, PackedBlock):
            size = sum(tensor.nbytes for tensor in module.packed.tensors)
            yield Work(size, 2 * rows * module.outputs * module.packed.inputs)
        elif isinstance(module, Dense) and not module.thin:  # thin ones are among the small kernels
            yield Work(module.weight.nbytes, 2 * rows * module.weight.numel())


def attention(workers: Workers, nodes: int, context: int) -> Iterator[Work]:
    for module, rows in passes(workers, nodes):
        if isinstance(module, Attention):
            numbers = 2 * min(module.kind.window or context, context) * module.spec.head_dim  # keys and values
            yield Work(2 * numbers * module.spec.kv_heads, 2 * numbers * rows * module.spec.heads)


def round_ms(workers: Workers, card: Card, link: Link | None, nodes: int, context: int) -> float:
    def seconds(work: Work) -> float:
        reading = work.bytes / (BANDWIDTH_SHARE * card.bytes_per_second)
        return max(reading, work.flops / (ARITHMETIC_SHARE * card.flops))

    total = SECONDS_OF_SMALL_KERNELS
    total += sum(seconds(work) + SECONDS_FOR_EACH_PRODUCT for work in products(workers, nodes))
    total += sum(seconds(work) for work in attention(workers, nodes, context))
    if link:
        stack = workers.target.pair.target.stack
        sums = 2 * len(stack.layers) + 2  # and one each for the embedding and the sampler
        total += sums * (link.seconds + 2 * nodes * stack.hidden_size / link.bytes_per_second)
    return total * 1e3


def main() -> None:
    parser = Parser(__doc__)
    parser.add_argument("--nodes", type=int, default=32)
    nodes = parser.parse_args().nodes
    loaded = {(name, ranks): load(*FORMATS[name], ranks) for name in FORMATS for ranks in (1, 2)}
    print("| ms a round at 1k; 64k |", " | ".join(FORMATS), "|")
    for setup, (card, link) in SETUPS.items():
        cells = []
        for name in FORMATS:
            workers = loaded[name, 2 if link else 1]
            cells.append("; ".join(f"{round_ms(workers, card, link, nodes, context):.1f}" for context in CONTEXTS))
        print(f"| {setup} |", " | ".join(cells), "|")
    sizes = (sum(work.bytes for work in products(loaded[name, 2], nodes)) for name in FORMATS)
    print("| GB of weights that rank 0 of two reads |", " | ".join(f"{size / 1e9:.2f}" for size in sizes), "|")


if __name__ == "__main__":
    main()
