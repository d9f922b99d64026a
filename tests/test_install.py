"""`coppice serve` from an installed copy, outside the checkout."""

import os
import signal
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import httpx
import psutil
import pytest

from tests.checkpoints import ROOT, SMOL
from tests.servers import free_port, is_alive, running


def install(source, folder):
    """Into a new environment that borrows this one's dependencies, but not its link to the checkout."""
    venv.create(folder)
    packages = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    subprocess.run(
        [sys.executable, "-m", "pip", "--python", folder / "bin/python", "install", "-q", "--no-deps", source],
        check=True,
    )
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    return packages


def files(packages):
    return {
        path.relative_to(packages)
        for name in ("coppice", "coppice_kernels", "actors", "serve_app")
        for path in (packages / name).rglob("*")
        if path.is_file() and path.suffix != ".pyc"
    }


def wheel(folder):
    subprocess.run([sys.executable, "-m", "build", "-q", "--wheel", "--outdir", folder, ROOT], check=True)
    return next(folder.glob("*.whl"))


@pytest.mark.install
def test_the_wheel_holds_every_file_of_the_packages(tmp_path):
    wanted = files(ROOT) | files(ROOT / "kernels")
    assert Path("serve_app/http/page.html") in wanted and files(install(wheel(tmp_path), tmp_path / "env")) == wanted


@pytest.mark.slow
@pytest.mark.install
@pytest.mark.parametrize(("source", "stop"), [("wheel", signal.SIGTERM), ("git", signal.SIGINT)])
def test_serves_from_an_installed_copy_then_drains_and_leaves_nothing_behind(tmp_path, source, stop):
    packages = install(wheel(tmp_path) if source == "wheel" else f"git+file://{ROOT}", tmp_path / "env")
    assert Path("coppice_kernels/fused/delta.py") in files(packages)

    (home := tmp_path / "home").mkdir()
    hub = os.environ.get("HF_HOME", str(Path.home() / ".cache/huggingface"))
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | {
        "HOME": str(home),
        "HF_HOME": hub,
    }
    port, key = free_port(), {"Authorization": "Bearer secret"}
    command = [tmp_path / "env/bin/coppice", "serve", "--model", SMOL, "--port", str(port), "--api-key", "secret"]
    command += ["--tree-nodes=4", "--placement=fused"] if source == "git" else []  # a quicker start
    with running(command, tmp_path / "log", "is serving", stop, cwd=tmp_path, env=environment) as process:
        started = (tmp_path / "log").read_text()
        assert "\nloading the weights\n" in started and "ServeController" not in started.partition("is serving")[0]
        assert all(f"\n  {name} " in started for name in ("devices", "drafter", "format", "context"))
        url = f"http://127.0.0.1:{port}/v1/chat/completions"
        body = {
            "messages": [{"role": "user", "content": "What is the capital of France?"}],
            "temperature": 0,
            "max_tokens": 12,
        }
        assert httpx.post(url, json=body).status_code == 401
        reply = httpx.post(url, json=body, headers=key, timeout=60)
        assert "Paris" in reply.json()["choices"][0]["message"]["content"]
        family = psutil.Process(process.pid).children(recursive=True)
        sockets = [
            connection for member in family if is_alive(member.pid) for connection in member.net_connections("tcp")
        ]
        assert {c.laddr.ip for c in sockets if c.status == "LISTEN" and c.laddr.port == port} == {"127.0.0.1"}
        assert all(
            c.raddr.ip.endswith("127.0.0.1") or c.raddr.port == 443 for c in sockets if c.raddr
        )  # 443 is the hub
        with httpx.stream(
            "POST", url, json=body | {"stream": True, "max_tokens": 20, "ignore_eos": True}, headers=key, timeout=60
        ) as stream:
            lines = stream.iter_lines()
            next(lines)
            process.send_signal(stop)
            *_, last, end = filter(None, lines)
        assert '"finish_reason": "length"' in last and end == "data: [DONE]"
        process.wait(120)
    assert process.returncode == 0
    assert family and not any(is_alive(member.pid) for member in family)
    assert not [path for path in home.rglob("*") if "ray" in path.name.lower()]
