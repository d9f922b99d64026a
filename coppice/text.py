"""Text to tokens and back, with the model's own tokenizer and chat template."""

from collections.abc import Callable
from inspect import signature
from pathlib import Path
from typing import Any

import jinja2
from tokenizers.decoders import DecodeStream

from .errors import ConfigError, RequestError
from .weights.hub import SMALL_FILES, fetch

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")


def _template(value: str) -> str:
    if "{{" in value or "{%" in value:
        return value
    try:
        return Path(value).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise ConfigError(
            f"chat_template is {value!r}, which is neither a Jinja template nor a readable file: {error}"
        ) from None


def has_tokenizer(model: str) -> bool:
    folder = fetch("model", model, SMALL_FILES)
    return any((folder / name).exists() for name in _TOKENIZER_FILES)


class Tokenizer:
    def __init__(self, model: str, chat_template: str | None = None) -> None:
        from transformers import AutoTokenizer  # slow to import, and workers do not need it

        if not has_tokenizer(model):
            raise ConfigError(f"model is {model}, which has no tokenizer.json; copy it there from the model's release")
        self._tokenizer = AutoTokenizer.from_pretrained(fetch("model", model, SMALL_FILES))
        if chat_template:
            self._tokenizer.chat_template = _template(chat_template)

    @property
    def special_ids(self) -> list[int]:
        return [token for token, added in self._tokenizer.added_tokens_decoder.items() if added.special]

    def encode(self, text: str, *, add_special_tokens: bool = True, field: str = "prompt") -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError:
            raise RequestError(field, "holds half of a surrogate pair; send valid Unicode") from None
        return self._tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)

    def encode_chat(self, messages: list[dict[str, Any]], variables: dict[str, Any] | None = None) -> list[int]:
        if not self._tokenizer.chat_template:
            raise RequestError("messages", "this model has no chat template; send a plain prompt, or set chat_template")
        if reserved := sorted(set(variables or ()) & set(signature(self._tokenizer.apply_chat_template).parameters)):
            raise RequestError("chat_template_kwargs", f"{reserved[0]} is not a template variable; leave it out")
        try:
            text = self._tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=True, **variables or {}
            )
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise RequestError("messages", f"the chat template refused them: {error}") from None
        return self.encode(text, add_special_tokens=False, field="messages")

    def encode_question(self, text: str) -> list[int]:
        """As a user's turn, if the model has a chat template."""
        return (
            self.encode_chat([{"role": "user", "content": text}])
            if self._tokenizer.chat_template
            else self.encode(text)
        )

    def decoder(self) -> Callable[[int], str]:
        """Takes tokens one by one and returns the text that each completes, so never half a character."""
        stream, backend = DecodeStream(skip_special_tokens=True), self._tokenizer.backend_tokenizer
        return lambda token: stream.step(backend, token) or ""

    def decode(self, token_ids: list[int]) -> str:
        return self._tokenizer.decode(token_ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
