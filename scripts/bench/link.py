"""What the link between two ranks costs the 27B, on one GPU: rank 0's share beside a stand-in peer in host memory.

    sums      what it adds to one product and its norm, in µs
    round     what it adds to a round of 32 rows
    streams   and to one of 128, which is eight streams of 16 nodes
    prefill   a prompt of 32k tokens, beside its arithmetic alone and its link alone

The products are slowed to an A6000's pace, since that is the time which the link has to hide in. In a round, a summed
product gets more inputs, until alone it takes as long as an A6000 needs to read its weights or do its arithmetic. In a
prefill, every product is repeated. Neither adds anything for the start of a kernel, so the pace is a fast A6000's.
"""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cache, partial
from itertools import cycle
from unittest.mock import patch

import torch
from torch import Tensor

from coppice.bench.forced import LoneRank
from coppice.bench.rounds import RoundsConfig, measure
from coppice.bench.stand_in import beside_a_stand_in
from coppice.models.linear import Linear, PackedBlock
from coppice.models.shards import PendingTerms, Ranks, Terms
from coppice_kernels import Ops, fused
from coppice_kernels.channel import cuts_for
from coppice_kernels.packing import TILE, Packed
from coppice_kernels.twelve_bits import pack_twelve_bits
from scripts.bench.harness import Parser, free_memory, report, shapes
from scripts.bench.kernel_times import milliseconds

GPU = torch.device("cuda")
HIDDEN, LAYERS = 5120, 64
SUMMED_INPUTS = (3072, 8704)  # of the mixer's last product and the MLP's, on each of two ranks
A6000_BYTES_PER_SECOND, A6000_FLOPS = 0.88 * 768e9, 0.7 * 155e12


def a6000_ms(rows: int, outputs: int, inputs: int) -> float:
    return 1e3 * outputs * inputs * max(1.5 / A6000_BYTES_PER_SECOND, 2 * rows / A6000_FLOPS)


