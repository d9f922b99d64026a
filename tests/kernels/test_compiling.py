"""Every kernel compiles for the cards that people have, and fits them. No GPU is needed."""

import os
import re
import subprocess
import sys

import pytest

from tests.checkpoints import PRESETS, ROOT

ONE_SIZE = "--tree-nodes=64 --max-num-seqs=2"  # every kernel, in fewer variants
FASTEST_ONLY = {"_tree_delta", "_commit_delta"}
EXACT_ONLY = {
    "_attend_segments",
    "_attend_recent",
    "_merge_in_order",
    "_walk_delta",
    "_commit_walk",
    "_ordered_product",
}


@pytest.mark.parametrize(
    ("card", "flags"),
    [
        ("sm_86", f"{ONE_SIZE} --tensor-parallel-size=2"),
        pytest.param("sm_86", f"{ONE_SIZE} --tensor-parallel-size=2 --exact", marks=pytest.mark.slow),
        pytest.param("sm_120", "--exact --kv-cache-dtype=int8", marks=pytest.mark.slow),
        pytest.param("sm_86", "--tensor-parallel-size=2 --kv-cache-dtype=int8", marks=pytest.mark.slow),
        pytest.param("sm_90", f"{ONE_SIZE} --kv-cache-dtype=int8", marks=pytest.mark.slow),
        pytest.param("sm_86", "--tensor-parallel-size=2", marks=pytest.mark.slow),
        pytest.param("sm_90", "", marks=pytest.mark.slow),
        pytest.param("sm_120", "", marks=pytest.mark.slow),
    ],
)
def test_kernels_compile_and_fit_at_the_27b_sizes_and_none_is_left_for_a_request(card, flags):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    pair = [
        "--model",
        PRESETS / "qwen3.6-27b",
        "--drafter",
        PRESETS / "qwen3.6-27b-dflash-head",
        *flags.split(),
    ]
    done = subprocess.run(
        [sys.executable, "-m", "scripts.trials.compile_kernels", card, *pair],
        cwd=ROOT,
        env=environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    launches = "".join(path.read_text() for path in (ROOT / "kernels/coppice_kernels/fused").glob("*.py"))
    missing = set(re.findall(r"^ +(_\w+)\[.*\]\($", launches.replace("](", "](\n"), re.MULTILINE))
    missing -= {line.split()[0] for line in done.stdout.splitlines()}
    assert missing == (FASTEST_ONLY if "--exact" in flags else EXACT_ONLY)
