"""How a device's spare memory is shared between the cache's pages and unpacked copies of the weights."""

from collections import defaultdict
from collections.abc import Sequence

from coppice_kernels.layouts import PAGE_SIZE, pages_for

from ..errors import ConfigError
from ..pair import Pair
from ..steps.reports import CacheSize, MemoryReport

LATE_CUDA_BYTES = 2**28  # what CUDA takes after the cache is sized, for the kernels' code and for each graph's nodes
_LEAST_CACHED_CONTEXTS = 4  # so that one conversation does not evict another while memory lies unused
_AMPLE_TOKENS = 6 * 65_536  # six agents' conversations. Beyond that, faster rounds are worth more than more pages


def _by_device(reports: Sequence[MemoryReport]) -> list[list[MemoryReport]]:
    by_device: dict[str, list[MemoryReport]] = defaultdict(list)
    for report in reports:
        by_device[report.device].append(report)
    return list(by_device.values())


def _spare_bytes(sharing: Sequence[MemoryReport]) -> int:
    return min(report.spare_bytes for report in sharing) - sum(report.working_bytes for report in sharing)


def _page_bytes(sharing: Sequence[MemoryReport]) -> int:
    return max(sum(report.page_bytes for report in sharing), 1)


def pages_that_fit(reports: Sequence[MemoryReport]) -> int:
    """Target and drafter share page ids, so the fullest device decides."""
    return max(min(_spare_bytes(sharing) // _page_bytes(sharing) for sharing in _by_device(reports)), 0)


def _bytes_for_unpacked(reports: Sequence[MemoryReport], pages: int) -> int:
    """For each rank, of what that many pages leave over."""
    limits = []
    for sharing in _by_device(reports):
        if wanted := [report.unpackable_bytes for report in sharing if report.unpackable_bytes]:
            limits += [max(wanted), (_spare_bytes(sharing) - pages * _page_bytes(sharing)) // len(wanted)]
    return max(min(limits, default=0), 0)


def size_cache(pair: Pair, reports: Sequence[MemoryReport]) -> CacheSize:
    """As many pages as fit and can be of use. Raises ConfigError if they cannot hold `max_model_len` tokens."""
    config = pair.config
    length = pair.capacity.longest
    contexts = config.max_num_seqs
    if config.enable_prefix_caching:
        contexts = max(contexts, _LEAST_CACHED_CONTEXTS)
    useful = contexts * pages_for(length)
    ample = config.num_gpu_blocks_override or min(pages_for(max(length, _AMPLE_TOKENS)), useful)
    unpacked = _bytes_for_unpacked(reports, ample)
    reports = [
        report._replace(working_bytes=report.working_bytes + min(unpacked, report.unpackable_bytes))
        for report in reports
    ]
    pages = config.num_gpu_blocks_override or min(pages_that_fit(reports), useful)

    room = pages * PAGE_SIZE
    if room < (config.max_model_len or 1):
        if config.num_gpu_blocks_override:
            fix = "raise num_gpu_blocks_override"
        elif not any(report.on_gpu for report in reports):
            fix = "set num_gpu_blocks_override, since on CPU the cache takes only a small share of memory by itself"
        else:
            fix = "raise gpu_memory_utilization, or lower max_num_seqs or max_num_batched_tokens"
            fix += ", or stop other programs that hold the device's memory"
        raise ConfigError(f"max_model_len is {length} and the cache has room for {room} tokens; lower it, or {fix}")
    return CacheSize(pages, min(length, room), unpacked)
