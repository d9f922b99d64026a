"""Traffic for an engine that learns, and the wait for its head."""

from coppice import Request, SamplingParams, generate
from tests.checkpoints import random_prompt
from tests.engines import deltas_of

SAMPLING = SamplingParams(max_tokens=40, ignore_eos=True)


def prompts(first, count):
    return [[token % 16 for token in random_prompt(12, seed)] for seed in range(first, first + count)]


def serve(engine, first=0, count=48):
    return list(generate(engine, prompts(first, count), SAMPLING, 8))


def learn(engine):
    while engine.learn():
        pass
    return engine.counts()


def unseen(engine, count=12):
    """The answers to prompts that are not learnt from, and their rounds."""
    requests = [Request(str(i), prompt, SAMPLING, cache_salt="x") for i, prompt in enumerate(prompts(900, count))]
    answers = deltas_of(engine, *requests)
    return [[token for delta in deltas for token in delta.token_ids] for deltas in answers], sum(map(len, answers))
