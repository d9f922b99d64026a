"""The disk tier's files. Each holds one worker's part of one entry: a header, and then the bytes of its tensors."""

import fcntl
import mmap
import os
import struct
import zlib
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

VERSION = 1
_MAGIC = b"coppice-prefix\0\0"
_HEADER = struct.Struct("<16sII")  # the magic, the version, and a CRC-32 of the file's name and then of the bytes
HEADER_BYTES = _HEADER.size
_HUGE_PAGE = 2**21


def _header(path: Path, data: Tensor) -> bytes:
    return _HEADER.pack(_MAGIC, VERSION, zlib.crc32(data.numpy().data, zlib.crc32(path.name.encode())))


def write(path: Path, data: Tensor) -> None:
    """A write that is cut off leaves a file that `read` refuses."""
    path.unlink(missing_ok=True)
    try:
        with open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(_header(path, data))
            file.write(data.numpy().data)
    except OSError:
        path.unlink(missing_ok=True)
        raise


def _read_whole(descriptor: int, size: int) -> Tensor:
    """Straight from the disk into huge pages, which lets the kernel make few requests and no copy."""
    unit = _HUGE_PAGE if size >= _HUGE_PAGE else mmap.PAGESIZE  # a mapping of whole huge pages also starts on one
    memory = mmap.mmap(-1, size + -size % unit, mmap.MAP_PRIVATE)
    with suppress(OSError):  # both only make the read faster, and not every kernel or file system has them
        memory.madvise(mmap.MADV_HUGEPAGE, 0, size // _HUGE_PAGE * _HUGE_PAGE)
    with suppress(OSError):
        fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_DIRECT)
    os.readv(descriptor, [memoryview(memory)[: size + -size % mmap.PAGESIZE]])
    return torch.frombuffer(memory, dtype=torch.uint8, count=size)


def read(path: Path, size: int) -> Tensor:
    """Raises OSError unless the file is our own user's, of this version, whole, and still under its first name."""
    # Opening a pipe would otherwise wait for a writer.
    with open(path, "rb", buffering=0, opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
        status = os.fstat(file.fileno())
        if status.st_uid != os.geteuid():
            raise OSError(f"{path} belongs to another user")
        if status.st_size != HEADER_BYTES + size:
            raise OSError(f"{path} has the wrong size")
        header, data = _read_whole(file.fileno(), status.st_size).split([HEADER_BYTES, size])
    if header.numpy().tobytes() != _header(path, data):
        raise OSError(f"{path} is damaged, or of another version")
    return data
