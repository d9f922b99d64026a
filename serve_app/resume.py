"""Carrying requests over a replica's death, without letting one of them kill replica after replica.

Any request that a replica held when it died may be the cause. So these *suspects* resume one at a time, each until it
has come through a round, while the others and new requests wait. If the replica dies again, the suspect whose turn it
was is given up.
"""

import asyncio
import logging
import math
import time
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import replace
from itertools import count

from coppice import Delta, Request, RequestError

from .stopping import StoppingError

Generate = Callable[[Request], AsyncGenerator[Delta, None]]
MOST_DEATHS = 8  # for a request that is cleared every time
_RETRY_SECONDS = 0.5
_HANDOVER_SECONDS = 0.05  # for the suspect before to leave the engine
log = logging.getLogger(__name__)


class NotTakenError(RuntimeError):
    """The replica was down before the request reached it, so the request is not the cause."""


class GivenUpError(RuntimeError):
    """The request seems to crash the engine, so it should not be sent again."""


def _continued(request: Request, output: list[int], attempt: int) -> Request:
    """The request for the rest of the answer."""
    left = None
    if request.sampling.max_tokens:
        left = request.sampling.max_tokens - len(output)
    # min_tokens counts the earlier output too, yet may not exceed max_tokens. Where it would, the engine is given no
    # limit, and `_capped` applies it instead.
    engine_can_limit = left and left >= request.sampling.min_tokens
    sampling = replace(request.sampling, max_tokens=left if engine_can_limit else None)
    prompt = request.prompt_token_ids + output
    return replace(
        request, id=f"{request.id}/{attempt}", prompt_token_ids=prompt, sampling=sampling, resumed_tokens=len(output)
    )


def _capped(delta: Delta, left: int) -> Delta:
    """The delta, cut to the `left` tokens that the request may still have."""
    count = len(delta.token_ids)
    ends_there_anyway = count == left and delta.finish_reason is not None
    if count < left or ends_there_anyway:
        return delta
    logprobs = delta.logprobs and delta.logprobs[:left]
    return replace(delta, token_ids=delta.token_ids[:left], logprobs=logprobs, finish_reason="length")


def _rounds_to_clear(deaths: int) -> int:
    """More after each death, which finds a request that crashes the engine only every so many rounds."""
    return min(4 ** (deaths - 1), 64)


class _Suspects:
    """The requests whose replica died, until each has had its turn."""

    def __init__(self) -> None:
        self.none_left = asyncio.Event()
        self.none_left.set()
        self.last_token = 0.0  # when one of them last got one
        self._count = 0
        self._turn = asyncio.Lock()

    async def take_turn(self) -> None:
        self._count += 1
        self.none_left.clear()
        try:
            await self._turn.acquire()
        except asyncio.CancelledError:
            self._leave()
            raise

    def end_turn(self) -> None:
        self._turn.release()
        self._leave()

    def _leave(self) -> None:
        self._count -= 1
        if not self._count:
            self.none_left.set()


class _Answer:
    """One request, over all its attempts."""

    def __init__(self, request: Request, suspects: _Suspects, seconds: float) -> None:
        self._request = request
        self._suspects = suspects
        self._seconds = seconds
        self._output: list[int] = []
        self._deaths = 0
        self._rounds_owed = 0  # above 0 while it is this suspect's turn
        self._lost_at: float | None = None  # set from a failure until the next token
        self._cause = ""

    def _seconds_left(self) -> float:
        if self._lost_at is None:
            return math.inf
        return max(self._lost_at, self._suspects.last_token) + self._seconds - time.monotonic()

    async def deltas(self, generate: Generate) -> AsyncGenerator[Delta, None]:
        try:
            for attempt in count():
                if not self._rounds_owed:
                    await self._suspects.none_left.wait()
                try:
                    async with aclosing(self._attempt(generate, attempt)) as deltas:
                        async for delta in deltas:
                            yield delta
                    if delta.finish_reason:
                        return
                except (RequestError, StoppingError):
                    raise
                except Exception as error:
                    await self._recover(error)
        finally:
            if self._rounds_owed:
                self._suspects.end_turn()

    async def _attempt(self, generate: Generate, attempt: int) -> AsyncGenerator[Delta, None]:
        """It ends with the answer, or early to leave the engine to the next suspect."""
        most_tokens = self._request.sampling.max_tokens
        async with aclosing(generate(_continued(self._request, self._output, attempt))) as deltas:
            while True:
                async with asyncio.timeout(self._lost_at and self._seconds_left()):
                    delta = await anext(deltas)
                if attempt and most_tokens:
                    delta = _capped(delta, most_tokens - len(self._output))
                self._output += delta.token_ids
                self._lost_at = None
                makes_way = self._rounds_owed and self._clears(delta) and not self._suspects.none_left.is_set()
                yield delta
                if delta.finish_reason or makes_way:
                    return

    def _clears(self, delta: Delta) -> bool:
        """Counts a delta of this suspect's turn. True if the turn is now over."""
        self._suspects.last_token = time.monotonic()
        came_from_a_round = delta.nodes > 0
        if came_from_a_round:
            self._rounds_owed -= 1
        if not self._rounds_owed:
            self._suspects.end_turn()
        return not self._rounds_owed

    async def _recover(self, error: Exception) -> None:
        """Returns when it is time for the next attempt, or raises if there is to be none."""
        waited_in_vain = self._lost_at is not None and isinstance(error, TimeoutError)
        if self._lost_at is None:
            log.warning("request %s lost its replica: %s", self._request.id, error)
            self._lost_at = time.monotonic()
            self._cause = str(error) or type(error).__name__
        pause = _RETRY_SECONDS
        if not waited_in_vain and not isinstance(error, NotTakenError):
            self._deaths += 1
            if self._rounds_owed or self._deaths == MOST_DEATHS:
                log.error("request %s is given up, as the engine failed %d times on it", self._request.id, self._deaths)
                raise GivenUpError(f"the engine failed {self._deaths} times on this request ({self._cause})") from error
            await self._suspects.take_turn()
            self._rounds_owed = _rounds_to_clear(self._deaths)
            pause = max(self._lost_at + _RETRY_SECONDS - time.monotonic(), _HANDOVER_SECONDS)
        if self._seconds_left() <= pause:
            raise RuntimeError(f"{self._cause}; no replica took over within {self._seconds:g} s") from error
        await asyncio.sleep(pause)


class Resumer:
    """One for all of a server's requests."""

    def __init__(self, generate: Generate, seconds: float) -> None:
        """A request fails once `seconds` have passed since its replica died, with no token for it or any suspect."""
        self._generate = generate
        self._seconds = seconds
        self._suspects = _Suspects()

    def generate(self, request: Request) -> AsyncGenerator[Delta, None]:
        """After a failure the request is sent again, with the output so far added to the prompt.

        Noise depends only on the seed and the position, so the text goes on as it would have.
        """
        assert request.sampling.seed is not None
        return _Answer(request, self._suspects, self._seconds).deltas(self._generate)
