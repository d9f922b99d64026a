"""The engine rows of docs/performance.md, on random weights of real shapes. It needs a GPU with 80 GB.

    table      rounds, prefill and memory
    sizes      round time against tree size
    auto       `--tree-nodes auto` with a useless drafter, against speculation off
    controls   penalties, logprobs, a schema, a parent-token head, MTP
    formats    16 and 32 nodes in each format, against one plain token
    drafting   32 nodes, without and with copies and the recording of rounds
    learning   the steps of learning a head, for one of which a request may wait
    exact      32 nodes and prefill at 128 tokens, 1k and 32k, without and with `exact`
    experts    a mixture of experts
    int4-experts  the 35B-A3B and Qwen3-Coder-Next in int4, whole and as one of two ranks, with each kernel's time
    prefill    32k tokens, with packed weights and without
    long       the int4 27B at a context of 128k, with a cache in bfloat16 and in int8
    shard      one of two ranks with the drafter
    turns      the next turn of a 32k conversation, against the first
    capped     the int4 27B with 64k of context, under a cap of 46 GiB

Most lines printed are one run of what `coppice bench rounds` measures. With --as-sm86, a Hopper GPU runs the kernels
that an RTX A6000 gets.
"""

import json
import random
import shutil
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch

from coppice import Engine, EngineConfig, SamplingParams, generate
from coppice.bench.probes import read_bandwidth
from coppice.bench.rounds import RoundsConfig, measure
from coppice.models.cache import Cache
from coppice.models.shards import shard
from coppice.pair import resolve
from coppice_kernels.layouts import pages_for
from scripts.bench.give_tokenizer import give_tokenizer
from scripts.bench.harness import Parser, free_memory, report, shapes

ITEM = {
    "type": "object",
    "properties": {"title": {"type": "string"}, "body": {"type": "string"}},
    "required": ["title", "body"],
    "additionalProperties": False,
}
ENDLESS_SCHEMA = f"start: %json {json.dumps({'type': 'array', 'items': ITEM, 'minItems': 200})}"
UNPACKED: dict[str, Any] = {"pack_weights": False, "drafter_quantization": "none", "max_num_batched_tokens": 2048}
PLAIN = "one token, unpacked"


def runs(benchmark: str, scratch: Path) -> list[tuple[str, EngineConfig, dict[str, Any]]]:
    tree, off = shapes("qwen3.6-27b", tree_nodes=64), shapes("qwen3.6-27b", speculation="off")
    if benchmark == "controls":
        worded = shutil.copytree(tree.model, scratch / "worded")
        give_tokenizer(worded)
        return [
            ("64 nodes, accept 16", tree, {"accept": 16}),
            ("penalties and 20 logprobs", tree, {"accept": 16, "penalties": True, "logprobs": 20}),
            ("a schema", replace(tree, model=str(worded)), {"grammar": ENDLESS_SCHEMA}),
            ("a head", replace(tree, drafter=f"{tree.drafter}-head"), {"accept": 16}),
            ("MTP, 3 drafts", replace(tree, speculation="mtp", tree_nodes=4), {"accept": 4}),
        ]
    int4 = shapes("qwen3.6-27b-int4", tree_nodes=32)
    if benchmark == "formats":
        return [
            (PLAIN, replace(off, pack_weights=False), {}),
            ("bfloat16, 16 nodes", replace(tree, tree_nodes=16), {"accept": 16}),
            ("bfloat16, 32 nodes", replace(tree, tree_nodes=32), {"accept": 16}),
            ("int4, 16 nodes", replace(int4, tree_nodes=16), {"accept": 16}),
            ("int4, 32 nodes", int4, {"accept": 16}),
            (
                "FP8, 32 nodes",
                replace(tree, tree_nodes=32, quantization="fp8", drafter_quantization="int4"),
                {"accept": 16},
            ),
            ("NVFP4, 32 nodes", shapes("qwen3.6-27b-nvfp4-only", tree_nodes=32), {"accept": 16}),
            ("NVFP4 with FP8, 32 nodes", shapes("qwen3.6-27b-nvfp4", tree_nodes=32), {"accept": 16}),
        ]
    usual = replace(tree, tree_nodes=32)
    if benchmark == "drafting":
        both = replace(usual, copy_drafts=True, learn=True)
        return [("neither", usual, {"accept": 16}), ("copies and recording", both, {"accept": 16})]
    if benchmark == "exact":
        return [("a warm-up, since cuBLAS is slow on its first use of a shape", usual, {"rounds": 1})] + [
            (f"{name}, {context} tokens", replace(usual, exact=exact), {"accept": 16, "context": context})
            for context in (128, 1024, 32768)
            for name, exact in (("fastest", False), ("exact", True))
        ]
    if benchmark == "experts":
        return [("35B-A3B", shapes("qwen3.6-35b-a3b", tree_nodes=16), {"accept": 16})]
    if benchmark == "int4-experts":
        names = ("qwen3.6-35b-a3b-int4", "qwen3-coder-next-int4")
        return [
            (f"{name}, 1 of {ranks}, {n} nodes", shapes(name, tree_nodes=n, tensor_parallel_size=ranks), {"accept": 4})
            for name, ranks, n in product(names, (1, 2), (16, 32))
        ]
    if benchmark == "prefill":
        return [
            (name, replace(tree, tree_nodes=32, pack_weights=packed), {"accept": 16, "context": 32768})
            for name, packed in (("unpacked", False), ("packed", True))
        ]
    if benchmark == "long":
        return [
            (
                f"int4, 128k, {cache} cache",
                replace(int4, kv_cache_dtype=cache),
                {"accept": 16, "context": 131_072, "rounds": 20},
            )
            for cache in ("auto", "int8")
        ]
    if benchmark == "shard":
        return [
            (name, replace(config, tree_nodes=32, tensor_parallel_size=2), {"accept": 16, "rounds": 20})
            for name, config in (("bfloat16", tree), ("int4", int4))
        ]
    if benchmark == "sizes":
        return [
            (f"{n} nodes", replace(tree, tree_nodes=n), {"accept": min(n, 16), "rounds": 20})
            for n in (1, 8, 16, 32, 64, 128, 256)
        ]
    if benchmark == "auto":
        pair = (("auto", replace(tree, tree_nodes="auto")), ("off", off))
        return [
            (f"{name}, {streams} streams", config, {"streams": streams, "rounds": 100})
            for streams in (1, 4, 16, 32)
            for name, config in pair
        ]
    return [
        ("64 nodes", tree, {}),
        ("64 nodes, accept 16", tree, {"accept": 16}),
        ("sampled, accept 16", tree, {"accept": 16, "temperature": 0.7, "top_k": 20, "top_p": 0.95}),
        ("32k, accept 16", tree, {"accept": 16, "context": 32768}),
        ("8 streams of 16, accept 16", replace(tree, tree_nodes=16), {"accept": 16, "streams": 8}),
        ("off", off, {}),
        ("Qwen3-8B, 64 nodes, accept 16", shapes("qwen3-8b", tree_nodes=64), {"accept": 16}),
    ]


