"""Check a config file, deploy it on a running Ray, and wait until it serves or has failed."""

import argparse
import logging
from pathlib import Path

log = logging.getLogger(__name__)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", type=Path, help="a file such as cluster.yaml")
    parser.add_argument("--address", help="the Ray dashboard's, as for `serve deploy`")
    parser.add_argument("--no-wait", action="store_true", help="return once Ray has the config, as `serve deploy` does")
    parser.set_defaults(run=run)


def run(flags: argparse.Namespace) -> None:
    from serve_app.cluster.checkup import check_file  # imports Ray
    from serve_app.cluster.dashboard import Dashboard, stamped
    from serve_app.cluster.preflight import access_problem

    schema, configs, _ = check_file(flags.config)
    wanted = schema.http_options
    for config in configs:
        if problem := access_problem(wanted.host, config):  # only the head knows whether it has a key
            log.warning("warning: this is refused unless the head node has a key: %s", problem)
    dashboard = Dashboard(flags.address)
    values = schema.model_dump(exclude_unset=True)
    deployed = dashboard.details()["applications"]
    values["applications"] = [stamped(app, deployed.get(app.get("name", "default"))) for app in values["applications"]]
    dashboard.send(values)
    listening = dashboard.details()["http_options"]
    address = f"{listening['host']}:{listening['port']}"
    if address != f"{wanted.host}:{wanted.port}":
        log.warning("warning: Serve stays on %s; to change http_options, run `serve shutdown` first", address)
    if not flags.no_wait:
        dashboard.wait_for([application.name for application in schema.applications])
        print(f"Coppice is serving {', '.join(c.served_model_name or c.model for c in configs)} at http://{address}")
