"""One HTTP request's engine requests, run side by side. Every API's reply is written from this."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import replace
from typing import Any, NamedTuple

from coppice import Delta, Request, RequestError
from coppice.request import RequestLimits
from coppice.text.calls.form import Piece
from coppice.text.conversation_log import ConversationLog
from coppice.text.tokenizer import Tokenizer

from ..resume import Generate, GivenUpError
from .chat.template import Prompt
from .errors import CRASHES_ENGINE, ApiError
from .metrics import Metrics
from .transcript import Transcript

KEEP_ALIVE_SECONDS = 10.0


class Update(NamedTuple):
    """What one delta gave one choice."""

    choice: int  # its index
    pieces: list[Piece]
    finish_reason: str | None
    delta: Delta
    used: int  # how many of the delta's tokens count; the others came after a stop string


class Choice:
    def __init__(self, request: Request, prompt: Prompt, tokenizer: Tokenizer, stops: Sequence[str]) -> None:
        self.request = request
        self.cached_tokens = 0
        self.answered = prompt.answered
        self.transcript = Transcript(tokenizer, prompt, stops, request.sampling.min_tokens)


class Run:
    def __init__(
        self, identity: str, model: str, tokenizer: Tokenizer, choices: list[Choice], n: int, grammar_field: str
    ) -> None:
        """Each prompt has `n` choices in a row."""
        self.id = identity
        self.model = model
        self.tokenizer = tokenizer
        self.choices = choices
        self._prompts = choices[::n]  # one choice for each prompt, which is counted once
        self._grammar_field = grammar_field
        self._rounds: list[int] = []  # how many rounds gave at least 1 token, at least 2, and so on
        self.prompt_tokens = sum(len(choice.request.prompt_token_ids) for choice in self._prompts)

    async def try_grammar(self, limits: RequestLimits) -> None:
        """Raises RequestError unless the grammar, which all the choices share, is safe to give to the engine."""
        sampling = self.choices[0].request.sampling
        if not sampling.constrained:
            return
        verdict = limits.judge.fault(sampling.grammar)
        if fault := await asyncio.shield(asyncio.wrap_future(verdict)):
            raise RequestError(self._grammar_field, fault)
        for choice in self.choices:
            choice.request = replace(choice.request, grammar_is_tried=True)

    @property
    def cached_tokens(self) -> int:
        return sum(choice.cached_tokens for choice in self._prompts)

    @property
    def output_tokens(self) -> int:
        return sum(choice.transcript.tokens for choice in self.choices)

    @property
    def reasoning_tokens(self) -> int:
        return sum(choice.transcript.reasoning_tokens for choice in self.choices)

    def speculation(self) -> dict[str, Any]:
        rounds, *deeper = self._rounds or [0]
        mean = round(sum(self._rounds) / max(rounds, 1), 4)
        return {"rounds": rounds, "tokens_per_round": mean, "accepted_by_depth": deeper}

    def _update(self, index: int, delta: Delta) -> Update:
        choice = self.choices[index]
        transcript = choice.transcript
        before = choice.transcript.tokens
        if not choice.answered:  # the engine always draws one token
            delta = replace(delta, token_ids=[], logprobs=None, finish_reason="length")
        if before == 0:
            choice.cached_tokens = delta.cached_tokens
        if delta.nodes:
            self._rounds += [0] * (len(delta.token_ids) - len(self._rounds))
            for depth in range(len(delta.token_ids)):
                self._rounds[depth] += 1
        pieces = transcript.feed(delta)
        if transcript.finish_reason == "error":
            raise RequestError(
                self._grammar_field, "the output reached a limit of the grammar; simplify the schema", "grammar_limit"
            )
        return Update(index, pieces, transcript.finish_reason, delta, transcript.tokens - before)

    async def updates(
        self, generate: Generate, metrics: Metrics, log: ConversationLog | None
    ) -> AsyncGenerator[Update | None, None]:
        """All choices' updates as they come, and None every so often, as a cue to keep a stream alive.

        Closing this generator ends every choice, which frees its slot.
        """
        queue: asyncio.Queue[Update | Exception | None] = asyncio.Queue()
        starting = asyncio.Lock()

        async def relay(index: int, choice: Choice) -> None:
            watch = metrics.watch(choice.request)
            reason = None
            output: list[int] = []
            try:
                async with starting:  # sending a prompt holds up the event loop, so other streams go between
                    await asyncio.sleep(0)
                async with aclosing(generate(choice.request)) as deltas:
                    while not reason:
                        delta = await anext(deltas)
                        watch.see(delta)
                        update = self._update(index, delta)
                        queue.put_nowait(update)
                        output += delta.token_ids[: update.used]
                        reason = update.finish_reason
                        can_train = output and not choice.request.images  # the log holds tokens alone
                        if reason and log and can_train:
                            log.write(choice.request, output)
            except Exception as error:
                reason = reason or "error"
                queue.put_nowait(error)
            finally:
                watch.close(reason or "abort")

        async def tick() -> None:
            while True:
                await asyncio.sleep(KEEP_ALIVE_SECONDS)
                queue.put_nowait(None)

        tasks = [asyncio.create_task(relay(index, choice)) for index, choice in enumerate(self.choices)]
        tasks.append(asyncio.create_task(tick()))
        try:
            unfinished = len(self.choices)
            while unfinished:
                update = await queue.get()
                if isinstance(update, RequestError):
                    raise ApiError.from_request_error(update)
                if isinstance(update, GivenUpError):
                    message = f"generation failed: {update}; see the server's log"
                    raise ApiError(503, message, code=CRASHES_ENGINE) from update
                if isinstance(update, Exception):
                    raise ApiError(503, f"generation failed: {update}; send the request again") from update
                if update and update.finish_reason:
                    unfinished -= 1
                yield update
        finally:
            for task in tasks:
                task.cancel()
