"""The CUDA driver's calls that torch does not offer. They use the context that torch has made."""

from typing import Any

_AT_LEAST, _EQUAL = 0, 1  # what a stream can wait for


def bindings() -> Any:
    """They come with torch's CUDA builds, so a CPU install does not have them."""
    from cuda.bindings import driver

    return driver


def call(name: str, *arguments: Any) -> Any:
    error, *results = getattr(bindings(), name)(*arguments)
    if error:
        raise RuntimeError(f"{name} failed with {error.name}")
    return results[0] if results else None


def queue_write(stream: int, address: int, value: int) -> None:
    """A 32-bit word, which whoever reads it sees only after all that the stream has written before."""
    call("cuStreamWriteValue32", stream, address, value % 2**32, 0)


def queue_wait(stream: int, address: int, value: int, *, or_later: bool = False) -> None:
    """Hold the stream until a 32-bit word has this value. That takes no multiprocessor, and other streams go on."""
    call("cuStreamWaitValue32", stream, address, value % 2**32, _AT_LEAST if or_later else _EQUAL)


def queue_copy(stream: int, target: int, source: int, size: int) -> None:
    call("cuMemcpyAsync", target, source, size, stream)
