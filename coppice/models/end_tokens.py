"""The tokens that end an answer. Releases name them in any of three places, and often not the same ones in each."""

from pathlib import Path

from ..weights.config_file import ConfigFile


def read_end_tokens(folder: Path, tokenizer: Path, *configs: ConfigFile) -> set[int]:
    """Those of config.json, of generation_config.json and of the tokenizer."""
    tokens = set()
    for file in (*configs, ConfigFile.if_present(folder / "generation_config.json")):
        if type(file.get("eos_token_id")) is int:
            tokens.add(file.number("eos_token_id", least=0))
        else:
            tokens.update(file.numbers("eos_token_id"))
    own = _tokenizer_end(tokenizer)
    return tokens if own is None else tokens | {own}


def _tokenizer_end(folder: Path) -> int | None:
    """From the tokenizer's files, since importing transformers would add seconds to each process's start."""
    settings = ConfigFile.if_present(folder / "tokenizer_config.json")
    token = settings.get("eos_token") or ConfigFile.if_present(folder / "special_tokens_map.json").get("eos_token")
    text = token.get("content") if isinstance(token, dict) else token
    if not text:
        return None
    if not isinstance(text, str):
        raise settings.refuse("eos_token", f"is {text!r}; set it to the token's text")
    added = settings.section("added_tokens_decoder")
    for token_id in added.values:
        if added.section(token_id).get("content") == text:
            return int(token_id)
    if not (folder / "tokenizer.json").exists():
        return None

    from tokenizers import Tokenizer

    try:
        return Tokenizer.from_file(str(folder / "tokenizer.json")).token_to_id(text)
    except Exception as error:  # tokenizers raises nothing narrower
        raise settings.refuse(
            "eos_token", f"cannot be looked up in tokenizer.json ({error}); download it again"
        ) from None
