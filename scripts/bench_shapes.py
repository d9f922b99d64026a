"""The engine rows of docs/performance.md, on random weights of real shapes. It needs a GPU with 80 GB.

    python scripts/bench_shapes.py table    rounds, prefill and memory
    python scripts/bench_shapes.py sizes    round time against tree size
    python scripts/bench_shapes.py auto     `--tree-nodes auto` with a useless drafter, against speculation off

Each line printed is one run of what `coppice bench rounds` measures.
"""

import argparse
import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from coppice import EngineConfig
from coppice.bench.probes import read_bandwidth
from coppice.bench.rounds import RoundsConfig, measure


def shapes(name: str, **settings: Any) -> EngineConfig:
    folder = Path(__file__).parent / "shapes" / name
    return EngineConfig(model=str(folder), drafter=f"{folder}-dflash", load_format="dummy", **settings)


def runs(benchmark: str) -> list[tuple[str, EngineConfig, dict[str, Any]]]:
    tree, off = shapes("qwen3.6-27b", tree_nodes=64), shapes("qwen3.6-27b", speculation="off")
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("benchmarks", choices=("table", "sizes", "auto"), nargs="+")
    benchmarks, bandwidth = parser.parse_args().benchmarks, read_bandwidth(torch.device("cuda"))
    print(json.dumps({"device": torch.cuda.get_device_name(), "read_gb_per_second": round(bandwidth / 1e9)}))
    for name, config, settings in (run for benchmark in benchmarks for run in runs(benchmark)):
        figures = measure(config, RoundsConfig(**settings))
        print(
            json.dumps({"run": name, "floor_ms": round(figures.pop("weight_bytes") / bandwidth * 1e3, 2), **figures}),
            flush=True,
        )


if __name__ == "__main__":
    main()
