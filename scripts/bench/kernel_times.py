"""The kernel rows of docs/performance.md, at Qwen3.6-27B's shapes. It needs a GPU.

    products    all the layers' products of one pass, in each format, beside cuBLAS
    peers       the same in int4, beside Humming (pip install humming-kernels) and, with --marlin, vLLM's Marlin
    attention   all the layers' tree attention at a context of 128k, with a cache in bfloat16 and in int8

Each figure is milliseconds in a CUDA graph, which goes through enough copies of a matrix to defeat the L2 cache.
"""

from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from pathlib import Path
from statistics import median

import torch
from torch import Tensor

from coppice_kernels import fused
from coppice_kernels.int8_kv import Int8Kv, Kv
from coppice_kernels.layouts import PAGE_SIZE
from coppice_kernels.packing import BITS, FP4_GROUP, TILE, Codes, Format, pack
from coppice_kernels.twelve_bits import pack_twelve_bits
from scripts.bench.harness import Parser, report

# How many matrices there are of each number of outputs and inputs.
MATRICES = {(34816, 5120): 64, (5120, 17408): 64, (16384, 5120): 48, (14336, 5120): 16, (5120, 6144): 64}
ROWS = (16, 32, 64, 128)
ATTENTION_LAYERS = 16
MARLIN_INT4 = 4 << 8 | 8 << 17 | 1 << 50  # vLLM's id for 4 bits with a zero point of 8
Product = Callable[[Tensor], Tensor]


def milliseconds(calls: Sequence[Callable[[], object]]) -> float:
    """For one of the calls."""
    calls[0]()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in calls:
            call()
    ends = []
    for _ in range(9):
        graph.replay()
        ends.append(torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True)))
    torch.cuda.synchronize()
    return median(ends[i].elapsed_time(ends[i + 1]) for i in range(1, len(ends) - 1)) / len(calls)


def random_words(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.int32).random_()


def random_scales(*shape: int) -> Tensor:
    return (torch.rand(shape) / 2 + 0.1).to(torch.float8_e4m3fn).bfloat16()


def cublas(outputs: int, inputs: int) -> Product:
    return partial(torch.mm, mat2=torch.randn(inputs, outputs, dtype=torch.bfloat16))


def ours(format: Format, outputs: int, inputs: int) -> Product:
    if format == "bf12":
        packed = pack_twelve_bits(torch.randn(outputs, inputs, dtype=torch.bfloat16))
        assert packed
    else:
        group = FP4_GROUP if format == "fp4" else TILE
        codes = torch.randint(16 if BITS[format] == 4 else 120, (outputs, inputs), dtype=torch.uint8)
        packed = pack(Codes(format, codes, random_scales(outputs, inputs // group), group, None, torch.rand(outputs)))
    return partial(fused.packed_product, weight=packed)


def humming(outputs: int, inputs: int) -> Product:
    config = {"quant_method": "gptq", "bits": 4, "group_size": TILE}
    layer = import_module("humming.layer").HummingLayer(outputs, inputs, config, torch_dtype=torch.bfloat16).cuda()
    layer.load_from_tensors(
        {
            "qweight": random_words(inputs // 8, outputs),
            "scales": random_scales(inputs // TILE, outputs),
            "qzeros": torch.full((inputs // TILE, outputs // 8), 0x77777777, dtype=torch.int32),
            "g_idx": torch.arange(inputs, dtype=torch.int32) // TILE,
        }
    )
    layer.transform()
    # Left to itself it makes the same choice, but first compiles its kernels for every number of rows.
    choose = partial(import_module("humming.tune").get_heuristics_config, layer.humming_config)
    tunings = {rows: choose(shape_m=rows) for rows in ROWS}
    return lambda x: layer(x, tuning_config=tunings[len(x)])


def marlin(outputs: int, inputs: int) -> Product:
    """With the arguments that vLLM 0.26 gives it for a symmetric GPTQ checkpoint."""
    unused = torch.empty(0, dtype=torch.int32)
    words = torch.ops._C.gptq_marlin_repack(random_words(inputs // 8, outputs), unused, inputs, outputs, 4, False)
    locks = torch.zeros(torch.cuda.get_device_properties().multi_processor_count, dtype=torch.int32)
    tensors = (None, words, None, random_scales(inputs // TILE, outputs), None, None, unused, unused, unused, locks)
    return lambda x: torch.ops._C.marlin_gemm(
        x, *tensors, MARLIN_INT4, len(x), outputs, inputs, True, False, True, False
    )


def time_products(name: str, make: Callable[[int, int], Product]) -> None:
    totals = dict.fromkeys(ROWS, 0.0)
    for (outputs, inputs), count in MATRICES.items():
        copies = [make(outputs, inputs) for _ in range(max(400_000_000 // (outputs * inputs), 3))]
        for rows in ROWS:
            x = torch.randn(rows, inputs, dtype=torch.bfloat16)
            totals[rows] += count * milliseconds([partial(product, x) for product in copies * 3])
    report(run=name, ms_by_rows={rows: round(ms, 2) for rows, ms in totals.items()})


def time_attention(int8: bool, length: int = 131_072) -> None:
    def random_kv(locations: int) -> Kv:
        exact = torch.randn(2, 4, locations, 256, dtype=torch.bfloat16)
        return Int8Kv.encode(exact) if int8 else exact

    kv = random_kv(length)
    pages = torch.randperm(length // PAGE_SIZE, dtype=torch.int32)[None]
    slots = torch.zeros(1, dtype=torch.int32)
    times = {}
    for nodes in (1, 16, 32, 64):
        q = torch.randn(nodes, 24, 256, dtype=torch.bfloat16)
        scratch = random_kv(nodes)
        positions = length + torch.arange(nodes, dtype=torch.int32)
        chain = torch.ones(1, nodes, nodes, dtype=torch.int8).tril()
        attend = partial(fused.tree_attention, q, q.flatten(1), kv, scratch, pages, slots, positions, chain, 0)
        times[nodes] = round(ATTENTION_LAYERS * milliseconds([attend] * 4), 2)
    report(run="attention, int8" if int8 else "attention", ms_by_nodes=times)


def main() -> None:
    parser = Parser(__doc__)
    parser.add_argument("benchmarks", choices=("products", "peers", "attention"), nargs="+")
    parser.add_argument("--marlin", type=Path, metavar="FILE", help="vLLM 0.26's _C_stable_libtorch.abi3.so")
    flags = parser.parse_for_gpu()
    torch.set_default_device("cuda")
    report(device=torch.cuda.get_device_name(), as_sm86=flags.as_sm86)
    if "attention" in flags.benchmarks:
        time_attention(int8=False)
        time_attention(int8=True)
    if "products" in flags.benchmarks:
        time_products("cuBLAS", cublas)
        formats: tuple[Format, ...] = ("bf12", "fp8", "fp4", "int4")
        for format in formats:
            time_products(format, partial(ours, format))
    if "peers" in flags.benchmarks:
        time_products("int4", partial(ours, "int4"))
        if flags.marlin:
            torch.ops.load_library(flags.marlin)
            time_products("Marlin", marlin)
        time_products("Humming", humming)


if __name__ == "__main__":
    main()
