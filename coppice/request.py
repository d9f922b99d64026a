"""What goes into the engine and what comes out."""

import math
import struct
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from numbers import Integral
from typing import Literal, NamedTuple

import numpy as np

from .errors import RequestError
from .grammar.constraint import CallMarks
from .grammar.judge import Judge, judge_for
from .vision.places import Image
from .vision.spec import VisionSpec

MOST_STOP_TOKENS = 32
MOST_LOGPROBS = 20
FinishReason = Literal["stop", "length", "error"]  # error: the grammar could not go on


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    max_tokens: int | None = None  # None fills the context
    min_tokens: int = 0  # before which no stop token is drawn
    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0  # 0 is off
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None  # None or -1 draws one
    stop_token_ids: tuple[int, ...] = ()
    ignore_eos: bool = False
    presence_penalty: float = 0.0  # these two count the output
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0  # counts the prompt too
    logit_bias: Mapping[int, float] = field(default_factory=dict, hash=False)
    logprobs: int | None = None  # how many of the likeliest tokens to report beside each drawn one
    grammar: str | None = None  # in llguidance's Lark syntax, where `start: %json {...}` is a JSON schema
    reasoning_end: str | None = None  # the output starts as reasoning, which this text ends; the grammar binds after it
    thinking_token_budget: int | None = None  # tokens after which `reasoning_end` is forced
    call_marks: CallMarks | None = None  # if the reasoning may hold tool calls, inside which that is never done
    tree_nodes: int | None = None  # 1 is no speculation; None leaves it to the engine

    def __post_init__(self) -> None:
        if self.seed == -1:  # as in vLLM and llama.cpp
            object.__setattr__(self, "seed", None)
        most_tokens = self.max_tokens or math.inf
        budget = self.thinking_token_budget
        for name, holds, rule in (
            ("max_tokens", self.max_tokens is None or self.max_tokens >= 1, "at least 1"),
            ("min_tokens", 0 <= self.min_tokens <= most_tokens, "from 0 to max_tokens"),
            ("temperature", 0 <= self.temperature < math.inf, "0 or more"),
            ("top_k", self.top_k >= 0, "a count, or 0 for no limit"),
            ("top_p", 0 < self.top_p <= 1, "above 0 and at most 1"),
            ("min_p", 0 <= self.min_p <= 1, "from 0 to 1"),
            ("presence_penalty", -2 <= self.presence_penalty <= 2, "from -2 to 2"),
            ("frequency_penalty", -2 <= self.frequency_penalty <= 2, "from -2 to 2"),
            ("repetition_penalty", 0.01 <= self.repetition_penalty <= 100, "from 0.01 to 100"),
            ("logprobs", 0 <= (self.logprobs or 0) <= MOST_LOGPROBS, f"from 0 to {MOST_LOGPROBS}"),
            ("thinking_token_budget", budget is None or budget >= 0, "0 or more"),
            ("thinking_token_budget", budget is None or self.reasoning_end, "given along with reasoning_end"),
            ("tree_nodes", self.tree_nodes is None or self.tree_nodes >= 1, "at least 1"),
        ):
            if not holds:
                raise RequestError(name, f"is {getattr(self, name)}; it must be {rule}")
        for token, bias in self.logit_bias.items():
            if not -100 <= bias <= 100:
                raise RequestError("logit_bias", f"is {bias} for token {token}; it must be from -100 to 100")

    @property
    def penalised(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1)

    @property
    def constrained(self) -> bool:
        return self.grammar is not None or self.thinking_token_budget is not None


@dataclass(frozen=True)
class Request:
    id: str
    prompt_token_ids: list[int]
    sampling: SamplingParams = field(default_factory=SamplingParams)
    # The prompt's last tokens that are earlier output, when a request is resumed. Penalties, `min_tokens`, the grammar
    # and the thinking budget count them as output; `max_tokens` does not.
    resumed_tokens: int = 0
    stable_tokens: int | None = None  # how much of the prompt the next turn will repeat; by default all of it
    turn_start: int = 0  # a shorter prefix that later turns will repeat, if the template is going to rewrite the rest
    cache_salt: str = ""  # only requests with the same salt share cached prefixes
    tenant: str = ""  # an opaque digest of the API key, or "" with none; nothing cached or learnt crosses tenants
    priority: int = 0  # a lower one passes a higher one in the queue, as in vLLM
    trace: bool = False  # report each round's tree
    grammar_is_tried: bool = False  # another process's `Judge` has passed it, so this one's need not
    images: tuple[Image, ...] = ()  # in order; `ImageReader.place` makes them and the prompt that goes with them
    score_prompt: bool = False  # report `sampling.logprobs` for the prompt too, for which no cached prefix can be used


class Logprobs(NamedTuple):
    """For one token, from the model's own logits: before bias, penalties, grammar and temperature."""

    chosen: float
    top: list[tuple[int, float]]  # (token, log-probability), the likeliest first


