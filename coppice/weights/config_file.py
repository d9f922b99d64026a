"""Reading config.json."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..errors import ConfigError


class ConfigFile:
    """A JSON object whose missing or mistyped fields are reported by file and name."""

    def __init__(self, path: Path, values: dict[str, Any] | None = None, prefix: str = "") -> None:
        if values is None:
            try:
                values = json.loads(path.read_text(encoding="utf-8-sig"))
            except (OSError, ValueError) as error:
                raise ConfigError(f"{path} cannot be read: {error}") from None
        if not isinstance(values, dict):
            raise ConfigError(f"{path}: {prefix.rstrip('.') or 'the file'} must be a JSON object")
        self.path = path
        self.values = values
        self._prefix = prefix

    @classmethod
    def if_present(cls, path: Path) -> "ConfigFile":
        """A file that is absent has no fields."""
        return cls(path, None if path.exists() else {})

    def refuse(self, name: str, problem: str) -> ConfigError:
        return ConfigError(f"{self.path}: {self._prefix}{name} {problem}")

    def get(self, name: str, default: Any = None) -> Any:
        value = self.values.get(name)
        return default if value is None else value

    def with_defaults(self, defaults: Mapping[str, Any]) -> "ConfigFile":
        """They stand in for absent fields, and not for null ones."""
        return ConfigFile(self.path, {**defaults, **self.values}, self._prefix)

    def is_null(self, name: str) -> bool:
        """For the fields where transformers tells null from absent."""
        return name in self.values and self.values[name] is None

    def section(self, name: str, *, inherit: bool = False) -> "ConfigFile":
        """With `inherit`, a field that the section lacks may stand beside it."""
        inner = ConfigFile(self.path, self.get(name, {}), f"{self._prefix}{name}.")
        if inherit:
            inner.values = self.values | {key: value for key, value in inner.values.items() if value is not None}
        return inner

    def number(self, name: str, default: int | None = None, least: int = 1) -> int:
        value = self.get(name, default)
        if type(value) is not int or value < least:
            found = "missing" if value is None else repr(value)
            raise self.refuse(name, f"is {found}; set it to a whole number of at least {least}")
        return value

    def numbers(self, name: str) -> list[int]:
        values = self.get(name, [])
        if not isinstance(values, list) or any(type(value) is not int or value < 0 for value in values):
            raise self.refuse(name, f"is {values!r}; set it to a list of whole numbers")
        return values

    def positive(self, name: str, default: float | None = None) -> float:
        value = self.get(name, default)
        if type(value) not in (int, float) or not 0 < value < math.inf:
            found = "missing" if value is None else repr(value)
            raise self.refuse(name, f"is {found}; set it to a number above 0, as in the model's release")
        return value

    def flag(self, name: str, default: bool = False) -> bool:
        """A null is false, as it is to transformers."""
        value = self.values.get(name, default)
        if value not in (True, False, None):
            raise self.refuse(name, f"is {value!r}; set it to true or false, without quotes")
        return bool(value)

    def expect(self, name: str, *supported: Any) -> None:
        """The first supported value is also the default."""
        if self.get(name, supported[0]) not in supported:
            raise self.refuse(name, f"is {self.get(name)!r}; supported: {', '.join(map(repr, supported))}")
