"""Text to tokens and back, with the model's own tokenizer and chat template."""

import codecs
import re
from collections.abc import Callable, Collection, Sequence
from functools import cache, cached_property, partial
from typing import Any

from tokenizers import Regex, pre_tokenizers
from tokenizers.decoders import ByteLevel

from ..errors import ConfigError, RequestError
from ..weights.tokenizer_files import has_tokenizer, tokenizer_file, tokenizer_folder
from .chat import ChatRenderer, Ending
from .controls import MARK, MarkedEncoder
from .messages import Message, Tool
from .pieces import PieceCache, always_splits

_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")  # how a SentencePiece vocabulary names a lone byte


@cache
def _byte_of_character() -> dict[int, int]:
    """A byte-level vocabulary writes each byte as a printable character. This undoes that, in `str.translate`."""
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    return {ord(character): byte for byte, character in bytes_to_unicode().items()}


def _load(source: str) -> Any:
    """As the release's files say. A class such as `Qwen2Tokenizer` would put its own split rule in place of theirs."""
    from transformers import AutoTokenizer, TokenizersBackend  # slow to import, and workers do not need them

    folder, file = tokenizer_folder(source), tokenizer_file(source)
    try:
        if file.exists():
            # Unless told, transformers takes Kimi's for a Mistral tokenizer, and advises a change of its split rule.
            tokenizer = TokenizersBackend.from_pretrained(folder, tokenizer_file=str(file), fix_mistral_regex=False)
        else:
            tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # tokenizers raises nothing narrower
        fix = "download its files again"
        raise ConfigError(f"the tokenizer of {source} cannot be read ({error!s:.300}); {fix}") from None
    # An export that went through such a class has the wrong rule in tokenizer.json, and still the right one here.
    if rule := tokenizer.init_kwargs.get("pretokenize_regex"):
        tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
            [
                pre_tokenizers.Split(Regex(rule), "isolated"),
                pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
            ]
        )
    return tokenizer


class Tokenizer:
    def __init__(self, model: str, chat_template: str | None = None, allow_control_tokens: bool = False) -> None:
        if not has_tokenizer(model):
            raise ConfigError(f"model is {model}, which has no tokenizer.json; copy it there, or set tokenizer")
        self._tokenizer = _load(model)
        self.chat = ChatRenderer(self._tokenizer, chat_template, allow_control_tokens)
        self._added = self._tokenizer.added_tokens_decoder
        self._added_ids = {added.content: token for token, added in self._added.items()}
        self._bytes: dict[int, bytes] = {}

    @property
    def size(self) -> int:
        """Without the added tokens, for which some models have no rows."""
        return self._tokenizer.backend_tokenizer.get_vocab_size(with_added_tokens=False)

    @property
    def special_ids(self) -> list[int]:
        return [token for token, added in self._added.items() if added.special]

    def added_id(self, text: str) -> int | None:
        """The token that was added to the vocabulary for just this text."""
        return self._added_ids.get(text)

    @cached_property
    def _marked_encoder(self) -> MarkedEncoder:
        return MarkedEncoder(self._tokenizer.backend_tokenizer)

    @cached_property
    def _pieces(self) -> PieceCache:
        added = [] if self._tokenizer.split_special_tokens else list(self._added.values())
        splitters = [token.content for token in added if always_splits(token, added)]
        return PieceCache(partial(self._encode, add_special_tokens=False), splitters)

    def check(self, text: str, field: str) -> None:
        """Raises RequestError if it is not to be encoded."""
        try:
            text.encode()
        except UnicodeEncodeError:
            raise RequestError(field, "holds half of a surrogate pair; send valid Unicode") from None

    def encode(self, text: str, *, add_special_tokens: bool = True, field: str = "prompt") -> list[int]:
        self.check(text, field)
        return self._encode(text, add_special_tokens)

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        if MARK in text:  # only `chat.render` writes it
            return self._marked_encoder.encode(text)
        return self._tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)

    def encode_rendered(self, text: str, owner: str | None = None) -> list[int]:
        """For text from `chat.render`, in which the template has written any special tokens itself.

        With an `owner`, the messages that it has had encoded before cost next to nothing.
        """
        self.check(text, "messages")
        return self._encode(text, add_special_tokens=False) if owner is None else self._pieces.encode(text, owner)

    def encode_chat(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool] = (),
        ending: Ending = "header",
        owner: str | None = None,
    ) -> list[int]:
        return self.encode_rendered(self.chat.render(messages, tools, ending=ending), owner)

    def encode_question(self, text: str) -> list[int]:
        """As a user's turn, if the model has a chat template."""
        if self.chat.source:
            return self.encode_chat([{"role": "user", "content": text}])
        return self.encode(text)

    def token_bytes(self, token: int) -> bytes:
        """What a token adds in the middle of a text. The padding rows of a model's head add nothing."""
        if token not in self._bytes:
            self._bytes[token] = self._spell(token)
        return self._bytes[token]

    def _spell(self, token: int) -> bytes:
        backend = self._tokenizer.backend_tokenizer
        name = backend.id_to_token(token) or ""
        if token in self._added or not name:
            return name.encode()
        if isinstance(backend.decoder, ByteLevel):
            return name.translate(_byte_of_character()).encode("latin-1", "replace")
        if byte := _BYTE_TOKEN.fullmatch(name):
            return bytes.fromhex(byte[1])
        # Decoded alone, a word would lose its leading space. So take what a second copy of it adds.
        return backend.decode([token, token]).removeprefix(backend.decode([token])).encode()

    def decoder(self, keep: Collection[str] = ()) -> Callable[[int], str]:
        """Takes tokens one by one and returns the text that each completes, so never half a character.

        Special tokens give nothing, but for those in `keep`.

        tokenizers' `DecodeStream` does not fit here. It holds back any text that ends in U+FFFD, so it loses that at
        the end of an answer, and it decodes all that it holds again for each token, so a run of them stalls a server.
        """
        hidden = {token for token, added in self._added.items() if added.special and added.content not in keep}
        utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        is_first = True

        def add(token: int) -> str:
            nonlocal is_first
            if token in hidden:
                return ""
            text = utf8.decode(self.token_bytes(token))
            # In some vocabularies each word brings its own space, which the start of a text drops.
            if is_first and text == " " + self.decode([token]):
                text = text[1:]
            is_first = False
            return text

        return add

    def decode(self, token_ids: list[int], *, special: bool = False) -> str:
        return self._tokenizer.decode(token_ids, skip_special_tokens=not special, clean_up_tokenization_spaces=False)
