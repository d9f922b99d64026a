"""A hub id or a folder, as a folder."""

import sys
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatch
from functools import cache, partial
from pathlib import Path

from ..errors import ConfigError

SMALL_FILES = ("*config.json", "*token*.json", "tokenizer.model", "vocab.*", "merges.txt", "chat_template*", "*.jinja")
HEAD_FILE = "head/model.safetensors"  # in a folder of its own, where other servers do not look
WEIGHT_FILES = ("model*.safetensors", "model.safetensors.index.json", HEAD_FILE)
_DOWNLOADS_AT_ONCE = 8


def missing_config(setting: str) -> str:
    repair = ", or make one with `coppice doctor --model MODEL --drafter FILE --write DIR`" * (setting == "drafter")
    return f"copy config.json from the release of these weights{repair}"


def fetch(setting: str, name: str, patterns: tuple[str, ...]) -> Path:
    """The folder for the value `name` of `setting`. From the hub, only files that match `patterns` are downloaded."""
    path = Path(name).expanduser()
    if path.is_dir():
        return path
    if path.is_file():
        raise ConfigError(f"{setting} is the file {name}; give the folder that holds it, and {missing_config(setting)}")
    if name.startswith(("/", ".", "~")) or name.count("/") > 1:
        raise ConfigError(
            f"{setting} is {name}, and there is no such folder; give a folder, or a hub id such as owner/name"
        )
    return _download(setting, name, patterns)


def _snapshot(name: str, patterns: tuple[str, ...]) -> Path:
    """File by file, since some mirrors lack the tree listing that `snapshot_download` needs."""
    from huggingface_hub import hf_hub_download, model_info, snapshot_download

    try:
        listed = [file.rfilename for file in model_info(name, timeout=10).siblings or []]
    except Exception:  # `snapshot_download` then turns to the cache, or raises the reason
        listed = []
    files = [file for file in listed if any(fnmatch(file, pattern) for pattern in patterns)]
    if not files:
        return Path(snapshot_download(name, allow_patterns=list(patterns)))
    with ThreadPoolExecutor(_DOWNLOADS_AT_ONCE) as pool:
        first, *_ = pool.map(partial(hf_hub_download, name), files)
    return Path(first).parents[files[0].count("/")]


@cache
def _download(setting: str, name: str, patterns: tuple[str, ...]) -> Path:
    from huggingface_hub import errors
    from huggingface_hub.utils import disable_progress_bars

    if not sys.stderr.isatty():
        disable_progress_bars()
    try:
        return _snapshot(name, patterns)
    except errors.GatedRepoError:
        fix = (
            f"it is gated: accept its terms at https://huggingface.co/{name}, then run `hf auth login` or set HF_TOKEN"
        )
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        fix = "no folder or hub repository has that name; check the spelling, and set HF_TOKEN if it is private"
    except (errors.HfHubHTTPError, OSError) as error:
        fix = f"it could not be downloaded ({error}); check the name and the network, or give a folder"
    raise ConfigError(f"{setting} is {name}, but {fix}")
