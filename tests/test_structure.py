"""Rules about the code as a whole."""

import ast
import os
import re
import subprocess
import sys

import pytest

from .checkpoints import PRESETS, ROOT

# What each package may not import. `coppice.cli` is the entry point, and may reach up.
FORBIDDEN = {
    "kernels/coppice_kernels": {"coppice", "actors", "serve_app", "ray"},
    "coppice": {"actors", "serve_app", "ray", "pydantic", "fastapi", "triton"},
    "actors": {"serve_app", "fastapi"},
}


def imported(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module.split(".")[0]


@pytest.mark.parametrize("package", FORBIDDEN)
def test_imports_point_one_way(package):
    paths = [path for path in (ROOT / package).rglob("*.py") if path.parent.name != "cli"]
    assert paths and not [(path.name, name) for path in paths for name in imported(path) if name in FORBIDDEN[package]]


def test_the_engine_runs_without_ray_or_pydantic():
    code = "import sys; sys.modules.update(ray=None, pydantic=None); from coppice.cli import main; sys.exit(main())"
    parity = ROOT / "tests/data/parity"
    flags = ["--model", parity / "target", "--drafter", parity / "drafter", "--max-tokens", "3", "b j e k l"]
    done = subprocess.run([sys.executable, "-c", code, "generate", *flags], capture_output=True, text=True)
    assert done.stdout == "h b b\n", done.stderr


ONE_SIZE = "--tree-nodes=64 --max-num-seqs=1"  # every kernel, in fewer variants


@pytest.mark.parametrize(
    ("card", "flags"),
    [
        ("sm_86", f"{ONE_SIZE} --tensor-parallel-size=2"),
        ("sm_90", ONE_SIZE),
        ("sm_120", ONE_SIZE),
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
        [sys.executable, ROOT / "scripts/compile_kernels.py", card, *pair],
        env=environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    launches = "".join(path.read_text() for path in (ROOT / "kernels/coppice_kernels/fused").glob("*.py"))
    missing = set(re.findall(r"^ +(_\w+)\[.*\]\($", launches.replace("](", "](\n"), re.MULTILINE))
    missing -= {line.split()[0] for line in done.stdout.splitlines()}
    assert "_tree_delta" in done.stdout and not missing
