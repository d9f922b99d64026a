"""How many ranks a server takes when it is not told: as many as it needs, or two where that is faster than one."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from ..errors import ConfigError
from ..models.shards import possible_sizes
from ..pair import Pair
from .memory import Fit, fewest_cards
from .projection import Link, nearest_card, on_meta, project, project_prefill

# The load that decides is an agent's turn.
_CONTEXT, _NEW_TOKENS, _ROUNDS, _NODES = 32_768, 1024, 100, 32
_LEAST_GAIN = 1.05  # the projection is no finer
_FREE_LINK = Link(0, 0, float("inf"))


class Choice(NamedTuple):
    fit: Fit
    reason: str


def choose_ranks(pair: Pair, gpus: Sequence[int], find_link: Callable[[], Link]) -> Choice:
    """`gpus` are the bytes of each card. `find_link` is called only if its answer can matter, and may be slow."""
    least = fewest_cards(pair, gpus)
    size = least.pair.config.tensor_parallel_size
    reaches = "is the least that holds" if least.tokens == least.wanted_tokens else "comes nearest to holding"
    reason = f"on {len(gpus)} GPUs {reaches} the model and {least.wanted_tokens:,} tokens of context"

    def choice(fit: Fit, reason: str) -> Choice:
        size = fit.pair.config.tensor_parallel_size
        return Choice(fit, f"tensor_parallel_size is not set, so it will be {size}, which {reason}")

    if size > 1 or len(gpus) < 2 or 2 not in possible_sizes(pair.target.stack):
        return choice(least, reason)
    try:
        two = Fit(pair.with_config(replace(pair.config, tensor_parallel_size=2)), gpus)
    except ConfigError:  # a quantised checkpoint's groups cannot be cut for every size
        return choice(least, reason)
    card = nearest_card(min(gpus[:2]))
    one_rank, two_ranks = on_meta(least.pair), on_meta(two.pair)

    def turn_ms(link: Link | None) -> float:
        workers = two_ranks if link else one_rank
        context, nodes = min(_CONTEXT, least.wanted_tokens), _NODES if workers.drafter else 1
        rounds = _ROUNDS * sum(project(workers, card, link, nodes, context).values())
        return rounds + project_prefill(workers, card, link, _NEW_TOKENS, context)

    alone = turn_ms(None)
    if two.tokens < least.tokens or alone / turn_ms(_FREE_LINK) < _LEAST_GAIN:
        return choice(least, reason)
    try:
        gain = alone / turn_ms(find_link())
    except ConfigError as error:
        return choice(least, f"{reason}. Two might be faster, but {error}")
    if gain < _LEAST_GAIN:
        return choice(least, f"{reason}. Over this link, two are projected to be {gain:.2f} times as fast")
    return choice(two, f"over this link is projected to be {gain:.2f} times as fast as 1")
