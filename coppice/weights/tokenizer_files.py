"""A tokenizer's files, and the tokenizer.json that they stand for. No code that comes with a model is run."""

import base64
import os
from functools import cache
from pathlib import Path

from ..errors import ConfigError
from .config_file import ConfigFile
from .hub import SMALL_FILES, fetch

_RANKS = "tiktoken.model"
_FILES = ("tokenizer.json", _RANKS, "tokenizer.model", "vocab.json")
# A file of ranks has no split rule. This one is in the code of Moonshot's releases, whose class has this name.
_KIMI_CLASS = "TikTokenTokenizer"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_BEFORE_A_WORD = r"[^\r\n\p{L}\p{N}]?"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
KIMI_SPLIT_RULE = "|".join(
    [
        r"[\p{Han}]+",
        f"{_BEFORE_A_WORD}{_UPPER}*{_LOWER}+{_CONTRACTION}",
        f"{_BEFORE_A_WORD}{_UPPER}+{_LOWER}*{_CONTRACTION}",
        r"\p{N}{1,3}",
        r" ?[^\s\p{L}\p{N}]+[\r\n]*",
        r"\s*[\r\n]+",
        r"\s+(?!\S)",
        r"\s+",
    ]
)
_KIMI_ADDED_TOKENS = 256  # after the ranks; tokenizer_config.json names only some


def tokenizer_folder(source: str) -> Path:
    return fetch("model", source, SMALL_FILES)


def has_tokenizer(source: str) -> bool:
    return any((tokenizer_folder(source) / name).exists() for name in _FILES)


def _read_ranks(path: Path) -> dict[bytes, int]:
    """tiktoken's own reader keeps a copy by path, which would outlive a change to the file."""
    try:
        lines = (line.split() for line in path.read_bytes().splitlines() if line.strip())
        ranks = {base64.b64decode(token, validate=True): int(rank) for token, rank in lines}
    except (OSError, ValueError) as error:
        raise ConfigError(f"{path} cannot be read ({error}); download it again") from None
    if sorted(ranks.values()) != list(range(len(ranks))):
        raise ConfigError(f"{path} does not number its tokens from 0 without a gap; download it again")
    return ranks


def _converted(folder: Path) -> str:
    from tokenizers import AddedToken
    from transformers.convert_slow_tokenizer import TikTokenConverter

    settings = ConfigFile.if_present(folder / "tokenizer_config.json")
    if settings.get("tokenizer_class") != _KIMI_CLASS:
        fix = "set tokenizer to a folder or a hub id that has its tokenizer.json"
        raise ConfigError(f"{folder / _RANKS} is not Kimi's, so its split rule is not known; {fix}")
    ranks = _read_ranks(folder / _RANKS)
    named = settings.section("added_tokens_decoder")
    added_ids = range(len(ranks), len(ranks) + _KIMI_ADDED_TOKENS)
    if not named.values or min(map(int, named.values)) != added_ids[0]:
        raise ConfigError(f"{folder / _RANKS} does not end where the added tokens begin; download both again")

    converter = TikTokenConverter(pattern=KIMI_SPLIT_RULE)
    converter.load_tiktoken_bpe = lambda _: ranks
    tokenizer = converter.converted()
    for token_id in added_ids:
        entry = named.values.get(str(token_id), {"content": f"<|reserved_token_{token_id}|>", "special": True})
        tokenizer.add_tokens([AddedToken(entry["content"], normalized=False, special=bool(entry.get("special")))])
    return tokenizer.to_str()


@cache
def tokenizer_file(source: str) -> Path:
    """It may not exist. The first call may ask the hub or take seconds, so a server makes it at start-up.

    One that is converted lives in this process's memory, under a path that its children can open too.
    """
    folder = tokenizer_folder(source)
    if (folder / "tokenizer.json").exists() or not (folder / _RANKS).exists():
        return folder / "tokenizer.json"
    text = _converted(folder)
    path = Path(f"/proc/{os.getpid()}/fd/{os.memfd_create('tokenizer.json')}")
    path.write_text(text, encoding="utf-8")
    return path
