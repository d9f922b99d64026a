"""Turning runs of tokens into pieces that can be sent. The result does not depend on how the runs are cut."""

from collections.abc import Sequence
from itertools import groupby

from coppice import Delta
from coppice.text.calls.form import Piece
from coppice.text.calls.held import Quotations, Stops
from coppice.text.tokenizer import Tokenizer

from .chat.template import Prompt


class Transcript:
    """One choice's output: its tokens are decoded and parsed, and its answer is cut at a stop string."""

    def __init__(self, tokenizer: Tokenizer, prompt: Prompt, stops: Sequence[str], min_tokens: int) -> None:
        self._decode = tokenizer.decoder(prompt.tags)
        tokens = ((tokenizer.added_id(tag), tag) for tag in prompt.tags)
        self._quotations = Quotations({token: tag for token, tag in tokens if token is not None})
        self._min_tokens = min_tokens
        self._hides_reasoning = prompt.hides_reasoning
        self._mend = prompt.mend
        self._held_text: list[str] = []
        self._stops = Stops(stops) if stops else None
        self._parser = prompt.parser(before_stop=self._before_stop)
        self.tokens = 0
        self.reasoning_tokens = 0
        self.finish_reason: str | None = None  # the engine's, or tool_calls

    @property
    def stop_string(self) -> str | None:
        return self._stops.found if self._stops else None

    def _before_stop(self, text: str) -> str:
        if not self._stops:
            return text
        return self._stops.release(text, self.tokens > self._min_tokens, is_last=bool(self.finish_reason))

    def feed(self, delta: Delta) -> list[Piece]:
        """What is now safe to send. Once `finish_reason` is set there is no more."""
        parser = self._parser
        reason = delta.finish_reason
        for count, token in enumerate(delta.token_ids, 1):
            self.tokens += 1
            is_stop_token = reason == "stop" and count == len(delta.token_ids)
            if is_stop_token:  # it is counted and not shown
                break
            was_thinking = parser.thinking
            parser.feed(self._quotations.release(token, self._decode(token)))
            if was_thinking or parser.thinking:
                self.reasoning_tokens += 1
            if self.stop_string or parser.done:
                reason = "stop"
                break
        if reason:
            self._end(reason)
        pieces = [piece for piece in parser.pieces if piece.kind != "reasoning" or not self._hides_reasoning]
        parser.pieces = []
        if self._mend:
            self._held_text += (piece.text for piece in pieces if piece.kind == "text")
            pieces = [piece for piece in pieces if piece.kind != "text"]
            if reason and self._held_text:
                pieces.append(Piece("text", self._mend("".join(self._held_text))))
        return _joined(pieces) if len(pieces) > 1 else pieces

    def _end(self, reason: str) -> None:
        self.finish_reason = reason
        self._parser.feed(self._quotations.rest())
        self._parser.end(cut=reason != "stop" and not self.stop_string)
        if reason == "stop" or self.stop_string:
            self.finish_reason = "tool_calls" if self._parser.called else "stop"


def _joined(pieces: list[Piece]) -> list[Piece]:
    """Neighbours of one kind become one piece, except that each call stays its own."""
    joined: list[Piece] = []
    for kind, alike in groupby(pieces, lambda piece: piece.kind):
        if kind == "call":
            joined += alike
        else:
            joined.append(Piece(kind, "".join(piece.text for piece in alike)))
    return joined
