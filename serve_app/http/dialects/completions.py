"""OpenAI's /v1/completions, and what /v1/chat/completions has in common with it."""

import json
import time
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from pydantic import Field, field_validator

from coppice import RequestError, SamplingParams
from coppice.request import MOST_LOGPROBS, Logprobs, RequestLimits, Tree
from coppice.text.calls.grammars import Grammar

from ..chat.template import Prompt, Template
from ..errors import ApiError
from ..limits import MOST_BATCH_BYTES, MOST_CHOICES, MOST_PROMPT_SCORES
from ..run import Run, Update
from ..tree_labels import tree_labels
from .bodies import Generation
from .formats import ResponseFormat
from .replies import Json, Reply
from .strict import StopStrings, Strict

_DONE = "data: [DONE]\n\n"


def finite(logprob: float) -> float:
    return logprob if logprob > -9999 else -9999.0  # JSON has no infinity


def scored(updates: Iterable[Update]) -> Iterator[tuple[int, Logprobs]]:
    for update in updates:
        yield from zip(update.delta.token_ids[: update.used], update.delta.logprobs or (), strict=False)


class Extras(NamedTuple):
    """What a request asks to have in its reply."""

    usage: bool  # in a stream's last chunk
    token_ids: bool


class CompletionReply(Reply):
    WHOLE = "text_completion"  # the `object` of a whole reply
    CHUNK = "text_completion"  # and of a streamed chunk

    def __init__(self, run: Run, extras: Extras) -> None:
        super().__init__(run)
        self._extras = extras
        self._unfinished = len(run.choices)
        self._head = {"id": run.id, "created": int(time.time()), "model": run.model}
        # Every chunk starts alike, so that part is serialised once, and left open for the other fields.
        self._chunk_head = f"data: {json.dumps(self._head | {'object': self.CHUNK})[:-1]}, "
        self._scores = run.choices[0].request.sampling.logprobs is not None
        self._offsets = [0] * len(run.choices)
        self._begun: set[int] = set()
        self._last: Update | None = None

    def _token(self, token: int) -> str:
        return self._run.tokenizer.token_bytes(token).decode(errors="replace")

    def _whole_output(self, updates: list[Update]) -> Json:
        return {"text": "".join(piece.text for update in updates for piece in update.pieces)}

    def _streamed_output(self, update: Update) -> Json:
        return {"text": update.pieces[0].text if update.pieces else ""}

    def _scored(self, choice: int, updates: list[Update]) -> Iterable[tuple[int, Logprobs | None]]:
        return scored(updates)

    def _by_text(self, token: int, scores: Logprobs) -> Json:
        """Parts of characters all have the same text. The likeliest keeps it, since clients look for the top score."""
        by_text: Json = {}
        for each, logprob in [*scores.top, (token, scores.chosen)]:
            by_text.setdefault(self._token(each), finite(logprob))
        return by_text

    def _logprobs(self, choice: int, updates: list[Update]) -> Json:
        lists: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for token, scores in self._scored(choice, updates):
            text = self._token(token)
            lists["tokens"].append(text)
            lists["token_logprobs"].append(finite(scores.chosen) if scores else None)
            lists["top_logprobs"].append(self._by_text(token, scores) if scores else None)
            lists["text_offset"].append(self._offsets[choice])
            self._offsets[choice] += len(text)
        return lists

    def _token_ids(self, choice: int, updates: list[Update]) -> Json:
        ids = {"token_ids": [token for update in updates for token in update.delta.token_ids[: update.used]]}
        if choice not in self._begun:
            ids["prompt_token_ids"] = self._run.choices[choice].request.prompt_token_ids
        return ids

    def _first_fields(self) -> Json:
        """Those of a whole reply, or of a stream's first chunk, beside the choices."""
        return {}

    def _choice(self, output: Json, updates: list[Update]) -> Json:
        index = updates[-1].choice
        reason = updates[-1].finish_reason
        logprobs = self._logprobs(index, updates) if self._scores else None
        ids = self._token_ids(index, updates) if self._extras.token_ids else {}
        return {"index": index, **output, "logprobs": logprobs, "finish_reason": reason, **ids}

    def _totals(self) -> Json:
        run = self._run
        usage = {
            "prompt_tokens": run.prompt_tokens,
            "completion_tokens": run.output_tokens,
            "total_tokens": run.prompt_tokens + run.output_tokens,
            "prompt_tokens_details": {"cached_tokens": run.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": run.reasoning_tokens},
        }
        return {"usage": usage, "speculation": run.speculation()}

    def _whole(self, updates: list[Update]) -> Json:
        each: list[list[Update]] = [[] for _ in self._run.choices]
        for update in updates:
            each[update.choice].append(update)
        choices = [self._choice(self._whole_output(own), own) for own in each]
        return {**self._head, "object": self.WHOLE, "choices": choices, **self._first_fields(), **self._totals()}

    def _chunk(self, fields: Json) -> str:
        return f"{self._chunk_head}{json.dumps(fields)[1:]}\n\n"

    def _drawn(self, tree: Tree) -> Json:
        tokens = [self._token(token) for token in tree.tokens]
        labels = tree_labels(tree, self._run.tokenizer.token_bytes)
        return tree._asdict() | {"tokens": tokens, "labels": labels}

    def _update(self, update: Update) -> str:
        tree = update.delta.tree
        traced = self._run.choices[0].request.trace
        if not (update.pieces or update.finish_reason or self._scores or traced or self._extras.token_ids):
            return ""
        fields: Json = {"choices": [self._choice(self._streamed_output(update), [update])]}
        if not self._begun:
            fields |= self._first_fields()
        self._begun.add(update.choice)
        self._last = update
        if traced:
            drawn = self._drawn(tree) if tree else None
            seconds = update.delta.times and round(update.delta.times.since_last, 6)
            fields["trace"] = {"tokens": update.used, "nodes": update.delta.nodes, "seconds": seconds, "tree": drawn}
        if update.finish_reason:
            self._unfinished -= 1
        is_last_chunk = self._unfinished == 0 and not self._extras.usage
        if is_last_chunk:
            fields["speculation"] = self._run.speculation()
        return self._chunk(fields)

    def _keep_alive(self) -> str:
        """Clients time the first token by the first chunk. After that, some count only chunks as signs of life."""
        if not self._last or self._last.finish_reason:
            return ": keep-alive\n\n"
        empty = self._last._replace(pieces=[], used=0)
        return self._chunk({"choices": [self._choice(self._streamed_output(empty), [empty])]})

    def _closing(self) -> str:
        return (self._chunk({"choices": [], **self._totals()}) if self._extras.usage else "") + _DONE

    def _failure(self, error: ApiError) -> str:
        return f"data: {json.dumps(error.body())}\n\n{_DONE}"


class EchoReply(CompletionReply):
    """Each choice begins with its prompt."""

    def __init__(self, run: Run, extras: Extras, texts: list[str]) -> None:
        super().__init__(run, extras)
        self._texts = texts

    def _echoed(self, choice: int) -> str:
        choices_each = len(self._run.choices) // len(self._texts)
        return "" if choice in self._begun else self._texts[choice // choices_each]

    def _whole_output(self, updates: list[Update]) -> Json:
        return {"text": self._echoed(updates[0].choice) + super()._whole_output(updates)["text"]}

    def _streamed_output(self, update: Update) -> Json:
        return {"text": self._echoed(update.choice) + super()._streamed_output(update)["text"]}

    def _scored(self, choice: int, updates: list[Update]) -> Iterator[tuple[int, Logprobs | None]]:
        if choice not in self._begun:
            prompt = self._run.choices[choice].request.prompt_token_ids
            scores = [None, *(updates[0].delta.prompt_logprobs or ())]  # nothing comes before the first token
            yield from zip(prompt, scores, strict=True)
        yield from scored(updates)


class StreamOptions(Strict):
    include_usage: bool | None = None


class Choices(Generation):
    n: int | None = Field(None, ge=1, le=MOST_CHOICES)
    stop: StopStrings = None
    response_format: ResponseFormat | None = None
    stream_options: StreamOptions | None = None
    trace: bool | None = None
    return_token_ids: bool | None = None

    @property
    def _extras(self) -> Extras:
        return Extras(bool(self.stream_options and self.stream_options.include_usage), bool(self.return_token_ids))

    def _choices_each(self) -> int:
        return self.n or 1

    def _stops(self) -> list[str]:
        return self.stop or []

    def _traced(self) -> bool:
        if self.trace and not self.stream:
            raise RequestError("trace", "is sent round by round; set stream too")
        return bool(self.trace)


class CompletionBody(Choices):
    ID_PREFIX = "cmpl-"

    prompt: list[Any]  # of strings, or of token id lists
    logprobs: int | None = Field(None, ge=0, le=MOST_LOGPROBS)
    add_special_tokens: bool | None = None
    echo: bool | None = None
    max_tokens: int | None = Field(None, ge=0)

    @field_validator("prompt", mode="before")
    @classmethod
    def _batched(cls, value: Any) -> Any:
        def is_prompt(item: Any) -> bool:
            return isinstance(item, str) or (isinstance(item, list) and all(type(token) is int for token in item))

        if is_prompt(value):
            return [value]
        if isinstance(value, list) and all(map(is_prompt, value)):
            return value
        raise ValueError("give a string, a list of token ids, or a list of either")

    @field_validator("logprobs", mode="before")
    @classmethod
    def _unasked(cls, value: Any) -> Any:
        return None if value is False else value

    def _logprobs(self) -> int | None:
        return self.logprobs

    def _most_tokens(self, prompt: Prompt, limits: RequestLimits) -> int | None:
        return self.max_tokens if prompt.answered else 1

    def _check_scores(self, tokens: int) -> None:
        if tokens * self._choices_each() * (1 + (self.logprobs or 0)) > MOST_PROMPT_SCORES:
            rule = f"the prompts' tokens times n times (logprobs + 1) may be at most {MOST_PROMPT_SCORES}"
            raise RequestError("logprobs", f"with echo, {rule}; send several requests")

    def prompts(self, template: Template) -> list[Prompt]:
        answered = self.max_tokens != 0
        if not (answered or self.echo):
            raise RequestError("max_tokens", "is 0; it must be at least 1, unless echo is set")
        if len(self.prompt) * self._choices_each() > MOST_CHOICES:
            raise RequestError("prompt", f"prompts times n may be at most {MOST_CHOICES}; send several requests")
        text_bytes = sum(len(prompt.encode()) for prompt in self.prompt if isinstance(prompt, str))
        if len(self.prompt) > 1 and text_bytes > MOST_BATCH_BYTES:
            raise RequestError("prompt", f"the texts are over {MOST_BATCH_BYTES} bytes in all; send several requests")
        tokenizer = template.tokenizer
        special = self.add_special_tokens is not False
        form = self.answer_form(self.response_format)
        rules = Grammar(tokenizer.added_id)
        held: Json = {}
        if form:
            held = {"grammar": rules.text([rules.rule(form.rule)]), "grammar_field": form.field, "mend": form.mend}
        encoded = (tokenizer.encode(p, add_special_tokens=special) if isinstance(p, str) else p for p in self.prompt)
        is_scored = bool(self.echo) and self.logprobs is not None
        prompts = [Prompt(token_ids, **held, scored=is_scored, answered=answered) for token_ids in encoded]
        if is_scored:
            self._check_scores(sum(len(prompt.token_ids) for prompt in prompts))
        return prompts

    def prepare(self, model: str, template: Template, defaults: SamplingParams, limits: RequestLimits) -> Run:
        run = super().prepare(model, template, defaults, limits)
        if self.echo:  # here the ids have been checked, and the event loop is not held up
            self.prompt = [p if isinstance(p, str) else run.tokenizer.decode(p, special=True) for p in self.prompt]
        return run

    def reply(self, run: Run) -> Reply:
        if self.echo:
            return EchoReply(run, self._extras, self.prompt)
        return CompletionReply(run, self._extras)
