"""The disk tier's files. Each holds one worker's part of one entry: a header, and its tensors' bytes, compressed.

A hole pads every file to the length that it would have if nothing could be saved. So the engine knows each file's
length beforehand, and can tell from a folder's listing which ones were cut off.
"""

import fcntl
import mmap
import os
import struct
import zlib
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

VERSION = 2
_MAGIC = b"coppice-prefix\0\0"
_HEADER = struct.Struct(
    "<16sII"
)  # the magic, the version, and a CRC-32 of the file's name and then of all that follows
_BLOSC_HEADER_BYTES = 16
EXTRA_BYTES = _HEADER.size + _BLOSC_HEADER_BYTES  # a file's length beyond that of its tensors
_HUGE_PAGE = 2**21


@cache
def codec() -> Any:
    """It gathers the high bytes of 16-bit numbers, which take few values, into whole blocks of Zstandard's."""
    from numcodecs import Blosc  # an engine with no disk tier runs without it

    return Blosc("zstd", clevel=1, shuffle=Blosc.SHUFFLE, blocksize=2**18, typesize=2)


def _header(path: Path, *content: bytes | memoryview) -> bytes:
    checksum = zlib.crc32(path.name.encode())
    for piece in content:
        checksum = zlib.crc32(piece, checksum)
    return _HEADER.pack(_MAGIC, VERSION, checksum)


def compress(data: Tensor) -> bytes:
    return codec().encode(data.numpy())


def write(path: Path, compressed: bytes, size: int) -> None:
    """`size` is that of the tensors. A write that is cut off leaves a file that `read` refuses."""
    hole = bytes(_BLOSC_HEADER_BYTES + size - len(compressed))
    path.unlink(missing_ok=True)
    try:
        with open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(_header(path, compressed, hole))
            file.write(compressed)
            file.truncate(EXTRA_BYTES + size)
    except OSError:
        path.unlink(missing_ok=True)
        raise


def _read_whole(descriptor: int, size: int) -> memoryview:
    """Straight from the disk into huge pages, which lets the kernel make few requests and no copy."""
    memory = mmap.mmap(-1, (size // _HUGE_PAGE + 1) * _HUGE_PAGE, mmap.MAP_PRIVATE)
    with suppress(OSError):  # both only make the read faster, and not every kernel or file system has them
        memory.madvise(mmap.MADV_HUGEPAGE, 0, size // _HUGE_PAGE * _HUGE_PAGE)
    with suppress(OSError):
        fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_DIRECT)
    os.readv(descriptor, [memoryview(memory)[: size + -size % mmap.PAGESIZE]])
    return memoryview(memory)[:size]


def read(path: Path, size: int) -> Tensor:
    """Raises OSError unless the file is our own user's, of this version, whole, and still under its first name."""
    # Opening a pipe would otherwise wait for a writer.
    with open(path, "rb", buffering=0, opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
        status = os.fstat(file.fileno())
        if status.st_uid != os.geteuid():
            raise OSError(f"{path} belongs to another user")
        if status.st_size != EXTRA_BYTES + size:
            raise OSError(f"{path} has the wrong size")
        whole = _read_whole(file.fileno(), status.st_size)
    header, content = whole[: _HEADER.size], whole[_HEADER.size :]
    if header != _header(path, content):
        raise OSError(f"{path} is damaged, or of another version")
    data = torch.from_numpy(np.empty(size, np.uint8))  # numpy asks for huge pages, which are quicker to fill
    if size:
        codec().decode(content, data.numpy())
    return data
