"""The program in which grammars are tried, so that one that crashes llguidance or runs away harms nothing else.

It loads the vocabulary once. Each socket that arrives over its standard input brings a grammar, for which it forks. The
child compiles the grammar and decodes a little with it, under limits that kill it. If it survives, it answers with one
line of JSON: what is wrong with the grammar, or null.

It is run by its path and imports nothing from Coppice, which would bring in torch.
"""

import json
import os
import random
import resource
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

_Fault = Callable[[str | None], str | None]
_MASKS = 64
# llguidance keeps an item for each way in which the text may go on, and by default allows fewer than a request's tools.
# An optional property takes four. A mask's time grows with their square, and holds up the whole batch.
_MOST_PARSER_ITEMS = 4096
_PUNCTUATION = b'"{}[],:<\n'  # random tokens alone would never leave a JSON string


class TrialLimits(NamedTuple):
    compile_seconds: float = 20  # of CPU time, as is the next
    decode_seconds: float = 2
    memory_bytes: int = 512 * 2**20
    # A worker has several times these, so what fits here fits there.
    compile_stack_bytes: int = 4 * 2**20
    decode_stack_bytes: int = 2**19


def _decode_a_little(matcher: Any, tokens: Any) -> None:
    """As a worker would, rollbacks included. A limit of llguidance's own is no fault: it ends only that request."""
    chance = random.Random(0)
    marks = [token for mark in _PUNCTUATION for token in tokens.tokenize_bytes(bytes([mark]))]
    for _ in range(_MASKS):
        allowed = matcher.compute_logit_bias()  # a byte for each token, 0 if it is forbidden
        if matcher.is_stopped():
            return
        open_marks = [token for token in marks if allowed[token]]
        if open_marks and chance.random() < 0.5:
            token = chance.choice(open_marks)
        else:
            up_to_somewhere = allowed[: chance.randrange(len(allowed))].rstrip(b"\0")
            token = len(up_to_somewhere or allowed.rstrip(b"\0")) - 1
        matcher.consume_token(token)
        matcher.rollback(1)
        matcher.consume_token(token)


def _within(seconds: float, stack_bytes: int, work: Callable[[], Any]) -> Any:
    deadline = time.process_time() + seconds
    signal.setitimer(signal.ITIMER_PROF, seconds)  # the signal has no handler, so it kills
    threading.stack_size(stack_bytes)
    result = ThreadPoolExecutor(1).submit(work).result()
    if time.process_time() > deadline:  # the timer fires only on the kernel's ticks
        signal.raise_signal(signal.SIGPROF)
    return result


def compile_grammar(tokens: Any, grammar: str) -> Any:
    from llguidance import LLMatcher, LLParserLimits

    matcher = LLMatcher(tokens, grammar, log_level=0, limits=LLParserLimits(max_items_in_row=_MOST_PARSER_ITEMS))
    matcher.compute_bitmask()  # the first mask is the dearest, and a grammar that allows nothing fails only here
    return matcher


def _fault(tokens: Any, grammar: str, limits: TrialLimits) -> str | None:
    matcher = _within(limits.compile_seconds, limits.compile_stack_bytes, lambda: compile_grammar(tokens, grammar))
    if matcher.is_error():
        return f"cannot be enforced: {matcher.get_error().strip()[:400]}"
    _within(limits.decode_seconds, limits.decode_stack_bytes, lambda: _decode_a_little(matcher.deep_copy(), tokens))
    return None


def _load(file: str, vocab_size: int, eos_token_ids: list[int], limits: TrialLimits) -> _Fault:
    """A function that gives a grammar's fault. For None it checks only the vocabulary."""
    try:
        from llguidance import LLTokenizer

        text = Path(file).read_text(encoding="utf-8-sig")
        tokens = LLTokenizer(text, n_vocab=vocab_size, eos_token=eos_token_ids or None)
    except ImportError:
        return lambda _: "needs llguidance, which is not installed; install it, or leave this out"
    except (OSError, ValueError) as error:
        unusable = f"this model's tokenizer.json cannot be used ({error}); leave it out"
        return lambda _: unusable
    return lambda grammar: None if grammar is None else _fault(tokens, grammar, limits)


def _answer(connection: socket.socket, fault: _Fault, limits: TrialLimits) -> None:
    """In the child."""
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    _, ceiling = resource.getrlimit(resource.RLIMIT_AS)
    most = mapped + limits.memory_bytes
    resource.setrlimit(resource.RLIMIT_AS, (most if ceiling < 0 else min(most, ceiling), ceiling))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())  # a panic's message may quote the user's schema
    grammar = json.loads(connection.makefile("rb").readline())
    connection.sendall(json.dumps(fault(grammar)).encode() + b"\n")


def main() -> None:
    """Ends when its standard input closes, as it does however the parent ends."""
    file, vocab_size, eos_token_ids, figures = json.loads(sys.argv[1])
    limits = TrialLimits(*figures)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that children leave no zombies
    fault = _load(file, vocab_size, eos_token_ids, limits)
    inbox = socket.socket(fileno=sys.stdin.fileno())
    while descriptors := socket.recv_fds(inbox, 1, 1)[1]:
        with socket.socket(fileno=descriptors[0]) as connection:
            if os.fork() == 0:
                try:
                    _answer(connection, fault, limits)
                finally:
                    os._exit(0)


if __name__ == "__main__":
    main()
