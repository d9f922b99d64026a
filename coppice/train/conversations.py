"""Answers that were given already: a server's own log, or conversations with their assistant turns."""

import hashlib
import json
import logging
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import zip_longest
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


def _answer_after(record: Record, asked: int, tokenizer: Tokenizer) -> Answer:
    """The answer to the first `asked` messages. It is rendered as the last turn, as templates rewrite earlier ones."""
    prompt = record.encode_messages(tokenizer, asked, "header")
    answered = record.encode_messages(tokenizer, asked + 1, "bare")
    # The answer starts where the two part: a finished turn need not keep all of the header that opens a new one.
    tokens = np.array(answered, np.int32)
    return Answer(tokens, common_length(np.array(prompt), tokens))


def _answered_turns(record: Record) -> list[int]:
    """The place of each answer among the messages. A greeting before the user's first message is none."""
    roles = [message["role"] for message in record.messages]
    first_question = roles.index("user") if "user" in roles else 0
    return [len(turn) for turn in record.turns() if first_question < len(turn) < len(roles)]


def _keys(record: Record) -> list[bytes]:
    """For each message, a digest of the chat up to it. Reasoning is left out, since clients drop it from past turns."""
    digest = hashlib.sha256(json.dumps(record.tools).encode())
    keys = []
    for message in record.messages:
        calls = [call["function"] for call in message.get("tool_calls", ())]
        digest.update(json.dumps([message["role"], message["content"], calls]).encode())
        keys.append(digest.digest())
    return keys


class _Reader:
    """An answer counts once. A copy of it could be held out, and would then reward a drafter for learning by rote."""

    def __init__(self, model: str) -> None:
        self._tokenizer = cache(lambda: Tokenizer(model))
        self._threads = _Threads()
        self._seen: set[bytes] = set()
        self._by_last_answer: dict[bytes, list[Answer]] = {}  # of each chat

    def _is_new(self, key: bytes, counts: Counter[str]) -> bool:
        is_new = key not in self._seen
        self._seen.add(key)
        counts.update(answers=1, repeated=int(not is_new))
        return is_new

    def logged(self, path: Path, size: int | None, counts: Counter[str]) -> Iterator[tuple[list[Answer], Answer]]:
        """Each new answer, after the list for its conversation."""
        for entry in read_log(path, size):
            tokens = np.array(entry.prompt_token_ids + entry.output_token_ids).clip(-1, 2**31 - 1).astype(np.int32)
            answer = Answer(tokens, len(entry.prompt_token_ids), min(entry.temperature, 1.0), entry.seed % 2**63)
            conversation = self._threads.conversation_of(answer)
            if self._is_new(hashlib.sha256(tokens.tobytes()).digest(), counts):
                yield conversation, answer

    def written(self, path: Path, counts: Counter[str]) -> Iterator[tuple[list[Answer], Answer]]:
        """The same for chats. Some programs save one for each request, which then goes on from an earlier one."""
        for record in read_records(path):
            if not (turns := _answered_turns(record)):
                counts["unanswered"] += 1
                continue
            keys = _keys(record)
            earlier = (self._by_last_answer.get(keys[turn]) for turn in reversed(turns))
            conversation = next((found for found in earlier if found is not None), [])
            self._by_last_answer[keys[turns[-1]]] = conversation
            try:
                for turn in turns:
                    if self._is_new(keys[turn], counts):
                        yield conversation, _answer_after(record, turn, self._tokenizer())
            except ValueError as error:
                raise ConfigError(f"{record.origin}: {error}") from None
        if not counts["answers"]:
            raise ConfigError(f"{path}: there is no assistant turn; give such a file as --prompts")


def read_conversations(
    model: str, files: Sequence[Path], longest: int, limit: int = sys.maxsize, sizes: Sequence[int | None] = ()
) -> list[list[Answer]]:
    """Each conversation's answers, up to token `longest`. It logs how much of each file that is.

    `limit` is the model's, and `sizes` are the bytes to read of each log.
    """
    reader = _Reader(model)
    conversations = []
    for path, size in zip_longest(files, sizes):
        counts: Counter[str] = Counter()
        needed = 0
        for conversation, whole in reader.logged(path, size, counts) if is_log(path) else reader.written(path, counts):
            answer = whole._replace(tokens=whole.tokens[:longest])
            counts.update(tokens=whole.output_length)
            needed = max(needed, len(whole.tokens))
            if answer.output_length < FEWEST_ANSWER_TOKENS:
                counts["empty" if whole.output_length < FEWEST_ANSWER_TOKENS else "too long"] += 1
                continue
            counts.update(used=1, used_tokens=answer.output_length, shortened=int(len(whole.tokens) > longest))
            if not conversation:
                conversations.append(conversation)
            conversation.append(answer)
        _report_use(path, counts, longest, needed, limit)
    return conversations


def _report_use(path: Path, counts: Counter[str], longest: int, needed: int, limit: int) -> None:
    reasons = {
        "repeated": "repeat others",
        "empty": "end at their first token",
        "too long": f"have prompts that leave no room in {longest} tokens",
        "shortened": f"are used only up to token {longest}",
        "unanswered": "chats have no assistant turn",
    }
    text = f"{path}: using {counts['used']} of {counts['answers']} answers, "
    text += f"and {counts['used_tokens']} of their {counts['tokens']} {'distinct ' if counts['repeated'] else ''}tokens"
    text += "".join(f"; {counts[name]} {reason}" for name, reason in reasons.items() if counts[name])
    if not (counts["too long"] or counts["shortened"]):
        log.info("%s", text)
    elif needed <= limit:
        log.warning("%s. All would fit with a max_model_len of %d", text, needed)
    else:
        log.warning("%s. The longest has %d tokens, and the model's limit is %d", text, needed, limit)
