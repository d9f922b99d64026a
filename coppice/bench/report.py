"""A comparison's rows as a table, plots and the best settings."""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml

Row = dict[str, Any]


def _number(value: float | None, digits: int = 1, scale: float = 1) -> str:
    return "-" if value is None else f"{value * scale:.{digits}f}"


def _cells(row: Row) -> dict[str, str]:
    cached = row["cached_tokens"]
    return {
        "server": row["name"],
        "clients": str(row["concurrency"]),
        "failed": f"{row['failed']}/{row['requests']}",
        "tokens/s": _number(row["tokens_per_second"]),
        "a stream": _number(row["decode_tokens_per_second"]),
        "first ms": _number(row["first_token_median_seconds"], 0, 1000),
        "p95 ms": _number(row["first_token_p95_seconds"], 0, 1000),
        "cached %": _number(cached and cached / row["prompt_tokens"], 0, 100),
        "a round": _number(row["tokens_per_round"], 2),
        "accepted % by depth": " ".join(_number(share, 0, 100) for share in row["acceptance_by_depth"]) or "-",
    }


def _agents_cells(row: Row) -> dict[str, str]:
    usual = _cells(row)
    return {
        "server": row["name"],
        "agents": usual["clients"],
        "failed": usual["failed"],
        "context": str(row["longest_prompt_tokens"]),
        "cold s": _number(row["cold_first_token_median_seconds"], 2),
        "turn ms": _number(row["turn_median_seconds"], 0, 1000),
        "turn p95": _number(row["turn_p95_seconds"], 0, 1000),
        "first ms": usual["first ms"],
        "first p95": usual["p95 ms"],
        "pause ms": _number(row["longest_pause_seconds"], 0, 1000),
        **{name: usual[name] for name in ("tokens/s", "a stream", "cached %", "a round")},
    }


def _laid_out(rows: list[Row], cells_of: Callable[[Row], dict[str, str]]) -> str:
    """The first and last columns are set to the left."""
    cells = [cells_of(row) for row in sorted(rows, key=lambda row: row["concurrency"])]
    lines = [list(cells[0]), *(list(line.values()) for line in cells)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join(
        "  ".join([name.ljust(widths[0]), *map(str.rjust, numbers, widths[1:]), last]) for name, *numbers, last in lines
    )


def table(rows: list[Row]) -> str:
    return _laid_out(rows, _cells)


def agents_table(rows: list[Row]) -> str:
    return _laid_out(rows, _agents_cells)


def _by_name(rows: list[Row]) -> dict[str, list[Row]]:
    named = defaultdict(list)
    for row in rows:
        named[row["name"]].append(row)
    return named


def best(rows: list[Row]) -> Row | None:
    """Of Coppice's settings with no failed request, those with the highest geometric mean of tokens per second."""
    candidates = [
        {
            "name": name,
            "settings": runs[0]["settings"],
            "tokens_per_second": statistics.geometric_mean(run["tokens_per_second"] for run in runs),
        }
        for name, runs in _by_name(rows).items()
        if all(run["settings"] is not None and not run["failed"] and run["output_tokens"] for run in runs)
    ]
    return max(candidates, key=lambda candidate: candidate["tokens_per_second"], default=None)


def best_as_yaml(chosen: Row) -> str:
    advice = "Put these in cluster.yaml's args." if chosen["settings"] else "That server's settings need no change."
    return f"# Fastest: {chosen['name']}. {advice}\n" + yaml.safe_dump({"args": chosen["settings"]}, sort_keys=False)


def plot(rows: list[Row], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 8), layout="constrained")
    (speed, wait), (gain, depth) = figure.subplots(2, 2)
    panels = {
        speed: ("tokens_per_second", "tokens per second, all clients"),
        wait: ("first_token_median_seconds", "seconds to the first token, median"),
        gain: ("tokens_per_round", "tokens per round"),
    }
    for index, (name, runs) in enumerate(_by_name(rows).items()):
        # There are ten colours, so each further ten lines get another marker.
        style = {"color": f"C{index}", "marker": "os^"[index // 10 % 3]}
        clients = [r["concurrency"] for r in runs]
        for axes, (key, _) in panels.items():
            values = [math.nan if run[key] is None else run[key] for run in runs]
            axes.plot(clients, values, label=name if axes is speed else None, **style)
        shares = runs[0]["acceptance_by_depth"]
        depth.plot(range(1, len(shares) + 1), shares, **style)
    levels = sorted({row["concurrency"] for row in rows})
    for axes, (_, title) in panels.items():
        axes.set(title=title, xlabel="clients", xscale="log", ylim=(0, None))
        axes.set_xticks(levels, map(str, levels))
        axes.minorticks_off()
    depth.set(title=f"share of rounds that reach a depth, at concurrency {levels[0]}", xlabel="depth", ylim=(0, 1))
    depth.xaxis.get_major_locator().set_params(integer=True)
    figure.legend(loc="outside lower center", ncols=4)
    figure.savefig(path, dpi=110)
