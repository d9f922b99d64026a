"""Many clients against `coppice serve`, with hang-ups, full caches and lost actors: `python -m scripts.trials.soak`.

It uses one of the tests' tiny models in float32, and needs the `dev` extra. It fails unless every finished
answer is the one that plain decoding gives alone, every page and slot comes back, and memory is flat.
Flags that it does not know go to the server. Ranks that outnumber the GPUs share the first.
"""

import argparse
import asyncio
import json
import multiprocessing
import random
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx
import psutil
import torch

from coppice import Engine, EngineConfig, SamplingParams, generate
from coppice.pair import resolve
from coppice.text.tokenizer import Tokenizer
from coppice.workers.group import Workers
from tests.checkpoints import PARITY
from tests.servers import free_port, is_alive, running, shm_files, talking_hybrid, titled

SLOTS, PAGES = 12, 20
FLAGS = f"--dtype=float32 --tree-nodes=8 --max-num-seqs={SLOTS} --num-gpu-blocks-override={PAGES} --step-timeout=30"
LEARN_STORE_GB = 0.002  # so that it is soon full
TIER_PAGES = {"host": 40, "disk": 120}  # the sizes, in the target's pages: small enough to churn
FAULTS = {
    "killed-drafter": ("DrafterActor", signal.SIGKILL),
    "killed-rank": ("TargetActor", signal.SIGKILL),
    "killed-router": ("coppice:Router", signal.SIGKILL),
    "frozen-rank": ("TargetActor", signal.SIGSTOP),  # another rank is then left waiting inside a sum
}
BETWEEN_FAULTS = 0.08  # as a share of the requests
TITLES = ("ray::ProxyActor", "coppice:Api", "coppice:Router", "DrafterActor", "TargetActor")
# Memory is compared between these shares: the last replica has warmed up by the first, and is still busy at the second.
COMPARED, MOST_GROWTH = (0.6, 0.99), 0.02


def say(news: str) -> None:
    print(time.strftime("%H:%M:%S"), news, file=sys.stderr, flush=True)


@dataclass
class Case:
    prompt: list[int]
    sampling: dict[str, Any]
    extras: dict[str, Any]  # fields that do not change the text
    patience: float | None  # seconds until the client hangs up
    chunks: int | None  # or how many it reads before it does
    answer: str | None = None


def make_cases(count: int, vocabulary: int, rng: random.Random) -> Iterator[Case]:
    def tokens(least: int, most: int) -> list[int]:
        return rng.choices(range(vocabulary), k=rng.randint(least, most))

    openings = [tokens(60, 200) for _ in range(6)]
    longest: list[list[int]] = []  # of the prompts so far. The lower tiers keep these rather than others
    for index in range(count):
        growing = index % 100 < SLOTS  # let in together on short prompts, these then outgrow the cache
        length = rng.randint(130, 160) if growing else rng.randint(1, 32)
        sampling: dict[str, Any] = {"max_tokens": length, "temperature": 0}
        if rng.random() < 0.5:
            sampling |= {"temperature": 0.8, "seed": rng.randrange(2**31)}
            sampling |= rng.choice([{}, {"top_k": 8}, {"top_p": 0.9}])
        if rng.random() < 0.25:
            sampling |= rng.choice([{"presence_penalty": 1.5}, {"frequency_penalty": 0.5}, {"repetition_penalty": 1.3}])
        extras: dict[str, Any] = {"stream": rng.random() < 0.6}
        extras |= rng.choice([{}, {}, {}, {"speculation": "off"}, {"tree_nodes": 4}])
        patience = rng.uniform(0, 6) if rng.random() < 0.08 else None
        chunks = rng.randint(1, 8) if extras["stream"] and rng.random() < 0.08 else None
        prompt = tokens(40, 60) if growing else (rng.choice(openings) if rng.random() < 0.6 else []) + tokens(1, 80)
        if longest and not growing and rng.random() < 0.1:  # a conversation that returns
            prompt = rng.choice(longest)
        else:
            longest = sorted([*longest, prompt], key=len)[-4:]
        yield Case(prompt, sampling, extras, patience, chunks)


