"""What every benchmark shares: its command line, the released shapes, prompts, and a line of JSON for each result."""

import argparse
import gc
import json
import re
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


def free_memory() -> None:
    """Of the engines that are no longer used."""
    gc.collect()
    torch.cuda.empty_cache()


def report(**figures: Any) -> None:
    print(json.dumps(figures), flush=True)
