"""`coppice serve` on the tiny hybrid, while its processes are killed one by one."""

import json
import shutil
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil
import pytest

from serve_app.cluster.janitor import OWNER
from tests.checkpoints import ROOT
from tests.servers import free_port, is_alive, running, titled, wait_for
from tests.tokenizers import TOKENIZER

SLEEPER = f"""
import os, subprocess, sys, time
from serve_app.cluster.private_ray import private_ray
with private_ray():
    orphan = subprocess.check_output("sleep 600 > /dev/null 2>&1 & echo $!", shell=True, text=True)
    print(os.environ["{OWNER}"], orphan.strip(), "ready", flush=True)
    time.sleep(600)
"""
BARE_RAY = f"""
import os, threading
from serve_app.cluster.private_ray import started_ray
with started_ray(num_cpus=0):
    print(os.environ["{OWNER}"], "ready", flush=True)
    threading.Event().wait()
"""


def test_nothing_stays_after_a_sigkill(tmp_path):
    with running([sys.executable, "-c", SLEEPER], tmp_path / "log", "ready", cwd=ROOT) as owner:
        folder, orphan, _ = (tmp_path / "log").read_text().split()
        pids = [int(orphan), *(child.pid for child in psutil.Process(owner.pid).children())]
        assert Path(folder).exists() and all(map(is_alive, pids))
        owner.kill()
        wait_for(lambda: not Path(folder).exists() and not any(map(is_alive, pids)), "the clean-up", 60)


@pytest.mark.slow
def test_a_sigkill_leaves_nothing_of_a_real_ray(tmp_path):
    with running([sys.executable, "-c", BARE_RAY], tmp_path / "log", "ready", cwd=ROOT) as owner:
        folder = Path((tmp_path / "log").read_text().split()[-2])
        family = psutil.Process(owner.pid).children(recursive=True)
        assert len(family) > 3
        owner.kill()
        wait_for(lambda: not folder.exists() and not any(is_alive(p.pid) for p in family), "the clean-up", 60)


class Server:
    def __init__(self, process, port):
        self.process, self.port = process, port

    def family(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def health(self):
        reply = httpx.get(f"http://127.0.0.1:{self.port}/health", timeout=30)
        return reply.json() if reply.status_code == 200 else {}

    def complete(self, **body):
        return httpx.post(f"http://127.0.0.1:{self.port}/v1/completions", json={"prompt": "a", **body}, timeout=300)

    @contextmanager
    def unread(self, **body):
        content = json.dumps(body)
        head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(content)}\r\n\r\n"
        with socket.create_connection(("127.0.0.1", self.port)) as connection:
            connection.sendall((head + content).encode())
            yield


@pytest.fixture(scope="module")
def server(hybrid, tmp_path_factory):
    folder = shutil.copytree(hybrid.folder, tmp_path_factory.mktemp("served") / "target")
    TOKENIZER.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "TokenizersBackend"}')
    (folder / "generation_config.json").write_text('{"eos_token_id": 0}')
    port = free_port()
    flags = ["--speculation=off", "--device=cpu", "--max-num-seqs=2", "--num-gpu-blocks-override=64", f"--port={port}"]
    command = [sys.executable, "-m", "coppice", "serve", str(folder), *flags]
    with running(command, folder.parent / "log", "Coppice is serving", cwd=ROOT) as process:
        yield Server(process, port)


def as_format(schema):
    return {"type": "json_schema", "schema": schema}


@pytest.mark.slow
def test_a_grammar_reaches_the_actors_only_if_it_is_safe(server):
    (target,) = titled(server.family(), "TargetActor")
    aliases = {f"d{i}": {"$ref": f"#/$defs/d{i + 1}"} for i in range(2488)} | {"d2488": {"type": "boolean"}}
    assert server.complete(response_format=as_format({"$ref": "#/$defs/d0", "$defs": aliases})).status_code == 400
    reply = server.complete(response_format=as_format({"type": "boolean"}), n=2).json()
    assert {choice["text"] for choice in reply["choices"]} <= {"true", "false"} and is_alive(target.pid)


@pytest.mark.slow
def test_requests_that_shared_a_dead_replica_all_finish_as_they_would_have(server):
    body = {"n": 2, "max_tokens": 60, "ignore_eos": True, "temperature": 0}
    wanted = server.complete(**body).json()["choices"]
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(server.complete, **body)
        wait_for(lambda: server.health().get("running") == 2, "both choices")
        titled(server.family(), "TargetActor")[0].kill()
        assert not reply.done() and reply.result().json()["choices"] == wanted


@pytest.mark.slow
@pytest.mark.parametrize("victim", ["ProxyActor", "coppice:Api"])
def test_requests_are_dropped_when_their_way_out_dies(server, victim):
    endless = {"prompt": "a", "ignore_eos": True, "n": 100}  # far more than can be decoded while the test waits
    with server.unread(**endless), server.unread(**endless, stream=True):
        wait_for(lambda: server.health().get("waiting", 0) > 180, "the requests")
        (process,) = titled(server.family(), victim)
        process.kill()
        wait_for(lambda: not is_alive(process.pid) and server.health(), "another to take over")
        wait_for(lambda: server.health().get("running") == 0, "the slots to be freed", 60)
    assert server.complete(max_tokens=2).status_code == 200


@pytest.mark.slow
def test_the_server_exits_with_a_failure_when_the_raylet_dies(server):
    family = server.family()
    for process in family:
        with suppress(psutil.NoSuchProcess):
            if process.name() == "raylet":
                folder = Path(process.environ()[OWNER])
                process.kill()
    assert server.process.wait(120) == 1
    wait_for(lambda: not folder.exists() and not any(is_alive(p.pid) for p in family), "the clean-up", 60)
