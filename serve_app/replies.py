"""Running a request's choices, and the JSON of their replies."""

import asyncio
import json
import time
import uuid
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from typing import Any

from coppice import Delta, Request, SamplingParams
from coppice.text import Tokenizer

from .errors import ApiError
from .transcript import Transcript

Generate = Callable[[Request], AsyncGenerator[Delta, None]]


def _event(data: dict[str, Any]) -> str:
    return f"data: {json.dumps(data)}\n\n"


class Reply:
    """The reply to /v1/completions."""

    ID_PREFIX, WHOLE, CHUNK = "cmpl", "text_completion", "text_completion"

    def __init__(
        self,
        model: str,
        tokenizer: Tokenizer,
        prompts: Sequence[list[int]],
        samplings: Sequence[SamplingParams],
        stops: Sequence[str],
    ) -> None:
        identity = f"{self.ID_PREFIX}-{uuid.uuid4().hex}"
        self._head = {"id": identity, "created": int(time.time()), "model": model}
        self._prompt_tokens = sum(map(len, prompts))
        choices = [(prompt, sampling) for prompt in prompts for sampling in samplings]
        self.requests = [Request(f"{identity}-{i}", *choice) for i, choice in enumerate(choices)]
        self._transcripts = [Transcript(tokenizer, stops) for _ in choices]

    def _whole_text(self, text: str) -> dict[str, Any]:
        return {"text": text}

    def _piece_of_text(self, text: str, first: bool) -> dict[str, Any]:
        return {"text": text}

    def _usage(self) -> dict[str, int]:
        prompt, completion = self._prompt_tokens, sum(transcript.tokens for transcript in self._transcripts)
        return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}

    async def _pieces(self, generate: Generate) -> AsyncGenerator[tuple[int, str, str | None], None]:
        """(choice, text, finish reason) as they come. Closing this ends every choice, which frees its slot."""
        queue: asyncio.Queue[tuple[int, str, str | None] | Exception] = asyncio.Queue()

        async def follow(index: int, transcript: Transcript) -> None:
            try:
                async with aclosing(generate(self.requests[index])) as deltas:
                    while not transcript.finish_reason:
                        text = transcript.feed(await anext(deltas))
                        if text or transcript.finish_reason:
                            queue.put_nowait((index, text, transcript.finish_reason))
            except Exception as error:
                queue.put_nowait(error)

        tasks = [asyncio.create_task(follow(*pair)) for pair in enumerate(self._transcripts)]
        try:
            unfinished = len(tasks)
            while unfinished:
                piece = await queue.get()
                if isinstance(piece, Exception):
                    raise ApiError(503, f"generation failed: {piece}; send the request again") from piece
                unfinished -= piece[2] is not None
                yield piece
        finally:
            for task in tasks:
                task.cancel()

    async def whole(self, generate: Generate) -> dict[str, Any]:
        texts: list[list[str]] = [[] for _ in self.requests]
        async with aclosing(self._pieces(generate)) as pieces:
            async for index, text, _ in pieces:
                texts[index].append(text)
        choices = [
            {
                "index": i,
                **self._whole_text("".join(texts[i])),
                "logprobs": None,
                "finish_reason": transcript.finish_reason,
            }
            for i, transcript in enumerate(self._transcripts)
        ]
        return {**self._head, "object": self.WHOLE, "choices": choices, "usage": self._usage()}

    async def events(self, generate: Generate, with_usage: bool) -> AsyncGenerator[str, None]:
        head, begun = {**self._head, "object": self.CHUNK}, set()
        try:
            async with aclosing(self._pieces(generate)) as pieces:
                async for index, text, reason in pieces:
                    choice = {
                        "index": index,
                        **self._piece_of_text(text, index not in begun),
                        "logprobs": None,
                        "finish_reason": reason,
                    }
                    begun.add(index)
                    yield _event({**head, "choices": [choice]})
            if with_usage:
                yield _event({**head, "choices": [], "usage": self._usage()})
        except ApiError as error:
            yield _event(error.body())
        yield "data: [DONE]\n\n"


class ChatReply(Reply):
    """The reply to /v1/chat/completions."""

    ID_PREFIX, WHOLE, CHUNK = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def _whole_text(self, text: str) -> dict[str, Any]:
        return {"message": {"role": "assistant", "content": text}}

    def _piece_of_text(self, text: str, first: bool) -> dict[str, Any]:
        return {"delta": {"role": "assistant", "content": text} if first else {"content": text}}
