"""Turning runs of tokens into text that can be sent. The result does not depend on how the runs are cut."""

from collections.abc import Sequence

from coppice import Delta
from coppice.request import FinishReason
from coppice.text import Tokenizer


class Transcript:
    def __init__(self, tokenizer: Tokenizer, stops: Sequence[str]) -> None:
        self._tokenizer, self._decode, self._stops = tokenizer, tokenizer.decoder(), stops
        self._shown: list[int] = []
        self._decoded = 0  # characters so far
        self._held = ""  # the end of the text, which may be the start of a stop string
        self.tokens = 0
        self.finish_reason: FinishReason | None = None

    def feed(self, delta: Delta) -> str:
        """The text that is now safe to send. Once `finish_reason` is set there is no more."""
        text = ""
        for i, token in enumerate(delta.token_ids, 1):
            self.tokens += 1
            if i < len(delta.token_ids) or delta.finish_reason != "stop":
                self._shown.append(token)
                text += self._release(self._decode(token))
            if self.finish_reason:
                return text
        if delta.finish_reason:
            # Whole characters can be waiting behind a cut-off one, which is dropped.
            text += self._release(self._tokenizer.decode(self._shown).rstrip("\ufffd")[self._decoded :])
            self.finish_reason = self.finish_reason or delta.finish_reason
            text += self._held
        return text

    def _release(self, piece: str) -> str:
        self._decoded += len(piece)
        text = self._held + piece
        if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.finish_reason, self._held = "stop", ""
            return text[: min(found)]
        cut = next(
            (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self._stops)), len(text)
        )
        self._held = text[cut:]
        return text[:cut]
