"""Two real ranks and a drafter actor, with CUDA graphs, on one GPU. It says nothing about speed.

python -m scripts.trials.ranks agree     they give one rank's tokens and rounds, on the tests' tiny hybrid, and then
                                         a rank that is frozen or killed in mid-answer is named
python -m scripts.trials.ranks memory    what rank 0 and the drafter hold for the 27B; it needs a 96 GB GPU
"""

import argparse
import json
import signal
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil

from coppice import Engine, EngineConfig, Request, SamplingParams, generate
from coppice.pair import resolve
from scripts.trials.one_card import ray_on_one_card

ROOT = Path(__file__).resolve().parents[2]


@contextmanager
def on_two_ranks(config: EngineConfig) -> Iterator[tuple[Engine, Any]]:
    import ray

    from actors.executor import RayExecutor
    from actors.placement import place

    config = replace(config, tensor_parallel_size=2)
    placement = place(config, node_gpus=2)
    group = ray.util.placement_group(placement.bundles)
    try:
        actors = RayExecutor(resolve(config), placement, group)
        yield Engine(config, _executor=actors), actors
    finally:
        ray.util.remove_placement_group(group)


def agree() -> None:
    pair = ROOT / "tests/data/parity"
    config = EngineConfig(
        model=str(pair / "target"), drafter=str(pair / "drafter"), dtype="float32", tree_nodes=16, max_num_seqs=2
    )
    config = replace(config, num_gpu_blocks_override=16, max_num_batched_tokens=64)
    prompts = [json.loads(line)["prompt_token_ids"] for line in (pair / "expected.jsonl").read_text().splitlines()]
    greedy = SamplingParams(max_tokens=32)
    sampled = replace(greedy, temperature=1, seed=1)
    samplings = [greedy, replace(sampled, top_k=5, presence_penalty=1, logprobs=2), replace(sampled, top_p=0.9)]

    def answers(engine: Engine) -> list[tuple[list[int], list[int]]]:
        return [(d.token_ids, d.tokens_per_round) for s in samplings for d in generate(engine, prompts, s, 2)]

    wanted = answers(Engine(config))
    config = replace(config, step_timeout=10)
    ways = [
        (replace(config, link="host"), signal.SIGSTOP),
        (replace(config, link="peer", transport="staged"), signal.SIGKILL),
        (replace(config, link="auto", placement="fused"), signal.SIGSTOP),
    ]
    for changed, fault in ways:
        way = f"{changed.placement}, {changed.transport}, link {changed.link}"
        with on_two_ranks(changed) as (engine, actors):
            if answers(engine) != wanted:
                raise SystemExit(f"{way}: two ranks differ from one")
            print(f"{way}: one rank's tokens and rounds for {len(wanted)} requests; {actors.link}", flush=True)
            print(f"after {fault.name} to rank 1: {error_after(fault, engine, actors, prompts[0])}", flush=True)


def error_after(fault: signal.Signals, engine: Engine, actors: Any, prompt: list[int]) -> str:
    """Rank 0 is left waiting inside a sum."""
    processes = {name: psutil.Process(where["pid"]) for name, where in actors.whereabouts().items()}
    engine.add(Request("long", prompt, SamplingParams(max_tokens=400, ignore_eos=True)))
    engine.step()
    processes["target rank 1"].send_signal(fault)
    try:
        while engine.busy:
            engine.step()
    except Exception as error:
        return str(error).splitlines()[0]
    finally:
        for process in processes.values():
            with suppress(psutil.NoSuchProcess):
                process.kill()
    raise SystemExit("the answer was finished without rank 1")


def used_gib() -> float:
    query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits", "--id=0"]
    return round(int(subprocess.check_output(query)) / 1024, 2)


def memory() -> None:
    """The cache is allocated whole at the start, so full prefill chunks and the widest rounds reach the peak."""
    shapes = ROOT / "scripts/shapes/qwen3.6-27b"
    config = EngineConfig(model=str(shapes), drafter=f"{shapes}-dflash", load_format="dummy")
    config = replace(config, tree_nodes=64, max_num_seqs=4, max_model_len=131072, num_gpu_blocks_override=2048)
    prompts = [[stream] * length for stream, length in enumerate((2100, 60, 60, 60))]
    held = {}
    with on_two_ranks(config) as (engine, actors):
        done = list(generate(engine, prompts, SamplingParams(max_tokens=5, ignore_eos=True), 4))
        for name, where in actors.whereabouts().items():  # what the driver gets back as each process ends
            before = used_gib()
            psutil.Process(where["pid"]).kill()
            time.sleep(3)
            held[name] = round(before - used_gib(), 2)
    print(json.dumps({"tokens": [len(d.token_ids) for d in done], "held_gib": held}), flush=True)


def main() -> None:
    trials = {"agree": agree, "memory": memory}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("trial", choices=trials)
    trial = trials[parser.parse_args().trial]
    with ray_on_one_card(ranks=2, num_cpus=4):
        trial()


if __name__ == "__main__":
    main()
