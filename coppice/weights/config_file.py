"""Reading config.json."""

import json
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
        self.path, self.values, self._prefix = path, values, prefix

    def refuse(self, name: str, problem: str) -> ConfigError:
        return ConfigError(f"{self.path}: {self._prefix}{name} {problem}")

    def get(self, name: str, default: Any = None) -> Any:
        value = self.values.get(name)
        return default if value is None else value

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

    def expect(self, name: str, *supported: Any) -> None:
        """The first supported value is also the default."""
        if self.get(name, supported[0]) not in supported:
            raise self.refuse(name, f"is {self.get(name)!r}; supported: {', '.join(map(repr, supported))}")
