"""The terminal during start-up: our own actors' progress, without Ray's remarks on how long that takes."""

import io
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import TextIO

_COLOUR = re.compile(r"\x1b\[[\d;]*m")
# Ray starts each line that it forwards with the process that wrote it.
_FROM_OUR_ACTORS = re.compile(r"\((?:ServeReplica:coppice:Router|TargetActor|DrafterActor) pid=[^)]*\) (.*)")


class _Sieve(io.StringIO):
    """Passes on our actors' lines, and holds all the others."""

    def __init__(self, terminal: TextIO) -> None:
        super().__init__()
        self._terminal = terminal

    def write(self, text: str) -> int:
        ours = _FROM_OUR_ACTORS.match(_COLOUR.sub("", text))
        if ours:
            print(ours[1], file=self._terminal, flush=True)
        elif text.strip():
            super().write(text.rstrip("\n") + "\n")
        return len(text)


@contextmanager
def only_progress() -> Iterator[None]:
    """If the start fails, what Ray said is shown after all, since it may hold the cause."""
    terminal = sys.stderr
    sieve = _Sieve(terminal)
    try:
        with redirect_stdout(sieve), redirect_stderr(sieve):
            yield
    except (Exception, SystemExit):
        terminal.write(sieve.getvalue())
        raise
