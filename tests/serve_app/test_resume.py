"""Which requests outlive a replica's death. The replica here is a toy that some prompts kill."""

import asyncio
from collections import Counter

import pytest

from coppice import Delta, Request, SamplingParams
from serve_app import resume
from serve_app.resume import GivenUpError, NotTakenError, Resumer

POISON = -1
LENGTH = 200


class Replica:
    """Each token is its own position. `kills(position, rounds)` says when a prompt that starts with POISON strikes."""

    def __init__(self, kills, refusals=0):
        self.kills, self.deaths, self.refusals, self.down_for = kills, 0, refusals, 0

    async def generate(self, request):
        if self.down_for:
            self.down_for -= 1
            raise NotTakenError("down")
        life, start = self.deaths, request.resumed_tokens
        for position in range(start, LENGTH):
            await asyncio.sleep(0)
            if self.deaths == life and request.prompt_token_ids[0] == POISON and self.kills(position, position - start):
                self.deaths += 1
                self.down_for = self.refusals
            if self.deaths != life:
                raise RuntimeError("died")
            yield Delta(request.id, [position], "length" if position == LENGTH - 1 else None, int(position > start))


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(resume, "_RETRY_SECONDS", 0)
    monkeypatch.setattr(resume, "_HANDOVER_SECONDS", 0)


async def outcome(resumer, first_token):
    request = Request(str(first_token), [first_token], SamplingParams(seed=0))
    try:
        tokens = [token async for delta in resumer.generate(request) for token in delta.token_ids]
    except GivenUpError:
        return "given up"
    return "whole" if tokens == list(range(LENGTH)) else tokens


def outcomes(replica, first_tokens):
    async def run():
        resumer = Resumer(replica.generate, 600)
        return await asyncio.gather(*(outcome(resumer, token) for token in first_tokens))

    return asyncio.run(run())


@pytest.mark.parametrize("place", [0, 2, 5])
@pytest.mark.parametrize("refusals", [0, 7])
@pytest.mark.parametrize(
    "kills",
    [lambda *_: True, lambda _, rounds: rounds == 1, lambda position, _: position >= 50],
    ids=["in prefill", "in a round", "late"],
)
def test_a_request_that_kills_two_replicas_fails_and_its_neighbours_finish(kills, refusals, place):
    replica, prompts = Replica(kills, refusals), [1, 2, 3, 4, 5]
    prompts.insert(place, POISON)
    assert outcomes(replica, prompts) == ["given up" if token == POISON else "whole" for token in prompts]
    assert replica.deaths == 2


def test_one_that_kills_only_after_some_rounds_is_found_too_and_no_other_is_blamed():
    replica = Replica(lambda _, rounds: rounds == 3)
    assert outcomes(replica, [POISON, 1, 2, 3]) == ["given up", "whole", "whole", "whole"] and replica.deaths == 3


def test_several_such_requests_cost_one_more_death_each():
    replica = Replica(lambda _, rounds: rounds == 1)
    assert Counter(outcomes(replica, [1, POISON, 2, POISON, POISON, 3])) == {"given up": 3, "whole": 3}
    assert replica.deaths == 4


def test_a_suspect_whose_client_leaves_holds_up_no_one():
    async def run():
        replica = Replica(lambda *_: True, refusals=10**9)
        resumer = Resumer(replica.generate, 600)
        leaving = [asyncio.create_task(outcome(resumer, token)) for token in (1, 2, POISON)]
        while replica.down_for in (0, 10**9):
            await asyncio.sleep(0)
        newcomer = asyncio.create_task(outcome(resumer, 3))
        for task in reversed(leaving):
            task.cancel()
        replica.down_for = 0
        assert await asyncio.wait_for(newcomer, 60) == "whole"

    asyncio.run(run())
