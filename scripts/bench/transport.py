"""What serving adds to the engine, for each transport. It starts its own Ray, and prints a line of JSON for each run.

    python -m scripts.bench.transport --shapes qwen3.6-27b qwen3.6-27b-int4 --model FOLDER --transports refs staged

For shapes, with random weights: the time of a round over HTTP, and its ratio to the in-process engine's.
For a real model: tokens per second over HTTP, and whether the text and the rounds are the in-process engine's.
For every server: the cores that all its processes use while idle, and the files that it leaves in /dev/shm.

Among the transports, `fused` and `off` stand for `refs` with that placement or with no speculation.
It exits with 1 if a run fails or differs.
"""

import json
import logging
import shutil
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import httpx
import psutil

from coppice import Engine, SamplingParams, generate
from coppice.config import ServerConfig
from coppice.text.tokenizer import Tokenizer, has_tokenizer
from scripts.bench.give_tokenizer import give_tokenizer
from scripts.bench.harness import SHAPES, Parser, free_memory, report
from serve_app.cluster.private_ray import started_ray
from tests.servers import shm_files

QUESTIONS = (
    "Write a Python class for a stack, with push, pop and peek.",
    "Explain why the sky is blue.",
    "A train covers 180 km in 2.5 hours. What is its mean speed? Show the steps.",
    "Write a short letter that thanks a colleague for their help.",
)
CONTEXT = 1024
IDLE_SECONDS = 4
OTHER_WAYS = {"fused": {"placement": "fused"}, "off": {"speculation": "off"}}
Figures = dict[str, Any]


@dataclass
class Answer:
    text: str
    tokens: int
    rounds_by_length: list[int]  # how many rounds gave at least 1 token, at least 2, and so on
    seconds: float
    decode_seconds: float  # from the first token on

    @property
    def content(self) -> tuple[str, int, list[int]]:
        return self.text, self.tokens, self.rounds_by_length


Ask = Callable[[list[int], SamplingParams], Answer]


@dataclass
class Workload:
    name: str
    config: ServerConfig
    prompts: list[list[int]]
    sampling: SamplingParams

    @property
    def has_real_weights(self) -> bool:
        return self.config.load_format != "dummy"


def shapes_workload(name: str, base: ServerConfig, tokens: int, scratch: Path) -> Workload:
    folder = Path(name).absolute() if Path(name).is_dir() else SHAPES / name
    drafter = folder.with_name(f"{folder.name.removesuffix('-int4')}-dflash")
    copy = shutil.copytree(folder, scratch / folder.name)
    if not has_tokenizer(str(copy)):
        give_tokenizer(copy)
    config = replace(base, model=str(copy), drafter=str(drafter), load_format="dummy")
    prompt = [position % 100 for position in range(CONTEXT)]
    return Workload(folder.name, config, [prompt], SamplingParams(max_tokens=tokens, ignore_eos=True))


def model_workload(model: str, drafter: str | None, base: ServerConfig, tokens: int) -> Workload:
    config = replace(base, model=model, drafter=drafter)
    tokenizer = Tokenizer(model)
    prompts = [tokenizer.encode_question(question) for question in QUESTIONS]
    return Workload(Path(model).name, config, prompts, SamplingParams(max_tokens=tokens))


def answer_all(workload: Workload, ask: Ask) -> list[Answer]:
    ask(workload.prompts[0], replace(workload.sampling, max_tokens=8))  # a warm-up
    return [ask(prompt, workload.sampling) for prompt in workload.prompts]


def in_process(config: ServerConfig) -> Ask:
    engine = Engine(config)
    tokenizer = Tokenizer(config.model)

    def ask(prompt: list[int], sampling: SamplingParams) -> Answer:
        (done,) = generate(engine, [prompt], sampling)
        lengths = done.tokens_per_round
        by_length = [sum(length > least for length in lengths) for least in range(max(lengths, default=1))]
        seconds = done.prefill_seconds + done.decode_seconds
        return Answer(tokenizer.decode(done.token_ids), len(done.token_ids), by_length, seconds, done.decode_seconds)

    return ask


