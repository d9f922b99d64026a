"""A hub id or a folder, as a folder."""

import sys
from functools import cache
from pathlib import Path

from ..errors import ConfigError

SMALL_FILES = ("*.json", "*.jinja", "*.txt", "tokenizer.model")
HEAD_FILE = "head/model.safetensors"  # in a folder of its own, where other servers do not look
WEIGHT_FILES = ("model*.safetensors", "model.safetensors.index.json", HEAD_FILE)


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


@cache
def _download(setting: str, name: str, patterns: tuple[str, ...]) -> Path:
    from huggingface_hub import errors, snapshot_download
    from huggingface_hub.utils import disable_progress_bars

    if not sys.stderr.isatty():
        disable_progress_bars()
    try:
        return Path(snapshot_download(name, allow_patterns=list(patterns)))
    except errors.GatedRepoError:
        fix = (
            f"it is gated: accept its terms at https://huggingface.co/{name}, then run `hf auth login` or set HF_TOKEN"
        )
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        fix = "no folder or hub repository has that name; check the spelling, and set HF_TOKEN if it is private"
    except (errors.HfHubHTTPError, OSError) as error:
        fix = f"it could not be downloaded ({error}); check the name and the network, or give a folder"
    raise ConfigError(f"{setting} is {name}, but {fix}")
