"""What every way of starting a server checks before a replica starts or an old one stops. It does not import Ray."""

import errno
import ipaddress
import logging
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import torch

from coppice.config import KEY_VARIABLES, ServerConfig
from coppice.devices import choose_device
from coppice.errors import ConfigError, RequestError
from coppice.pair import BUNDLED_DRAFTER, Pair, check_weights, default_sampling, resolve
from coppice.text.conversation_log import check_log
from coppice.text.tokenizer import Tokenizer
from coppice.vision.tower import Tower
from coppice.weights.hub import HEAD_FILE, SMALL_FILES, fetch, is_hub_id
from coppice.weights.tensor_files import TensorFiles, weight_files
from coppice.workers.learning.folder import LearnedFolder
from coppice.workers.memory import size_cache
from coppice.workers.offload.storage import prepare_tiers

from ..versions import Stamps, stamps

_READ_BY_THE_ENGINE = ("*.safetensors", HEAD_FILE, "config.json", "generation_config.json", "tokenizer.json")
_QUESTION = {"role": "user", "content": "Hello"}
log = logging.getLogger("coppice")


def check_port(host: str, port: int, *, may_be_taken: bool = False) -> None:
    if not 0 < port < 65536:
        raise ConfigError(f"port is {port}; it must be from 1 to 65535")
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except OSError as error:
        if not (may_be_taken and error.errno == errno.EADDRINUSE):
            raise ConfigError(
                f"cannot listen on host {host}, port {port} ({error.strerror}); choose another with --port or --host"
            ) from None


def _check_tokenizer(config: ServerConfig, vocab_size: int) -> None:
    tokenizer = Tokenizer(config.tokenizer_source, config.chat_template)
    try:
        prompt = tokenizer.chat.render([_QUESTION], (), dict(config.default_chat_template_kwargs or {}))
    except RequestError as error:
        if config.default_chat_template_kwargs:
            raise ConfigError(f"default_chat_template_kwargs cannot be used: {error.message}") from None
        _warn_of_no_chat(error.message)
        prompt = ""
    # A model may lack rows for some added tokens, but not for those that every chat holds.
    written = (token for token in tokenizer.special_ids if tokenizer.decode([token], special=True) in prompt)
    needed = max([tokenizer.size, *(token + 1 for token in written)])
    if needed > vocab_size:
        raise ConfigError(
            f"the tokenizer of {config.tokenizer_source} has {needed} tokens and the model only "
            f"{vocab_size}, so it is another model's; set tokenizer to this model's own"
        )


@cache
def _warn_of_no_chat(reason: str) -> None:
    """Once, though settings are checked several times."""
    log.warning("warning: a chat of one question will get a 400: %s", reason)


def check_settings(config: ServerConfig) -> Pair:
    """It downloads no weights."""
    pair = resolve(config)
    default_sampling(config)
    if config.num_gpu_blocks_override:  # memory then has no say
        size_cache(pair, [])
    _check_tokenizer(config, pair.target.stack.vocab_size)
    if config.log_conversations:
        check_log(config.log_conversations)
    return pair


def _sources(pair: Pair) -> dict[str, str]:
    sources = {"model": pair.config.model_source}
    if pair.speculation.method.dflash:
        sources["drafter"] = pair.config.drafter_source or str(BUNDLED_DRAFTER)
    return sources


def _files(setting: str, source: str, patterns: tuple[str, ...]) -> list[Path]:
    """Those that are on this machine."""
    folder = fetch(setting, source, SMALL_FILES)
    return [file for pattern in patterns for file in folder.glob(pattern)]


def _has_weights(setting: str, source: str) -> bool:
    """On this machine. A folder that lacks only some counts, so that they are missed by name."""
    if not _files(setting, source, ("*.safetensors",)):
        return False
    return not is_hub_id(source) or all(file.exists() for file in weight_files(fetch(setting, source, SMALL_FILES)))


def _check_tensors(pair: Pair) -> None:
    check_weights(pair)
    if vision := pair.vision():
        Tower(pair.target_weights(torch.device("meta"), torch.bfloat16), vision)


def check_weights_on_hand(pair: Pair) -> None:
    """Check the headers of the weights that this machine has, with no download."""
    if pair.config.load_format == "dummy":
        return
    sources = _sources(pair)
    if all(_has_weights(setting, source) for setting, source in sources.items()):
        _check_tensors(pair)
        return
    for setting, source in sources.items():
        for file in _files(setting, source, ("*.safetensors", HEAD_FILE)):
            TensorFiles(file, headers_only=True)


@contextmanager
def _leaving_no_new(folder: str | Path | None) -> Iterator[None]:
    """One that a check made would belong to the wrong user."""
    path = Path(folder or "/").expanduser()
    absent = [each for each in (path, *path.parents) if not os.path.lexists(each)]
    try:
        yield
    finally:
        for each in absent:
            with suppress(OSError):
                each.rmdir()


def check_machine(pair: Pair) -> None:
    """What a replica asks of the machine that it starts on, with no download."""
    config = pair.config
    if config.device == "cuda":
        choose_device(config)
    with _leaving_no_new(config.disk_cache_folder):
        prepare_tiers(config)
    if config.learned_dir and _has_weights("drafter", drafter := _sources(pair)["drafter"]):
        with _leaving_no_new(config.learned_dir):
            LearnedFolder(config.learned_dir, fetch("drafter", drafter, SMALL_FILES))


def prepare_head(config: ServerConfig) -> tuple[ServerConfig, Stamps]:
    """For the node that runs `Api`. It gives the settings with that node's key, and the files that `Api` reads."""
    config = config.with_key_from(os.environ)
    check_settings(config)
    template = [Path(config.chat_template)] if config.chat_template else []
    files = [
        file
        for source in {config.model_source, config.tokenizer_source}
        for file in _files("model", source, SMALL_FILES)
    ]
    return config, stamps([*sorted(files), *template])


def prepare_node(config: ServerConfig) -> tuple[Stamps, Stamps]:
    """For a node that may run a replica: download the weights, and check all that takes no GPU.

    It gives the files of the model and of the drafter.
    """
    pair = resolve(config)
    prepare_tiers(config)
    _check_tensors(pair)
    if config.learned_dir:
        LearnedFolder(config.learned_dir, pair.folder("drafter"))
    files = {name: stamps(_files(name, source, _READ_BY_THE_ENGINE)) for name, source in _sources(pair).items()}
    head = [Path(config.drafter_head), *Path(config.drafter_head).glob("*.pth")] if config.drafter_head else []
    return files["model"], files.get("drafter", []) + stamps(head)


def is_open(host: str | None, config: ServerConfig) -> bool:
    """Whether anyone who can reach the machine could use the model."""
    is_loopback = host in (None, "localhost")
    with suppress(ValueError):
        is_loopback = is_loopback or ipaddress.ip_address(host or "").is_loopback
    return not (is_loopback or config.api_key)


def access_problem(host: str | None, config: ServerConfig) -> str | None:
    """Why a config may not be deployed on a Serve that listens on `host`."""
    if config.allow_open_access or not is_open(host, config):
        return None
    return (
        f"host is {host} and args has no api_key, so anyone who can reach this machine could use the model. Put "
        f"api_key under args, or {KEY_VARIABLES[0]} in the head node's environment; or set http_options.host to "
        "127.0.0.1, after `serve shutdown` if Serve has started; or, to serve everyone, set allow_open_access to true"
    )
