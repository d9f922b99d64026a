"""Keeping what people wrote from becoming control tokens, such as `<|im_start|>` or `</tool_response>`.

Before a message reaches the chat template, a mark is put inside each control token's text in it. So neither the
template nor the tokenizer recognises that text. The mark is taken out again just after the tokenizer has looked for
added tokens, and what is left is encoded like any other words.
"""

import re
import secrets
from collections.abc import Collection
from typing import Any

import tokenizers
from tokenizers import AddedToken, normalizers

THINK, THINK_END = "<think>", "</think>"
# Digits pass through every filter of a template unchanged. They are random only so that no text holds them by chance.
MARK = str(10**19 + secrets.randbelow(9 * 10**19))
_TAG = re.compile(r"<\S+>|\[\S+\]")


def _is_control(token: AddedToken) -> bool:
    """Qwen's `<tool_response>` is an added token that is not special. Other added tokens can be mere words."""
    return len(token.content) > 1 and (token.special or bool(_TAG.fullmatch(token.content)))


class Marker:
    """Marks the text of some tokens, wherever it is."""

    def __init__(self, texts: Collection[str]) -> None:
        rests: dict[str, list[str]] = {}
        for text in texts:
            rests.setdefault(text[0], []).append(re.escape(text[1:]))
        firsts = (f"{re.escape(first)}(?={'|'.join(rest)})" for first, rest in rests.items())
        self._first_character = re.compile("|".join(firsts) or "(?!)")
        # A template may complete a tag that a string only begins, as when it writes `>` after a parameter's name.
        self._beginnings = {text[:end] for text in texts if _TAG.fullmatch(text) for end in range(1, len(text))}
        self._longest = max(map(len, texts), default=0)

    def _text(self, text: str) -> str:
        text = self._first_character.sub(rf"\g<0>{MARK}", text)
        end = len(text.rstrip())
        at = max(text.rfind(bracket, max(end - self._longest, 0), end) for bracket in "<[")
        if at >= 0 and text[at:end] in self._beginnings:
            return f"{text[: at + 1]}{MARK}{text[at + 1 :]}"
        return text

    def __call__(self, value: Any) -> Any:
        """A copy of JSON data, with every string and key marked."""
        if isinstance(value, str):
            return self._text(value)
        if isinstance(value, dict):
            return {self(key): self(item) for key, item in value.items()}
        return [self(item) for item in value] if isinstance(value, list) else value


def markers(added: Collection[AddedToken], call_tags: Collection[str]) -> tuple[Marker, Marker]:
    """One for what people wrote, and one for the model's own earlier answers.

    A reply shows the tokens that are not special, so in an answer their text stands for them. It hides the others but
    for `call_tags`, and takes out the tags round reasoning, so the text of those is something that the model spelt out.
    """
    controls = [token for token in added if _is_control(token)]
    hidden = [token.content for token in controls if token.special and token.content not in call_tags]
    thinking = [token.content for token in controls if token.content in (THINK, THINK_END)]
    return Marker([token.content for token in controls]), Marker(hidden + thinking)


class MarkedEncoder:
    """A tokenizer for text with marks. It shares the vocabulary of `original`, so it costs next to nothing."""

    def __init__(self, original: tokenizers.Tokenizer) -> None:
        added = dict(sorted(original.get_added_tokens_decoder().items()))
        self._tokenizer = tokenizers.Tokenizer(original.model)
        others = [] if original.normalizer is None else [original.normalizer]
        self._tokenizer.normalizer = normalizers.Sequence([normalizers.Replace(MARK, ""), *others])
        self._tokenizer.pre_tokenizer = original.pre_tokenizer
        self._tokenizer.add_tokens(list(map(self._found_before_marks_go, added.values())))
        self._original_ids = {self._tokenizer.token_to_id(token.content): known for known, token in added.items()}

    @staticmethod
    def _found_before_marks_go(token: AddedToken) -> AddedToken:
        edges = {"lstrip": token.lstrip, "rstrip": token.rstrip, "single_word": token.single_word}
        return AddedToken(token.content, normalized=token.normalized and not _is_control(token), **edges)

    def encode(self, text: str) -> list[int]:
        (encoding,) = self._tokenizer.encode_batch_fast([text], add_special_tokens=False)  # this one frees the GIL
        return [self._original_ids.get(token, token) for token in encoding.ids]
