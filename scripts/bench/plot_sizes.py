"""Draws docs/round-time.png. It needs matplotlib.

python -m scripts.bench.shapes sizes | python -m scripts.bench.plot_sizes
"""

import json
import sys
from pathlib import Path

from matplotlib import pyplot


def main() -> None:
    host, *runs = map(json.loads, sys.stdin)
    nodes, times = [int(run["run"].split()[0]) for run in runs], [run["round_ms"] for run in runs]
    figure, axes = pyplot.subplots(figsize=(6.4, 3.4), layout="constrained")
    axes.plot(nodes, times, marker="o", label="a whole round")
    axes.axhline(runs[0]["floor_ms"], color="grey", linestyle="--", label="reading target and drafter once")
    for size, time in zip(nodes, times, strict=True):
        axes.annotate(f"{time:.1f}", (size, time), xytext=(0, 7), textcoords="offset points", ha="center")
    axes.set_xscale("log", base=2)
    axes.set_xticks(nodes, list(map(str, nodes)))
    axes.set(
        xlabel="tree nodes", ylabel="ms", ylim=(0, 1.15 * max(times)), title=f"Qwen3.6-27B's shapes, {host['device']}"
    )
    axes.legend(loc="lower right", frameon=False)
    figure.savefig(Path(__file__).parents[2] / "docs" / "round-time.png", dpi=110)


if __name__ == "__main__":
    main()
