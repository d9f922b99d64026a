"""Real Ray processes for tests, on loopback. Each is started and ended by its process id."""

import os
import shlex
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx
import psutil
import yaml

from .checkpoints import ROOT


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def wait_for(condition, what, seconds=240):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with suppress(httpx.TransportError):
            if value := condition():
                return value
        time.sleep(0.1)
    raise TimeoutError(f"gave up waiting for {what}")


def is_alive(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


@contextmanager
def running(command, log, ready, stop=signal.SIGTERM, **options):
    """A process, once it has printed `ready`."""
    with log.open("w") as file:
        process = subprocess.Popen(command, stdout=file, stderr=subprocess.STDOUT, **options)
    try:
        wait_for(lambda: ready in log.read_text() or process.poll() is not None, ready)
        assert process.poll() is None, log.read_text()
        yield process
    finally:
        process.send_signal(stop)
        process.wait(120)


@dataclass
class Cluster:
    folder: Path
    environment: dict
    port: int

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    def run(self, *command):
        done = subprocess.run(
            [sys.executable, *command], env=self.environment, cwd=ROOT, capture_output=True, text=True, timeout=240
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def serve(self, *arguments):
        return self.run("-c", "from ray.serve.scripts import cli; cli()", *arguments)

    def deploy(self, **args):
        """The shipped cluster.yaml, on a free port and with these args changed."""
        config = yaml.safe_load((ROOT / "cluster.yaml").read_text())
        config["http_options"]["port"] = self.port
        config["applications"][0]["args"] |= args
        (self.folder / "cluster.yaml").write_text(yaml.safe_dump(config))
        self.serve("deploy", str(self.folder / "cluster.yaml"))

    def health(self):
        reply = httpx.get(f"{self.url}/health", timeout=30)
        return reply.json() if reply.status_code == 200 else None


@contextmanager
def cluster(folder, *flags):
    variables, (agent, dashboard, gcs, client, http) = folder / "ray.env", (free_port() for _ in range(5))
    command = [
        sys.executable,
        "-m",
        "serve_app.private_ray",
        str(variables),
        f"--port={gcs}",
        f"--dashboard-port={dashboard}",
        f"--dashboard-agent-listen-port={agent}",
        f"--ray-client-server-port={client}",
        *flags,
    ]
    with running(command, folder / "ray.log", "Ray is running", cwd=ROOT):
        exported = dict(
            shlex.split(line)[1].split("=", 1) for line in variables.read_text().splitlines() if " RAY_" in line
        )
        addresses = {"RAY_ADDRESS": f"127.0.0.1:{gcs}", "RAY_DASHBOARD_ADDRESS": f"http://127.0.0.1:{dashboard}"}
        yield Cluster(folder, os.environ | exported | addresses, http)