def random_products(rows: int, inputs: int) -> list[tuple[Tensor, Linear]]:
    """Enough of them to defeat the L2 cache."""
    x = torch.randn(rows, inputs, dtype=torch.bfloat16, device=GPU)
    products = []
    for _ in range(max(200_000_000 // (HIDDEN * inputs), 2)):
        packed = pack_twelve_bits(torch.randn(HIDDEN, inputs, dtype=torch.bfloat16, device=GPU) * inputs**-0.5)
        assert packed
        products.append((x, Linear([PackedBlock(packed)])))
    return products


def product_ms(products: list[tuple[Tensor, Linear]]) -> float:
    return milliseconds([partial(linear, fused, x) for x, linear in products * 4])


@cache
def slowed_products(rows: int, inputs: int) -> list[tuple[Tensor, Linear]]:
    wanted, wider = a6000_ms(rows, HIDDEN, inputs), inputs
    for _ in range(3):
        wider = round(wider * wanted / product_ms(random_products(rows, wider)) / TILE) * TILE
    return random_products(rows, wider)


def waves_of(rows: int, inputs: int) -> AbstractContextManager[object]:
    """A slowed product goes in the waves of the one that it stands for."""
    return patch("coppice_kernels.fused.products.cuts_for", return_value=cuts_for(rows, HIDDEN, inputs, 2))


@dataclass(frozen=True, kw_only=True)
class Slowed(LoneRank):
    """`inner`, with slowed products in place of the summed ones of this many rows."""

    inner: Ranks
    products: dict[tuple[int, int], "cycle[tuple[Tensor, Linear]]"]

    @classmethod
    def of(cls, inner: Ranks, rows: int) -> "Slowed":
        return cls(0, 2, inner=inner, products={(rows, k): cycle(slowed_products(rows, k)) for k in SUMMED_INPUTS})

    def terms(self, ops: Ops, x: Tensor, last: Linear | None) -> Terms:
        slowed = self.products.get((len(x), x.shape[1]))
        if not slowed:
            return self.inner.terms(ops, x, last)
        with waves_of(len(x), x.shape[1]):
            return self.inner.terms(ops, *next(slowed))

    def sum(self, x: Tensor) -> Tensor:
        return self.inner.sum(x)

    def broadcast(self, x: Tensor) -> Tensor:
        return self.inner.broadcast(x)

    def gather(self, x: Tensor) -> Tensor:
        return self.inner.gather(x)


def report_rate(linked: Ranks) -> None:
    """Figures beside a stand-in that passes PCIe 4's 25 GB/s are too good."""
    message = torch.randn(512, HIDDEN, dtype=torch.bfloat16, device=GPU)
    report(gb_per_second_each_way=round(message.nbytes / milliseconds([partial(linked.sum, message)] * 8) / 1e6, 1))


def sums() -> None:
    weight, linked = torch.ones(HIDDEN, device=GPU), beside_a_stand_in(GPU)

    def sum_and_norm(ranks: Ranks, x: Tensor, linear: Linear) -> None:
        ours, theirs = ranks.terms(fused, x, linear)
        fused.add_norm(ours, None, weight, 1e-6, theirs)

    for rows in (16, 32, 64, 128):
        figures = {}
        for inputs in SUMMED_INPUTS:
            products = slowed_products(rows, inputs) * 4
            with waves_of(rows, inputs):
                alone, beside = (
                    1e3 * milliseconds([partial(sum_and_norm, ranks, *product) for product in products])
                    for ranks in (LoneRank(0, 2), linked)
                )
            figures[f"behind {alone:.0f} µs"] = round(beside - alone, 1)
        report(rows=rows, added_microseconds=figures)
    report_rate(linked)


def rounds(streams: int, nodes: int) -> None:
    config = shapes("qwen3.6-27b", tensor_parallel_size=2, tree_nodes=nodes, max_num_batched_tokens=64, host_cache_gb=0)
    bench = RoundsConfig(streams=streams, accept=4, context=64)
    times, linked = [], beside_a_stand_in(GPU)
    for ranks in (LoneRank(0, 2), linked):
        times.append(measure(config, bench, Slowed.of(ranks, streams * nodes))["round_ms"])
        free_memory()
    report(rows=streams * nodes, alone_ms=times[0], round_ms=times[1], link_ms=round(times[1] - times[0], 2))
    report_rate(linked)


def repeated(product: Callable[..., Tensor], flops: float) -> Callable[..., Tensor]:
    def slowly(x: Tensor, weight: Packed, *rest: object) -> Tensor:
        if len(x) > 512:
            again = weight._replace(unpacked=fused.unpack(weight, x.dtype))
            for rows in range(int(len(x) * (flops / A6000_FLOPS - 1)), 0, -len(x)):
                x[:rows] @ fused.unpack(again, x.dtype).T
            weight = again
        return product(x, weight, *rest)

    return slowly


def prefill(tokens: int = 32768, step: int = 4096) -> None:
    x, matrix = (torch.randn(size, HIDDEN, dtype=torch.bfloat16, device=GPU) for size in (step, 17408))
    flops = 2e3 * step * matrix.numel() / milliseconds([lambda: x @ matrix.T] * 8)
    for name in ("packed_product", "packed_silu_mul"):
        setattr(fused, name, repeated(getattr(fused, name), flops))
    config = shapes("qwen3.6-27b", tensor_parallel_size=2, tree_nodes=32, host_cache_gb=0)
    bench = RoundsConfig(context=tokens, rounds=1, warm_up_rounds=1)
    linked = beside_a_stand_in(GPU)
    alone, both = (measure(config, bench, ranks)["prefill_seconds"] for ranks in (LoneRank(0, 2), linked))

    began = time.perf_counter()
    pending: list[PendingTerms] = []
    for _ in range(tokens // step * 2 * LAYERS):
        pending = [*pending[-1:], linked.start_sum(x)]
        pending[0]()
    torch.cuda.synchronize()
    link = time.perf_counter() - began
    report(arithmetic_s=alone, link_s=round(link, 2), prefill_s=both, ratio=round(both / max(alone, link), 3))


def main() -> None:
    benchmarks: dict[str, Callable[[], None]] = {
        "sums": sums,
        "round": partial(rounds, 1, 32),
        "streams": partial(rounds, 8, 16),
        "prefill": prefill,
    }
    parser = Parser(__doc__)
    parser.add_argument("benchmarks", nargs="+", choices=benchmarks)
    for name in parser.parse_for_gpu().benchmarks:
        benchmarks[name]()


if __name__ == "__main__":
    main()
