"""An engine whose cache holds no tensors, so that long prompts cost nothing."""

import random

from coppice import Engine, Request, SamplingParams
from coppice.pair import resolve
from tests.engines import deltas_of
from tests.simulator import Simulator


def simulated(model, pages, host_mib, lookahead=0, **settings):
    """A page takes 1 MiB, and a snapshot 2."""
    size = host_mib if host_mib == "auto" else host_mib / 1024
    config = model.config(**{"host_cache_gb": size, "tree_nodes": 4, "max_num_batched_tokens": 4096} | settings)
    return Engine(config, _executor=Simulator(resolve(config), pages, lookahead, random.Random(0)))


def cached(engine, prompt, count=1):
    return deltas_of(engine, Request("a", prompt, SamplingParams(max_tokens=count, ignore_eos=True)))[0][
        0
    ].cached_tokens