def answers_alone(plain: EngineConfig, cases: list[Case]) -> list[str]:
    torch.set_num_threads(1)  # the model is too small for more
    solos = generate(Engine(plain), [case.prompt for case in cases], [SamplingParams(**c.sampling) for c in cases])
    decode = Tokenizer(plain.model).decode
    return [decode(solo.token_ids) for solo in solos]


def gpu_bytes(flags: argparse.Namespace, processes: list[psutil.Process]) -> int:
    """What they hold, as the driver counts it."""
    if flags.device != "cuda":
        return 0
    query = ["nvidia-smi", "--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits"]
    held = (map(int, line.split(",")) for line in subprocess.check_output(query, text=True).splitlines())
    return sum(mebibytes << 20 for pid, mebibytes in held if pid in {process.pid for process in processes})


async def ask(client: httpx.AsyncClient, case: Case) -> str | None:
    """The text, or None if the client hung up."""
    body = {"prompt": case.prompt, **case.sampling, **case.extras}
    try:
        async with asyncio.timeout(case.patience), client.stream("POST", "/v1/completions", json=body) as reply:
            if not (reply.is_success and case.extras["stream"]):
                whole = json.loads(await reply.aread())
                return whole["choices"][0]["text"] if reply.is_success else f"failed: {whole}"
            texts = []
            async for line in reply.aiter_lines():
                if line.startswith("data: {"):
                    chunk = json.loads(line[6:])
                    texts.append(chunk["choices"][0]["text"] if "choices" in chunk else f" failed: {chunk}")
                if len(texts) == case.chunks:
                    return None
            return "".join(texts)
    except TimeoutError:
        return None
    except httpx.HTTPError as error:
        return f"failed: {error!r}"


async def load(url: str, server: psutil.Process, cases: list[Case], flags: argparse.Namespace) -> dict[str, Any]:
    waiting, done, memory = iter(cases), 0, []
    files: set[Path] = set()

    def processes(title: str) -> list[psutil.Process]:
        return titled(server.children(recursive=True), title)

    async def work() -> None:
        nonlocal done
        for case in waiting:
            case.answer = await ask(client, case)
            done += 1

    async def health() -> dict[str, int]:
        while not (reply := await client.get("/health")).is_success:
            await asyncio.sleep(0.5)
        return reply.json()

    async def reach(share: float) -> None:
        while done < share * len(cases):
            await asyncio.sleep(0.2)
        say(f"{done} requests done, {await health()}")
        files.update(shm_files(server.children(recursive=True)))

    async def meddle() -> None:
        for count, fault in enumerate(flags.faults, start=1):
            await reach(count * BETWEEN_FAULTS)
            title, number = FAULTS[fault]
            say(f"{number.name} to a {title}")
            processes(title)[-1].send_signal(number)
            await asyncio.sleep(1)
        for share in COMPARED:
            await reach(share)
            sizes = {title: sum(p.memory_full_info().uss for p in processes(title)) for title in TITLES}
            memory.append(sizes | {"GPU": gpu_bytes(flags, server.children(recursive=True))})

    async with httpx.AsyncClient(base_url=url, timeout=400, limits=httpx.Limits(max_connections=None)) as client:
        await asyncio.gather(meddle(), *(work() for _ in range(flags.clients)))
        await asyncio.sleep(3)  # for the last hang-ups to arrive
        megabytes = {title: [round(sizes[title] / 2**20, 1) for sizes in memory] for title in memory[0]}
        counts = [len(processes(title)) for title in TITLES]
        return {"health": await health(), "memory_mib": megabytes, "processes": counts, "shm_files": files}


def server_command(flags: argparse.Namespace) -> list[str]:
    shares_a_card = flags.device == "cuda" and flags.ranks > torch.cuda.device_count()
    program = ["scripts.trials.one_card"] if shares_a_card else ["coppice", "serve"]
    settings = [f"--tensor-parallel-size={flags.ranks}", f"--device={flags.device}"]
    return [sys.executable, "-m", *program, *FLAGS.split(), f"--learn-store-gb={LEARN_STORE_GB}", *settings]


