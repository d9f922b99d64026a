"""What a tool's schema says of its parameters. The XML form needs it, since it writes strings without quotes."""

from collections.abc import Callable, Iterator
from typing import Any

from ..messages import Schema

_TYPES = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}
_MOST_BRANCHES = 1000


def referred(root: Schema, reference: str) -> Schema | None:
    """The part of `root` that a `$ref` points to. The registry holds `root` alone, and has no way to fetch more."""
    from referencing import Registry, Resource  # only a server needs it
    from referencing.exceptions import Unresolvable

    resolver = Registry().with_resource("", Resource.opaque(root)).resolver()
    try:
        found = resolver.lookup(reference).contents
    except (Unresolvable, ValueError, TypeError):  # the last two come from pointers into a list or a scalar
        return None
    return found if isinstance(found, dict) else None


def _merged(root: Schema, parts: list[Any], visit: Callable[[Any], None]) -> Schema:
    """The parts of an `allOf` as one schema. Properties and required names add up; otherwise the last part wins."""
    merged: Schema = {}
    for part in parts:
        if not isinstance(part, dict):
            continue
        visit(part)
        visit(merged)
        found = referred(root, str(part["$ref"])) if "$ref" in part else None
        for key, value in ((found or {}) | part).items():
            match key, merged.get(key), value:
                case "properties", dict(before), dict():
                    merged[key] = before | value
                case "required", list(before), list():
                    merged[key] = before + value
                case _ if key != "$ref":
                    merged[key] = value
    return merged


def branches(root: Schema, schema: Any, visit: Callable[[Any], None] = lambda _: None) -> Iterator[Schema]:
    """The alternatives that a schema allows, each with one `type` or none. `visit` sees each step on the way."""
    waiting = [schema]
    for _ in range(_MOST_BRANCHES):  # references may form a cycle
        if not waiting:
            return
        visit(waiting[-1])
        match schema := waiting.pop():
            case {"$ref": str(reference), **rest} if (found := referred(root, reference)) is not None:
                waiting.append(found | rest)
            case {"allOf": list(parts), **rest}:
                waiting.append(_merged(root, [*parts, rest], visit))
            case {"anyOf": list(options), **rest} | {"oneOf": list(options), **rest}:
                waiting += [rest | option for option in options[::-1] if isinstance(option, dict)]
            case {"const": value}:
                yield {"type": _TYPES[type(value)], "enum": [value]}
            case {"enum": list(values)}:
                for kind, name in _TYPES.items():
                    if alike := [value for value in values if type(value) is kind]:
                        yield {"type": name, "enum": alike}
            case {"type": list(names), **rest}:
                waiting += [rest | {"type": name} for name in names[::-1]]
            case {"properties": _} | {"items": _} if "type" not in schema:
                yield schema | {"type": "object" if "properties" in schema else "array"}
            case _:
                yield schema if isinstance(schema, dict) else {}


def properties(root: Schema) -> dict[str, Any]:
    declared = (branch.get("properties") for branch in branches(root, root))
    return {key: schema for found in declared if isinstance(found, dict) for key, schema in found.items()}


def types(options: list[Schema]) -> set[str]:
    """With "any" for an alternative that names none."""
    return {str(option.get("type", "any")) for option in options}


def type_of(value: Any) -> str:
    """Its name in a schema."""
    return next(name for kind, name in _TYPES.items() if isinstance(value, kind))
