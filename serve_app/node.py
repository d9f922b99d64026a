"""One node of a Ray cluster of containers, run until interrupted: `python -m serve_app.node --help`."""

import argparse
import logging
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from .cluster.private_ray import RAY_START, interrupt_on_signals, private_ray

CGROUP = Path("/sys/fs/cgroup")
GCS_PORT = 6379
DASHBOARD_PORT = 8265
KEPT_CONFIG = "deployed.json"  # beside the head's token
PORTS = {
    "node-manager-port": 6380,
    "object-manager-port": 6381,
    "dashboard-agent-listen-port": 6382,
    "dashboard-agent-grpc-port": 6383,
    "runtime-env-agent-port": 6384,
    "metrics-export-port": 6385,
    "min-worker-port": 10002,
    "max-worker-port": 10199,
}
_MOST_STORE_BYTES = 8 * 2**30
_LEAST_STORE_BYTES = 2**29


def _limit(path: Path) -> list[int]:
    """A cgroup file's numbers; none if it is absent or says `max`."""
    try:
        return [int(word) for word in path.read_text().split()]
    except (OSError, ValueError):
        return []


def within_limits(cgroup: Path, cpus: int, memory: int) -> tuple[int, int]:
    if quota := _limit(cgroup / "cpu.max"):
        cpus = min(cpus, max(quota[0] // quota[1], 1))
    return cpus, min([memory, *_limit(cgroup / "memory.max")])


def resources(cgroup: Path, cpus: int, memory: int, shared_memory: int) -> list[str]:
    """Flags that state the container's limits, since Ray ignores a cpuset and would size itself for the host."""
    cpus, memory = within_limits(cgroup, cpus, memory)
    store = min(memory // 4, shared_memory // 2, _MOST_STORE_BYTES)  # NCCL needs /dev/shm too
    if store < _LEAST_STORE_BYTES:
        raise SystemExit(
            f"/dev/shm has {shared_memory >> 20} MiB free and memory is limited to {memory >> 20} MiB; "
            "give the container at least 1 GiB of /dev/shm and 2 GiB of memory"
        )
    return [f"--num-cpus={cpus}", f"--memory={memory - store}", f"--object-store-memory={store}"]


def main() -> int:
    parser = argparse.ArgumentParser(description="Run one Ray node. Other flags go to `ray start`.", allow_abbrev=False)
    parser.add_argument("--ip", required=True, help="this container's address, as the others reach it")
    parser.add_argument("--head", metavar="IP", help="the head to join; without it, this node is the head")
    parser.add_argument("--token-file", type=Path, required=True, help="the same secret on every node")
    parser.add_argument("--dashboard-port", type=int, default=DASHBOARD_PORT, help="the head's, on loopback")
    flags, others = parser.parse_known_args()
    if not (flags.token_file.is_file() and flags.token_file.read_text().strip()):
        parser.error(f"--token-file {flags.token_file} is missing or empty; copy it from the head")
    limits = resources(
        CGROUP,
        len(os.sched_getaffinity(0)),
        psutil.virtual_memory().total,
        psutil.disk_usage("/dev/shm").free,
    )
    head = ["--head", f"--port={GCS_PORT}", "--dashboard-host=127.0.0.1", f"--dashboard-port={flags.dashboard_port}"]
    role = [f"--address={flags.head}:{GCS_PORT}"] if flags.head else head
    ports = [f"--{name}={port}" for name, port in PORTS.items()]
    logging.basicConfig(format="%(message)s")
    logging.getLogger("coppice").setLevel(logging.INFO)
    interrupt_on_signals()
    with private_ray(cluster_token=flags.token_file.absolute()), suppress(KeyboardInterrupt):
        command = [*RAY_START, "--block", f"--node-ip-address={flags.ip}", *role, *ports, *limits, *others]
        ray = subprocess.Popen(command)
        if flags.head:
            return ray.wait()
        from .cluster.keeper import Keeper  # imports torch, which a worker can do without

        keeper = Keeper(flags.token_file.absolute().with_name(KEPT_CONFIG), f"http://127.0.0.1:{flags.dashboard_port}")
        keeper.start()
        try:
            return ray.wait()
        except KeyboardInterrupt:
            keeper.stop()
    return 0


if __name__ == "__main__":
    sys.exit(main())
