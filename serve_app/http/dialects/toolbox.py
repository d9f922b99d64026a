"""OpenAI's kinds of tool as the plain functions that a chat template knows, and their calls as the client's own."""

import json
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

from pydantic import field_validator, model_validator

from coppice import RequestError
from coppice.text.messages import Schema, Tool

from .strict import Strict, ToolName

_OWN_TYPES = ("function", "custom", "namespace")
# Tools that OpenAI runs or has built into its models. A type may go on with a version, as in web_search_preview.
_HOSTED_TYPES = (
    *("web_search", "file_search", "tool_search", "code_interpreter", "image_generation", "mcp"),
    *("computer", "local_shell", "shell", "apply_patch", "programmatic_tool_calling", "clock", "video_read"),
)
CUSTOM_KEY = "input"  # a custom tool takes one text, so it is offered as a function of one string


class CustomFormat(Strict):
    syntax: str | None = None
    definition: str | None = None


class OfferedTool(Strict):
    type: str
    name: ToolName | None = None
    description: str | None = None
    parameters: Schema | None = None
    strict: bool | None = None
    output_schema: Schema | None = None
    allowed_callers: list[str] | None = None
    format: CustomFormat | None = None  # a custom tool's
    tools: list["OfferedTool"] | None = None  # a namespace's

    @field_validator("type")
    @classmethod
    def _known(cls, value: str) -> str:
        if value not in _OWN_TYPES and not value.startswith(_HOSTED_TYPES):
            raise ValueError(f"should be function, custom or namespace, not {value!r:.80}")
        return value

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if self.type in _OWN_TYPES and self.name is None:
            raise ValueError(f"a {self.type} tool needs a name beside its type")
        if self.type == "namespace" and (self.tools is None or any(t.type == "namespace" for t in self.tools)):
            raise ValueError("a namespace needs a list of function or custom tools")
        return self

    @property
    def is_for_the_model(self) -> bool:
        return self.type in _OWN_TYPES and "direct" in (self.allowed_callers or ["direct"])

    def schema_of_arguments(self) -> Schema | None:
        if self.type == "function":
            return self.parameters
        description = "The tool's whole input, as plain text."
        if self.format and self.format.definition:
            description += f" It follows this {self.format.syntax or 'formal'} grammar:\n{self.format.definition}"
        text = {"type": "string", "description": description}
        return {"type": "object", "properties": {CUSTOM_KEY: text}, "required": [CUSTOM_KEY]}


class Address(NamedTuple):
    """A tool as the client knows it."""

    name: str
    namespace: str | None = None
    is_custom: bool = False


def _introduction(namespace: OfferedTool, is_first: bool) -> str:
    """A namespace's description can be long, so only its first tool carries it."""
    about = f": {namespace.description}" if is_first and namespace.description else ""
    return f"(Part of {namespace.name}{about})"


def described(description: str | None, label: str, value: Any) -> str | None:
    """Templates write only a tool's name, description and parameters, so anything more goes in the description."""
    if not value:
        return description
    return f"{description or ''}\n{label}: {json.dumps(value, ensure_ascii=False)}".lstrip()


class Toolbox:
    """A tool within a namespace keeps its own name, unless another has it too. Hosted tools are left out."""

    def __init__(self, offered: Sequence[OfferedTool]) -> None:
        members: list[tuple[OfferedTool, OfferedTool | None]] = []
        for tool in offered:
            members += [(inner, tool) for inner in tool.tools or ()] if tool.type == "namespace" else [(tool, None)]
        members = [(tool, namespace) for tool, namespace in members if tool.is_for_the_model]
        uses = Counter(tool.name for tool, _ in members)

        self.tools: list[Tool] = []
        self._addresses: dict[str, Address] = {}
        introduced = set()
        for tool, namespace in members:
            address = Address(tool.name or "", namespace.name if namespace else None, tool.type == "custom")
            name = f"{address.namespace}__{address.name}" if namespace and uses[tool.name] > 1 else address.name
            description = described(tool.description, "It returns", tool.output_schema)
            if namespace:
                introduction = _introduction(namespace, is_first=namespace.name not in introduced)
                description = f"{introduction} {description or ''}".rstrip()
                introduced.add(namespace.name)
            function = {"name": name, "description": description, "strict": tool.strict}
            self.tools.append(Tool.from_function(function | {"parameters": tool.schema_of_arguments()}))
            self._addresses[name] = address
        self._names = {(address.namespace, address.name): name for name, address in self._addresses.items()}

    def name_for_model(self, name: str, namespace: str | None) -> str:
        is_anothers = namespace and name in self._addresses
        return self._names.get((namespace, name), f"{namespace}__{name}" if is_anothers else name)

    def _named(self, reference: Any) -> str | None:
        """A chat nests the name under the type, and a response does not. None is for a tool that is hosted."""
        match reference:
            case {"type": "function" | "custom" as kind}:
                fields = reference[kind] if isinstance(reference.get(kind), dict) else reference
                name, namespace = fields.get("name"), fields.get("namespace")
                if isinstance(name, str):
                    return self.name_for_model(name, namespace if isinstance(namespace, str) else None)
            case {"type": str(kind)} if kind.startswith(_HOSTED_TYPES):
                return None
        raise RequestError(
            "tool_choice", f"must be auto, none, required, one tool or allowed_tools, not {reference!r:.80}"
        )

    def choice(self, tool_choice: Any, parallel: bool | None) -> dict[str, Any]:
        """`Conversation`'s fields for the tools, and for OpenAI's `tool_choice` and `parallel_tool_calls`."""
        fields = {"tools": self.tools, "parallel_calls": parallel is not False}
        match tool_choice:
            case None | "auto" | "none" | "required":
                return fields | {"tool_choice": tool_choice or "auto"}
            case {"type": "allowed_tools", "allowed_tools": dict(nested)}:
                return self.choice(nested | {"type": "allowed_tools"}, parallel)
            case {"type": "allowed_tools", "mode": "auto" | "required" as mode, "tools": list(references)}:
                names = frozenset(filter(None, map(self._named, references)))
                return fields | {"tool_choice": mode, "allowed_tools": names}
        if name := self._named(tool_choice):
            return fields | {"tool_choice": "required", "allowed_tools": frozenset([name]), "parallel_calls": False}
        raise RequestError("tool_choice", f"asks for {tool_choice['type']:.80}, which this server does not run")

    def address(self, name_for_model: str) -> Address:
        return self._addresses.get(name_for_model, Address(name_for_model))


def custom_input(arguments: str) -> str:
    """The text in a call of a custom tool, whatever the model named it. It is empty if the call was cut off."""
    try:
        parsed: Any = json.loads(arguments)
    except (ValueError, RecursionError):
        return ""
    if not isinstance(parsed, dict) or not parsed:
        return ""
    value = parsed.get(CUSTOM_KEY, next(iter(parsed.values())))
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
