"""A hub id or a folder, as a folder.

A hub id may end in `@` and a revision: a branch, a tag or a commit. Within a process, all of its files come from the
commit that the revision first stood for. `commit_of` gives that commit, so that other processes can be held to it.
"""

import errno
import glob
import logging
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

from ..errors import ConfigError
from .config_file import ConfigFile
from .tensor_files import TensorFiles, weight_files

_TOKENIZER_FILES = ("*token*.json", "*token*.model", "vocab.*", "merges.txt", "chat_template*", "*.jinja")
HEAD_FILE = "head/model.safetensors"  # in a folder of its own, where other servers do not look
INDEX_FILE = "model.safetensors.index.json"
SMALL_FILES = ("*config.json", *_TOKENIZER_FILES, INDEX_FILE, "mask_embedding.pt")
WEIGHT_FILES = ("model*.safetensors", INDEX_FILE, HEAD_FILE)  # where there is an index, it names the files instead
_DISK_FAULTS = (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS)
_MOVE_CACHE = "set HF_HOME, or HF_HUB_CACHE if that is set, to a folder on another disk"
log = logging.getLogger(__name__)


def missing_config(setting: str) -> str:
    fix = "copy config.json from the release of these weights"
    if setting == "drafter":
        fix += ", or make one with `coppice doctor --model MODEL --drafter FILE --write DIR`"
    return fix


def is_hub_id(name: str) -> bool:
    looks_like_path = name.startswith(("/", ".", "~")) or name.partition("@")[0].count("/") > 1
    return not looks_like_path and not Path(name).exists()


def at_revision(name: str, revision: str | None) -> str:
    """The name to give `fetch`. A folder has no revisions."""
    return f"{name.partition('@')[0]}@{revision}" if revision and is_hub_id(name) else name


def commit_of(setting: str, name: str) -> str | None:
    """None for a folder."""
    return fetch(setting, name, SMALL_FILES).name if is_hub_id(name) else None


def fetch(setting: str, name: str, patterns: tuple[str, ...]) -> Path:
    """The folder for the value `name` of `setting`. From the hub, only files that match `patterns` are downloaded."""
    path = Path(name).expanduser()
    if path.is_dir():
        _refuse_gguf(setting, name, [file.name for file in path.iterdir()])
        return path
    # llama.cpp and vLLM name one file of a repository as owner/name-GGUF:Q4_K_M.
    if name.lower().endswith(".gguf") or "gguf:" in name.lower():
        raise _gguf_error(setting, name)
    if path.is_file():
        raise ConfigError(f"{setting} is the file {name}; give the folder that holds it, and {missing_config(setting)}")
    if not is_hub_id(name):
        raise ConfigError(
            f"{setting} is {name}, and there is no such folder; give a folder, or a hub id such as owner/name"
        )
    return _download(setting, name, patterns)


def tensor_names(setting: str, name: str) -> list[str]:
    """From a checkpoint's index or its files' headers, so no weights are downloaded. It may have none."""
    folder = fetch(setting, name, SMALL_FILES)
    on_hub = _repository(name).files if is_hub_id(name) else []
    has_index = (folder / INDEX_FILE).exists()
    if not (has_index or any(file.endswith(".safetensors") for file in on_hub or os.listdir(folder))):
        return []
    files = weight_files(folder, on_hub)
    if has_index and files != [folder / "model.safetensors"]:
        return list(ConfigFile(folder / INDEX_FILE).section("weight_map").values)
    names: list[str] = []
    for file in files:
        if file.exists():
            names += TensorFiles(file, headers_only=True).names()
        elif on_hub:
            names += _names_on_hub(setting, name, folder.name, file.name)
    return names


@cache
def _names_on_hub(setting: str, name: str, commit: str, file: str) -> tuple[str, ...]:
    from huggingface_hub import parse_safetensors_file_metadata

    with _explained(setting, name):
        return tuple(parse_safetensors_file_metadata(name.partition("@")[0], file, revision=commit).tensors)


def _gguf_error(setting: str, name: str) -> ConfigError:
    return ConfigError(
        f"{setting} is {name}, which is in GGUF, and Coppice reads only safetensors; "
        "use the original release, or one in FP8, GPTQ or AWQ"
    )


def _refuse_gguf(setting: str, name: str, files: list[str]) -> None:
    suffixes = {Path(file).suffix.lower() for file in files}
    if ".gguf" in suffixes and ".safetensors" not in suffixes:
        raise _gguf_error(setting, name)


