"""Carrying a request over a replica's death."""

import asyncio
import logging
import secrets
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace

from coppice import Delta, Request, RequestError

from .replies import Generate

_RETRY_SECONDS = 0.5
log = logging.getLogger(__name__)


def _continued(request: Request, output: list[int], attempt: int) -> Request:
    limit = request.sampling.max_tokens
    sampling = replace(request.sampling, max_tokens=limit and limit - len(output))
    return Request(f"{request.id}/{attempt}", request.prompt_token_ids + output, sampling)


async def resuming(generate: Generate, request: Request, seconds: float) -> AsyncGenerator[Delta, None]:
    """`generate`, asked again with the output so far as prompt until `seconds` pass after a failure with no token.

    Noise depends only on the seed and the position, so the text goes on as it would have.
    """
    if request.sampling.seed is None:
        request = replace(request, sampling=replace(request.sampling, seed=secrets.randbits(63)))
    output: list[int] = []
    attempt, deadline = 0, None
    while True:
        try:
            async with aclosing(generate(_continued(request, output, attempt))) as deltas:
                while True:
                    async with asyncio.timeout(deadline and deadline - time.monotonic()):
                        delta = await anext(deltas)
                    output += delta.token_ids
                    deadline = None
                    yield delta
                    if delta.finish_reason:
                        return
        except RequestError:
            raise
        except Exception as error:
            if deadline is None:
                log.warning("request %s lost its replica: %s", request.id, error)
                deadline, cause = time.monotonic() + seconds, str(error) or type(error).__name__
            if time.monotonic() + _RETRY_SECONDS >= deadline:
                raise RuntimeError(f"{cause}; no replica took over within {seconds:g} s") from error
        attempt += 1
        await asyncio.sleep(_RETRY_SECONDS)
