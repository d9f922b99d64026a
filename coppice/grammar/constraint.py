"""Which tokens a constrained request may draw at each node of a tree: its grammar and its thinking budget."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np

from .compiling import compiled

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer


_LONGEST_GAP = 16  # bytes of blank space between a call's opening tag and its head


class CallMarks(NamedTuple):
    """How a tool call is known in the output."""

    opening: str
    head: str  # what follows that in a real call, as against a mention of the tag
    closing: str


class _Thought(NamedTuple):
    """Reasoning so far."""

    tokens: int = 0
    tail: bytes = b""  # the last of its text, enough to see a tag across tokens
    # Models make calls without closing their reasoning. `opening` is between a call's tag and its head; `after` is at
    # a call's end, and `gap` one line break later, where the next call may begin.
    place: Literal["words", "opening", "call", "after", "gap"] = "words"
    forced: int = 0  # tokens of the closing tag


class _Tag:
    """It is known by its token if it has one, so that the same text in ordinary tokens only quotes it."""

    def __init__(self, vocabulary: "LLTokenizer", text: str) -> None:
        self.text = text.encode()
        self.tokens = vocabulary.tokenize_bytes(self.text)
        self.has_a_token = len(self.tokens) == 1 and vocabulary.is_special_token(self.tokens[0])

    def rest(self, token: int, text: bytes) -> bytes | None:
        """What comes after the tag, if `token` has completed it. `text` ends with that token's."""
        if self.has_a_token:
            return b"" if token == self.tokens[0] else None
        _, found, rest = text.partition(self.text)
        return rest if found else None


class _Reasoning:
    """The rules of one request's reasoning."""

    def __init__(self, vocabulary: "LLTokenizer", end: str, budget: int | None, calls: CallMarks | None) -> None:
        self._vocabulary = vocabulary
        self._budget = math.inf if budget is None else budget
        self._end = _Tag(vocabulary, end)
        self._call_tags = calls and (_Tag(vocabulary, calls.opening), _Tag(vocabulary, calls.closing))
        self._head = calls.head.encode() if calls else b""
        self._tail_bytes = _LONGEST_GAP + max(len(text.encode()) for text in (end, *(calls or ())))
        self._line_break = [t for t in vocabulary.tokenize_bytes(b"\n") if vocabulary.decode_bytes([t]) == b"\n"]

    def after(self, thought: _Thought, token: int) -> _Thought | None:
        """The reasoning with one more token, or None if that token closes it."""
        piece = self._vocabulary.decode_bytes([token])
        text = thought.tail + piece
        if self._end.rest(token, text) is not None:
            return None
        is_forced = thought.tokens >= self._budget and thought.place != "call"
        forced = thought.forced + 1 if is_forced and token == self._next_of_end(thought) else 0
        thought = thought._replace(tokens=thought.tokens + 1, tail=text, forced=forced)
        if self._call_tags:
            thought = self._among_calls(thought, token, piece, *self._call_tags)
        return thought._replace(tail=thought.tail[-self._tail_bytes :])

    def _among_calls(self, thought: _Thought, token: int, piece: bytes, opening: _Tag, closing: _Tag) -> _Thought:
        text = thought.tail
        if thought.place == "call":
            rest = closing.rest(token, text)
            return thought if rest is None else thought._replace(tail=rest, place="after")
        if thought.place != "opening":
            rest = opening.rest(token, text)
            if rest is None:
                return thought._replace(place="gap" if thought.place == "after" and piece.isspace() else "words")
            text = rest
        begun = text.lstrip()
        if begun.startswith(self._head):
            return thought._replace(tail=begun, place="call")
        may_be_a_call = self._head.startswith(begun) and len(text) - len(begun) <= _LONGEST_GAP
        return thought._replace(tail=text, place="opening" if may_be_a_call else "words")

    def _next_of_end(self, thought: _Thought) -> int:
        return self._end.tokens[min(thought.forced, len(self._end.tokens) - 1)]

    def choices(self, thought: _Thought) -> list[int] | None:
        """The only tokens that may come next, once the budget has run out. A call is never broken into."""
        if thought.tokens < self._budget or thought.place in ("opening", "call"):
            return None
        # Models write that token at the start of a line. Given it in mid-sentence, SmolLM3 begins its turn again.
        if self._line_break and self._end.has_a_token and thought.place == "words" and not thought.tail.endswith(b"\n"):
            return self._line_break
        choices = [self._next_of_end(thought)]
        if self._call_tags and thought.place != "words":  # a call before a forced end would be taken for musing
            opening = self._call_tags[0].tokens
            choices += [*self._vocabulary.eos_tokens, *(opening if len(opening) == 1 else ())]
            choices += self._line_break if thought.place == "after" else ()
        return choices


