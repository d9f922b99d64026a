"""Rules about the code as a whole."""

import ast
import subprocess
import sys
from collections import defaultdict
from graphlib import CycleError, TopologicalSorter

import pytest

from tests.checkpoints import ROOT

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


def test_the_engine_holds_no_tensors_and_leaves_the_machine_to_the_workers():
    paths = list((ROOT / "coppice/engine").rglob("*.py"))
    names = {name for path in paths for module in imported_modules(path, ROOT) for name in module}
    assert "storage" in names and not names & {"torch", "os", "pathlib", "shutil", "psutil", "host_memory"}


def test_no_file_imports_a_test_file():
    paths = [*(ROOT / "tests").rglob("*.py"), *(ROOT / "scripts").rglob("*.py")]
    imports = [(path.name, ".".join(module)) for path in paths for module in imported_modules(path, ROOT)]
    assert ("test_structure.py", "tests.checkpoints") in imports
    assert not [(name, module) for name, module in imports if ".test_" in module]


def test_the_engine_runs_without_ray_or_pydantic():
    code = "import sys; sys.modules.update(ray=None, pydantic=None); from coppice.cli import main; sys.exit(main())"
    parity = ROOT / "tests/data/parity"
    flags = ["--model", parity / "target", "--drafter", parity / "drafter", "--max-tokens", "3", "b j e k l"]
    done = subprocess.run([sys.executable, "-c", code, "generate", *flags], capture_output=True, text=True)
    assert done.stdout == "h b b\n", done.stderr
