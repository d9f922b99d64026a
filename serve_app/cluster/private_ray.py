"""A one-node Ray that listens on loopback, wants a token, contacts no one, and writes nothing in the user's home.

`python -m serve_app.cluster.private_ray FILE [ray start flags]` runs such a head until it is interrupted, and writes
to FILE the variables that `serve deploy` needs.
"""

import logging
import os
import secrets
import shlex
import signal
import site
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from . import janitor

_VITAL = ("raylet", "gcs_server")
RAY_START = (sys.executable, "-m", "ray.scripts.scripts", "start")


def _environment(folder: Path, cluster_token: Path | None) -> dict[str, str]:
    home = folder / "home"
    token = cluster_token or folder / "token"
    home.mkdir()
    # Ray's dashboard asks the clouds' metadata addresses where it is running, unless this file exists.
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    if not cluster_token:
        token.write_text(secrets.token_hex(32))
    caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    kept_in_view = {
        "HF_HOME": caches / "huggingface",  # the token and the models
        "XDG_CACHE_HOME": caches,
        "TRITON_HOME": Path.home(),
        "CUDA_CACHE_PATH": Path.home() / ".nv" / "ComputeCache",
        "PYTHONUSERBASE": site.getuserbase(),
    }
    return {
        **{name: os.path.expanduser(os.environ.get(name) or str(path)) for name, path in kept_in_view.items()},
        janitor.OWNER: str(folder),
        "SPT_NOENV": "1",  # or Ray's processes overwrite their environment, owner and all, with their titles
        "HOME": str(home),
        "RAY_TMPDIR": str(folder),
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN_PATH": str(token),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "disabled://",
        "RAY_worker_niceness": "0",  # at Ray's 15, any other busy process starves the actors
        # Otherwise each item that a replica still streams to a dead ingress holds up the replica for a second.
        "RAY_core_worker_rpc_server_reconnect_timeout_base_s": "0",
        "RAY_grpc_client_check_connection_status_interval_milliseconds": "20",
        # On Linux too, 0 keeps the node on 127.0.0.1.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1" if cluster_token else "0",
    }


def _has_ended(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


@contextmanager
def _exit_if_ray_dies() -> Iterator[None]:
    """For a Ray that has started. Without its raylet or GCS, calls to Ray hang where no signal can interrupt them."""
    folder = Path(os.environ[janitor.OWNER])
    vital = {}
    for process in janitor.processes_of(folder):
        with suppress(psutil.Error):
            if process.name() in _VITAL:
                vital[process.name()] = process
    over = threading.Event()

    def watch() -> None:
        while not over.wait(1):
            if dead := [name for name, process in vital.items() if _has_ended(process)]:
                was_told_to_stop = signal.getsignal(signal.SIGTERM) == signal.SIG_IGN  # systemd tells Ray too
                if not was_told_to_stop:
                    print(f"coppice: Ray's {dead[0]} died, perhaps for lack of memory", file=sys.stderr, flush=True)
                janitor.clear_away(folder)
                os._exit(0 if was_told_to_stop else 1)

    watcher = threading.Thread(target=watch, name="ray-watcher", daemon=True)
    watcher.start()
    try:
        yield
    finally:
        over.set()
        watcher.join()


def interrupt_on_signals() -> None:
    """The first SIGINT, SIGTERM or SIGHUP raises KeyboardInterrupt. Later ones are ignored, so that clean-up ends."""
    signals = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)

    def interrupt(*_: object) -> None:
        for number in signals:
            signal.signal(number, signal.SIG_IGN)
        raise KeyboardInterrupt

    for number in signals:
        signal.signal(number, interrupt)


@contextmanager
def private_ray(cluster_token: Path | None = None) -> Iterator[None]:
    """Set this process's environment for such a Ray, before Ray is imported. On exit its processes and files go.

    With a cluster's token file the node can be reached by the others, and is not kept on loopback.
    """
    # Not under TMPDIR, which can be too long for Ray's socket paths.
    folder = Path(tempfile.mkdtemp(prefix="coppice-", dir="/tmp"))
    command = [sys.executable, "-P", janitor.__file__, str(folder)]
    # The janitor clears away if this process cannot. A session of its own keeps it from signals to the whole group.
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, start_new_session=True):
        try:
            for inherited in ("RAY_ADDRESS", "RAY_AUTH_TOKEN"):
                os.environ.pop(inherited, None)
            os.environ.update(_environment(folder, cluster_token))
            yield
        finally:
            janitor.clear_away(folder)


@contextmanager
def started_ray(**options: Any) -> Iterator[Any]:
    """The `ray` module, connected to a private Ray that ends with the block. Do not import Ray before this."""
    interrupt_on_signals()
    with private_ray():
        import ray  # Ray reads its environment on import

        ray.init(address="local", include_dashboard=False, logging_level=logging.ERROR, **options)
        interrupt_on_signals()  # Ray has put in its own
        try:
            with _exit_if_ray_dies():
                yield ray
        finally:
            ray.shutdown()


def _run_head(variables: Path, flags: list[str]) -> int:
    interrupt_on_signals()
    with private_ray(), suppress(KeyboardInterrupt):
        command = [*RAY_START, "--head", "--dashboard-host=127.0.0.1", *flags]
        if failed := subprocess.run(command, stdout=subprocess.DEVNULL, check=False).returncode:
            return failed
        names = [
            name for name in os.environ if name.startswith(("RAY_AUTH_", "RAY_USAGE_", "RAY_ENABLE_W", "RAY_TMPDIR"))
        ]
        lines = [f"export {name}={shlex.quote(os.environ[name])}\n" for name in names]
        variables.write_text("".join(lines) + f'export PATH={shlex.quote(str(Path(sys.executable).parent))}:"$PATH"\n')
        try:
            print(f"Ray is running. In another shell:\n  . {variables} && serve deploy cluster.yaml", flush=True)
            with _exit_if_ray_dies():
                signal.pause()
        finally:
            variables.unlink()
    return 0


if __name__ == "__main__":
    sys.exit(_run_head(Path(sys.argv[1]), sys.argv[2:]))
