"""A target's config.json. Each field is read as transformers reads it, or else refused by name."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..vision.spec import read_vision
from ..weights.config_file import ConfigFile
from ..weights.formats import read_quantisation
from .end_tokens import read_end_tokens
from .families import FAMILIES
from .families.family import Family
from .overrides import with_overrides
from .rope_spec import longest_context
from .spec import TargetSpec

_DEFAULTS = {"rope_theta": 10000.0}  # of transformers, for every family


def _is_tied(outer: ConfigFile, config: ConfigFile, family: Family) -> bool:
    """Which of the two transformers heeds depends on the class that loads the model."""
    name = "tie_word_embeddings"
    stated = {file.flag(name) for file in (outer, config) if file.get(name) is not None}
    if len(stated) > 1:
        raise outer.refuse(name, f"differs from text_config.{name}; set the right value in hf_overrides")
    return stated.pop() if stated else family.defaults.get(name, False)


def _end_tokens(
    folder: Path, tokenizer: Path, outer: ConfigFile, config: ConfigFile, family: Family
) -> tuple[int, ...]:
    tokens = read_end_tokens(folder, tokenizer, outer, config)
    if not tokens:
        tokens = read_end_tokens(folder, tokenizer, config.with_defaults(family.defaults))
    return tuple(sorted(token for token in tokens if token < config.number("vocab_size")))


def read_target(
    folder: Path, overrides: Mapping[str, Any] | None = None, image_tokens: int = 0, tokenizer: Path | None = None
) -> TargetSpec:
    """`image_tokens` is the most that one image may take. With 0, the vision config is not read."""
    outer = ConfigFile(folder / "config.json")
    if overrides:
        outer = ConfigFile(folder / "config.json with hf_overrides", with_overrides(outer.values, overrides))
    config = outer.section("text_config") if outer.get("text_config") else outer
    if outer.get("dflash_config") or outer.get("speculators_config"):
        raise outer.refuse("dflash_config", "shows that this is a drafter; pass it as drafter, and its target as model")
    model_type = config.get("model_type")
    if model_type not in list(FAMILIES):
        raise config.refuse("model_type", f"is {model_type!r}; supported: {', '.join(FAMILIES)}")
    family = FAMILIES[model_type]
    config.expect("is_causal", True)
    config.expect("use_sliding_window", False)
    config.expect("attention_chunk_size", None)
    filled = config.with_defaults({**_DEFAULTS, **family.defaults})
    stack = family.read(filled)
    return TargetSpec(
        stack=stack,
        tied=_is_tied(outer, config, family),
        max_positions=longest_context(stack.attention.rope, config.number("max_position_embeddings")),
        eos_token_ids=_end_tokens(folder, tokenizer or folder, outer, config, family),
        quantisation=read_quantisation(outer, config),
        has_mtp=family.mtp and filled.number("mtp_num_hidden_layers", 0, least=0) > 0,
        vision=read_vision(outer, folder, image_tokens) if image_tokens else None,
    )
