"""Rules about the code as a whole."""

import ast
import os
import re
import subprocess
import sys
from collections import defaultdict
from graphlib import CycleError, TopologicalSorter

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


def imported_modules(path, root):
    """The modules under `root` that a file imports, as tuples of names. Imports for types or in functions count."""
    package = path.relative_to(root).parts[:-1]
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (tuple(alias.name.split(".")) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) + 1 - node.level] if node.level else ()
            module = (*base, *(node.module.split(".") if node.module else ()))
            for alias in node.names:
                named = root.joinpath(*module, alias.name)
                is_module = named.is_dir() or named.with_suffix(".py").exists()
                yield (*module, alias.name) if is_module else module


def find_circle(root, package):
    """Files or folders that lie side by side and import each other, where a folder stands for all that it holds."""
    needs = defaultdict(set)
    for path in (root / package).rglob("*.py"):
        importer = path.relative_to(root).with_suffix("").parts
        for module in imported_modules(path, root):
            if root.joinpath(*module).is_dir():
                module = (*module, "__init__")
            differs_at = next((i for i, name in enumerate(module) if importer[i : i + 1] != (name,)), 0)
            if differs_at:  # 0 for another package
                needs["/".join(importer[: differs_at + 1])].add("/".join(module[: differs_at + 1]))
    try:
        TopologicalSorter(needs).prepare()
    except CycleError as error:
        return set(error.args[1])
    return None


@pytest.mark.parametrize(
    ("root", "package"), [("", "coppice"), ("", "serve_app"), ("", "actors"), ("kernels", "coppice_kernels")]
)
def test_no_files_or_folders_import_each_other(root, package):
    assert find_circle(ROOT / root, package) is None


@pytest.mark.parametrize("back", ["from ..a.other import x", "from .. import a", "def f():\n import top.a.other"])
def test_a_circle_of_folders_is_found_though_no_file_is_in_one(tmp_path, back):
    for name, text in {"a/one": "from ..b.two import x", "a/other": "", "b/two": "", "b/three": ""}.items():
        path = tmp_path / "top" / f"{name}.py"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    assert find_circle(tmp_path, "top") is None
    (tmp_path / "top/b/three.py").write_text(back)
    assert find_circle(tmp_path, "top") == {"top/a", "top/b"}


def test_the_engine_runs_without_ray_or_pydantic():
    code = "import sys; sys.modules.update(ray=None, pydantic=None); from coppice.cli import main; sys.exit(main())"
    parity = ROOT / "tests/data/parity"
    flags = ["--model", parity / "target", "--drafter", parity / "drafter", "--max-tokens", "3", "b j e k l"]
    done = subprocess.run([sys.executable, "-c", code, "generate", *flags], capture_output=True, text=True)
    assert done.stdout == "h b b\n", done.stderr


ONE_SIZE = "--tree-nodes=64 --max-num-seqs=1"  # every kernel, in fewer variants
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
        ("sm_86", f"{ONE_SIZE} --tensor-parallel-size=2 --exact"),
        ("sm_120", ONE_SIZE),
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
        [sys.executable, ROOT / "scripts/compile_kernels.py", card, *pair],
        env=environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    launches = "".join(path.read_text() for path in (ROOT / "kernels/coppice_kernels/fused").glob("*.py"))
    missing = set(re.findall(r"^ +(_\w+)\[.*\]\($", launches.replace("](", "](\n"), re.MULTILINE))
    missing -= {line.split()[0] for line in done.stdout.splitlines()}
    assert missing == (FASTEST_ONLY if "--exact" in flags else EXACT_ONLY)
