"""Two real Ray nodes, in network namespaces with no outside route: autoscaling 1 to 2 to 1, then losing a node.

Run it as root, with iproute2: `python -m scripts.trials.two_nodes`. It uses the tests' tiny model on CPU. Each node
declares one GPU, which is what keeps a replica to a node. Every answer must be the same text.
"""

import json
import os
import secrets
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import httpx
import psutil
import yaml

ROOT = Path(__file__).resolve().parents[2]
HEAD, WORKER = "192.0.2.1", "192.0.2.2"
REQUEST = {"prompt": "b j e k l", "max_tokens": 64, "seed": 1, "stream": True}
SLOTS, CLIENTS = 4, 8
AUTOSCALING = {
    "min_replicas": 1,
    "max_replicas": 2,
    "target_ongoing_requests": 3,
    "upscale_delay_s": 3,
    "downscale_delay_s": 10,
    "look_back_period_s": 15,
}


def ip(command: str) -> str:
    return subprocess.check_output(["ip", *command.split()], text=True)


def wait_for(what: str, condition: Callable[[], Any], seconds: float = 240) -> None:
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with suppress(httpx.TransportError, KeyError):
            if condition():
                print(what, flush=True)
                return
        time.sleep(0.5)
    raise SystemExit(f"gave up waiting until {what}")


class Load:
    """Clients that stream one request after another, of which the first `active` are at work."""

    def __init__(self) -> None:
        self.answers: list[str] = []
        self.active, self.over = 1, threading.Event()
        self.threads = [threading.Thread(target=self._ask, args=[index], daemon=True) for index in range(CLIENTS)]
        for thread in self.threads:
            thread.start()

    def _ask(self, index: int) -> None:
        while not self.over.wait(0.05):
            if index >= self.active:
                continue
            try:
                reply = httpx.post("http://127.0.0.1:8000/v1/completions", json=REQUEST, timeout=180).raise_for_status()
                chunks = [json.loads(line[6:]) for line in reply.text.splitlines() if line.startswith("data: {")]
                self.answers.append("".join(chunk["choices"][0]["text"] for chunk in chunks))
            except (httpx.HTTPError, KeyError) as error:
                self.answers.append(f"failed: {error!r}")

    def go_on(self, what: str) -> None:
        wanted = len(self.answers) + 2 * self.active + 2
        wait_for(what, lambda: len(self.answers) >= wanted)


def drive(folder: Path, worker_namespace: str) -> None:
    """Runs inside the head's namespace."""
    token = folder / "token"
    token.write_text(secrets.token_hex(32))
    dashboard = httpx.Client(base_url="http://127.0.0.1:8265", headers={"Authorization": f"Bearer {token.read_text()}"})

    def node(stack: ExitStack, name: str, prefix: list[str], *flags: str) -> subprocess.Popen[bytes]:
        command = [
            *prefix,
            sys.executable,
            "-u",
            "-m",
            "serve_app.node",
            "--token-file",
            str(token),
            "--num-gpus=1",
            *flags,
        ]
        log = folder / f"{name}.log"
        process = subprocess.Popen(
            command,
            stdout=stack.enter_context(log.open("w")),
            stderr=subprocess.STDOUT,
            env=os.environ | {"PYTHONUNBUFFERED": "1"},
        )
        stack.callback(process.wait)
        stack.callback(process.terminate)
        wait_for(f"the {name} is up", lambda: "Ray runtime started" in log.read_text() or process.poll() is not None)
        if process.poll() is not None:
            raise SystemExit(log.read_text())
        return process

    def routers() -> list[str]:
        replicas = dashboard.get("/api/serve/applications/").json()["applications"]["coppice"]["deployments"]["Router"][
            "replicas"
        ]
        return sorted(replica["node_ip"] if replica["state"] == "RUNNING" else "changing" for replica in replicas)

    def deploy() -> None:
        config, pair = yaml.safe_load((ROOT / "cluster.yaml").read_text()), ROOT / "tests/data/parity"
        config["applications"][0]["args"] |= {
            "model": str(pair / "target"),
            "drafter": str(pair / "drafter"),
            "tree_nodes": 8,
            "placement": "fused",
            "max_num_seqs": SLOTS,
        }
        config["applications"][0]["deployments"] = [{"name": "Router", "autoscaling_config": AUTOSCALING}]
        (folder / "cluster.yaml").write_text(yaml.safe_dump(config))
        environment = os.environ | {
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN_PATH": str(token),
            "RAY_USAGE_STATS_ENABLED": "0",
        }
        command = [
            str(Path(sys.executable).with_name("serve")),
            "deploy",
            "--address",
            str(dashboard.base_url),
            str(folder / "cluster.yaml"),
        ]
        subprocess.run(command, env=environment, check=True, stdout=subprocess.DEVNULL)
        wait_for("one replica runs", lambda: routers() == [HEAD])

    def health() -> dict[str, int]:
        return httpx.get("http://127.0.0.1:8000/health", timeout=30).json()

    def scale_up() -> None:
        load.active = CLIENTS
        wait_for("load has added a replica on the other node", lambda: routers() == [HEAD, WORKER])
        wait_for("both replicas answer", lambda: health()["running"] > SLOTS)

    with ExitStack() as stack:
        node(stack, "head", [], "--ip", HEAD)
        deploy()
        worker = node(stack, "worker", ["ip", "netns", "exec", worker_namespace], "--ip", WORKER, "--head", HEAD)
        wait_for("it is healthy", lambda: httpx.get("http://127.0.0.1:8000/health", timeout=30).is_success)
        load = Load()
        load.go_on("one replica answers")
        scale_up()
        load.active = 1
        wait_for("with less load, a replica has gone", lambda: routers() in ([HEAD], [WORKER]))
        load.go_on("one replica answers again")
        scale_up()
        for process in psutil.Process(worker.pid).children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                process.kill()
        load.go_on("the head's replica goes on without the worker node")
        wait_for("/health counts one replica", lambda: health()["replicas"] == 1)
        load.over.set()
        for thread in load.threads:
            thread.join()
    texts = set(load.answers)
    if len(texts) != 1 or len(load.answers[0].split()) != REQUEST["max_tokens"]:
        raise SystemExit(f"the answers are not one whole text: {texts}")
    print(f"all {len(load.answers)} requests got the same text")


def main() -> int:
    if len(sys.argv) == 2:
        with tempfile.TemporaryDirectory() as folder:
            drive(Path(folder), sys.argv[1])
        return 0
    head, worker = (f"coppice-{name}-{os.getpid()}" for name in ("head", "worker"))
    with ExitStack() as stack:
        for name in (head, worker):
            ip(f"netns add {name}")
            stack.callback(ip, f"netns delete {name}")
        ip(f"link add link0 netns {head} type veth peer name link0 netns {worker}")
        for name, address in ((head, HEAD), (worker, WORKER)):
            for command in (f"address add {address}/24 dev link0", "link set link0 up", "link set lo up"):
                ip(f"-n {name} {command}")
        done = subprocess.run(["ip", "netns", "exec", head, sys.executable, __file__, worker], check=False)
        for name in (head, worker):
            if left := ip(f"netns pids {name}").split():
                raise SystemExit(f"processes were left behind in {name}: {', '.join(left)}")
        return done.returncode


if __name__ == "__main__":
    sys.exit(main())