def over_http(client: httpx.Client) -> Ask:
    def ask(prompt: list[int], sampling: SamplingParams) -> Answer:
        body = {
            "prompt": prompt,
            "temperature": 0,
            "max_tokens": sampling.max_tokens,
            "ignore_eos": sampling.ignore_eos,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        chunks = []
        times = []
        began = time.perf_counter()
        with client.stream("POST", "/v1/completions", json=body) as reply:
            if not reply.is_success:
                raise RuntimeError(reply.read().decode())
            for line in reply.iter_lines():
                if line.startswith("data: {"):
                    times.append(time.perf_counter())
                    chunks.append(json.loads(line.removeprefix("data: ")))
        if "error" in chunks[-1]:
            raise RuntimeError(chunks[-1])
        text = "".join(choice["text"] for chunk in chunks for choice in chunk["choices"])
        speculation = next(chunk["speculation"] for chunk in reversed(chunks) if "speculation" in chunk)
        by_length = [speculation["rounds"], *speculation["accepted_by_depth"]]
        tokens = chunks[-1]["usage"]["completion_tokens"]
        return Answer(text, tokens, by_length, times[-1] - began, times[-1] - times[0])

    return ask


def speeds(answers: list[Answer]) -> Figures:
    rounds = sum(answer.rounds_by_length[0] for answer in answers)
    tokens = sum(answer.tokens for answer in answers)
    return {
        "rounds": rounds,
        "round_ms": round(sum(answer.decode_seconds for answer in answers) / rounds * 1e3, 3),
        "tokens_per_second": round(tokens / sum(answer.seconds for answer in answers), 1),
    }


def idle_cores() -> Figures:
    """Of Ray's own processes too."""
    processes = psutil.Process().children(recursive=True)

    def cpu_seconds() -> dict[psutil.Process, float]:
        seconds = {}
        for process in processes:
            with suppress(psutil.Error):
                used = process.cpu_times()
                seconds[process] = used.user + used.system
        return seconds

    time.sleep(0.5)  # for the rounds that were launched ahead
    before = cpu_seconds()
    time.sleep(IDLE_SECONDS)
    cores = {process: (seconds - before[process]) / IDLE_SECONDS for process, seconds in cpu_seconds().items()}
    busiest = sorted(cores, key=lambda process: -cores[process])[:4]
    return {
        "idle_cores": round(sum(cores.values()), 3),
        "busiest": [f"{process.name()} {cores[process]:.3f}" for process in busiest],
    }


@contextmanager
def serving(config: ServerConfig) -> Iterator[None]:
    """It ends only when the actors have, so that the next run has the GPU to itself."""
    from ray import serve

    from serve_app.deployments import application

    actors = []
    try:
        serve.run(application(config), name="coppice")
        places = serve.get_deployment_handle("Router", "coppice").whereabouts.remote().result()
        actors = [psutil.Process(place["pid"]) for place in places.values()]
        yield
    finally:
        serve.delete("coppice")
        psutil.wait_procs(actors, timeout=20)


def served(workload: Workload, transport: str, wanted: list[Answer], url: str) -> Figures:
    changes: Any = OTHER_WAYS.get(transport, {"transport": transport})
    with serving(replace(workload.config, **changes)), httpx.Client(base_url=url, timeout=90) as client:
        answers = answer_all(workload, over_http(client))
        figures = speeds(answers) | idle_cores()
        files = shm_files(psutil.Process().children(recursive=True))
    figures["times_the_engines_round"] = round(figures["round_ms"] / speeds(wanted)["round_ms"], 3)
    figures["left_in_shm"] = sorted(file.name for file in files if file.exists())
    if workload.has_real_weights and transport != "off":
        figures["equal"] = [answer.content for answer in answers] == [answer.content for answer in wanted]
    return figures


def run(workloads: list[Workload], transports: list[str], port: int) -> bool:
    """Whether all went well. One server's failure does not stop the others."""
    from ray import serve

    began = time.monotonic()

    def report_run(workload: Workload, way: str, figures: Figures) -> None:
        line = {"model": workload.name, "way": way, **figures, "at_second": round(time.monotonic() - began)}
        report(**line)

    logging.getLogger("ray.serve").setLevel(logging.WARNING)
    serve.start(http_options={"host": "127.0.0.1", "port": port}, logging_config={"log_level": "WARNING"})
    all_well = True
    for workload in workloads:
        wanted = answer_all(workload, in_process(workload.config))
        free_memory()
        report_run(workload, "in process", speeds(wanted))
        for transport in transports:
            try:
                figures = served(workload, transport, wanted, f"http://127.0.0.1:{port}")
            except Exception:
                traceback.print_exc()
                all_well = False
            else:
                report_run(workload, transport, figures)
                all_well = all_well and figures.get("equal", True)
    return all_well


@contextmanager
def ray_for(as_sm86: bool) -> Iterator[None]:
    """With `as_sm86`, both its actors and this process run an A6000's kernels."""
    hook = {"worker_process_setup_hook": "scripts.bench.sm86_workers.set_up"} if as_sm86 else None
    with started_ray(num_cpus=1, runtime_env=hook):
        if as_sm86:  # only now, or the workers would inherit a folder for kernels and make another inside it
            from scripts.bench import sm86_workers

            sm86_workers.set_up()
        yield


def main() -> int:
    parser = Parser(__doc__)
    parser.add_argument("--shapes", nargs="*", default=[], help="folders, or names in scripts/shapes; see NAME-dflash")
    parser.add_argument("--model", help="a real model's folder or hub id")
    parser.add_argument("--drafter", help="its drafter, unless that is bundled")
    parser.add_argument("--transports", nargs="+", default=["refs"], choices=("refs", "staged", *OTHER_WAYS))
    parser.add_argument("--tree-nodes", type=int, default=32)
    parser.add_argument("--tokens", type=int, default=200, help="the most in each answer")
    parser.add_argument("--port", type=int, default=8471)
    parser.add_argument("--as-sm86", action="store_true", help="on a Hopper GPU, run the kernels that an A6000 gets")
    flags = parser.parse_args()
    base = ServerConfig(
        tree_nodes=flags.tree_nodes,
        max_num_seqs=1,
        max_model_len=CONTEXT + flags.tokens,
        enable_prefix_caching=False,
        step_timeout=60,
    )
    with tempfile.TemporaryDirectory() as scratch, ray_for(flags.as_sm86):
        workloads = [shapes_workload(name, base, flags.tokens, Path(scratch)) for name in flags.shapes]
        if flags.model:  # first, since it shows soonest whether a transport is right
            workloads.insert(0, model_workload(flags.model, flags.drafter, base, flags.tokens))
        return 0 if run(workloads, flags.transports, flags.port) else 1


if __name__ == "__main__":
    sys.exit(main())
