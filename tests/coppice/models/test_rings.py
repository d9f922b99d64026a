"""A drafter's sliding layers keep a ring of positions, and must draft just as if they kept every one."""

import pytest
import torch

from coppice import Engine, Request, SamplingParams
from coppice.engine.executor import LocalExecutor
from coppice.pair import resolve
from coppice.workers.drafters.sources.dflash import DFlashSource
from coppice.workers.group import Workers
from tests.checkpoints import random_prompt, save_drafter
from tests.drafts import draft_logits
from tests.engines import deltas_of

LONG = random_prompt(330)
# Settings, and groups of prompts. The prompts of a group are sent together. A pair is a prompt and its stable_tokens.
CASES = {
    "cold, in chunks longer than the ring": ({"max_num_batched_tokens": 300}, [[LONG], [LONG[:50:-1]]]),
    "after a hit, in a slot used since": ({"max_num_seqs": 1}, [[LONG[:200]], [random_prompt(300, 1)], [LONG]]),
    "after a hit in host memory": (
        {"num_gpu_blocks_override": 6, "prefix_snapshots": 1},
        [[LONG[:200]], [random_prompt(360, 1)], [LONG]],
    ),
    "a hit on the step after the save": ({}, [[LONG, LONG, [*LONG[:325], 1, 2]]]),
    "a hit as far before the end of its step as can be": ({}, [[(LONG[:320], 192)], [[*LONG[:192], 1]]]),
    "after a preemption": ({"num_gpu_blocks_override": 7}, [[random_prompt(182, 2), random_prompt(183, 3)]]),
}


def drafting(config, groups):
    """The logits of every draft, every delta, and the count of preemptions."""
    workers = Workers.load(resolve(config))
    engine = Engine(config, _executor=LocalExecutor(workers))
    drafter = workers.drafter
    step = drafter.step
    logits = []

    def spying_step(plan):
        tree = step(plan)
        if plan.tree_slots:
            logits.append(draft_logits(drafter, plan.tree_slots))
        return tree

    drafter.step = spying_step
    sampling = SamplingParams(max_tokens=14, ignore_eos=True)
    deltas = []
    for prompts in groups:
        pairs = [prompt if isinstance(prompt, tuple) else (prompt, None) for prompt in prompts]
        requests = [Request(str(i), prompt, sampling, stable_tokens=stable) for i, (prompt, stable) in enumerate(pairs)]
        for answer in deltas_of(engine, *requests):
            deltas += [(delta.token_ids, delta.cached_tokens) for delta in answer]
    return torch.cat(logits), deltas, engine.counts()["preemptions"], drafter.cache


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("window", [64, 70])
def test_rings_draft_as_a_whole_cache_does(hybrid, tmp_path, monkeypatch, case, window):
    settings, groups = CASES[case]
    config = hybrid.config(drafter=str(save_drafter(tmp_path, sliding_window=window)), tree_nodes=8, **settings)
    logits, deltas, preemptions, cache = drafting(config, groups)
    monkeypatch.setattr(DFlashSource, "has_rings", False)
    whole_logits, whole_deltas, _, whole_cache = drafting(config, groups)

    assert (len(cache.kv), len(whole_cache.kv)) == (1, 2)
    if not preemptions:  # on a GPU one can come before the first token, and the request then finds its own prefix
        assert any(cached for _, cached in deltas) == ("hit" in case)
    assert bool(preemptions) == ("preemption" in case)
    assert deltas == whole_deltas
    assert torch.equal(logits, whole_logits)
