"""Whether a grammar may be compiled in a process that matters. `trial.py` finds out, and its verdicts are kept here."""

import hashlib
import json
import socket
import subprocess
import sys
import threading
from collections import OrderedDict
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from pathlib import Path

from ..weights.tokenizer_files import tokenizer_file
from . import trial
from .trial import TrialLimits

MOST_GRAMMAR_CHARACTERS = 4 * 2**20
TOO_LONG = f"is over {MOST_GRAMMAR_CHARACTERS} characters as a grammar; simplify it"
_TRIALS_AT_ONCE = 4
_KEPT_VERDICTS = 4096


class Judge:
    """Any thread may use it. Its process starts with the first grammar, and again if it has died."""

    def __init__(self, file: Path, vocab_size: int, eos_token_ids: tuple[int, ...], limits: TrialLimits) -> None:
        self._limits = limits
        self._command = [
            sys.executable,
            "-P",
            trial.__file__,
            json.dumps([str(file), vocab_size, eos_token_ids, limits]),
        ]
        self.process: subprocess.Popen[bytes] | None = None
        self._verdicts: OrderedDict[bytes, Future[str | None]] = OrderedDict()  # by the grammar's hash
        self._lock = threading.Lock()
        self._threads = ThreadPoolExecutor(_TRIALS_AT_ONCE, "trial")

    def fault(self, grammar: str | None) -> Future[str | None]:
        """What is wrong with the grammar, if anything. For None, what is wrong with the vocabulary.

        Callers with the same grammar share one future, so none of them may cancel it.
        """
        if len(grammar or "") > MOST_GRAMMAR_CHARACTERS:
            refusal: Future[str | None] = Future()
            refusal.set_result(TOO_LONG)
            return refusal
        key = b"" if grammar is None else hashlib.sha256(grammar.encode(errors="surrogatepass")).digest()
        with self._lock:
            if key not in self._verdicts:
                self._verdicts[key] = self._threads.submit(self._try, key, grammar)
            self._verdicts.move_to_end(key)
            if len(self._verdicts) > _KEPT_VERDICTS:
                self._verdicts.popitem(last=False)
            return self._verdicts[key]

    def _connect(self) -> socket.socket:
        """A connection to a fresh child of the process."""
        with self._lock:
            if self.process is None or self.process.poll() is not None:
                self._outbox, inbox = socket.socketpair()
                with inbox:  # a session of its own keeps the terminal's Ctrl-C from it
                    self.process = subprocess.Popen(self._command, stdin=inbox.fileno(), start_new_session=True)
            ours, theirs = socket.socketpair()
            with theirs:
                socket.send_fds(self._outbox, [b"."], [theirs.fileno()])
        return ours

    def _try(self, key: bytes, grammar: str | None) -> str | None:
        try:
            with self._connect() as connection, connection.makefile("rb") as answers:
                connection.sendall(json.dumps(grammar).encode() + b"\n")
                return json.loads(answers.readline())
        except (OSError, json.JSONDecodeError):  # the child died before it answered
            with self._lock:
                self._verdicts.pop(key, None)  # the cause may have been the machine's, so it can be tried again
        limits = self._limits
        return (
            f"is too complex to enforce: it nests or refers too deeply, or needs over {limits.compile_seconds:g} s or "
            f"{limits.memory_bytes >> 20} MiB to compile, or makes each token too slow; simplify it"
        )


@cache
def judge_for(model: str, vocab_size: int, eos_token_ids: tuple[int, ...]) -> Judge:
    return Judge(tokenizer_file(model), vocab_size, eos_token_ids, TrialLimits())
