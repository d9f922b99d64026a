"""The CUDA driver's calls that torch does not offer. They use the context that torch has made."""

from typing import Any


def bindings() -> Any:
    """They come with torch's CUDA builds, so a CPU install does not have them."""
    from cuda.bindings import driver

    return driver


def call(name: str, *arguments: Any) -> Any:
    error, *results = getattr(bindings(), name)(*arguments)
    if error:
        raise RuntimeError(f"{name} failed with {error.name}")
    return results[0] if results else None


def write_word(address: int, value: int) -> Any:
    """For `queue_words`. Whoever reads the word sees it only after all that the stream has written before."""
    step = bindings().CUstreamBatchMemOpParams()
    step.operation = bindings().CUstreamBatchMemOpType.CU_STREAM_MEM_OP_WRITE_VALUE_32
    step.writeValue.address, step.writeValue.value = address, value % 2**32
    return step


def await_word(address: int, value: int, *, or_later: bool = False) -> Any:
    """For `queue_words`. Holding a stream takes no multiprocessor, and the other streams go on."""
    step, flags = bindings().CUstreamBatchMemOpParams(), bindings().CUstreamWaitValue_flags
    step.operation = bindings().CUstreamBatchMemOpType.CU_STREAM_MEM_OP_WAIT_VALUE_32
    step.waitValue.address, step.waitValue.value = address, value % 2**32
    step.waitValue.flags = flags.CU_STREAM_WAIT_VALUE_GEQ if or_later else flags.CU_STREAM_WAIT_VALUE_EQ
    return step


def queue_words(stream: int, steps: list[Any]) -> None:
    """Write and wait for 32-bit words, in this order."""
    call("cuStreamBatchMemOp", stream, len(steps), steps, 0)


def queue_copy(stream: int, target: int, source: int, size: int) -> None:
    call("cuMemcpyAsync", target, source, size, stream)
