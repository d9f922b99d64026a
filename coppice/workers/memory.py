"""How many pages the cache can have."""

from collections import defaultdict
from collections.abc import Sequence

from coppice_kernels.layouts import PAGE_SIZE, pages_for

from ..errors import ConfigError
from ..pair import Pair
from ..steps.reports import CacheSize, MemoryReport

LATE_CUDA_BYTES = 2**28  # what CUDA takes after the cache is sized, for the kernels' code and for each graph's nodes
_LEAST_CACHED_CONTEXTS = 4  # so that one conversation does not evict another while memory lies unused


def pages_that_fit(reports: Sequence[MemoryReport]) -> int:
    """Target and drafter share page ids, so the fullest device decides."""
    by_device: dict[str, list[MemoryReport]] = defaultdict(list)
    for report in reports:
        by_device[report.device].append(report)
    counts = []
    for sharing in by_device.values():
        spare = min(report.spare_bytes for report in sharing)
        working = sum(report.working_bytes for report in sharing)
        page_bytes = sum(report.page_bytes for report in sharing)
        counts.append((spare - working) // max(page_bytes, 1))
    return max(min(counts), 0)


def size_cache(pair: Pair, reports: Sequence[MemoryReport]) -> CacheSize:
    """As many pages as fit and can be of use. Raises ConfigError if they cannot hold `max_model_len` tokens."""
    config = pair.config
    length = pair.capacity.longest
    contexts = config.max_num_seqs
    if config.enable_prefix_caching:
        contexts = max(contexts, _LEAST_CACHED_CONTEXTS)
    useful = contexts * pages_for(length)
    pages = config.num_gpu_blocks_override or min(pages_that_fit(reports), useful)

    room = pages * PAGE_SIZE
    if room < (config.max_model_len or 1):
        if config.num_gpu_blocks_override:
            fix = "raise num_gpu_blocks_override"
        else:
            fix = "raise gpu_memory_utilization, or lower max_num_seqs or max_num_batched_tokens"
        raise ConfigError(f"max_model_len is {length} and the cache has room for {room} tokens; lower it, or {fix}")
    return CacheSize(pages, min(length, room))
