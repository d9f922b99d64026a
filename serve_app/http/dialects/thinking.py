"""The fields by which the clients of OpenAI and of other servers turn reasoning on or off, or limit it."""

from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import BeforeValidator, Field

from coppice import RequestError

from ..chat.conversation import Conversation
from .strict import Effort, Strict

Budget = Annotated[int, Field(ge=-1)] | None  # -1 is no limit
T = TypeVar("T")


def _first(*values: T | None) -> T | None:
    return next((value for value in values if value is not None), None)


class ReasoningOptions(Strict):
    """OpenAI's, in Responses, and OpenRouter's."""

    UNSUPPORTED: ClassVar = {"mode": ("standard",), "experimental": ({},)}

    effort: Effort | None = None
    enabled: bool | None = None
    max_tokens: Budget = None
    exclude: bool | None = None
    context: Literal["auto", "current_turn", "all_turns"] | None = None


class Thinking(Strict):
    """Anthropic's, which DeepSeek, Moonshot and Z.ai take in chats too."""

    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Budget = None


class Limits(Strict):
    """Within SGLang's `custom_params` and NVIDIA's `nvext`."""

    thinking_budget: Budget = None
    max_thinking_tokens: Budget = None


def _as_reasoning(value: Any) -> Any:
    if isinstance(value, bool):
        return {"enabled": value}
    return {"effort": value} if isinstance(value, str) else value


def _as_thinking(value: Any) -> Any:
    return {"type": "enabled" if value else "disabled"} if isinstance(value, bool) else value


class ThinkingFields(Limits):
    chat_template_kwargs: dict[str, Any] | None = None
    enable_thinking: bool | None = None
    disable_reasoning: bool | None = None
    include_reasoning: bool | None = None
    reasoning: Annotated[ReasoningOptions | None, BeforeValidator(_as_reasoning)] = None
    think: Annotated[ReasoningOptions | None, BeforeValidator(_as_reasoning)] = None  # Ollama's
    thinking: Annotated[Thinking | None, BeforeValidator(_as_thinking)] = None
    thinking_token_budget: Budget = None
    thinking_budget_tokens: Budget = None
    reasoning_budget: Budget = None
    reasoning_budget_tokens: Budget = None
    custom_params: Limits | None = None
    nvext: Limits | None = None

    @property
    def hides_reasoning(self) -> bool:
        return self.include_reasoning is False or bool(self.reasoning and self.reasoning.exclude)

    def _budget(self, options: ReasoningOptions) -> int | None:
        variables = self.chat_template_kwargs or {}
        as_variable = _first(variables.get("thinking_budget"), variables.get("reasoning_budget"))
        if as_variable is not None and type(as_variable) is not int:
            raise RequestError("chat_template_kwargs", f"has a budget of {as_variable!r:.80}; give a number of tokens")
        nested = [limits for limits in (self, self.custom_params, self.nvext) if limits]
        budget = _first(
            self.thinking_token_budget,
            self.thinking_budget_tokens,
            self.reasoning_budget,
            self.reasoning_budget_tokens,
            *(budget for limits in nested for budget in (limits.thinking_budget, limits.max_thinking_tokens)),
            options.max_tokens,
            self.thinking.budget_tokens if self.thinking else None,
            as_variable,
        )
        return None if budget is None or budget < 0 else budget

    def with_thinking(self, chat: Conversation) -> Conversation:
        """These fields come before what the route itself has put in `chat`."""
        options = self.reasoning or self.think or ReasoningOptions.model_construct()
        switches = (
            self.enable_thinking,
            None if self.disable_reasoning is None else not self.disable_reasoning,
            options.enabled,
            None if options.effort is None else options.effort != "none",
            None if self.thinking is None else self.thinking.type != "disabled",
            chat.thinking,
        )
        kept = {} if options.context in (None, "auto") else {"preserve_thinking": options.context == "all_turns"}
        return replace(
            chat,
            thinking=_first(*switches),
            effort=options.effort or chat.effort,
            thinking_budget=self._budget(options),
            variables=kept | (self.chat_template_kwargs or {}),
        )
