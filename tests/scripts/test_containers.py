"""What can be checked of the container set-up without a container."""

import os
import shutil
import subprocess

import pytest

from serve_app.node import resources
from tests.checkpoints import ROOT
from tests.scripts.programs import program

GIB = 2**30


def test_ray_is_told_the_tightest_limits(tmp_path):
    assert resources(tmp_path, 8, 64 * GIB, 32 * GIB) == [
        "--num-cpus=8",
        f"--memory={56 * GIB}",
        f"--object-store-memory={8 * GIB}",
    ]
    (tmp_path / "cpu.max").write_text("max 100000\n")
    (tmp_path / "memory.max").write_text(f"{16 * GIB}\n")
    assert resources(tmp_path, 8, 64 * GIB, 2 * GIB) == [
        "--num-cpus=8",
        f"--memory={15 * GIB}",
        f"--object-store-memory={GIB}",
    ]
    (tmp_path / "cpu.max").write_text("250000 100000\n")
    assert resources(tmp_path, 8, 64 * GIB, 2 * GIB)[0] == "--num-cpus=2"
    with pytest.raises(SystemExit, match="/dev/shm has 64 MiB"):
        resources(tmp_path, 8, 64 * GIB, 2**26)


def test_a_worker_needs_the_heads_token_and_a_rerun_keeps_it(tmp_path):
    program(tmp_path / "clone/scripts/setup", "true")
    script = shutil.copy(ROOT / "scripts/lxc-node", tmp_path / "clone/scripts")

    def node(*addresses):
        return subprocess.run(
            [script, *addresses],
            env=os.environ | {"DESTDIR": str(tmp_path)},
            capture_output=True,
            text=True,
        )

    assert "copy it from the head" in node("192.0.2.2", "192.0.2.1").stderr
    assert node("192.0.2.1").returncode == 0
    token, unit = tmp_path / "etc/coppice/ray-token", tmp_path / "etc/systemd/system/coppice-node.service"
    secret = token.read_text()
    assert (len(secret), token.stat().st_mode & 0o777) == (64, 0o600) and "--head" not in unit.read_text()
    assert node("192.0.2.2", "192.0.2.1").returncode == 0
    assert token.read_text() == secret and "--ip 192.0.2.2 --head 192.0.2.1 --token-file" in unit.read_text()


@pytest.mark.parametrize(
    ("host", "wanted"), [("proxmox", "--dev1 /dev/nvidia3,mode=0666"), ("incus", "gpu3 gpu mode=0666")]
)
def test_host_commands_name_each_gpu_and_are_valid_shell(host, wanted):
    commands = subprocess.run(
        [ROOT / "scripts/lxc-host", host, "101", "0,3", "8", "32"], capture_output=True, text=True, check=True
    ).stdout
    assert wanted in commands and "size=16G" in commands and "120G" in commands
    subprocess.run(["bash", "-n"], input=commands, text=True, check=True)
    assert "nvidia-modprobe -u -c 0" in commands


@pytest.mark.parametrize("snapshots", ["", "\n[before]\ncores: 2\nlxc.mount.entry: tmpfs dev/shm tmpfs rw 0 0\n"])
def test_proxmox_commands_make_the_devices_first_and_leave_snapshots_alone(tmp_path, snapshots):
    for name in ("pct", "systemctl"):
        program(tmp_path / "bin" / name, f'echo {name} "$@" >> {tmp_path}/calls')
    for folder in ("pve/lxc", "systemd/system"):
        (tmp_path / folder).mkdir(parents=True)
    config = tmp_path / "pve/lxc/101.conf"
    config.write_text("arch: amd64\nlxc.mount.entry: /data data none bind 0 0\n" + snapshots)
    for memory in ("8", "32"):
        commands = subprocess.check_output([ROOT / "scripts/lxc-host", "proxmox", "101", "0", "8", memory], text=True)
        environment = {"PATH": f"{tmp_path}/bin:/usr/bin:/bin"}
        subprocess.run(["bash", "-ec", commands.replace("/etc/", f"{tmp_path}/")], env=environment, check=True)
    current, mark, rest = config.read_text().partition("\n[")
    assert mark + rest == snapshots
    assert current.count("dev/shm") == 1 and "size=16G" in current and "/data data" in current
    unit = (tmp_path / "systemd/system/coppice-nvidia-devices.service").read_text()
    assert "Before=pve-guests.service" in unit and "nvidia-modprobe -u -c 0" in unit
    calls = (tmp_path / "calls").read_text()
    assert calls.index("enable --now coppice-nvidia-devices") < calls.index("pct set")
    assert "pct resize 101 rootfs 120G" in calls and calls.count(",mode=0666") == calls.count("--dev")
