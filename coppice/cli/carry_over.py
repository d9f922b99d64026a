"""A vLLM or SGLang command line, in our flags. docs/moving-over.md lists the same for users."""

import difflib
import json
import logging
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any

from ..errors import ConfigError
from .their_flags import REFUSED, RENAMED, UNNEEDED

log = logging.getLogger(__name__)


def _by_flag(table: Mapping[str, str]) -> dict[str, tuple[str, str | None]]:
    """For each flag, its group's text, and what follows its `=` if it has one."""
    entries = ((text, *word.partition("=")) for text, words in table.items() for word in words.split())
    return {flag: (text, after if equals else None) for text, flag, equals, after in entries}


_UNNEEDED = _by_flag(UNNEEDED)
_REFUSED = _by_flag(REFUSED)
_FLAG = re.compile(r"--?[A-Za-z][\w.-]*(=.*)?", re.DOTALL)
_STORED_FORMATS = ("awq", "gptq", "compressed-tensors", "modelopt", "moe_wna16", "auto-round", "auto_round")
_FP8_CACHES = ("fp8", "fp8_e4m3", "fp8_e5m2")
_SAFETENSORS_READERS = ("hf", "fastsafetensors", "instanttensor", "runai_streamer", "layered")


def _note(flag: str, reason: str) -> None:
    log.info("%s is not needed: %s", flag, reason)


def _speculation(field: str, method: Any) -> str:
    name = str(method).lower()
    if name == "dflash":
        return "tree"
    if name.endswith("mtp") or name == "nextn":
        return "mtp"
    if name == "ngram":
        return "copy"
    raise ConfigError(f"{field} is {method!r}; use a DFlash drafter with --drafter, or --speculation mtp")


def _from_speculative_config(text: str) -> list[str]:
    values = None
    with suppress(ValueError):
        values = json.loads(text)
    if not isinstance(values, dict):
        raise ConfigError(f"--speculative-config is {text!r}; give a JSON object, or use --drafter")
    flags = {"model": "--drafter", "revision": "--drafter-revision", "quantization": "--drafter-quantization"}
    words = []
    for name, value in values.items():
        if name == "method":
            words.append(f"--speculation={_speculation('the method in --speculative-config', value)}")
        elif name in flags:
            words += [] if value is None else [f"{flags[name]}={value}"]
        else:
            reason = (
                _UNNEEDED["--num-speculative-tokens"][0]
                if name == "num_speculative_tokens"
                else "Coppice has no such setting"
            )
            _note(f"{name} in --speculative-config", reason)
    return words


def _from_algorithm(name: str) -> list[str]:
    return [f"--speculation={_speculation('--speculative-algorithm', name)}"]


def _from_sglangs_algorithm(name: str) -> list[str]:
    """With no draft model, its EAGLE runs the model's own MTP head."""
    return _from_algorithm("mtp" if name.lower() == "eagle" else name)


def _from_load_format(name: str) -> list[str]:
    if name not in _SAFETENSORS_READERS:
        return [f"--load-format={name}"]
    _note(f"--load-format {name}", "Coppice has one reader for safetensors files")
    return []


def _from_chunk_size(tokens: str) -> list[str]:
    if tokens != "-1":
        return [f"--max-num-batched-tokens={tokens}"]
    _note("--chunked-prefill-size -1", "a long prompt is always read in steps of --max-num-batched-tokens")
    return []


def _from_quantization(name: str) -> list[str]:
    if not name.startswith(_STORED_FORMATS):
        return [f"--quantization={name}"]
    _note(f"--quantization {name}", "a checkpoint's format is read from its config.json")
    return []


def _from_cache_dtype(name: str) -> list[str]:
    if name in ("bfloat16", "bf16", "float16"):
        _note(f"--kv-cache-dtype {name}", "the cache has the model's --dtype")
        return []
    if name in _FP8_CACHES:
        log.info("--kv-cache-dtype %s means int8 here: as small as FP8, and it needs no FP8 hardware", name)
    return [f"--kv-cache-dtype={name}"]


