"""A conversation's messages and tools."""

from dataclasses import dataclass
from typing import Any

Message = dict[str, Any]  # as in OpenAI's chat API, with `chat.Content` as its content
Schema = dict[str, Any]


@dataclass(frozen=True)
class Tool:
    name: str
    description: str | None
    parameters: Schema
    strict: bool = False
    deferred: bool = False  # it is defined later in the conversation, and not in the template's list

    @classmethod
    def from_function(cls, function: dict[str, Any]) -> "Tool":
        """From the `function` of a tool in OpenAI's APIs."""
        parameters = function.get("parameters") or {"type": "object", "properties": {}}
        return cls(function["name"], function.get("description"), parameters, bool(function.get("strict")))

    def for_template(self) -> dict[str, Any]:
        described = {} if self.description is None else {"description": self.description}
        return {"type": "function", "function": {"name": self.name, **described, "parameters": self.parameters}}
