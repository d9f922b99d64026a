"""The commands that need a Ray of their own."""

import json
import logging
import os
import shlex
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from pathlib import Path

from coppice import ConfigError, Engine, EngineConfig
from coppice.config import ServerConfig
from coppice.devices import choose_device
from coppice.doctor.host import gpu_sizes
from coppice.doctor.link import link_here
from coppice.pair import check_weights, resolve

from .cluster.cards import fit_to_cards
from .cluster.dashboard import cause_in
from .cluster.preflight import check_port, check_settings, is_open, prepare_node
from .cluster.private_ray import started_ray
from .cluster.progress import only_progress

_FIRST_QUESTION = "Write a Python class for a stack, with push, pop and peek."
log = logging.getLogger("coppice")


def _with_absolute_paths(config: ServerConfig) -> ServerConfig:
    """Ray's processes have another home, and maybe another working folder."""

    def absolute(value: str) -> str:
        with suppress(OSError, RuntimeError):  # an inline template can be too long for a file name
            if (path := Path(value).expanduser()).exists():
                return str(path.absolute())
        return value

    def to_be_made(path: str | None) -> str | None:
        return path and os.path.abspath(os.path.expanduser(path))

    return replace(
        config,
        model=absolute(config.model),
        drafter=config.drafter and absolute(config.drafter),
        drafter_head=config.drafter_head and absolute(config.drafter_head),
        tokenizer=config.tokenizer and absolute(config.tokenizer),
        chat_template=config.chat_template and absolute(config.chat_template),
        log_conversations=to_be_made(config.log_conversations),
        disk_cache_dir=to_be_made(config.disk_cache_dir),
        learned_dir=to_be_made(config.learned_dir),
        served_model_name=config.served_model_name or config.model,
    )


def _announce(config: ServerConfig, host: str, port: int, summary: str) -> None:
    reachable = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    url = f"http://[{reachable}]:{port}" if ":" in reachable else f"http://{reachable}:{port}"
    body = json.dumps({"messages": [{"role": "user", "content": _FIRST_QUESTION}], "temperature": 0, "stream": True})
    key = ' -H "Authorization: Bearer $API_KEY"' if config.api_key else ""
    curl = f"curl -N {url}/v1/chat/completions{key} -H 'Content-Type: application/json' -d {shlex.quote(body)}"
    print(f"Coppice is serving {config.served_model_name} at {url}\n{summary}\n  {curl}", flush=True)


@contextmanager
def engine_on_ray(config: EngineConfig) -> Iterator[Engine]:
    """An engine whose ranks are actors on a private Ray."""
    learns = resolve(config).speculation.learned_head is not None  # a server's default does not apply here
    pair = resolve(_with_absolute_paths(replace(ServerConfig(**asdict(config)), learn=learns)))
    choose_device(config)
    check_weights(pair)
    with started_ray(log_to_driver=False) as ray:  # stdout is for results
        from actors.executor import RayExecutor
        from actors.placement import most_node_gpus, place

        placement = place(pair.config, most_node_gpus())
        yield Engine(config, _executor=RayExecutor(pair, placement, ray.util.placement_group(placement.bundles)))


def _deploy(config: ServerConfig, host: str, port: int) -> str:
    """On a Ray that has started. It returns the summary of what runs."""
    from ray import serve

    from .deployments import application

    logging.getLogger("ray.serve").setLevel(logging.WARNING)
    serve.start(http_options={"host": host, "port": port}, logging_config={"log_level": "WARNING"})
    try:
        api = serve.run(application(config), name="coppice")
    except RuntimeError as error:
        message = f"the deployment did not start: {cause_in(str(error))}"
        # Status 2 is for what the user must mend, so systemd does not start the server again for it.
        raise (ConfigError(message) if "ConfigError: " in str(error) else SystemExit(f"coppice: {message}")) from None
    return api.summary.remote().result()


def serve_forever(config: ServerConfig, host: str, port: int, *, choose_size: bool = False) -> None:
    """Returns on SIGINT or SIGTERM. What can be checked is checked before Ray starts."""
    config = _with_absolute_paths(config)
    check_port(host, port)
    choose_device(config)
    check_settings(config)
    if is_open(host, config) and not config.allow_open_access:
        log.warning("warning: host is %s and there is no api_key, so anyone who can reach it can use the model", host)
    config = replace(config, allow_open_access=True)  # unlike a file's host, this one cannot have been an accident
    config = fit_to_cards(config, gpu_sizes(), link_here, choose_size=choose_size)
    prepare_node(config)
    log.info("starting Ray for %s", config.served_model_name)
    with suppress(KeyboardInterrupt), started_ray():
        from ray import serve

        try:
            with only_progress():
                summary = _deploy(config, host, port)
            _announce(config, host, port, summary)
            threading.Event().wait()
        finally:
            serve.delete("coppice")  # lets open requests finish, whereas a shutdown cuts them off
            serve.shutdown()