_CONVERTED: dict[str, Callable[[str], list[str]]] = {
    "--speculative-config": _from_speculative_config,
    "-sc": _from_speculative_config,
    "--speculative-algorithm": _from_sglangs_algorithm,
    "--speculative-algo": _from_sglangs_algorithm,
    "--spec-method": _from_algorithm,
    "--hicache-size": lambda size: [] if size == "0" else [f"--host-cache-gb={size}"],  # 0 is SGLang's default
    "--quantization": _from_quantization,
    "-q": _from_quantization,
    "--kv-cache-dtype": _from_cache_dtype,
    "--load-format": _from_load_format,
    "--chunked-prefill-size": _from_chunk_size,
}


def _take_value(flag: str, attached: str | None, rest: list[str]) -> str:
    if attached is not None:
        return attached
    if not rest or rest[0].startswith("--"):
        raise ConfigError(f"{flag} needs a value")
    return rest.pop(0)


def _drop_unneeded(flag: str, attached: str | None, rest: list[str]) -> None:
    reason, values = _UNNEEDED[flag]
    if values is not None:
        _take_value(flag, attached, rest)
    while values == "..." and attached is None and rest and not _FLAG.fullmatch(rest[0]):
        rest.pop(0)
    _note(flag, reason)


def _unknown(flag: str, ours: Collection[str]) -> ConfigError:
    if close := difflib.get_close_matches(flag, ours, n=1, cutoff=0.8):
        return ConfigError(f"{flag} is not a flag of this command; did you mean {close[0]}?")
    return ConfigError(
        f"{flag} is not a flag of this command; --help lists them. If it tunes a newer vLLM or SGLang, leave it out"
    )


def _written_out(flag: str, ours: Collection[str]) -> str:
    """Their parsers take any start of a flag that only one has, such as --mem-frac."""
    theirs = {*_CONVERTED, *RENAMED, *_UNNEEDED, *_REFUSED}
    if flag in theirs or not flag.startswith("--") or any(name.startswith(flag) for name in ours):
        return flag
    longer = [name for name in theirs if name.startswith(flag)]
    return longer[0] if len(longer) == 1 else flag


def _translate_flag(word: str, rest: list[str], ours: Collection[str]) -> list[str]:
    """If the flag's value is needed and is a word of its own, it is taken from `rest`."""
    written, equals, after = word.partition("=")
    attached = after if equals else None
    flag, dot, key = written.partition(".")  # vLLM also takes one field of a JSON value, as --flag.field VALUE
    flag = _written_out(flag.replace("_", "-"), ours)
    if level := re.fullmatch(r"-O(\d)", flag):
        flag, attached = "-O", level[1]
    if flag in _CONVERTED:
        value = _take_value(flag, attached, rest)
        return _CONVERTED[flag](json.dumps({key: value}) if dot else value)
    own_flag = RENAMED.get(flag, flag)
    if own_flag not in ours:
        turned_on = flag.replace("--no-", "--", 1)  # each of vLLM's switches has such a form
        if turned_on in _UNNEEDED:
            _drop_unneeded(turned_on, attached, rest)
            return []
        if flag in _REFUSED:
            fix, harmless = _REFUSED[flag]
            if harmless is None or _take_value(flag, attached, rest) != harmless:
                raise ConfigError(f"{flag} is not supported; {fix}")
            return []
        if turned_on in _REFUSED:
            return []
        if not any(name.startswith(own_flag) for name in ours):  # argparse takes the start of a flag
            raise _unknown(own_flag, ours)
    if dot:
        raise ConfigError(f"{written} is not a flag; give {flag} one JSON object")
    return [own_flag + equals + after]


def translate(words: Sequence[str], ours: Collection[str]) -> list[str]:
    """`ours` are the command's own flags."""
    rest = list(words)
    translated: list[str] = []
    asks_for_no_drafter = None
    while rest and rest[0] != "--":
        word = rest.pop(0)
        ours_for_it = _translate_flag(word, rest, ours) if _FLAG.fullmatch(word) else [word]
        if word not in ours_for_it and {"--speculation=mtp", "--speculation=copy"} & set(ours_for_it):
            asks_for_no_drafter = word.partition("=")[0]
        translated += ours_for_it
    if asks_for_no_drafter and any(word.partition("=")[0] == "--drafter" for word in translated):
        raise ConfigError(
            f"{asks_for_no_drafter} asks for a method that takes no draft model here, and one is given. For a DFlash "
            f"drafter leave {asks_for_no_drafter} out; any other kind of draft model is not supported"
        )
    return translated + rest
