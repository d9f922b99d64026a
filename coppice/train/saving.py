"""Writing a run's files on a disk that may fill up."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError

from ..errors import ConfigError


@contextmanager
def saving(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError, RuntimeError) as error:  # the last is torch's, which does not name the cause
        free = shutil.disk_usage(next(folder for folder in path.parents if folder.exists())).free
        raise ConfigError(
            f"{path} cannot be written ({error}), and its disk has {free / 2**30:.1f} GiB free; "
            "make room, and repeat the command"
        ) from None
