"""A model's vocabulary as llguidance needs it, and grammars compiled for it. Only for grammars that `judge` passed."""

import threading
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, lru_cache
from typing import TYPE_CHECKING

from ..weights.tokenizer_files import tokenizer_file
from .trial import TrialLimits, compile_grammar

if TYPE_CHECKING:  # imported on first use, so that unconstrained decoding runs without it
    from llguidance import LLMatcher, LLTokenizer

KEPT_GRAMMARS = 64
_STACK_BYTES = 8 * TrialLimits().compile_stack_bytes
_compilers = ThreadPoolExecutor(4, "grammar")  # llguidance releases the GIL while it compiles


@cache
def vocabulary(model: str, vocab_size: int, eos_token_ids: tuple[int, ...]) -> "LLTokenizer":
    """The first call holds the GIL for a second or so."""
    from llguidance import LLTokenizer

    text = tokenizer_file(model).read_text(encoding="utf-8-sig")
    return LLTokenizer(text, n_vocab=vocab_size, eos_token=list(eos_token_ids) or None)


@lru_cache(maxsize=KEPT_GRAMMARS)
def compiled(tokens: "LLTokenizer", grammar: str) -> "Future[LLMatcher]":
    """The matcher at the grammar's start, made on another thread. Copy it before use."""
    usual = threading.stack_size(_STACK_BYTES)  # for the thread that this may start
    try:
        return _compilers.submit(compile_grammar, tokens, grammar)
    finally:
        threading.stack_size(usual)
