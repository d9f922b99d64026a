"""The disk tier's files. Each holds one worker's shard of one entry: a header, and then the bytes of its tensors."""

import os
import struct
import zlib
from pathlib import Path

from torch import Tensor

VERSION = 1
_MAGIC = b"coppice-prefix\0\0"
_HEADER = struct.Struct("<16sII")  # the magic, the version, and a CRC-32 of the file's name and then of the bytes
HEADER_BYTES = _HEADER.size


def make_folder(folder: Path) -> None:
    """Raises OSError unless it then exists, and is our own user's."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if folder.stat().st_uid != os.geteuid() or not os.access(folder, os.R_OK | os.W_OK):
        raise PermissionError(0, f"{folder} is read-only, or belongs to another user")


def _header(path: Path, data: Tensor) -> bytes:
    return _HEADER.pack(_MAGIC, VERSION, zlib.crc32(data.numpy().data, zlib.crc32(path.name.encode())))


def write(path: Path, data: Tensor) -> None:
    """A write that is cut off leaves a file that `read` refuses."""
    make_folder(path.parent)  # it may be deleted at any time
    path.unlink(missing_ok=True)
    try:
        with open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(_header(path, data))
            file.write(data.numpy().data)
    except OSError:
        path.unlink(missing_ok=True)
        raise


def read(path: Path, data: Tensor) -> None:
    """Fill `data`. Raises OSError unless the file is our user's, of this version, whole, and under its first name."""
    # Opening a pipe would otherwise wait for a writer.
    with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
        status = os.fstat(file.fileno())
        if status.st_uid != os.geteuid():
            raise OSError(f"{path} belongs to another user")
        if status.st_size != HEADER_BYTES + data.nbytes:
            raise OSError(f"{path} has the wrong size")
        header = file.read(HEADER_BYTES)
        file.readinto(data.numpy().data)
    if header != _header(path, data):
        raise OSError(f"{path} is damaged, or of another version")
