"""What a check reports."""

from typing import Literal, NamedTuple

GIB = 2**30


class Finding(NamedTuple):
    level: Literal["ok", "warning", "problem"]
    topic: str
    text: str

    def __str__(self) -> str:
        return f"{self.level:8}{self.topic}: {self.text}"
