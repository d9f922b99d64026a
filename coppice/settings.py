"""Frozen dataclasses as the one source of flags, YAML keys and their checks.

This is not pydantic because the engine must run where only torch and transformers are installed.
"""

import argparse
import difflib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Self

from .errors import ConfigError


@dataclass(frozen=True)
class Kind:
    """The values that a setting takes."""

    description: str
    parse: Callable[[str], Any]
    allows: Callable[[Any], bool]

    def or_word(self, word: str) -> "Kind":
        return Kind(
            f"{self.description}, or {word}",
            lambda text: text if text == word else self.parse(text),
            lambda value: value == word or self.allows(value),
        )


TEXT = Kind("a non-empty string", str, lambda value: isinstance(value, str) and bool(value))
FRACTION = Kind("a number above 0 and at most 1", float, lambda value: type(value) in (int, float) and 0 < value <= 1)
SWITCH = Kind("true or false", str, lambda value: type(value) is bool)
POSITIVE = Kind("a number above 0", float, lambda value: type(value) in (int, float) and value > 0)


def whole(least: int, most: int | None = None) -> Kind:
    span = f"of at least {least}" if most is None else f"from {least} to {most}"
    return Kind(f"a whole number {span}", int, lambda v: type(v) is int and v >= least and (most is None or v <= most))


def one_of(*words: str) -> Kind:
    return Kind(f"one of {', '.join(words)}", str, lambda value: value in words)


def setting(default: Any, kind: Kind, meaning: str) -> Any:
    return field(default=default, metadata={"kind": kind, "meaning": meaning})


def _lenient(kind: Kind) -> Callable[[str], Any]:
    """Leave unparsable text as it is, so that flags and YAML get the same message."""

    def parse(text: str) -> Any:
        try:
            return kind.parse(text)
        except ValueError:
            return text

    return parse


@dataclass(frozen=True, kw_only=True)
class Settings:
    def __post_init__(self) -> None:
        for item in fields(self):
            value, kind = getattr(self, item.name), item.metadata["kind"]
            if not (kind.allows(value) or (value is None and item.default is None)):
                raise ConfigError(f"{item.name} is {value!r}; it must be {kind.description}")

    @classmethod
    def from_mapping(cls, values: Mapping[str, Any]) -> Self:
        """Keys may be spelled with hyphens, as the flags are."""
        known = [item.name for item in fields(cls)]
        values = {str(key).replace("-", "_"): value for key, value in values.items()}
        for key in values:
            if key not in known:
                close = difflib.get_close_matches(key, known, n=1)
                hint = f"did you mean {close[0]}?" if close else f"the settings are {', '.join(known)}"
                raise ConfigError(f"{key} is not a setting; {hint}")
        for item in fields(cls):
            if (
                values.get(item.name) is False
                and item.metadata["kind"] is not TEXT
                and item.metadata["kind"].allows("off")
            ):
                values[item.name] = "off"  # YAML reads a bare `off` as false
        return cls(**values)

    @classmethod
    def add_flags(cls, parser: argparse.ArgumentParser) -> None:
        for item in fields(cls):
            kind = item.metadata["kind"]
            default = "" if item.default is None else f"; default {item.default}"
            reading: Any = {"action": argparse.BooleanOptionalAction} if kind is SWITCH else {"type": _lenient(kind)}
            parser.add_argument(
                f"--{item.name.replace('_', '-')}",
                **reading,
                default=argparse.SUPPRESS,
                help=f"{item.metadata['meaning']} ({kind.description}{default})",
            )

    @classmethod
    def from_flags(cls, flags: argparse.Namespace) -> Self:
        return cls(**{item.name: getattr(flags, item.name) for item in fields(cls) if item.name in flags})
