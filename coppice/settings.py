"""Frozen dataclasses as the one source of flags, YAML keys and their checks.

This is not pydantic because the engine must run where only torch and transformers are installed.
"""

import argparse
import difflib
import json
import math
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self

from .errors import ConfigError


@dataclass(frozen=True)
class Kind:
    """The values that a setting takes."""

    description: str
    parse: Callable[[str], Any]
    allows: Callable[[Any], bool]
    tidy: Callable[[Any], Any] = lambda value: value  # turns other spellings into the one that `allows` knows
    several: bool = False  # its flag takes one word or more

    def or_word(self, word: str) -> "Kind":
        return Kind(
            f"{self.description}, or {word}",
            lambda text: text if text == word else self.parse(text),
            lambda value: value == word or self.allows(value),
        )

    def with_synonyms(self, **synonyms: str) -> "Kind":
        return replace(self, tidy=lambda value: synonyms.get(value, value) if isinstance(value, str) else value)

    def with_short_forms(self) -> "Kind":
        return replace(self, tidy=_written_out)


def _written_out(value: Any) -> Any:
    """vLLM's spellings: 32k for 32,000 and 32K for 32,768."""
    if isinstance(value, str) and (short := re.fullmatch(r"(\d+(?:\.\d+)?)([kKmM])", value)):
        return round(float(short[1]) * {"k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}[short[2]])
    return value


def _from_json(value: Any) -> Any:
    if isinstance(value, str):
        with suppress(ValueError):
            return json.loads(value)
    return value


def _is_text(value: Any) -> bool:
    return isinstance(value, str) and bool(value)


def _is_object(value: Any) -> bool:
    return isinstance(value, dict) and all(map(_is_text, value))


def _as_words(value: Any) -> Any:
    """One word, a list of them, or such a list in JSON, which is how vLLM's flags take it."""
    words = [value] if isinstance(value, str) else value
    if not isinstance(words, list | tuple):
        return value
    if len(words) == 1 and isinstance(listed := _from_json(words[0]), list):
        return tuple(listed)
    return tuple(words)


def _as_length(value: Any) -> Any:
    """To vLLM, auto and -1 mean what fits."""
    return None if value in ("auto", -1) else _written_out(value)


TEXT = Kind("a non-empty string", str, _is_text)
TEXTS = Kind(
    "one or more non-empty strings",
    str,
    lambda value: isinstance(value, tuple) and bool(value) and all(map(_is_text, value)),
    _as_words,
    several=True,
)
OBJECT = Kind("a JSON object", json.loads, _is_object, _from_json)
LENGTH = Kind("a whole number of at least 2, or auto", int, lambda value: type(value) is int and value >= 2, _as_length)
FRACTION = Kind("a number above 0 and at most 1", float, lambda value: type(value) in (int, float) and 0 < value <= 1)
SWITCH = Kind("true or false", str, lambda value: type(value) is bool)
AMOUNT = Kind("a number of at least 0", float, lambda value: type(value) in (int, float) and 0 <= value < math.inf)
POSITIVE = Kind("a number above 0", float, lambda value: type(value) in (int, float) and value > 0)


def whole(least: int, most: int | None = None) -> Kind:
    span = f"of at least {least}" if most is None else f"from {least} to {most}"
    return Kind(f"a whole number {span}", int, lambda v: type(v) is int and v >= least and (most is None or v <= most))


def one_of(*words: str) -> Kind:
    return Kind(f"one of {', '.join(words)}", str, lambda value: value in words)


def setting(default: Any, kind: Kind, meaning: str) -> Any:
    return field(default=default, hash=kind is not OBJECT, metadata={"kind": kind, "meaning": meaning})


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
            kind = item.metadata["kind"]
            value = kind.tidy(getattr(self, item.name))
            unset = value is None and item.default is None
            if not (unset or kind.allows(value)):
                raise ConfigError(f"{item.name} is {value!r}; it must be {kind.description}")
            object.__setattr__(self, item.name, value)

    @classmethod
    def from_mapping(cls, values: Mapping[str, Any]) -> Self:
        """Keys may be spelled with hyphens, as the flags are."""
        kinds = {item.name: item.metadata["kind"] for item in fields(cls)}
        settings: dict[str, Any] = {}
        for key, value in values.items():
            name = str(key).replace("-", "_")
            if name not in kinds:
                close = difflib.get_close_matches(name, kinds, n=1)
                hint = f"did you mean {close[0]}?" if close else f"the settings are {', '.join(kinds)}"
                raise ConfigError(f"{name} is not a setting; {hint}")
            is_bare_off = value is False and kinds[name] is not TEXT and kinds[name].allows("off")
            if is_bare_off:  # YAML reads it as false
                value = "off"
            if settings.setdefault(name, value) != value:
                raise ConfigError(f"{name} is given twice, with hyphens and with underscores; remove one")
        return cls(**settings)

    @classmethod
    def add_flags(cls, parser: argparse.ArgumentParser) -> None:
        for item in fields(cls):
            kind = item.metadata["kind"]
            default = "" if item.default is None else f"; default {item.default}"
            reading: Any = {"action": argparse.BooleanOptionalAction} if kind is SWITCH else {"type": _lenient(kind)}
            if kind.several:
                reading["nargs"] = "+"
            parser.add_argument(
                f"--{item.name.replace('_', '-')}",
                **reading,
                default=argparse.SUPPRESS,
                help=f"{item.metadata['meaning']} ({kind.description}{default})",
            )

    @classmethod
    def from_flags(cls, flags: argparse.Namespace) -> Self:
        return cls(**{item.name: getattr(flags, item.name) for item in fields(cls) if item.name in flags})