def cache_bytes(config: EngineConfig, context: int) -> int:
    """The least that a round of one stream moves: it reads the keys and values, and reads and writes the states."""
    stack = shard(resolve(config).target.stack, config.tensor_parallel_size)
    return Cache.size(stack, torch.bfloat16, pages=pages_for(context), slots=2)


def turns(**common: Any) -> dict[str, Any]:
    engine = Engine(shapes("qwen3.6-27b", tree_nodes=64, max_num_seqs=1, max_model_len=34000, **common))
    text, sampling = random.Random(0).choices(range(200_000), k=33_300), SamplingParams(max_tokens=8, ignore_eos=True)
    cold, warm = (done.prefill_seconds for done in generate(engine, [text[:32_768], text], sampling))
    return {"cold_seconds": round(cold, 3), "warm_seconds": round(warm, 3), "new_tokens": len(text) - 32_768}


def capped(**common: Any) -> dict[str, Any]:
    share = 46 * 2**30 / torch.cuda.mem_get_info()[1]
    engine = Engine(
        shapes("qwen3.6-27b-int4", max_model_len=65_536, max_num_seqs=4, gpu_memory_utilization=share, **common)
    )
    (done,) = generate(engine, [random.Random(0).choices(range(200_000), k=65_500)], SamplingParams(ignore_eos=True))
    free, total = torch.cuda.mem_get_info()
    return {"tokens": 65_500 + len(done.token_ids), "driver_gib": round((total - free) / 2**30, 1), **engine.counts()}


def learning(**common: Any) -> dict[str, Any]:
    """A random drafter gives one row to learn from in each round. The target's format plays no part in learning."""
    engine = Engine(shapes("qwen3.6-27b-int4", tree_nodes=4, max_model_len=512, learn=True, **common))
    prompts = [random.Random(seed).choices(range(200_000), k=8) for seed in range(16)]
    list(generate(engine, prompts, SamplingParams(max_tokens=260, ignore_eos=True), len(prompts)))
    ends = [time.perf_counter()]
    while engine.learn():
        ends.append(time.perf_counter())
    steps = np.diff(ends) * 1e3
    times = {"median_ms": round(np.median(steps), 1), "longest_ms": round(steps.max(), 1)}
    return {"steps": len(steps), **times, "heads": engine.counts()["learning_heads"]}


def main() -> None:
    others: dict[str, Callable[..., dict[str, Any]]] = {
        "turns": turns,
        "learning": learning,
        "capped": capped,
    }
    parser = Parser(__doc__)
    rounds = (
        "table",
        "sizes",
        "auto",
        "controls",
        "formats",
        "drafting",
        "exact",
        "experts",
        "int4-experts",
        "prefill",
        "long",
        "shard",
    )
    parser.add_argument("benchmarks", choices=(*rounds, *others), nargs="+")
    parser.add_argument("--unpacked", action="store_true", help="weights in 16 bits, and the exact drafter")
    flags = parser.parse_for_gpu()
    common = UNPACKED if flags.unpacked else {}
    bandwidth = read_bandwidth(torch.device("cuda"))
    report(device=torch.cuda.get_device_name(), read_gb_per_second=round(bandwidth / 1e9))
    for benchmark in flags.benchmarks:
        if benchmark in others:
            free_memory()
            report(run=benchmark, **others[benchmark](**common))
            continue
        with tempfile.TemporaryDirectory() as scratch:
            for name, config, settings in runs(benchmark, Path(scratch)):
                bench = RoundsConfig(**settings)
                figures = measure(replace(config, **common), bench, profile=benchmark == "int4-experts")
                floor_bytes = figures["weight_bytes"] + bench.streams * cache_bytes(config, bench.context)
                figures["floor_ms"] = round(floor_bytes / bandwidth * 1e3, 2)
                if name == PLAIN:
                    plain_ms = figures["round_ms"]
                elif benchmark == "formats":
                    figures["over_plain"] = round(figures["round_ms"] / plain_ms, 3)
                report(run=name, **figures)


if __name__ == "__main__":
    main()
