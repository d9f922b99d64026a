"""scripts/setup and the start-up checks of the driver, with stand-ins for nvidia-smi, gcc, Python and pip."""

import os
import shutil
import subprocess
import tomllib

import pytest
import torch
from packaging.requirements import Requirement

from coppice import ConfigError, EngineConfig, driver
from coppice.cli import main
from coppice.devices import choose_device
from tests.checkpoints import PARITY, ROOT
from tests.scripts.programs import program

MISMATCH = "echo 'Failed to initialize NVML: Driver/library version mismatch'; exit 18"
no_gpu_here = pytest.mark.skipif(os.path.exists("/dev/nvidiactl"), reason="this machine has a GPU")
PYTHON = """
case "$*" in
  *sysconfig*) echo "$MACHINE/python3.11" ;;
  "-m venv"*) mkdir -p .venv/bin && cp "$0" .venv/bin/python && cp "$0" .venv/bin/pip ;;
  "-m pip"*" list "*) cat "$MACHINE/installed" ;;
  "-m pip"*) echo "$*" >> "$MACHINE/pip.log"; [[ -z $MISSING || $* != *$MISSING* ]] ;;
esac
"""


class Machine:
    def __init__(self, folder):
        self.folder = folder
        shutil.copytree(ROOT / "scripts/constraints", folder / "scripts/constraints")
        shutil.copy(ROOT / "scripts/setup", folder / "scripts")
        shutil.copy(ROOT / "pyproject.toml", folder)
        program(folder / "bin/python3", PYTHON)
        program(folder / "bin/gcc", "true")
        program(folder / "python3.11/Python.h", "")
        for tool in ("bash", "basename", "cat", "cp", "dirname", "grep", "mkdir", "rm", "tee", "uname"):
            (folder / "bin" / tool).symlink_to(shutil.which(tool))

    def has_driver(self, version):
        program(self.folder / "bin/nvidia-smi", f"echo {version}; echo {version}")

    def set_up(self, **variables):
        """The status, the messages, and what pip was asked."""
        log = self.folder / "pip.log"
        log.write_text("")
        environment = {"PATH": str(self.folder / "bin"), "MACHINE": str(self.folder), **variables}
        done = subprocess.run([self.folder / "scripts/setup"], env=environment, capture_output=True, text=True)
        return done.returncode, done.stderr, log.read_text()


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)


@pytest.mark.parametrize(
    ("version", "build"), [("580.65.06", None), ("595.45", None), ("570.124.06", "cu128"), ("535.216.01", "cu126")]
)
def test_the_build_fits_the_driver_and_is_installed_once(machine, version, build):
    machine.has_driver(version)
    status, _, asked = machine.set_up()
    assert status == 0 and "-c scripts/constraints/gpu.txt" in asked
    assert f"torch==2.11.0+{build}" in asked if build else "torch==" not in asked
    assert machine.set_up() == (0, "", "")


@no_gpu_here
def test_a_container_that_gains_a_gpu_gets_its_build_and_keeps_it(machine):
    status, _, asked = machine.set_up()
    assert status == 0 and "torch==2.13.0+cpu" in asked and "constraints/cpu.txt" in asked
    machine.has_driver("580.65.06")
    assert "constraints/gpu.txt" in machine.set_up()[2]
    (machine.folder / "bin/nvidia-smi").unlink()
    assert machine.set_up() == (0, "", "")


@pytest.mark.parametrize(
    ("version", "torch_build", "removed"),
    [("580.65", "+cu126", True), ("570.12", "+cu126", True), ("535.21", "", True), ("580.65", "", False)],
)
def test_torch_and_its_libraries_are_replaced_when_the_driver_wants_another_build(
    machine, version, torch_build, removed
):
    machine.has_driver(version)
    (machine.folder / "installed").write_text(f"numpy==2.3\nnvidia-nccl-cu12==2.28\ntorch==2.11.0{torch_build}\n")
    status, _, asked = machine.set_up()
    assert status == 0 and asked.splitlines()[0].endswith("uninstall -q -y nvidia-nccl-cu12 torch") == removed


def test_changed_constraints_and_a_failed_install_are_installed_again(machine):
    machine.has_driver("570.124.06")
    status, said, _ = machine.set_up(MISSING="+cu128")
    assert status == 1 and "driver 580" in said
    assert machine.set_up(MISSING="gpu.txt")[0] == 1
    assert "gpu.txt" in machine.set_up()[2]
    (machine.folder / "scripts/constraints/common.txt").write_text("ray==2.61.1\n")
    assert "gpu.txt" in machine.set_up()[2]


@pytest.mark.parametrize(
    ("smi", "missing", "fix"),
    [
        ("echo 470.256.02", None, "Install driver 580"),
        (MISMATCH, None, "--no-kernel-module"),
        ("echo 580.65.06", "bin/gcc", "apt install gcc"),
        ("echo 580.65.06", "python3.11/Python.h", "apt install python3.11-dev"),
    ],
)
def test_setup_stops_with_the_fix_before_installing_anything(machine, smi, missing, fix):
    program(machine.folder / "bin/nvidia-smi", smi)
    if missing:
        (machine.folder / missing).unlink()
    status, said, asked = machine.set_up()
    assert status == 1 and fix in said and not asked
    assert "constraints/cpu.txt" in machine.set_up(COPPICE_TORCH="cpu")[2]


def test_the_tested_versions_are_within_the_bounds():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    bounds = {each.name: each.specifier for each in map(Requirement, project["dependencies"])}
    lines = [line for path in (ROOT / "scripts/constraints").iterdir() for line in path.read_text().splitlines()]
    pins = [line.split("==") for line in lines if "==" in line]
    assert pins and all(version in bounds[name] for name, version in pins if name in bounds)
    assert not any("99" in bounds[name] for name in ("ray", "torch", "triton"))


@pytest.mark.parametrize(
    ("smi", "cuda", "fix"),
    [
        ("echo 550.54.14", "13.0", "needs driver 580 and this is 550"),
        ("echo 580.65.06", None, "this build has no CUDA"),
        ("echo 580.65.06", "13.0", "nvidia-modprobe -u -c 0"),
        (MISMATCH, "13.0", "--no-kernel-module"),
    ],
)
def test_auto_does_not_fall_to_the_cpu_beside_a_gpu(tmp_path, monkeypatch, capsys, smi, cuda, fix):
    program(tmp_path / "nvidia-smi", smi)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(driver, "_MEMORY_DEVICE", tmp_path / "nvidia-uvm")
    with pytest.raises(ConfigError, match=f"device is auto.*{fix}.*set device to cpu"):
        choose_device(EngineConfig())
    assert main(["doctor", "--model", str(PARITY / "target"), "--speculation", "off"]) == 1
    assert fix in capsys.readouterr().out
    assert choose_device(EngineConfig(device="cpu")).type == "cpu"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert choose_device(EngineConfig()).type == "cpu"


def test_a_gpu_without_a_compiler_or_headers_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(driver.sysconfig, "get_path", lambda *_: str(tmp_path))
    with pytest.raises(ConfigError, match="apt install gcc"):
        choose_device(EngineConfig())
    program(tmp_path / "gcc", "true")
    with pytest.raises(ConfigError, match=r"Python\.h"):
        choose_device(EngineConfig())
    (tmp_path / "Python.h").touch()
    assert driver.gpu_problem() is None