class Tree(NamedTuple):
    tokens: list[int]  # the root's is the token before the round
    parents: list[int]  # the root is its own
    path: list[int]  # the accepted nodes, the root first

    def accepted(self) -> "Tree":
        """The path alone, as a tree of one branch."""
        nodes = list(range(len(self.path)))
        return Tree([self.tokens[node] for node in self.path], [0, *nodes[:-1]], nodes)


class Reuse(NamedTuple):
    """How a prompt met the prefix cache, in tokens."""

    from_host: int  # of the cached tokens, those that the device alone would not have given
    from_disk: int  # and those that the device and host memory together would not have
    parted_at: int  # where it leaves the cached prefix that it follows longest, to within a page


class Times(NamedTuple):
    """In seconds, by the engine's clock."""

    since_last: float  # since the request's last delta, or its arrival
    step: float  # of that, the step that gave this delta; the rest went to other steps
    queued: float | None = None  # in a request's first delta: from its arrival to its first step
    verifying: float | None = None  # of a step that was a round alone: the target's part, on its device


@dataclass(frozen=True)
class Delta:
    """The tokens that one step gave one request."""

    request_id: str
    token_ids: list[int]
    finish_reason: FinishReason | None
    nodes: int  # the size of the round's tree, or 0 for a token from prefill
    cached_tokens: int = 0  # of the prompt; set in a request's first delta
    logprobs: list[Logprobs] | None = None  # one for each token, if asked for
    tree: Tree | None = None  # if asked for
    prompt_logprobs: list[Logprobs] | None = None  # in the first delta, if asked for: of all tokens but the first
    reuse: Reuse | None = None  # in a request's first delta
    times: Times | None = field(default=None, compare=False)


@dataclass(frozen=True)
class RequestLimits:
    """What a running engine can take."""

    vocab_size: int
    max_model_len: int
    eos_token_ids: tuple[int, ...]
    most_nodes: int = 1
    model: str = ""  # whose tokenizer grammars are compiled for
    vision: VisionSpec | None = None  # None if it serves no images

    def stop_tokens(self, sampling: SamplingParams) -> frozenset[int]:
        return frozenset(sampling.stop_token_ids).union(() if sampling.ignore_eos else self.eos_token_ids)

    @property
    def judge(self) -> Judge:
        return judge_for(self.model, self.vocab_size, self.eos_token_ids)

    def _check_images(self, request: Request) -> None:
        if self.vision is None:
            raise RequestError("images", "need a vision tower, and this engine has loaded none; send text alone")
        earliest = 0
        for image in request.images:
            covered = request.prompt_token_ids[image.start : image.end]
            if image.start < earliest or covered != [self.vision.image_token_id] * image.tokens:
                raise RequestError("images", "do not lie on the prompt's image tokens; use `ImageReader.place`")
            earliest = image.end

    def check(self, request: Request) -> np.ndarray:
        """As `check_fields`. A new grammar is tried too, in another process, which can take seconds."""
        prompt = self.check_fields(request)
        needs_trial = request.sampling.constrained and not request.grammar_is_tried
        if needs_trial and (fault := self.judge.fault(request.sampling.grammar).result()):
            raise RequestError("grammar", fault)
        return prompt

    def _checked_ids(self, name: str, ids: Collection[int]) -> np.ndarray:
        """Each pass of Python's over a long conversation would delay its first token by a millisecond."""
        with suppress(struct.error):
            array = np.frombuffer(struct.pack(f"{len(ids)}I", *ids), np.uint32)
            if array.max(initial=0) < self.vocab_size:
                return array
        token = next(token for token in ids if not (isinstance(token, Integral) and 0 <= token < self.vocab_size))
        raise RequestError(name, f"holds token id {token!r}; ids run from 0 to {self.vocab_size - 1}")

    def check_fields(self, request: Request) -> np.ndarray:
        """All but the grammar. Returns the prompt as an array."""
        prompt = request.prompt_token_ids
        sampling = request.sampling
        if not prompt:
            raise RequestError("prompt", "is empty; give at least one token")
        if not 0 <= request.resumed_tokens < len(prompt):
            raise RequestError("resumed_tokens", f"is {request.resumed_tokens}; it must be below the prompt's length")
        array = self._checked_ids("prompt", prompt)
        self._checked_ids("stop_token_ids", sampling.stop_token_ids)
        self._checked_ids("logit_bias", sampling.logit_bias)
        if request.score_prompt and sampling.logprobs is None:
            raise RequestError("score_prompt", "needs logprobs; set that to 0 or more")
        if request.images:
            self._check_images(request)
        if len(self.stop_tokens(sampling)) > MOST_STOP_TOKENS:
            raise RequestError(
                "stop_token_ids", f"may hold at most {MOST_STOP_TOKENS} ids, the model's end tokens included"
            )
        if (sampling.tree_nodes or 1) > self.most_nodes:
            raise RequestError(
                "tree_nodes", f"is {sampling.tree_nodes}; this server's largest tree has {self.most_nodes}"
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
        return array