def soak(flags: argparse.Namespace, server_flags: list[str], folder: Path) -> list[str]:
    if flags.model == "hybrid":
        talking_hybrid(folder)
    target, drafter = (str((folder if flags.model == "hybrid" else PARITY) / name) for name in ("target", "drafter"))
    plain = EngineConfig(model=target, speculation="off", dtype="float32", device="cpu", enable_prefix_caching=False)
    pair, port = resolve(plain), free_port()
    cases = list(make_cases(flags.requests, pair.target.stack.vocab_size, random.Random(flags.seed)))
    page_gib = Workers.load(pair).memory()[0].page_bytes / 2**30
    command = [*server_command(flags), f"--model={target}", f"--drafter={drafter}", f"--port={port}"]
    command += [f"--{tier}-cache-gb={pages * page_gib}" for tier, pages in TIER_PAGES.items()]
    command += [f"--disk-cache-dir={folder / 'cache'}", *server_flags]
    log_file = flags.log or folder / "log"
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        solos = pool.apply_async(answers_alone, (plain, cases))
        say("starting the server")
        with running(command, log_file, "is serving") as process:
            say("sending requests")
            server, began = psutil.Process(process.pid), time.monotonic()
            report = asyncio.run(load(f"http://127.0.0.1:{port}", server, cases, flags))
            report["seconds"], family = round(time.monotonic() - began), server.children(recursive=True)
        say("waiting for the answers of plain decoding")
        wanted = solos.get()
    report["gpu_mib_left"] = gpu_bytes(flags, family) / 2**20
    report["left_in_shm"] = sorted(file.name for file in report.pop("shm_files") if file.exists())
    on_disk = sum(file.stat().st_size for file in (folder / "cache").glob("*/*"))
    log = log_file.read_text()
    report["log_lines"] = log.count("\n")
    lines = [line for line in log.splitlines() if " finish=" in line]
    report["blamed"] = sorted(set(re.findall(r"((?:target rank \d+|drafter| and )+) did not finish", log)))
    finished = [(case, text) for case, text in zip(cases, wanted, strict=True) if case.answer is not None]
    wrong = [f"{case} should be {text!r}" for case, text in finished if str(case.answer).split() != text.split()]
    health, hits = report["health"], sum("cached_tokens=0 " not in line for line in lines)
    report["restores"] = {tier: sum(f"from_{tier}=0 " not in line for line in lines) for tier in TIER_PAGES}
    print(
        json.dumps(report | {"finished": len(finished), "wrong": len(wrong), "logged": len(lines), "prefix_hits": hits})
    )
    named = [name for names in report["blamed"] for name in names.split(" and ")]
    checks = {
        "some request was left running": not (health["running"] or health["waiting"]),
        "pages or slots are missing": (health["free_pages"], health["free_slots"]) == (PAGES, SLOTS),
        "nothing was preempted, or found in the prefix cache": health["preemptions"] and hits,
        "no trees shared a step with a prompt": health["mixed_steps"],
        "a lower tier gave no prefix": all(report["restores"].values()),
        "the disk tier passed its cap": on_disk <= TIER_PAGES["disk"] * page_gib * 2**30,
        "the log does not name just the frozen rank": len(named) == ("frozen-rank" in flags.faults),
        "a replaced replica left a process": report["processes"] == [1, 1, 1, 1, flags.ranks],
        "memory grew": all(last <= first * (1 + MOST_GROWTH) for first, last in report["memory_mib"].values()),
        "nvidia-smi shows none of the server's processes": flags.device == "cpu" or report["memory_mib"]["GPU"][0],
        "GPU memory outlived the server": report["gpu_mib_left"] <= 0,
        "a file in /dev/shm outlived the server": not report["left_in_shm"],
        "a process outlived the server": not any(is_alive(member.pid) for member in family),
    }
    return wrong + [fault for fault, holds in checks.items() if not holds]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", choices=("hybrid", "parity"), default="hybrid", help="which tiny pair to serve")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--faults", nargs="*", choices=FAULTS, default=list(FAULTS), help="each costs a restart")
    parser.add_argument("--log", type=Path, help="a file in which to keep the server's log")
    parser.add_argument("--seed", type=int, default=0)
    flags, server_flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        faults = soak(flags, server_flags, Path(folder))
    print("\n".join(faults) or "passed")
    return int(bool(faults))


if __name__ == "__main__":
    sys.exit(main())
