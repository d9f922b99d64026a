"""The commands in the systemd units, ended and started again, in a network of their own with no route out."""

import ctypes
import json
import os
import shlex
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import wraps

import httpx
import psutil
import pytest

from tests.checkpoints import PARITY, ROOT
from tests.scripts.programs import program
from tests.servers import is_alive, running, titled, wait_for, write_config

HEAD = "192.0.2.1"
URL = "http://127.0.0.1:8000/v1/completions"
ARGS = {"model": str(PARITY / "target"), "speculation": "off", "device": "cpu"}
_CLONE_NEWNET = 0x40000000


def in_own_network(test):
    """A namespace belongs to the thread that enters it, and to the processes that this thread starts."""

    def enter_and_run(**fixtures):
        if not shutil.which("ip") or ctypes.CDLL(None).unshare(_CLONE_NEWNET):
            pytest.skip("needs root and ip, to make a network namespace")
        subprocess.run(f"ip link set lo up && ip address add {HEAD}/32 dev lo", shell=True, check=True)
        test(**fixtures)

    @wraps(test)
    def on_a_thread(**fixtures):
        with ThreadPoolExecutor(1) as thread:
            thread.submit(enter_and_run, **fixtures).result()

    return pytest.mark.slow(on_a_thread)


def install(folder, script, *arguments):
    """The command in the unit that `script` writes under `folder`."""
    program(folder / "clone/scripts/setup", "true")
    program(folder / "clone/.venv/bin/python", f'exec {sys.executable} "$@"')
    program(folder / "clone/.venv/bin/coppice", f'exec {sys.executable} -m coppice "$@"')
    copy = shutil.copy(ROOT / "scripts" / script, folder / "clone/scripts")
    subprocess.run([copy, *arguments], env=os.environ | {"DESTDIR": str(folder)}, check=True)
    (unit,) = (folder / "etc/systemd/system").iterdir()
    (line,) = (line for line in unit.read_text().splitlines() if line.startswith("ExecStart="))
    line = line.removeprefix("ExecStart=").replace("%%", "%").replace("$$", "$")
    return shlex.split(line.replace(" /etc/coppice/", f" {folder}/etc/coppice/"))


def test_a_unit_keeps_each_argument_whole_and_from_other_users(tmp_path):
    arguments = ["a/b", "--hf-overrides", '{"a": "50% \\ $HOME"}', "--api-key", "it's", ""]
    assert install(tmp_path, "lxc-serve", *arguments)[1:] == ["serve", *arguments]
    unit = tmp_path / "etc/systemd/system/coppice.service"
    assert "50%% \\\\ $$HOME" in unit.read_text() and "\nOOMPolicy=continue\n" in unit.read_text()
    assert {file.stat().st_mode & 0o777 for file in (unit, tmp_path / "etc/coppice/env")} == {0o600}


def answer(key=""):
    body = {"prompt": "b j e k l", "max_tokens": 3, "temperature": 0}
    reply = httpx.post(URL, json=body, headers={"x-api-key": key}, timeout=300)
    return reply.status_code == 200 and reply.json()["choices"][0]["text"].strip()


def last_event_after_sigterm(process, key=""):
    """Of a stream that cannot finish, since its rank is frozen."""
    (rank,) = titled(psutil.Process(process.pid).children(recursive=True), "TargetActor")
    body = {"prompt": "b", "n": 64, "max_tokens": 200, "ignore_eos": True, "stream": True}
    with httpx.stream("POST", URL, json=body, headers={"x-api-key": key}, timeout=90) as stream:
        lines = stream.iter_lines()
        next(lines)
        rank.suspend()
        process.terminate()
        *_, last = (line for line in lines if line.startswith("data: {"))
    assert process.wait(90) == 0 and not is_alive(rank.pid)
    return json.loads(last.removeprefix("data: "))


@in_own_network
def test_one_container_ends_its_streams_with_an_error_and_serves_again(tmp_path):
    command = install(tmp_path, "lxc-serve", "--host=0.0.0.0", *(f"--{name}={value}" for name, value in ARGS.items()))
    for start in range(2):
        with running(command, tmp_path / "log", "Coppice is serving", cwd=ROOT) as server:
            assert answer() == "h b b"
            if not start:
                assert "the server is stopping" in last_event_after_sigterm(server)["error"]["message"]


@in_own_network
def test_a_head_refuses_open_access_and_brings_its_config_back(tmp_path):
    command = [*install(tmp_path, "lxc-node", HEAD), "--num-cpus=1"]
    kept = tmp_path / "etc/coppice/deployed.json"
    token = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN_PATH": str(kept.with_name("ray-token"))}
    options = {"cwd": ROOT, "env": os.environ | {"PYTHONUNBUFFERED": "1"}}

    def deploy(**args):
        config = write_config(tmp_path / "cluster.yaml", {"host": "0.0.0.0"}, None, ARGS | args)
        words = [sys.executable, "-m", "coppice", "deploy", config]
        return subprocess.run(words, env=os.environ | token, cwd=ROOT, capture_output=True, text=True, timeout=600)

    with running(command, tmp_path / "log", "Ray runtime started", **options) as head:
        refused = deploy()
        assert refused.returncode == 2 and "allow_open_access" in refused.stderr.splitlines()[-1], refused.stderr
        assert not answer()
        assert deploy(api_key="secret").returncode == 0
        wait_for(kept.exists, "the config to be kept")
        family = psutil.Process(head.pid).children(recursive=True)
        head.kill()
        wait_for(lambda: not any(is_alive(process.pid) for process in family), "Ray to end")
    with running(command, tmp_path / "log", "Ray runtime started", **options) as head:
        assert wait_for(lambda: answer("secret"), "the config to come back") == "h b b" and not answer()
        assert "the server is stopping" in last_event_after_sigterm(head, "secret")["error"]["message"]
    assert kept.exists()