class _Repository:
    """One commit of a hub repository."""

    def __init__(self, name: str) -> None:
        from huggingface_hub import model_info

        self._id, _, revision = name.partition("@")
        self._revision = revision or None  # the commit, once anything has been fetched
        self.files: list[str] = []
        self._no_answer: Exception | None = None
        # Only the cache is used if this fails. `snapshot_download` would wait for the hub with no time limit.
        try:
            siblings = model_info(self._id, revision=self._revision, timeout=10).siblings
            self.files = [file.rfilename for file in siblings or []]
        except Exception as error:
            self._no_answer = error

    def _snapshot(self, patterns: tuple[str, ...], **options: Any) -> Any:
        from huggingface_hub import errors, snapshot_download

        options |= {"allow_patterns": list(patterns), "local_files_only": self._no_answer is not None}
        try:
            return snapshot_download(self._id, revision=self._revision, **options)
        except errors.LocalEntryNotFoundError as error:
            raise (self._no_answer or error) from None

    def download(self, setting: str, patterns: tuple[str, ...]) -> Path:
        _refuse_gguf(setting, self._id, self.files)
        folder = Path(self._snapshot(SMALL_FILES))
        self._revision = folder.name
        if patterns == SMALL_FILES:
            return folder
        if patterns == WEIGHT_FILES:
            patterns = self._weight_files(folder)
        lacking = [] if self._no_answer else [f for f in self._snapshot(patterns, dry_run=True) if f.will_download]
        if not lacking:
            return Path(self._snapshot(patterns))
        size = sum(file.file_size for file in lacking)
        _check_room(f"{setting} is {self._id}", size, folder.parents[1])
        log.info("downloading %.1f GB of %s; if this is interrupted, finished files are kept", size / 1e9, self._id)
        return Path(self._snapshot(patterns, tqdm_class=None if sys.stderr.isatty() else _logged_bar()))

    def _weight_files(self, folder: Path) -> tuple[str, ...]:
        if (folder / INDEX_FILE).exists():
            shards = map(glob.escape, self._shards(folder / INDEX_FILE))
            return *shards, "model.safetensors", HEAD_FILE  # that one file goes before an index
        top_level = [file for file in self.files if file.endswith(".safetensors") and "/" not in file]
        if top_level and not any(file.startswith("model") for file in top_level):
            return *map(glob.escape, top_level), HEAD_FILE
        return WEIGHT_FILES

    def _shards(self, path: Path) -> list[str]:
        index = ConfigFile(path)
        shards = sorted({str(shard) for shard in index.section("weight_map").values.values()})
        if not shards:
            raise index.refuse("weight_map", "is missing; use another revision")
        for shard in shards:
            if self.files and shard not in self.files:
                raise index.refuse("weight_map", f"names {shard}, which {self._id} lacks; use another revision")
        return shards


def _check_room(subject: str, size: int, repository: Path) -> None:
    """`repository` is its folder in the hub's cache."""
    room = shutil.disk_usage(repository).free
    for unfinished in repository.glob("blobs/*.incomplete"):  # another rank is fetching the same files
        with suppress(FileNotFoundError):
            room += unfinished.stat().st_size
    if size > room:
        raise ConfigError(
            f"{subject}, which needs {size / 1e9:.1f} GB more, and the disk of {repository.parent} has "
            f"{room / 1e9:.1f} GB free; make room there, or {_MOVE_CACHE}"
        )


def _logged_bar() -> type:
    """Progress as lines of the log, for where there is no terminal."""
    from huggingface_hub.utils import tqdm

    class LoggedBar(tqdm):
        def __init__(self, **options: Any) -> None:
            super().__init__(**options | {"disable": True})
            self._counts_files = "unit" not in options  # the other bars count bytes

        def update(self, n: float | None = 1) -> None:
            if self._counts_files:
                self.n += n
                log.info("downloaded %d of %d files", self.n, self.total)

    return LoggedBar


_repository = cache(_Repository)


@cache
def _download(setting: str, name: str, patterns: tuple[str, ...]) -> Path:
    from huggingface_hub.utils import disable_progress_bars

    if not sys.stderr.isatty():
        disable_progress_bars()
    with _explained(setting, name):
        return _repository(name).download(setting, patterns)


@contextmanager
def _explained(setting: str, name: str) -> Iterator[None]:
    """Whatever goes wrong with the hub becomes a ConfigError that says what to do."""
    from huggingface_hub import constants, errors

    hub_id, _, revision = name.partition("@")
    try:
        yield
        return
    except errors.GatedRepoError:
        page = f"https://huggingface.co/{hub_id}"
        fix = f"it is gated: accept its terms at {page}, then run `hf auth login` or set HF_TOKEN"
    except errors.RevisionNotFoundError:
        field = "revision" if setting == "model" else f"{setting}_revision"
        fix = f"it has no revision {revision}; set {field} to one of its branches, tags or commits"
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        fix = "no folder or hub repository has that name; check the spelling, and set HF_TOKEN if it is private"
    except ConfigError:
        raise
    except Exception as error:  # the HTTP library's own errors have no base in common with the hub's
        # By its text, since the Xet client is native code that passes on no errno.
        if fault := next((text for text in map(os.strerror, _DISK_FAULTS) if text in str(error)), None):
            fix = f"it cannot be stored in {constants.HF_HUB_CACHE} ({fault}); mend that, or {_MOVE_CACHE}"
        else:
            fix = f"it could not be downloaded ({error}); check the name and the network, or give a folder"
    raise ConfigError(f"{setting} is {name}, but {fix}")
