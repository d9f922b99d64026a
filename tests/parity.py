"""The tiny pair in data/parity, with the results of the DDTree authors' implementation."""

import json

from coppice import EngineConfig
from tests.checkpoints import PARITY

CASES = [json.loads(line) for line in (PARITY / "expected.jsonl").read_text().splitlines()]
PROMPTS = [case["prompt_token_ids"] for case in CASES]
PAIR = ["--model", str(PARITY / "target"), "--drafter", str(PARITY / "drafter"), "--dtype", "float32"]


def config(**settings):
    return EngineConfig(
        **{"model": str(PARITY / "target"), "drafter": str(PARITY / "drafter"), "dtype": "float32", "max_num_seqs": 3}
        | settings
    )


def write_prompts(path, prompts):
    path.write_text("".join(json.dumps({"prompt_token_ids": prompt}) + "\n" for prompt in prompts))
    return str(path)
