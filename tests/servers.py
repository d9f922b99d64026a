"""Servers for tests, on loopback. Each process is started and ended by its process id."""

import os
import shlex
import signal
import socket
import subprocess
import sys
import time
from contextlib import aclosing, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import httpx
import psutil
import yaml

from serve_app.loop import EngineLoop
from tests.checkpoints import ROOT, VOCABULARY, make_tiny

TEMPLATE = "{% for m in messages %}{{ 't2' if m.role == 'assistant' else 't1' }} {{ m.content }} {% endfor %}"


def words(tokens):
    return " ".join(f"t{token}" for token in tokens)


def talking_hybrid(folder):
    """The tiny hybrid, with a word for each token and a chat template."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    tiny = make_tiny("hybrid", folder)
    tokenizer = Tokenizer(models.WordLevel({words([token]): token for token in range(VOCABULARY)}, "t0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    template = TEMPLATE + "{% if add_generation_prompt %}t2{% endif %}"
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=template).save_pretrained(tiny.folder)
    return tiny


class InProcess:
    """The routes' backend, with no Ray."""

    def __init__(self, engine):
        self.engine = engine

    @cached_property
    def loop(self):
        return EngineLoop(self.engine)

    async def limits(self):
        return self.engine.limits

    async def reset_prefix_cache(self):
        self.loop.reset_prefix_cache()

    async def generate(self, request):
        async with aclosing(self.loop.batches(request)) as batches:
            async for batch in batches:
                for delta in batch:
                    yield delta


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


def titled(processes, word):
    """Ray puts an actor's class in its process's title."""
    found = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if word in "".join(process.cmdline()[:1]):
                found.append(process)
    return found


def shm_files(processes):
    """Those in /dev/shm that these have mapped. Other programs may be using that folder too."""
    names = set()
    for process in processes:
        with suppress(OSError):
            names |= {line.split()[-1] for line in Path(f"/proc/{process.pid}/maps").read_text().splitlines()}
    return {Path(name) for name in names if name.startswith("/dev/shm/")}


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


def write_config(path, http_options, replicas, args):
    """The shipped cluster.yaml, with these changes."""
    config = yaml.safe_load((ROOT / "cluster.yaml").read_text())
    config["http_options"] |= http_options
    config["applications"][0]["args"] |= args
    if replicas:
        config["applications"][0]["deployments"] = [{"name": "Router", "num_replicas": replicas}]
    path.write_text(yaml.safe_dump(config))
    return path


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

    def config(self, replicas=None, **args):
        return write_config(self.folder / "cluster.yaml", {"port": self.port}, replicas, args)

    def deploy(self, replicas=None, **args):
        self.serve("deploy", str(self.config(replicas, **args)))

    def processes(self):
        found = set()
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("COPPICE_RAY_FOLDER") == self.environment["RAY_TMPDIR"]:
                    found |= {process, *process.children(recursive=True)}
        return found

    def health(self):
        reply = httpx.get(f"{self.url}/health", timeout=30)
        return reply.json() if reply.status_code == 200 else None


@contextmanager
def cluster(folder, *flags):
    variables, (agent, dashboard, gcs, client, http) = folder / "ray.env", (free_port() for _ in range(5))
    command = [
        sys.executable,
        "-m",
        "serve_app.cluster.private_ray",
        str(variables),
        f"--port={gcs}",
        f"--dashboard-port={dashboard}",
        f"--dashboard-agent-listen-port={agent}",
        f"--ray-client-server-port={client}",
        "--num-cpus=1",  # and so one thread an actor: two spin for each other beside another test
        *flags,
    ]
    with running(command, folder / "ray.log", "Ray is running", cwd=ROOT):
        exported = dict(
            shlex.split(line)[1].split("=", 1) for line in variables.read_text().splitlines() if " RAY_" in line
        )
        addresses = {"RAY_ADDRESS": f"127.0.0.1:{gcs}", "RAY_DASHBOARD_ADDRESS": f"http://127.0.0.1:{dashboard}"}
        yield (started := Cluster(folder, os.environ | exported | addresses, http))
        family = started.processes()
    assert family and not [process for process in family if is_alive(process.pid)]