def _is_allowed(mask: np.ndarray, token: int) -> bool:
    word, bit = divmod(token, 32)
    return bool((mask[word] >> bit) & 1)


def _allow(mask: np.ndarray, tokens: Sequence[int], allowed: bool) -> None:
    bits = mask.view(np.uint8)
    for token in tokens:
        bit = 1 << token % 8
        if allowed:
            bits[token // 8] |= bit
        else:
            bits[token // 8] &= 0xFF ^ bit


class Constraint:
    """A request's place in its reasoning and then its grammar. A mask has a bit for each token, the lowest first."""

    def __init__(
        self,
        tokens: "LLTokenizer",
        grammar: str | None,
        reasoning_end: str | None,
        budget: int | None,
        call_marks: CallMarks | None = None,
    ) -> None:
        self._tokens = tokens
        self._at_start = None if grammar is None else compiled(tokens, grammar).result()
        self._reasoning = _Reasoning(tokens, reasoning_end or "", budget, call_marks)
        self._thought = _Thought() if reasoning_end else None
        self._answer: list[int] = []
        self._ends = set(tokens.eos_tokens)
        self._restart()

    def _restart(self) -> None:
        self._matcher = self._at_start.deep_copy() if self._at_start else None
        if self._matcher:
            self._matcher.consume_tokens(self._answer)

    def advance(self, tokens: Sequence[int]) -> bool:
        """Take drawn tokens. False if they end the output before the grammar is satisfied, as when it hits a limit."""
        for token in tokens:
            if self._thought:
                self._thought = self._reasoning.after(self._thought, token)
            elif self._matcher and token in self._ends:
                return self._matcher.is_accepting()
            elif self._matcher:
                self._answer.append(token)
                self._matcher.consume_token(token)
        return True

    def _fill(self, mask: np.ndarray, thought: _Thought | None) -> None:
        if thought:
            if choices := self._reasoning.choices(thought):
                mask.fill(0)
                _allow(mask, choices, True)
            if self._matcher:
                _allow(mask, list(self._ends), False)  # the answer is still owed
        elif self._matcher:
            self._matcher.unsafe_compute_mask_ptr(mask.ctypes.data, mask.nbytes)
            if self._matcher.is_error():
                mask.fill(0)
                _allow(mask, list(self._ends), True)
            elif np.count_nonzero(mask) == 1:
                self._spell_out_a_forced_tag(mask, self._matcher)

    def _spell_out_a_forced_tag(self, mask: np.ndarray, matcher: "LLMatcher") -> None:
        """Where a grammar forces text such as `<think>`, llguidance forces that added token, and then refuses it."""
        word = int(mask.nonzero()[0][0])
        token = 32 * word + int(mask.view(np.uint32)[word]).bit_length() - 1
        if self._tokens.is_special_token(token):
            text = self._tokens.decode_bytes([token])
            if text and matcher.compute_ff_bytes().startswith(text):
                _allow(mask, [token], False)
                _allow(mask, self._tokens.tokenize_bytes(text[:1]), True)

    def fill(self, masks: np.ndarray, tokens: Sequence[int], parents: Sequence[int]) -> None:
        """Narrow the all-ones `masks` [nodes, words] to what may follow each node. Illegal subtrees are skipped."""
        children: list[list[int]] = [[] for _ in parents]
        for node, parent in enumerate(parents[1:], 1):
            children[parent].append(node)

        def visit(node: int, thought: _Thought | None, path: list[int]) -> None:
            """`path` is what the matcher has taken beyond the answer."""
            self._fill(masks[node], thought)
            for child in children[node]:
                token = tokens[child]
                if not _is_allowed(masks[node], token):
                    continue
                if thought or not self._matcher:
                    visit(child, thought and self._reasoning.after(thought, token), path)
                elif token not in self._ends:
                    self._matcher.consume_token(token)
                    visit(child, None, [*path, token])
                    if not self._matcher.rollback(1):  # a limit was hit on a branch, which must not harm the others
                        self._restart()
                        self._matcher.consume_tokens(path)
                else:
                    masks[child] = masks[node]  # reached only with ignore_eos

        visit(0, self._thought, [])
