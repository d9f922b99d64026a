"""Conversations that take turns on a cache too small for them."""

from typing import NamedTuple

from coppice import Engine, Request, SamplingParams
from coppice.engine.executor import LocalExecutor
from coppice.pair import resolve
from coppice.request import Reuse
from coppice.workers.group import Workers
from tests.checkpoints import random_prompt
from tests.engines import deltas_of, tokens_of

ROOM_FOR_FOUR = {"num_gpu_blocks_override": 4 * 6, "prefix_snapshots": 5}


class Turn(NamedTuple):
    prompt: list[int]
    answer: list[int]
    cached: int
    reuse: Reuse
    rounds: list  # each one's tokens, and the drafter's first guesses, which a lost context would change


def ask(engine, prompt, count=8, **options):
    request = Request("a", prompt, SamplingParams(max_tokens=count, ignore_eos=True), trace=True, **options)
    (deltas,) = deltas_of(engine, request)
    rounds = [(delta.token_ids, delta.tree and delta.tree.tokens[:3]) for delta in deltas]
    return Turn(prompt, tokens_of(deltas), deltas[0].cached_tokens, deltas[0].reuse, rounds)


def take_turns(engine):
    """Twelve conversations of three turns, with a short side request after each turn."""
    histories = [random_prompt(170 + 3 * number, seed=number) for number in range(12)]
    turns = []
    for _ in range(3):
        for history in histories:
            turns.append(ask(engine, history + random_prompt(20, seed=100 + len(turns))))
            history[:] = turns[-1].prompt + turns[-1].answer + random_prompt(20, seed=200 + len(turns))
            ask(engine, random_prompt(70, seed=300 + len(turns)), count=2)
    return turns


def share_found(turns):
    """Of the whole pages that the turn before had computed."""
    reusable = [(len(turn.prompt) + len(turn.answer) - 1) // 64 * 64 for turn in turns[:-12]]
    return sum(min(turn.cached, tokens) for turn, tokens in zip(turns[12:], reusable, strict=True)) / sum(reusable)


def served(config, *prompts, **options):
    """The last turn of a server that starts, answers and stops."""
    workers = Workers.load(resolve(config))
    engine = Engine(config, _executor=LocalExecutor(workers))
    *_, turn = (ask(engine, prompt, **options) for prompt in prompts)
    workers.flush()
    return turn
