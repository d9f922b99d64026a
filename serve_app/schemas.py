"""Request bodies. Unknown fields are ignored, unless they are known to change the output."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from coppice import RequestError, SamplingParams

from .errors import ApiError

MOST_CHOICES = 128
# Fields of other servers that this one does not honour, with the values that ask for nothing.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "tools": ([],),
    "functions": ([],),
    "tool_choice": ("none", "auto"),
    "response_format": ({"type": "text"},),
    "logprobs": (False,),
    "top_logprobs": (0,),
    "prompt_logprobs": (),
    "logit_bias": ({},),
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "repetition_penalty": (1,),
    "min_p": (0,),
    "min_tokens": (0,),
    "echo": (False,),
    "suffix": ("",),
    "best_of": (1,),
    "use_beam_search": (False,),
    "modalities": (["text"],),
    "audio": (),
    "structured_outputs": (),
    "guided_json": (),
    "guided_regex": (),
    "guided_choice": (),
    "guided_grammar": (),
    "allowed_token_ids": (),
    "bad_words": ([],),
    "truncate_prompt_tokens": (),
    "chat_template": (),
    "continue_final_message": (False,),
    "add_generation_prompt": (True,),
    "include_stop_str_in_output": (False,),
    "skip_special_tokens": (True,),
    "thinking_token_budget": (),
    "reasoning_effort": (),
}


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False, extra="allow")


class StreamOptions(_Strict):
    include_usage: bool | None = None


class Generation(_Strict):
    model: str | None = None
    max_tokens: int | None = Field(None, ge=1)
    temperature: float | None = Field(None, ge=0)
    top_p: float | None = Field(None, gt=0, le=1)
    top_k: int | None = Field(None, ge=-1)
    seed: int | None = None
    n: int | None = Field(None, ge=1, le=MOST_CHOICES)
    stop: list[Annotated[str, Field(min_length=1, max_length=1024)]] | None = Field(None, max_length=64)
    stop_token_ids: list[int] | None = None
    ignore_eos: bool | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None

    @field_validator("stop", mode="before")
    @classmethod
    def _listed(cls, value: Any) -> Any:
        return ([value] if value else []) if isinstance(value, str) else value

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            parsed = cls.model_validate_json(body)
        except ValidationError as error:
            first = error.errors()[0]
            field = ".".join(map(str, first["loc"]))
            raise ApiError(
                400, f"{field or 'the body'}: {first['msg'].removeprefix('Value error, ')}", field or None
            ) from None
        for name, value in (parsed.model_extra or {}).items():
            # `logprobs: 0` asks for the chosen tokens' log-probabilities, though 0 == False.
            asks = value not in _UNSUPPORTED.get(name, (value,)) or (name == "logprobs" and value is not False)
            if asks and value is not None:
                raise RequestError(name, "is not supported; leave it out", "unsupported_parameter")
        return parsed

    def sampling(self, defaults: SamplingParams, choice: int) -> SamplingParams:
        return SamplingParams(
            max_tokens=self.max_tokens,
            temperature=defaults.temperature if self.temperature is None else self.temperature,
            top_k=defaults.top_k if self.top_k is None else max(self.top_k, 0),
            top_p=self.top_p or defaults.top_p,
            seed=None if self.seed is None else self.seed + choice,
            stop_token_ids=tuple(self.stop_token_ids or ()),
            ignore_eos=bool(self.ignore_eos),
        )


class Message(_Strict):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | None = None

    @field_validator("content", mode="before")
    @classmethod
    def _joined(cls, value: Any) -> Any:
        if not isinstance(value, list):
            return value
        for part in value:
            if not (isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)):
                kind = part.get("type") if isinstance(part, dict) else type(part).__name__
                raise ValueError(
                    f'a part of type {kind!r} cannot be read; send only {{"type": "text", "text": ...}} parts'
                )
        return "\n".join(part["text"] for part in value)

    @model_validator(mode="after")
    def _has_content(self) -> Self:
        if self.content is None and self.role != "assistant":
            raise ValueError(f"a {self.role} message needs content")
        return self

    def for_template(self) -> dict[str, Any]:
        extra = {name: value for name, value in (self.model_extra or {}).items() if value is not None}
        return {**extra, "role": "system" if self.role == "developer" else self.role, "content": self.content or ""}


class ChatRequest(Generation):
    messages: list[Message] = Field(min_length=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    chat_template_kwargs: dict[str, Any] | None = None

    @model_validator(mode="after")
    def _one_limit(self) -> Self:
        self.max_tokens = self.max_completion_tokens or self.max_tokens
        return self


class CompletionRequest(Generation):
    prompt: list[Any]  # of strings, or of token id lists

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
