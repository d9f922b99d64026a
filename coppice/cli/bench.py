"""Measure servers over HTTP, or the engine's rounds."""

import argparse
import json

from ..bench.rounds import RoundsConfig, bench_rounds
from ..config import EngineConfig
from . import bench_agents, bench_http


def configure(parser: argparse.ArgumentParser) -> None:
    benchmarks = parser.add_subparsers(required=True, metavar="BENCHMARK")
    summary = f"{bench_http.__doc__} This is the default."
    bench_http.configure(benchmarks.add_parser("http", help=summary, description=summary))
    bench_agents.configure(benchmarks.add_parser("agents", help=bench_agents.__doc__, description=bench_agents.__doc__))
    summary = "Time decode rounds against plain steps and the time to read the weights."
    rounds = benchmarks.add_parser("rounds", help=summary, description=summary)
    rounds.add_argument("--json", action="store_true", help="print one JSON object")
    rounds.add_argument("--profile", action="store_true", help="add each GPU kernel's time in a round")
    RoundsConfig.add_flags(rounds)
    EngineConfig.add_flags(rounds)
    rounds.set_defaults(run=run_rounds)


def run_rounds(flags: argparse.Namespace) -> None:
    report = bench_rounds(EngineConfig.from_flags(flags), RoundsConfig.from_flags(flags), profile=flags.profile)
    if flags.json:
        print(json.dumps(report))
        return
    for name, value in report.items():
        parts = value.items() if isinstance(value, dict) else ()
        print(f"{name:<24}{'' if parts else value}")
        for part, amount in parts:
            print(f"  {amount:>10}  {part}")
