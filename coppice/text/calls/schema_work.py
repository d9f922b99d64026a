"""A bound on the work of following tools' schemas. A few `$ref`s can stand for millions of alternatives."""

from collections.abc import Sequence
from typing import Any

from ...errors import RequestError
from ..messages import Tool
from .parameters import branches

# In entries of a dict or list that are copied or looked at. A million take about a tenth of a second.
MOST_FOR_A_TOOL = 2_000_000
MOST_FOR_ALL_TOOLS = 10_000_000
_FOR_A_SCHEMA = 30
_FOR_A_REFERENCE = 200


class Meter:
    def __init__(self, tool: Tool, most: int) -> None:
        self._name = tool.name
        self._most = most
        self.work = 0

    def __call__(self, schema: Any) -> None:
        self.work += _FOR_A_SCHEMA
        if isinstance(schema, dict):
            entries = sum(len(value) for value in schema.values() if isinstance(value, list | dict))
            self.work += len(schema) * (1 + entries)  # each option of an anyOf is merged with the keys beside it
            self.work += _FOR_A_REFERENCE if "$ref" in schema else 0
        if self.work > self._most:
            raise RequestError(
                "tools",
                f"their schemas, up to that of {self._name!r}, expand to too many alternatives; simplify them, and "
                "see that no $ref leads back to itself except through a property or an item",
                "request_too_complex",
            )


def check_schema_work(tools: Sequence[Tool]) -> int:
    """Follows each schema as the grammar and the parser of calls will, and stops early. It returns the work done."""
    total = 0
    for tool in tools:
        meter = Meter(tool, min(MOST_FOR_A_TOOL, MOST_FOR_ALL_TOOLS - total))
        root = tool.parameters
        for shape in branches(root, root, meter):
            declared = shape.get("properties")
            parameters = list(declared.values()) if isinstance(declared, dict) else []
            for parameter in [*parameters, shape.get("additionalProperties")]:
                list(branches(root, parameter, meter))
        total += meter.work
    return total
