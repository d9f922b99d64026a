"""Two real ranks and a drafter actor, with CUDA graphs, on one GPU. It says nothing about speed.

python -m scripts.trials.ranks agree     they give one rank's tokens and rounds, on the tests' tiny hybrid, and then
                                         a rank that is frozen or killed in mid-answer is named
python -m scripts.trials.ranks memory    what rank 0 and the drafter hold for the 27B; it needs a 96 GB GPU
"""

import argparse
import json
import os
import signal
import subprocess
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil

from coppice import Engine, EngineConfig, Request, SamplingParams, generate
from coppice.pair import resolve
from serve_app.cluster.private_ray import started_ray

ROOT = Path(__file__).resolve().parents[2]


def on_two_ranks(config: EngineConfig) -> tuple[Engine, Any]:
    import ray

    from actors import executor, shells
    from actors.placement import Place, Placement

    class Rank(shells.TargetActor):
        def join(self, config: EngineConfig, rank: int, meeting_file: str) -> None:
            """NCCL refuses two ranks on one GPU unless it takes them for two hosts."""
            os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_IB_DISABLE="1", NCCL_NET="Socket", NCCL_NET_PLUGIN="none")
            super().join(config, rank, meeting_file)

    setattr(executor, "TargetActor", Rank)  # noqa: B010
    config, share = replace(config, tensor_parallel_size=2), Place(0, 0.09)
    placement = Placement([{"GPU": 0.3}], [share, share], share if config.placement == "split" else None)
    actors = executor.RayExecutor(resolve(config), placement, ray.util.placement_group(placement.bundles))
    return Engine(config, _executor=actors), actors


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
        engine, actors = on_two_ranks(changed)
        way = f"{changed.placement}, {changed.transport}, link {changed.link}"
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
    engine, actors = on_two_ranks(
        replace(config, tree_nodes=64, max_num_seqs=4, max_model_len=131072, num_gpu_blocks_override=2048)
    )
    prompts = [[stream] * length for stream, length in enumerate((2100, 60, 60, 60))]
    done = list(generate(engine, prompts, SamplingParams(max_tokens=5, ignore_eos=True), 4))
    held = {}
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
    with started_ray(num_cpus=4):
        trial()


if __name__ == "__main__":
    main()
