"""A chat as every API's adapter hands it over."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from coppice.text.chat import Ending
from coppice.text.messages import Message, Tool


class AnswerForm(NamedTuple):
    rule: str  # in llguidance's Lark syntax
    field: str  # the request's field to name if it cannot be enforced
    mend: Callable[[str], str] | None = None  # does to the whole answer what the rule cannot


@dataclass(frozen=True, kw_only=True)
class Conversation:
    messages: list[Message]
    tools: list[Tool] = field(default_factory=list)
    tool_choice: Literal["auto", "none", "required"] = "auto"
    allowed_tools: frozenset[str] | None = None  # the names of those that may be called; by default all
    parallel_calls: bool = True
    answer_form: AnswerForm | None = None
    variables: dict[str, Any] = field(default_factory=dict)
    thinking: bool | None = None  # None leaves it to the effort, and then to the template
    effort: str | None = None
    thinking_budget: int | None = None
    ending: Ending = "header"
    tenant: str = ""
    cache_salt: str = ""

    @property
    def owner(self) -> str:
        """Conversations of different owners share nothing that is cached."""
        return f"{self.tenant} {self.cache_salt}"


def new_question(messages: list[Message]) -> Message | None:
    """The last message, if a user has just written it."""
    spoken = [message for message in messages if message["role"] not in ("system", "developer")]
    roles = [message["role"] for message in spoken[-2:]]
    is_a_question = roles[-1:] == ["user"] and "tool" not in roles  # agents send a tool's images as the user's
    return spoken[-1] if is_a_question else None


def past_call(identity: str | None, name: str, arguments: str | dict[str, Any] | None) -> dict[str, Any]:
    """An entry of a message's `tool_calls`."""
    return {"id": identity, "type": "function", "function": {"name": name, "arguments": arguments}}
