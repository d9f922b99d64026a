"""What every benchmark shares: its command line, the released shapes, prompts, and a line of JSON for each result."""

import argparse
import gc
import json
import random
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from coppice import EngineConfig
from coppice.text.prompts import read_prompts
from coppice.text.tokenizer import Tokenizer

SHAPES = Path(__file__).resolve().parents[1] / "shapes"


class Parser(argparse.ArgumentParser):
    """A benchmark's docstring is its help."""

    def __init__(self, doc: str | None) -> None:
        super().__init__(description=doc, formatter_class=argparse.RawDescriptionHelpFormatter)

    def parse_with_engine(self, **defaults: Any) -> tuple[argparse.Namespace, EngineConfig]:
        """Also takes the engine's flags. The prefix cache is off, or one run would build on another's."""
        EngineConfig.add_flags(self)
        self.set_defaults(enable_prefix_caching=False, **defaults)
        flags = self.parse_args()
        return flags, EngineConfig.from_flags(flags)

    def parse_for_training(
        self, *, steps: int, each: int | None = None, **engine: Any
    ) -> tuple[argparse.Namespace, EngineConfig]:
        """For a benchmark that trains something on some prompts, and replays trees of 32 nodes on others."""
        self.add_argument("--train", nargs="+", type=Path, required=True, help="prompt files")
        self.add_argument("--prompts", type=int, default=16_000, help="the most of those to use")
        self.add_argument("--evaluate", nargs="+", type=Path, required=True, help="prompt files")
        self.add_argument("--each", type=int, default=each, help="the most of each of those to use")
        self.add_argument("--steps", type=int, default=steps)
        self.add_argument("--max-minutes", type=float, help="compress the steps' schedule to end within this time")
        self.add_argument("--max-tokens", type=int, default=192, help="in each answer")
        self.add_argument("--folder", type=Path, help="keeps what is answered and trained, for the next run")
        return self.parse_with_engine(tree_nodes=32, drafter_quantization="none", **engine)

    def parse_for_gpu(self) -> argparse.Namespace:
        """Also takes --as-sm86, and acts on it."""
        self.add_argument("--as-sm86", action="store_true", help="on a Hopper GPU, run the kernels that an A6000 gets")
        flags = self.parse_args()
        if flags.as_sm86:
            from coppice_kernels.fused.as_sm86 import run_as_sm86

            run_as_sm86(whole_gpu=True)
        return flags


def shapes(name: str, **settings: Any) -> EngineConfig:
    """Random weights in the shapes of a folder of scripts/shapes, with the drafter that goes with it."""
    drafter = SHAPES / f"{re.sub('-(int4|nvfp4).*', '', name)}-dflash"
    return EngineConfig(model=str(SHAPES / name), drafter=str(drafter), load_format="dummy", **settings)


def prompts_of(path: Path, config: EngineConfig) -> list[list[int]]:
    return [prompt.token_ids for prompt in read_prompts(path, lambda: Tokenizer(config.tokenizer_source))]


def write_prompts(path: Path, prompts: list[list[int]]) -> Path:
    path.write_text("".join(json.dumps({"prompt_token_ids": prompt}) + "\n" for prompt in prompts))
    return path


def training_prompts(flags: argparse.Namespace, config: EngineConfig, folder: Path) -> Path:
    """A file with a sample of those that are no longer than an answer may be."""
    prompts = [prompt for path in flags.train for prompt in prompts_of(path, config) if len(prompt) <= flags.max_tokens]
    random.Random(0).shuffle(prompts)
    return write_prompts(folder / "prompts.jsonl", prompts[: flags.prompts])


@contextmanager
def working_folder(kept: Path | None) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as scratch:
        folder = kept or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        yield folder


def free_memory() -> None:
    """Of the engines that are no longer used."""
    gc.collect()
    torch.cuda.empty_cache()


def report(**figures: Any) -> None:
    print(json.dumps(figures), flush=True)
