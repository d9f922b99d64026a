"""The engine rows of docs/performance.md, on random weights of real shapes. It needs a GPU with 80 GB.

    table      rounds, prefill and memory
    sizes      round time against tree size
    auto       `--tree-nodes auto` with a useless drafter, against speculation off
    controls   penalties, logprobs, a schema, a parent-token head, MTP
    formats    FP8, int4 and experts
    shard      one of two ranks with the drafter, and a projection from it for two RTX A6000s
    turns      the next turn of a 32k conversation, against the first
    capped     the int4 27B with 64k of context, under a cap of 46 GiB
    training   steps on the int4 27B with 3,072 tokens and 512 anchors, under 76 GiB, or 45 for a head alone

Most lines printed are one run of what `coppice bench rounds` measures.
"""

import argparse
import gc
import json
import random
import shutil
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from give_tokenizer import give_tokenizer

from coppice import Engine, EngineConfig, SamplingParams, generate
from coppice.bench.probes import read_bandwidth
from coppice.bench.rounds import RoundsConfig, measure
from coppice.models.drafter_spec import read_drafter
from coppice.models.shards import Ranks
from coppice.pair import resolve
from coppice.train.answers import Answer
from coppice.train.config import TrainConfig
from coppice.train.student import Student
from coppice.train.trainer import Trainer

SHAPES = Path(__file__).parent / "shapes"
ITEM = {
    "type": "object",
    "properties": {"title": {"type": "string"}, "body": {"type": "string"}},
    "required": ["title", "body"],
    "additionalProperties": False,
}
ENDLESS_SCHEMA = f"start: %json {json.dumps({'type': 'array', 'items': ITEM, 'minItems': 200})}"
A6000_BYTES_PER_SECOND = 768e9 * 0.9
LINKS = {"pcie4": (25e-6, 20e9), "nvlink": (12e-6, 45e9)}  # assumed: seconds for an all-reduce, and bytes per second


def shapes(name: str, **settings: Any) -> EngineConfig:
    drafter = SHAPES / f"{name.removesuffix('-int4')}-dflash"
    return EngineConfig(model=str(SHAPES / name), drafter=str(drafter), load_format="dummy", **settings)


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
    if benchmark == "formats":
        return [
            ("bfloat16", replace(tree, tree_nodes=32), {"accept": 16}),
            ("fp8", replace(tree, tree_nodes=32, quantization="fp8"), {"accept": 16}),
            ("int4", shapes("qwen3.6-27b-int4", tree_nodes=32, drafter_quantization="fp8"), {"accept": 16}),
            ("35B-A3B", shapes("qwen3.6-35b-a3b", tree_nodes=16), {"accept": 16}),
        ]
    if benchmark == "shard":
        return [
            (f"{n} nodes", replace(tree, tree_nodes=n, tensor_parallel_size=2), {"accept": 16, "rounds": 20})
            for n in (16, 32, 64, 128)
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


def projection(round_ms: float, floor_ms: float, nodes: int, bandwidth: float) -> dict[str, list[float]]:
    """From scaling only the reading of weights by memory bandwidth, to scaling the whole round by it."""
    slower = bandwidth / A6000_BYTES_PER_SECOND
    ends = round_ms + floor_ms * (slower - 1), round_ms * slower
    return {
        f"projected_{name}_ms": [round(alone + 130e3 * (latency + nodes * 5120 * 2 / speed), 1) for alone in ends]
        for name, (latency, speed) in LINKS.items()
    }


def turns() -> dict[str, Any]:
    engine = Engine(shapes("qwen3.6-27b", tree_nodes=64, max_num_seqs=1, max_model_len=34000))
    text, sampling = random.Random(0).choices(range(200_000), k=33_300), SamplingParams(max_tokens=8, ignore_eos=True)
    cold, warm = (done.prefill_seconds for done in generate(engine, [text[:32_768], text], sampling))
    return {"cold_seconds": round(cold, 3), "warm_seconds": round(warm, 3), "new_tokens": len(text) - 32_768}


def capped() -> dict[str, Any]:
    share = 46 * 2**30 / torch.cuda.mem_get_info()[1]
    engine = Engine(shapes("qwen3.6-27b-int4", max_model_len=65_536, max_num_seqs=4, gpu_memory_utilization=share))
    (done,) = generate(engine, [random.Random(0).choices(range(200_000), k=65_500)], SamplingParams(ignore_eos=True))
    free, total = torch.cuda.mem_get_info()
    return {"tokens": 65_500 + len(done.token_ids), "driver_gib": round((total - free) / 2**30, 1), **engine.counts()}


def _train(cap_gib: int, frozen: bool) -> dict[str, Any]:
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    torch.cuda.set_per_process_memory_fraction(cap_gib * 2**30 / torch.cuda.mem_get_info()[1])
    engine, answers = shapes("qwen3.6-27b-int4"), [Answer(np.random.default_rng(0).integers(200_000, size=3072), 512)]
    config = TrainConfig(drafter=engine.drafter, freeze_drafter=frozen, batch_size=1, anchors=512)
    student = Student(
        config, resolve(engine), read_drafter(Path(f"{engine.drafter}-head")), torch.device("cuda"), answers
    )
    for steps in (1, 4):  # the first compiles
        began = time.perf_counter()
        Trainer(replace(config, steps=steps), student, SHAPES / "no-checkpoint", Ranks()).run(answers, [])
        torch.cuda.synchronize()
    speed, peak = steps * 3072 / (time.perf_counter() - began), torch.cuda.max_memory_reserved() / 2**30
    torch.cuda.set_per_process_memory_fraction(1.0)
    return {"tokens_per_second": round(speed), "peak_reserved_gib": round(peak, 1)}


def training() -> dict[str, Any]:
    return {"drafter and head": _train(76, frozen=False), "head alone": _train(45, frozen=True)}


def main() -> None:
    others = {"turns": turns, "capped": capped, "training": training}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "benchmarks", choices=("table", "sizes", "auto", "controls", "formats", "shard", *others), nargs="+"
    )
    benchmarks, bandwidth = parser.parse_args().benchmarks, read_bandwidth(torch.device("cuda"))
    print(json.dumps({"device": torch.cuda.get_device_name(), "read_gb_per_second": round(bandwidth / 1e9)}))
    for benchmark in benchmarks:
        if benchmark in others:
            gc.collect()  # an earlier engine
            torch.cuda.empty_cache()
            print(json.dumps({"run": benchmark, **others[benchmark]()}), flush=True)
            continue
        with tempfile.TemporaryDirectory() as scratch:
            for name, config, settings in runs(benchmark, Path(scratch)):
                figures = measure(config, RoundsConfig(**settings))
                figures["floor_ms"] = round(figures.pop("weight_bytes") / bandwidth * 1e3, 2)
                if benchmark == "shard":
                    figures |= projection(figures["round_ms"], figures["floor_ms"], int(config.tree_nodes), bandwidth)
                print(json.dumps({"run": name, **figures}), flush=True)


if __name__ == "__main__":
    main()
