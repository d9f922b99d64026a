"""A model's RoPE settings, in any of the spellings that transformers reads."""

from typing import Any

from ..weights.config_file import ConfigFile

_REQUIRED = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "yarn": (),
}
_ORIGINAL_LENGTH = "original_max_position_embeddings"
_YARN_OPTIONS = ("beta_fast", "beta_slow", "mscale", "mscale_all_dim")  # for these, 0 means the default
# These matter to images alone, or only name the kind of scaling.
_MAY_BE_DROPPED = ("mrope_section", "mrope_interleaved", "rope_type", "type")


def read_rope(config: ConfigFile, *, partial: bool = False) -> dict[str, Any]:
    """In the form of `rope_parameters`. `partial` is for a family that may rotate only part of each head."""
    section = config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")
    for name, value in section.values.items():
        if isinstance(value, dict):
            raise section.refuse(name, "has settings of its own; give one set of RoPE settings for all layers")
    kind = section.get("rope_type", section.get("type", "default"))
    if kind not in tuple(_REQUIRED):
        raise section.refuse("rope_type", f"is {kind!r}; supported: {', '.join(_REQUIRED)}")

    rope = section.values | {"rope_type": kind}
    if "rope_theta" in section.values:
        rope["rope_theta"] = section.positive("rope_theta")
    else:
        rope["rope_theta"] = config.positive("rope_theta")
    for name in _REQUIRED[kind]:
        section.positive(name)
    if kind in ("llama3", "yarn"):
        rope[_ORIGINAL_LENGTH] = _original_length(config, section)
    if kind == "yarn":
        rope["factor"] = _yarn_factor(config, section, rope[_ORIGINAL_LENGTH])

    if len(section.numbers("mrope_section")) not in (0, 3):
        raise section.refuse("mrope_section", f"is {rope['mrope_section']}; give three numbers: time, height and width")

    share = _rotated_share(config, section)
    if partial:
        rope["partial_rotary_factor"] = share
    elif share != 1 and kind != "default":
        raise config.refuse("partial_rotary_factor", f"is {share}, and this family rotates whole heads; remove it")
    if config.get("rope_scaling"):
        _refuse_dropped(config, rope)
    return rope


def longest_context(rope: dict[str, Any], max_position_embeddings: int) -> int:
    """Model cards have users add YaRN and leave max_position_embeddings as it was."""
    if rope["rope_type"] != "yarn":
        return max_position_embeddings
    return max(max_position_embeddings, int(rope[_ORIGINAL_LENGTH] * rope["factor"]))


def _original_length(config: ConfigFile, section: ConfigFile) -> float:
    for place in (config, section):
        if place.get(_ORIGINAL_LENGTH) is not None:
            return place.positive(_ORIGINAL_LENGTH)
    return config.number("max_position_embeddings")


def _yarn_factor(config: ConfigFile, section: ConfigFile, original_length: float) -> float:
    """It checks YaRN's other settings too."""
    for name in _YARN_OPTIONS:
        if section.get(name, 0) != 0:
            section.positive(name)
    section.positive("attention_factor", 1)
    section.flag("truncate", True)
    if section.is_null("factor"):
        return config.number("max_position_embeddings") / original_length
    return section.positive("factor")


def _rotated_share(config: ConfigFile, section: ConfigFile) -> float:
    name = "partial_rotary_factor"
    place = section if name in section.values else config
    share = place.positive(name, 1.0)
    if share > 1:
        raise place.refuse(name, f"is {share}; it must be at most 1")
    return share


def _refuse_dropped(config: ConfigFile, rope: dict[str, Any]) -> None:
    """transformers lets rope_scaling replace all of rope_parameters, which loses the model's rope_theta."""
    for name, value in config.section("rope_parameters").values.items():
        if name not in _MAY_BE_DROPPED and value is not None and rope.get(name) != value:
            raise config.refuse(
                "rope_scaling",
                f"would replace rope_parameters and lose its {name} of {value}; put its fields in rope_parameters",
            )
