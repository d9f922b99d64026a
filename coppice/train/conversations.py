"""Answers that were given already: a server's own log, or conversations with their assistant turns."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from pathlib import Path

import numpy as np

from ..errors import ConfigError
from ..text.conversation_log import is_log, read_log
from ..text.prompts import Record, read_records
from ..text.tokenizer import Tokenizer
from .answers import FEWEST_ANSWER_TOKENS, Answer
from .prefixes import common_length

_REWRITTEN_TOKENS = 4  # at a prompt's end, such as an empty <think> block, which a template drops from past turns
_SHORTEST_STEM = 16
log = logging.getLogger(__name__)


class _Threads:
    """Finds the conversations in logs, which do not name them.

    An answer continues an earlier one if its prompt is longer and begins with that one's *stem*: its prompt, but for
    the last few tokens.
    """

    def __init__(self) -> None:
        self._by_stem: dict[int, list[Answer]] = {}

    def conversation_of(self, answer: Answer) -> list[Answer]:
        """The list that it belongs in, which is empty if it begins one."""
        prompt = answer.tokens[: answer.prompt_length]
        factors = np.random.default_rng(0).integers(2**64, size=len(prompt), dtype=np.uint64)
        prefix_hashes = ((prompt.astype(np.uint64) + 1) * factors).cumsum().tolist()
        stem_length = max(len(prompt) - _REWRITTEN_TOKENS, min(len(prompt), _SHORTEST_STEM))
        earlier = (self._by_stem[key] for key in reversed(prefix_hashes[: stem_length - 1]) if key in self._by_stem)
        conversation = next(earlier, [])
        self._by_stem[prefix_hashes[stem_length - 1]] = conversation
        return conversation


def _logged(path: Path, threads: _Threads) -> Iterator[tuple[list[Answer], Answer]]:
    """Each answer, after the list for its conversation."""
    for entry in read_log(path):
        tokens = np.array(entry.prompt_token_ids + entry.output_token_ids).clip(-1, 2**31 - 1).astype(np.int32)
        answer = Answer(tokens, len(entry.prompt_token_ids), min(entry.temperature, 1.0), entry.seed % 2**63)
        yield threads.conversation_of(answer), answer


def _answer_after(record: Record, asked: int, tokenizer: Tokenizer) -> Answer:
    """The answer to the first `asked` messages. It is rendered as the last turn, as templates rewrite earlier ones."""
    prompt = record.encode_messages(tokenizer, asked, "header")
    answered = record.encode_messages(tokenizer, asked + 1, "bare")
    # The answer starts where the two part: a finished turn need not keep all of the header that opens a new one.
    tokens = np.array(answered, np.int32)
    return Answer(tokens, common_length(np.array(prompt), tokens))


def _written(path: Path, tokenizer: Callable[[], Tokenizer]) -> Iterator[tuple[list[Answer], Answer]]:
    for record in read_records(path):
        answered_turns = [turn for turn in record.turns() if len(turn) < len(record.messages)]
        if not answered_turns:
            raise ConfigError(f"{record.origin}: there is no assistant turn; give such a file as --prompts")
        conversation: list[Answer] = []
        try:
            yield from ((conversation, _answer_after(record, len(turn), tokenizer())) for turn in answered_turns)
        except ValueError as error:
            raise ConfigError(f"{record.origin}: {error}") from None


def read_conversations(model: str, files: Sequence[Path], longest: int) -> list[list[Answer]]:
    """Each conversation's answers, cut at `longest` tokens. It logs how much of each file that is."""
    tokenizer = cache(lambda: Tokenizer(model))
    threads = _Threads()
    conversations = []
    for path in files:
        counts: Counter[str] = Counter()
        needed = 0
        for conversation, whole in _logged(path, threads) if is_log(path) else _written(path, tokenizer):
            answer = whole._replace(tokens=whole.tokens[:longest])
            counts.update(answers=1, tokens=whole.output_length)
            needed = max(needed, len(whole.tokens))
            if answer.output_length < FEWEST_ANSWER_TOKENS:
                counts["empty" if whole.output_length < FEWEST_ANSWER_TOKENS else "too long"] += 1
                continue
            counts.update(used=1, used_tokens=answer.output_length, cut=int(len(whole.tokens) > longest))
            if not conversation:
                conversations.append(conversation)
            conversation.append(answer)
        _report_use(path, counts, longest, needed)
    return conversations


def _report_use(path: Path, counts: Counter[str], longest: int, needed: int) -> None:
    reasons = {
        "empty": "end at their first token",
        "too long": f"have prompts that leave no room in {longest} tokens",
        "cut": f"are used only up to token {longest}",
    }
    text = f"{path}: using {counts['used']} of {counts['answers']} answers, "
    text += f"and {counts['used_tokens']} of their {counts['tokens']} tokens"
    text += "".join(f"; {counts[name]} {reason}" for name, reason in reasons.items() if counts[name])
    if counts["too long"] or counts["cut"]:
        log.warning("%s. All would fit with a max_model_len of %d", text, needed)
    else:
        log.info("%s", text)
