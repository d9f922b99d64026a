"""`learned_dir`: a whole drafter in the usual format, whose head is replaced as better ones are learnt."""

import hashlib
import json
import os
import shutil
from pathlib import Path

from safetensors import safe_open
from torch import Tensor

from ...errors import ConfigError
from ...models.drafter_spec import LEARNT_FIELD, WEAVER_FIELD, HeadSpec
from ...weights.config_file import ConfigFile
from ...weights.hub import HEAD_FILE, INDEX_FILE
from ...weights.tensor_files import weight_files
from ...weights.writing import replacing, write_config, write_weights

_SAMPLED_BYTES = 2**20


def fingerprint(files: list[Path]) -> str:
    """From both ends of each file, which is enough to tell drafters apart."""
    digest = hashlib.sha256()
    for path in files:
        with path.open("rb") as file:
            digest.update(file.read(_SAMPLED_BYTES))
            file.seek(max(path.stat().st_size - _SAMPLED_BYTES, 0))
            digest.update(file.read())
    return digest.hexdigest()


def tenants_of(head_file: Path) -> frozenset[str]:
    """Those whose text a saved head has learnt from. A file that does not say is from before there were tenants."""
    with safe_open(head_file, "pt") as file:
        return frozenset(json.loads((file.metadata() or {}).get("tenants", '[""]')))


def write_learnt_head(head_file: Path, tensors: dict[str, Tensor], storage: str, tenants: frozenset[str]) -> None:
    """For its owner alone: a new file takes its folder's mode."""
    head_file.parent.mkdir(mode=0o700, exist_ok=True)
    write_weights(head_file, tensors, storage, tenants=json.dumps(sorted(tenants)))


class LearnedFolder:
    """Raises ConfigError if the folder cannot be written, or holds anything but what was learnt for this drafter."""

    def __init__(self, learned_dir: str, drafter: Path) -> None:
        self._path = Path(learned_dir).expanduser()
        self._source = drafter
        self._weights = weight_files(self._source)
        self._fingerprint = fingerprint(self._weights)
        self.head_file = self._path / HEAD_FILE
        try:
            self._path.mkdir(mode=0o700, parents=True, exist_ok=True)
            is_empty = all(file.name == "lost+found" or file.suffix == ".partial" for file in self._path.iterdir())
            if not os.access(self._path, os.W_OK):
                raise PermissionError(0, "it is read-only")
        except OSError as error:
            raise ConfigError(
                f"learned_dir is {self._path}, which cannot be used ({error.strerror}); give a writable folder"
            ) from None
        saved = ConfigFile.if_present(self._path / "config.json")
        if not is_empty and saved.get(LEARNT_FIELD) != self._fingerprint:
            raise ConfigError(
                f"learned_dir is {self._path}, which holds files that were not learnt for this drafter; "
                "give a new or empty folder"
            )
        try:
            self._make_head_private()
        except OSError as error:
            raise ConfigError(
                f"learned_dir is {self._path}, whose head cannot be made private ({error.strerror}); "
                "give a folder of your own"
            ) from None

    def _make_head_private(self) -> None:
        """It can hint at what was asked. A new file takes its folder's mode."""
        for path, mode in ((self.head_file.parent, 0o700), (self.head_file, 0o600)):
            if path.exists():
                path.chmod(mode)

    def save(self, head: HeadSpec, tensors: dict[str, Tensor], tenants: frozenset[str]) -> None:
        """Each file appears whole. The config claims the folder first, and the head comes last."""
        self._path.mkdir(mode=0o700, parents=True, exist_ok=True)
        values = ConfigFile(self._source / "config.json").values | {"coppice_head": head.fields()}
        values.pop(WEAVER_FIELD, None)  # that head is not copied
        write_config(self._path, values | {"coppice_format_version": 1, LEARNT_FIELD: self._fingerprint})
        for source in (*self._weights, *self._source.glob(INDEX_FILE)):
            if not (self._path / source.name).exists():
                with replacing(self._path / source.name) as partial:
                    shutil.copyfile(source, partial)
        write_learnt_head(self.head_file, tensors, "bfloat16", tenants)
