"""Deploying through Ray's dashboard, as `serve deploy` does, and following what comes of it."""

import logging
import os
import re
import time
from collections.abc import Collection, Mapping
from typing import Any

from coppice.errors import ConfigError

IMPORT_PATH = "serve_app.deployments:build"
DEFAULT_ADDRESS = "http://127.0.0.1:8265"
STAMP = "deployed_at"  # in `args`; Serve builds an application anew only if those have changed
_REPORT_SECONDS = 30
log = logging.getLogger("coppice")


def cause_in(message: str) -> str:
    """The last error in one of Serve's messages, without its traceback."""
    *_, ours = parts = re.split(r"\bConfigError: |failed with exception:\n(?!Traceback)", message.strip())
    return ours if len(parts) > 1 and "Traceback" not in ours else message.strip().rpartition("\n")[2]


def failure_of(application: Mapping[str, Any]) -> str | None:
    if application["status"] != "DEPLOY_FAILED":
        return None
    failed = [part["message"] for part in application["deployments"].values() if part["status"] == "DEPLOY_FAILED"]
    return cause_in(next(iter(failed), application["message"]))


def _stage(application: Mapping[str, Any]) -> str:
    router = application["deployments"].get("Router")
    if router is None:
        return "checking the config, and downloading any weights that a node lacks"
    if "to be scheduled" in router["message"]:
        return "waiting for GPUs or CPUs; see `ray status`"
    running = router.get("num_running_replicas_at_target_version") or 0
    return f"starting replicas: {running} of {router['target_num_replicas']}"


class Dashboard:
    def __init__(self, address: str | None = None) -> None:
        """Raises ConfigError if it does not answer."""
        from ray.dashboard.modules.serve.sdk import ServeSubmissionClient
        from ray.exceptions import AuthenticationError

        self.address = address or os.environ.get("RAY_DASHBOARD_ADDRESS", DEFAULT_ADDRESS)
        try:
            self._client = ServeSubmissionClient(self.address)
        except AuthenticationError:
            raise ConfigError(
                f"the Ray at {self.address} wants its token; run `. .venv/ray.env`, or set RAY_AUTH_MODE=token and "
                "RAY_AUTH_TOKEN_PATH"
            ) from None
        except (OSError, ValueError):
            raise ConfigError(
                f"no Ray dashboard answers at {self.address}; start Ray with scripts/start-ray, or give its "
                "http:// address as --address"
            ) from None

    def details(self) -> dict[str, Any]:
        return self._client.get_serve_details()

    def most_node_gpus(self) -> int:
        from ray.util.state import list_nodes

        nodes = list_nodes(self.address, filters=[("state", "=", "ALIVE")])
        return max((int(node.resources_total.get("GPU", 0)) for node in nodes), default=0)

    def send(self, config: Mapping[str, Any]) -> None:
        try:
            self._client.deploy_applications(dict(config))
        except RuntimeError as error:
            raise ConfigError(f"Ray refused the config: {cause_in(str(error))}") from None

    def remove_applications(self) -> None:
        """Returns once open requests have ended. `serve shutdown` would cut them off, since it stops the proxies."""
        if self.details()["applications"]:
            self.send({"applications": []})
        while any(application["status"] == "DELETING" for application in self.details()["applications"].values()):
            time.sleep(0.5)

    def wait_for(self, names: Collection[str]) -> None:
        """Until these applications are running. Raises ConfigError with the cause if one fails."""
        began = reported = time.monotonic()
        last_stage = None
        while True:
            applications = self.details()["applications"]
            for name in names:
                if name not in applications:
                    raise ConfigError(f"{name} was removed by another command while it was being deployed")
                if cause := failure_of(applications[name]):
                    raise ConfigError(f"{name} was not deployed: {cause}")
            waiting = [name for name in names if applications[name]["status"] != "RUNNING"]
            if not waiting:
                return
            stage = _stage(applications[waiting[0]])
            if stage != last_stage or time.monotonic() - reported > _REPORT_SECONDS:
                last_stage, reported = stage, time.monotonic()
                log.info("%4.0f s  %s", reported - began, stage)
            time.sleep(1)


def stamped(application: Mapping[str, Any], deployed: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """An application's config, which Serve will build anew. That finds changed files, and tries a failed start again.

    One that only changes the replicas of a running application keeps that one's stamp, and so its weights.
    """
    if application["import_path"] != IMPORT_PATH:
        return dict(application)
    old = (deployed or {}).get("deployed_app_config") or {}
    only_scales = (
        deployed is not None
        and deployed["status"] == "RUNNING"
        and old.get("deployments") != application.get("deployments")
    )
    args = {name: value for name, value in application.get("args", {}).items() if name != STAMP}
    stamp = old.get("args", {}).get(STAMP) if only_scales else time.time()
    return {**application, "args": args | ({STAMP: stamp} if stamp else {})}
