"""Bringing the last config back when the head starts again. Ray keeps it only in the head's memory."""

import json
import logging
import os
import threading
from pathlib import Path
from typing import Any

from .dashboard import Dashboard, failure_of, stamped

FORMAT_VERSION = 1
_POLL_SECONDS = 1
_EMPTY_POLLS = 5  # Serve also seems empty for a moment when its controller restarts
_FIRST_RETRY_SECONDS = 30
_SHUTDOWN_SECONDS = 60
_CLUSTER_OPTIONS = ("proxy_location", "http_options", "grpc_options", "target_capacity")
log = logging.getLogger("coppice")


def running_config(details: dict[str, Any]) -> dict[str, Any] | None:
    """The config behind Serve's `details`, if all of it is running."""
    applications = [app for app in details["applications"].values() if app.get("deployed_app_config")]
    if not applications or any(app["status"] != "RUNNING" for app in applications):
        return None
    options = {name: details[name] for name in _CLUSTER_OPTIONS if details.get(name) is not None}
    return options | {"applications": [app["deployed_app_config"] for app in applications]}


class Keeper:
    """It watches Serve, and so sees what any command deploys. Only a config that came to run is kept."""

    def __init__(self, path: Path, address: str) -> None:
        self._path = path
        self._address = address
        self._kept: dict[str, Any] | None = None
        self._empty_polls = 0
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name="keeper", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        """Stop the applications, which lets open requests finish. Their config stays for the next start."""
        self._stopping.set()
        self._thread.join(_SHUTDOWN_SECONDS)

    def _run(self) -> None:
        dashboard = None
        saved = self.read()
        complaint = ""
        while not self._stopping.wait(_POLL_SECONDS):
            try:
                dashboard = dashboard or Dashboard(self._address)
                if saved:
                    self.restore(dashboard, saved)
                    self._kept, saved = saved["config"], None
                self.follow(dashboard)
            except Exception as error:  # Ray may be starting or busy, and a full disk may be emptied
                if dashboard and complaint != (complaint := str(error)):
                    log.warning("%s is not up to date: %s", self._path, complaint)
        if dashboard:
            try:
                self.follow(dashboard)
                dashboard.remove_applications()
            except Exception as error:
                log.warning("open requests were not given time to finish: %s", error)

    def read(self) -> dict[str, Any] | None:
        try:
            saved = json.loads(self._path.read_bytes())
            if saved["coppice_format_version"] != FORMAT_VERSION:
                raise ValueError("it is from a later release")
            return {"gpus": int(saved["gpus"]), "config": dict(saved["config"])}
        except FileNotFoundError:
            return None
        except (OSError, ValueError, KeyError, TypeError) as error:
            log.error("%s cannot be read (%s), so nothing is served; run `coppice deploy`", self._path, error)
            return None

    def restore(self, dashboard: Dashboard, saved: dict[str, Any]) -> None:
        """Returns once the config runs, or the user has deployed another.

        It is tried again ever more seldom, since it has run before: the hub or a disk may not be there yet.
        """
        sent = None
        pause = _FIRST_RETRY_SECONDS
        log.info("deploying the config in %s, once a node with %d GPUs has joined", self._path, saved["gpus"])
        while not self._stopping.is_set():
            applications = dashboard.details()["applications"].values()
            if {app["last_deployed_time_s"] for app in applications} != (sent or set()):
                return
            if applications and all(app["status"] == "RUNNING" for app in applications):
                return
            if cause := next(filter(None, map(failure_of, applications)), None):
                log.error("the last config did not start, and is tried again in %d s: %s", pause, cause)
                self._stopping.wait(pause)
                pause *= 2
                if {app["last_deployed_time_s"] for app in dashboard.details()["applications"].values()} != sent:
                    return
            # With no GPU in sight, the application would be built for the CPU.
            if (cause or not sent) and not self._stopping.is_set() and dashboard.most_node_gpus() >= saved["gpus"]:
                config = saved["config"]
                dashboard.send(config | {"applications": [stamped(app) for app in config["applications"]]})
                sent = {app["last_deployed_time_s"] for app in dashboard.details()["applications"].values()}
            self._stopping.wait(_POLL_SECONDS)

    def follow(self, dashboard: Dashboard) -> None:
        """One look at Serve. `serve shutdown` makes it forget."""
        details = dashboard.details()
        self._empty_polls = 0 if details["applications"] else self._empty_polls + 1
        if self._empty_polls >= _EMPTY_POLLS and self._kept:
            self._path.unlink(missing_ok=True)
            self._kept = None
        config = running_config(details)
        if config and config != self._kept:
            gpus = dashboard.most_node_gpus()  # by which the ranks were counted and placed
            self._write({"coppice_format_version": FORMAT_VERSION, "gpus": gpus, "config": config})
            self._kept = config

    def _write(self, saved: dict[str, Any]) -> None:
        """Only its owner may read it, since it can hold keys. It is whole even after a power cut."""
        partial = self._path.with_suffix(".partial")
        with open(partial, "w", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
            json.dump(saved, file, indent=1)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(self._path)
