"""The output folder: the drafter, and under `training/` all that a run keeps until it has written one."""

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from ..errors import ConfigError
from ..models.weaver_spec import write_weaver
from ..pair import Pair
from ..weights.hub import HEAD_FILE
from ..weights.writing import write_config, write_weights
from ..workers.learning.folder import tenants_of, write_learnt_head
from .config import TrainConfig
from .saving import saving
from .student import Student

_DRAFTER_FILE = "model.safetensors"  # it goes last, since it marks a folder as finished
_WEAVER_FILE = "head/weaver.pth"


class Output:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.training = path / "training"
        self.checkpoint = self.training / "checkpoint.pt"
        self.features = self.training / "features"
        self.candidate = self.training / "candidate"  # where the trained drafter waits until it has been measured

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """For one run at a time, since two would both append to the features. It begins with an empty candidate."""
        if (self.path / _DRAFTER_FILE).exists():
            raise ConfigError(
                f"output {self.path} already holds {_DRAFTER_FILE}; choose another folder, or delete that file"
            )
        if (self.path / "config.json").exists() and not self.training.is_dir():
            raise ConfigError(
                f"output {self.path} holds a config.json that training did not write; choose another folder"
            )
        with ExitStack() as stack:
            try:
                self.training.mkdir(0o700, parents=True, exist_ok=True)  # its files reflect the users' text
                lock = os.open(self.training, os.O_RDONLY)
                stack.callback(os.close, lock)
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                self._sweep()
                self.candidate.mkdir()
            except BlockingIOError:
                raise ConfigError(
                    f"output {self.path} is in use by another run; stop that, or choose another"
                ) from None
            except OSError as error:
                raise ConfigError(f"output {self.path} cannot be written: {error}") from None
            stack.callback(self._sweep)
            yield

    def _sweep(self) -> None:
        """Of what no later run can use."""
        shutil.rmtree(self.candidate, ignore_errors=True)
        for file in self.training.glob("*.partial"):
            file.unlink()

    def write_config(self, values: dict[str, Any]) -> None:
        with saving(self.candidate):
            write_config(self.candidate, values)

    def write_candidate(self, config: TrainConfig, pair: Pair, student: Student) -> None:
        with saving(self.candidate):
            if student.head and student.drafter.spec.learnt:
                # A conversation log does not say whose its answers are, so they count as given with no key.
                tenants = tenants_of(pair.folder("drafter") / HEAD_FILE) | {""}
                write_learnt_head(self.candidate / HEAD_FILE, dict(student.head.stored()), config.storage, tenants)
            elif student.head:
                write_weights(self.candidate / HEAD_FILE, dict(student.head.stored()), config.storage)
            if student.weaver:
                write_weaver(self.candidate / _WEAVER_FILE, student.weaver.spec, student.weaver.state_dict())
            original = pair.folder("drafter") / _DRAFTER_FILE if config.freeze_drafter else None
            if original and original.exists():
                shutil.copyfile(original, self.candidate / _DRAFTER_FILE)
            else:
                write_weights(self.candidate / _DRAFTER_FILE, student.drafter_tensors(), config.storage)

    @property
    def has_candidate(self) -> bool:
        return (self.candidate / _DRAFTER_FILE).exists()

    def publish(self) -> None:
        with saving(self.path):
            for name in (HEAD_FILE, _WEAVER_FILE, "config.json", _DRAFTER_FILE):
                if (self.candidate / name).exists():
                    (self.path / name).parent.mkdir(exist_ok=True)
                    (self.candidate / name).replace(self.path / name)
        self.checkpoint.unlink(missing_ok=True)
        shutil.rmtree(self.features, ignore_errors=True)
