"""What goes into the engine and what comes out."""

import math
from dataclasses import dataclass
from typing import Literal

from .errors import RequestError

MOST_STOP_TOKENS = 32
FinishReason = Literal["stop", "length"]


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    max_tokens: int | None = None  # None fills the context
    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0  # 0 is off
    top_p: float = 1.0
    seed: int | None = None  # None draws one
    stop_token_ids: tuple[int, ...] = ()
    ignore_eos: bool = False

    def __post_init__(self) -> None:
        if self.max_tokens is not None and self.max_tokens < 1:
            raise RequestError("max_tokens", f"is {self.max_tokens}; it must be at least 1")
        if not 0 <= self.temperature < math.inf:
            raise RequestError("temperature", f"is {self.temperature}; it must be 0 or more")
        if self.top_k < 0:
            raise RequestError("top_k", f"is {self.top_k}; it must be a count, or 0 for no limit")
        if not 0 < self.top_p <= 1:
            raise RequestError("top_p", f"is {self.top_p}; it must be above 0 and at most 1")


@dataclass(frozen=True)
class Request:
    id: str
    prompt_token_ids: list[int]
    sampling: SamplingParams = SamplingParams()


@dataclass(frozen=True)
class Delta:
    """The tokens that one step gave one request."""

    request_id: str
    token_ids: list[int]
    finish_reason: FinishReason | None
    nodes: int  # the size of the round's tree, or 0 for a token from prefill


@dataclass(frozen=True)
class RequestLimits:
    """What a running engine can take."""

    vocab_size: int
    max_model_len: int
    eos_token_ids: tuple[int, ...]

    def stop_tokens(self, sampling: SamplingParams) -> frozenset[int]:
        return frozenset(sampling.stop_token_ids).union(() if sampling.ignore_eos else self.eos_token_ids)

    def check(self, request: Request) -> None:
        prompt, sampling = request.prompt_token_ids, request.sampling
        if not prompt:
            raise RequestError("prompt", "is empty; give at least one token")
        for name, ids in (("prompt", prompt), ("stop_token_ids", sampling.stop_token_ids)):
            for token in (min(ids), max(ids)) if ids else ():
                if not 0 <= token < self.vocab_size:
                    raise RequestError(name, f"holds token id {token}; ids run from 0 to {self.vocab_size - 1}")
        if len(self.stop_tokens(sampling)) > MOST_STOP_TOKENS:
            raise RequestError(
                "stop_token_ids", f"may hold at most {MOST_STOP_TOKENS} ids, the model's end tokens included"
            )
        room = self.max_model_len - len(prompt)
        limit = f"this model's maximum context length is {self.max_model_len} tokens and the prompt has {len(prompt)}"
        if room < 1:
            raise RequestError(
                "prompt", f"{limit}, which leaves no room to answer; shorten it", "context_length_exceeded"
            )
        if (sampling.max_tokens or 0) > room:
            raise RequestError(
                "max_tokens",
                f"{limit}, so {sampling.max_tokens} more do not fit; ask for at most {room} or shorten the prompt",
                "context_length_exceeded",
            )
