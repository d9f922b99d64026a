"""What the request bodies of all the APIs share. Unknown fields are ignored, unless known to change the output."""

import secrets
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar, Literal, Self

from pydantic import Field

from coppice import Request, RequestError, SamplingParams
from coppice.request import MOST_STOP_TOKENS, RequestLimits
from coppice.text.calls.schema_work import check_schema_work

from ..chat.conversation import Conversation
from ..chat.template import Prompt, Template
from ..keys import Tenant
from ..limits import (
    MOST_BIASES,
    MOST_IMAGE_BYTES_OF_ALL_CHOICES,
    MOST_MESSAGES,
    MOST_SALT_CHARACTERS,
    MOST_TOKENS_OF_ALL_CHOICES,
    MOST_TOOLS,
    check_body,
    check_past_arguments,
    too_long,
)
from ..run import Choice, Run
from .content import readable
from .formats import FormatFields
from .replies import Reply, new_id
from .strict import Strict, Verbosity
from .thinking import ThinkingFields

# Fields of other servers that this one does not honour, with the values that ask for nothing.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("audio", "web_search_options", "prompt_logprobs", "prompt_embeds", "allowed_token_ids"), ()),
    **dict.fromkeys(("structural_tag", "guided_whitespace_pattern", "moderation"), ()),
    **dict.fromkeys(("truncate_prompt_tokens", "chat_template", "lora_path", "custom_logit_processor"), ()),
    **dict.fromkeys(("previous_response_id", "conversation", "prompt", "container", "stop_regex"), ()),
    **dict.fromkeys(("functions", "documents", "bad_words", "logits_processors", "mcp_servers", "tools"), ([],)),
    **dict.fromkeys(("echo", "use_beam_search", "include_stop_str_in_output", "no_stop_trim"), (False,)),
    **dict.fromkeys(("background", "return_token_ids", "return_tokens_as_token_ids"), (False,)),
    **dict.fromkeys(("logprobs", "top_logprobs", "continue_final_message", "add_special_tokens", "trace"), (False,)),
    **dict.fromkeys(("skip_special_tokens", "include_reasoning", "separate_reasoning"), (True,)),
    **dict.fromkeys(("best_of", "n", "length_penalty", "typical_p", "add_generation_prompt"), (1,)),
    **dict.fromkeys(("mirostat", "dry_multiplier", "xtc_probability", "top_a", "dynatemp_range"), (0,)),
    **dict.fromkeys(("function_call", "tool_choice"), ("none", "auto")),
    **dict.fromkeys(("thinking_token_budget", "reasoning_effort", "stop"), ([],)),  # on routes that do not declare them
    "response_format": ({"type": "text"},),
    "suffix": ("",),
    "modalities": (["text"],),
    "truncation": ("disabled",),
}
_DEFAULTED = ("temperature", "top_p", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty")
_ASKS_FOR_LENGTH = {"low": "Keep your answers brief.", "high": "Give thorough and detailed answers."}


class Body(Strict):
    UNSUPPORTED: ClassVar = _UNSUPPORTED

    model: str | None = None
    _tenant: Tenant

    @classmethod
    def parse(cls, body: bytes, tenant: Tenant) -> Self:
        check_body(body)
        parsed = cls.from_json(body)
        if name := parsed.unsupported_field():
            raise RequestError(name, "is not supported on this route; leave it out", "unsupported_parameter")
        parsed._tenant = tenant
        return parsed

    def field_name(self, name: str) -> str:
        """Errors name a field as the engine or a chat completion would. This gives the route's own name for it."""
        return name

    def shows_images(self, template: Template) -> bool:
        return False


class Generation(Body, FormatFields):
    """The fields of every route that generates."""

    ID_PREFIX: ClassVar[str]

    max_tokens: int | None = Field(None, ge=1)
    min_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = Field(None, ge=-1)
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[int, float] | None = Field(None, max_length=MOST_BIASES)
    seed: int | None = None
    stop_token_ids: list[int] | None = Field(None, max_length=MOST_STOP_TOKENS)
    ignore_eos: bool | None = None
    speculation: Literal["off"] | None = None
    tree_nodes: int | None = None
    cache_salt: str | None = Field(None, max_length=MOST_SALT_CHARACTERS)
    priority: int | None = Field(None, ge=-(2**63), lt=2**63)
    stream: bool | None = None

    def prompts(self, template: Template) -> list[Prompt]:
        raise NotImplementedError

    def reply(self, run: Run) -> Reply:
        raise NotImplementedError

    def _choices_each(self) -> int:
        return 1

    def _stops(self) -> list[str]:
        return []

    def _traced(self) -> bool:
        return False

    def _logprobs(self) -> int | None:
        return None

    def _most_tokens(self, prompt: Prompt, limits: RequestLimits) -> int | None:
        return self.max_tokens

    def _sampling(self, defaults: SamplingParams, prompt: Prompt, limits: RequestLimits) -> SamplingParams:
        if self.speculation and self.tree_nodes not in (None, 1):
            raise RequestError("tree_nodes", f"is {self.tree_nodes} and speculation is off; leave one out")
        given = {name: getattr(self, name) for name in _DEFAULTED if getattr(self, name) is not None}
        logit_bias = dict(self.logit_bias or {})
        if prompt.banned is not None:
            logit_bias[prompt.banned] = -100.0
        return replace(
            defaults,
            **given,
            max_tokens=self._most_tokens(prompt, limits),
            min_tokens=self.min_tokens or 0,
            seed=self.seed,
            top_k=defaults.top_k if self.top_k is None else max(self.top_k, 0),
            stop_token_ids=tuple(self.stop_token_ids or ()),
            ignore_eos=bool(self.ignore_eos),
            logit_bias=logit_bias,
            logprobs=self._logprobs(),
            # Compiled grammars are kept by their text, and the time saved must not tell of another tenant's.
            grammar=prompt.grammar and f"{prompt.grammar}\n# {self._tenant.name}",
            reasoning_end=prompt.reasoning_end,
            thinking_token_budget=prompt.thinking_budget,
            call_marks=prompt.call_marks,
            tree_nodes=1 if self.speculation else self.tree_nodes,
        )

    def prepare(self, model: str, template: Template, defaults: SamplingParams, limits: RequestLimits) -> Run:
        """Tokenises, so call it off the event loop. Any grammar is still to be tried."""
        identity = new_id(self.ID_PREFIX)
        choices: list[Choice] = []
        blamed = "response_format"  # the field that an error in the grammar is put down to
        tokens_of_all = 0  # each choice is an engine request, with its own copy of these
        for prompt in self.prompts(template):
            blamed = prompt.grammar_field if prompt.grammar else "thinking_token_budget"
            sampling = self._sampling(defaults, prompt, limits)
            request = Request(
                identity,
                prompt.token_ids,
                sampling,
                stable_tokens=prompt.stable_tokens,
                turn_start=prompt.turn_start,
                cache_salt=self.cache_salt or "",
                tenant=self._tenant.name,
                priority=self.priority or 0,
                trace=self._traced(),
                images=prompt.images,
                score_prompt=prompt.scored,
            )
            limits.check_fields(request)
            tokens_of_all += self._choices_each() * (len(prompt.token_ids) + len(sampling.logit_bias))
            if tokens_of_all > MOST_TOKENS_OF_ALL_CHOICES:
                rule = f"times the tokens of the prompts and of logit_bias may be at most {MOST_TOKENS_OF_ALL_CHOICES}"
                raise RequestError("n", f"{rule}; ask for fewer choices")
            if self._choices_each() * sum(len(image.file) for image in prompt.images) > MOST_IMAGE_BYTES_OF_ALL_CHOICES:
                rule = f"times the bytes of the images may be at most {MOST_IMAGE_BYTES_OF_ALL_CHOICES}"
                raise RequestError("n", f"{rule}; ask for fewer choices")
            for i in range(self._choices_each()):
                # Drawn here, not in the engine, since resuming and the conversation log need it.
                seed = secrets.randbits(63) if sampling.seed is None else (sampling.seed + i) % 2**63
                seeded = replace(sampling, seed=seed)
                own = replace(request, id=f"{identity}-{len(choices)}", sampling=seeded)
                choices.append(Choice(own, prompt, template.tokenizer, self._stops()))
        return Run(identity, model, template.tokenizer, choices, self._choices_each(), self.field_name(blamed))


def _check_size(chat: Conversation) -> None:
    if len(chat.messages) > MOST_MESSAGES:
        raise too_long(f"it has over {MOST_MESSAGES} messages")
    if len(chat.tools) > MOST_TOOLS:
        raise RequestError("tools", f"holds {len(chat.tools)}; send at most {MOST_TOOLS}")
    calls = (call for message in chat.messages for call in message.get("tool_calls") or ())
    arguments = (call["function"]["arguments"] for call in calls)
    check_past_arguments([text for text in arguments if isinstance(text, str)])
    check_schema_work(chat.tools)


def instructions(text: str | None, verbosity: Verbosity | None = None) -> list[dict[str, Any]]:
    """The system messages for what a body says outside its conversation."""
    texts = (text, _ASKS_FOR_LENGTH.get(verbosity or ""))
    return [{"role": "system", "content": [text]} for text in texts if text]


class Chat(Generation, ThinkingFields):
    """The fields of every route that takes a conversation."""

    def conversation(self) -> Conversation:
        """With a list of `content.Piece` as each message's content."""
        raise NotImplementedError

    @cached_property
    def _chat(self) -> Conversation:
        chat = self.with_thinking(self.conversation())
        if not (messages := readable(chat.messages, chat.tools)):
            raise RequestError("messages", "holds nothing to answer; add a user's message")
        return replace(chat, messages=messages, tenant=self._tenant.name, cache_salt=self.cache_salt or "")

    def shows_images(self, template: Template) -> bool:
        return template.images.are_in(self._chat.messages)

    def prompts(self, template: Template) -> list[Prompt]:
        _check_size(self._chat)
        try:
            return [replace(template.prompt(self._chat), hides_reasoning=self.hides_reasoning)]
        except RequestError as error:
            if error.field != "grammar":
                raise
            form = self._chat.answer_form
            raise RequestError(form.field if form and not self._chat.tools else "tools", error.message) from None
