"""Training at the 27B's shapes in bfloat16, as two 48 GB cards see it. It needs two GPUs, or one of 80 GB.

    python -m scripts.bench.long_training --tokens 32768

Under a cap of 44 GiB, one of two ranks records the features of a conversation. The other rank and the link are left
out. Workers, each under that cap, then share default steps of z-lab's whole drafter with each head. All of a step's
answers are from that conversation, whose context counts once. Workers that share a GPU take turns on it, and sum their
gradients through a socket, so they show the memory but not the speed.
Weights and tokens are random. The features need 61 KB of temporary disk a token.
"""

import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch

from coppice.bench.forced import LoneRank
from coppice.devices import choose_device
from coppice.link.member import Member
from coppice.link.processes import RankProcesses, visible_gpus
from coppice.models.drafter_spec import read_drafter
from coppice.pair import Pair, resolve
from coppice.train.answers import Answer
from coppice.train.config import TrainConfig
from coppice.train.export import with_head
from coppice.train.recording import Recording
from coppice.train.student import Student, taps_for
from coppice.train.trainer import Trainer
from coppice.weights.config_file import ConfigFile
from coppice.weights.writing import write_config
from scripts.bench.harness import Parser, free_memory, report, shapes
from scripts.trials.one_card import pose_as_a_host

TURNS = 16
_MOST_SECONDS = 3600
Figures = dict[str, Any]


def conversation(tokens: int, vocab_size: int) -> list[Answer]:
    """Each answer is the last quarter of its turn."""
    text = np.random.default_rng(0).integers(vocab_size, size=tokens, dtype=np.int32)
    turn = tokens // TURNS
    return [Answer(text[:end], end - turn // 4) for end in range(turn, tokens + 1, turn)]


def seconds_of(work: Callable[[], Any]) -> float:
    began = time.perf_counter()
    work()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - began


def peak_gib() -> float | None:
    """Since the last call."""
    if not torch.cuda.is_available():
        return None
    peak = torch.cuda.max_memory_reserved() / 2**30
    free_memory()
    torch.cuda.reset_peak_memory_stats()
    return round(peak, 1)


def record_as_one_rank(recording: Recording) -> float:
    """Tokens a second, after the first span, which loads and compiles."""
    recording.trim()
    spans = recording.write(choose_device(recording.pair.config), LoneRank(0, 2), 0)
    next(spans)
    return (recording.tree.rows - recording.known_rows()) / seconds_of(lambda: list(spans))


def cap_memory(gib: float) -> None:
    if torch.cuda.is_available():
        torch.cuda.set_per_process_memory_fraction(min(gib * 2**30 / torch.cuda.mem_get_info()[1], 1.0))


class Worker(Member):
    def prepare(self, cap_gib: float, shares_a_gpu: bool) -> None:
        cap_memory(cap_gib)
        if shares_a_gpu:
            pose_as_a_host()

    def take_steps(self, config: TrainConfig, folder: Path, recording: Recording, answers: list[Answer]) -> Figures:
        student = Student(config, recording.pair, read_drafter(folder), self.device, answers, recording)
        checkpoint = folder / "checkpoint.pt"
        Trainer(replace(config, steps=1), student, checkpoint, self.ranks).run([answers], [])  # it compiles
        trainer = Trainer(config, student, checkpoint, self.ranks)
        seconds = seconds_of(lambda: trainer.run([answers], []))
        return {
            "steps": trainer.step,
            "seconds_a_step": round(seconds / trainer.step, 2),
            "context_tokens_per_second": round(trainer.step * len(answers[-1].tokens) / seconds),
            "anchors_per_second": round(trainer.step * config.batch_size * config.anchors / seconds),
            "peak_reserved_gib": peak_gib(),
        }


def measure(pair: Pair, tokens: int, heads: list[str], config: TrainConfig, cap_gib: float, folder: Path) -> None:
    answers = conversation(tokens, pair.target.stack.vocab_size)
    values = ConfigFile(Path(str(pair.config.drafter), "config.json")).values
    cards = visible_gpus(min(config.workers, torch.cuda.device_count())) or [""]
    for head in heads:
        with_this_head = replace(config, head=head)
        write_config(folder, with_head(with_this_head, values))
        recording = Recording(folder / "features", pair, taps_for(read_drafter(folder), pair), answers)
        if not recording.known_rows():
            speed = record_as_one_rank(recording)
            report(run="recording", tokens=tokens, tokens_per_second=round(speed), peak_reserved_gib=peak_gib())
        with RankProcesses(list(islice(cycle(cards), config.workers)), Worker) as workers:
            workers.start({})
            workers.tell("prepare", cap_gib, len(cards) < config.workers)
            each = workers.call("take_steps", with_this_head, folder, recording, answers, seconds=_MOST_SECONDS)
        for number, figures in enumerate(each):
            report(run=f"drafter with head {head}", worker=number, **figures)


def main() -> None:
    parser = Parser(__doc__)
    parser.add_argument("--tokens", type=int, default=32768, help="in the conversation")
    parser.add_argument("--heads", nargs="+", default=["full", "weaver"])
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--cap", type=float, default=44, help="GiB")
    flags = parser.parse_args()
    cap_memory(flags.cap)
    report(device=torch.cuda.get_device_name(), cap_gib=flags.cap)
    engine = shapes("qwen3.6-27b", drafter_quantization="none", language_model_only=True)
    with tempfile.TemporaryDirectory() as scratch:
        config = TrainConfig(drafter=engine.drafter, steps=flags.steps, workers=flags.workers)
        measure(resolve(engine), flags.tokens, flags.heads, config, flags.cap, Path(scratch))


if __name__ == "__main__":
    main()
