"""A drafter's tokens a round on held-out answers, from the engine that would serve it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ..offline import generate
from ..pair import resolve
from ..request import SamplingParams
from .answers import Answer
from .cards import running_engine
from .config import TrainConfig

MEASURED_NODES = 32
_MOST_TURNS_MEASURED = 4  # of each held-out conversation
_MOST_CONTEXT_MEASURED = 2**20  # tokens, in all
_MOST_ANSWER_MEASURED = 1024


def _measured_answers(held_out: Sequence[Sequence[Answer]]) -> list[Answer]:
    """A few turns of each conversation, as far as their prefill takes minutes and not hours."""
    by_prompt: dict[bytes, Answer] = {}  # a prompt has an answer at each temperature, and the first counts
    context = 0
    for turns in held_out:
        for answer in turns[:: -(-len(turns) // _MOST_TURNS_MEASURED)]:
            by_prompt.setdefault(answer.tokens[: answer.prompt_length].tobytes(), answer)
        context += max(len(answer.tokens) for answer in turns)
        if context >= _MOST_CONTEXT_MEASURED:
            break
    return list(by_prompt.values())


def tokens_per_round(config: TrainConfig, held_out: Sequence[Sequence[Answer]], **drafter: Any) -> float:
    """As the engine serves the drafter that these settings name: greedy, on the held-out prompts."""
    answers = _measured_answers(held_out)
    longest = max(len(answer.tokens) for answer in answers)
    settings = config.engine(**drafter, tree_nodes=MEASURED_NODES, max_model_len=longest, max_num_seqs=4)
    pair = resolve(replace(settings, host_cache_gb=0))
    if pair.drafter and config.head == "none":
        pair = replace(pair, drafter=replace(pair.drafter, head=None, weaver=None))
    prompts = [answer.tokens[: answer.prompt_length].tolist() for answer in answers]
    sampling = [SamplingParams(max_tokens=min(answer.output_length, _MOST_ANSWER_MEASURED)) for answer in answers]
    with running_engine(pair) as engine:
        rounds = [count for done in generate(engine, prompts, sampling, 4) for count in done.tokens_per_round]
    return sum(rounds) / max(len(rounds), 1)
