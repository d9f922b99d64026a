"""Reading each library's `quantization_config`.

Coppice multiplies by quantised weights alone, so what a config says of activations and caches is read past.
"""

import fnmatch
import re
from collections.abc import Callable
from dataclasses import replace

from coppice_kernels.packing import FP4_GROUP

from .config_file import ConfigFile
from .schemes import ALL, Quantisation, Scheme, text_name

_HEAD = re.compile("lm_head$")
_COMPRESSED_FORMATS = (
    "pack-quantized",
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "nvfp4-pack-quantized",
    "mixed-precision",
)
# For each packing_format of AutoRound. The config gives the bits and the group size.
_AUTO_ROUND_PACKINGS = {
    "auto_round:auto_gptq": Scheme("gptq", 4, 128, zero_offset=1),
    "auto_round:gptq": Scheme("gptq", 4, 128, zero_offset=1),
    "auto_round:gptqmodel": Scheme("gptq", 4, 128),
    "auto_round": Scheme("gptq", 4, 128),
    "auto_round:auto_awq": Scheme("awq", 4, 128),
    "auto_round:awq": Scheme("awq", 4, 128),
}
_MODELOPT_SCHEMES = {
    "NVFP4": Scheme("modelopt-fp4", 4, FP4_GROUP),
    "W4A16_NVFP4": Scheme("modelopt-fp4", 4, FP4_GROUP),
    "FP8": Scheme("fp8", 8, ALL, ALL),
    "FP8_PER_CHANNEL_PER_TOKEN": Scheme("fp8", 8, ALL),
    "FP8_PB_WO": Scheme("fp8", 8, 128, 128),
}


def _names(config: ConfigFile, field: str) -> list[str]:
    names = config.get(field, [])
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise config.refuse(field, f"is {names!r}; set it to a list of layer names")
    return names


def _regex(config: ConfigFile, field: str, pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except re.error as error:
        raise config.refuse(field, f"holds {pattern!r}, which is no regular expression ({error}); mend it") from None


def _containing(name: str) -> re.Pattern[str]:
    """Matches the module with this name or last part of a name, and all that it holds."""
    return re.compile(rf".*{re.escape(text_name(name))}(\.|$)")


def _not_converted(config: ConfigFile) -> tuple[re.Pattern[str], ...]:
    return (_HEAD, *map(_containing, _names(config, "modules_to_not_convert")))


def _choice(config: ConfigFile, spellings: tuple[str, ...], *supported: str) -> str:
    """A field that goes by several names, in either case. The first supported value is the default."""
    stated = {name: str(config.get(name)).lower() for name in spellings if config.get(name) is not None}
    for name, value in stated.items():
        if value not in supported:
            raise config.refuse(name, f"is {config.get(name)!r}; supported: {', '.join(supported)}")
    if len(set(stated.values())) > 1:
        raise config.refuse(" and ".join(stated), "differ; remove the wrong one")
    return next(iter(stated.values()), supported[0])


def _bits(config: ConfigFile, field: str, default: int, *supported: int) -> int:
    bits = config.number(field, default)
    if bits not in supported:
        raise config.refuse(field, f"is {bits}; supported: {', '.join(map(str, supported))}")
    return bits


def _block(config: ConfigFile, field: str) -> list[int]:
    block = config.get(field)
    if not (isinstance(block, list) and len(block) == 2 and all(type(size) is int and size > 0 for size in block)):
        raise config.refuse(field, f"is {block!r}; set it to the outputs and inputs of a block, as in [128, 128]")
    return block


def _with_settings(scheme: Scheme, config: ConfigFile) -> Scheme:
    """With the `bits`, `group_size` and `sym` that `config` states, as GPTQ, AWQ and AutoRound all name them."""
    supported_bits = (4,) if scheme.packing == "awq" else (4, 8)
    return replace(
        scheme,
        bits=_bits(config, "bits", scheme.bits, *supported_bits),
        group=max(config.number("group_size", scheme.group, least=-1), ALL),
        symmetric=scheme.symmetric if config.is_null("sym") else config.flag("sym", scheme.symmetric),
    )


def _block_fp8(config: ConfigFile) -> Quantisation:
    config.expect("fmt", "e4m3")
    rows, columns = _block(config, "weight_block_size")
    return Quantisation("fp8", Scheme("inverse-fp8", 8, columns, rows), skipped=_not_converted(config))


def _awq(config: ConfigFile) -> Quantisation:
    _choice(config, ("version", "format"), "gemm")
    scheme = Scheme("awq", 4, 128, symmetric=not config.flag("zero_point", True))
    return Quantisation("awq", _with_settings(scheme, config), skipped=_not_converted(config))


def _gptq(config: ConfigFile) -> Quantisation:
    config.expect("is_marlin_format", False)
    config.flag("desc_act")  # only its type matters: each matrix's g_idx gives the order
    is_first_version = _choice(config, ("checkpoint_format", "format"), "gptq", "gptq_v2") == "gptq"
    default = _with_settings(Scheme("gptq", 4, 128, zero_offset=int(is_first_version)), config)
    skipped = [pattern for pattern in _not_converted(config) if pattern != _HEAD or not config.flag("lm_head")]
    patterns = []
    dynamic = config.section("dynamic")
    for key in dynamic.values:
        if key.startswith("-:"):
            skipped.append(_regex(config, "dynamic", key[2:]))
        else:
            scheme = _with_settings(default, dynamic.section(key))
            patterns.append((_regex(config, "dynamic", key.removeprefix("+:")), scheme))
    return Quantisation("gptq", default, patterns=tuple(patterns), skipped=tuple(skipped))


def _auto_round_scheme(scheme: Scheme, config: ConfigFile) -> Scheme:
    config.expect("data_type", "int")
    config.expect("act_bits", 16)  # with fewer, the weights are packed another way
    config.expect("rotation_config", {})
    return _with_settings(scheme, config)


def _auto_round(config: ConfigFile) -> Quantisation:
    packing = _choice(config, ("packing_format",), *_AUTO_ROUND_PACKINGS)
    default = _auto_round_scheme(_AUTO_ROUND_PACKINGS[packing], config)
    named, patterns, skipped = {}, [], []
    layers = config.section("extra_config")
    for key in layers.values:
        layer = layers.section(key)
        is_full_name = re.fullmatch(r"(model\.|mtp\.|lm_head)[\w.]*", text_name(key))
        if layer.number("bits", default.bits) >= 16:
            skipped.append(_containing(key) if is_full_name else _regex(config, "extra_config", f".*(?:{key})"))
        elif is_full_name:
            named[text_name(key)] = _auto_round_scheme(default, layer)
        else:
            patterns.append((_regex(config, "extra_config", f".*(?:{key})"), _auto_round_scheme(default, layer)))
    if "lm_head" not in named:
        skipped.append(_HEAD)
    return Quantisation("auto-round", default, named, tuple(patterns), tuple(skipped))


def _scale_block(weights: ConfigFile) -> tuple[int, int]:
    """The outputs and inputs that share a scale, in compressed-tensors."""
    group = weights.number("group_size", 0, least=-1)
    implied = "group" if group > 0 else "channel" if group else "tensor"
    strategy = _choice(weights, ("strategy",), *dict.fromkeys([implied, "tensor", "channel", "group", "block"]))
    if strategy == "block":
        rows, columns = _block(weights, "block_structure")
        return rows, columns
    if strategy == "group":
        return 1, weights.number("group_size")
    return 1 if strategy == "channel" else ALL, ALL


def _compressed_scheme(weights: ConfigFile) -> Scheme:
    weights.expect("dynamic", False)
    bits = _bits(weights, "num_bits", 8, 4, 8)
    symmetric = weights.flag("symmetric", True)
    if _choice(weights, ("type",), "int", "float") == "int":
        rows, columns = _scale_block(weights)
        if rows != 1 and not symmetric:
            raise weights.refuse("symmetric", "is false, which is supported only with strategy group or channel")
        return Scheme("compressed-int", bits, columns, rows, symmetric)
    if not symmetric:
        raise weights.refuse("symmetric", "is false, which is supported only with type int")
    if bits == 4:
        weights.expect("group_size", FP4_GROUP)
        _choice(weights, ("strategy",), "tensor_group")
        return Scheme("compressed-fp4", 4, FP4_GROUP)
    rows, columns = _scale_block(weights)
    return Scheme("fp8", 8, columns, rows)


def _compressed_tensors(config: ConfigFile) -> Quantisation:
    config.expect("transform_config", {})
    config.section("sparsity_config").expect("format", "dense")
    groups = config.section("config_groups")
    by_target: dict[str, Scheme] = {}
    for name in groups.values:
        group = groups.section(name)
        if group.get("weights") is not None:
            (group if group.get("format") else config).expect("format", *_COMPRESSED_FORMATS)
            scheme = _compressed_scheme(group.section("weights"))
            by_target |= dict.fromkeys(_names(group, "targets") or ["Linear"], scheme)
    default = by_target.pop("Linear", None)
    of_embeddings = by_target.pop("Embedding", None)
    named = {text_name(target): scheme for target, scheme in by_target.items() if not target.startswith("re:")}
    # The library tries patterns in alphabetical order, whichever groups they are in.
    regexes = sorted(target for target in by_target if target.startswith("re:"))
    patterns = [(_regex(config, "config_groups", target[3:]), by_target[target]) for target in regexes]
    if of_embeddings:
        patterns.append((_containing("embed_tokens"), of_embeddings))
    skipped = [
        _regex(config, "ignore", name[3:]) if name.startswith("re:") else _containing(name)
        for name in _names(config, "ignore")
    ]
    return Quantisation("compressed-tensors", default, named, tuple(patterns), tuple(skipped))


def _modelopt_scheme(config: ConfigFile) -> Scheme:
    algorithm = config.get("quant_algo")
    if algorithm not in list(_MODELOPT_SCHEMES):
        raise config.refuse("quant_algo", f"is {algorithm!r}; supported: {', '.join(_MODELOPT_SCHEMES)}")
    scheme = _MODELOPT_SCHEMES[algorithm]
    if scheme.group != ALL:
        config.expect("group_size", scheme.group)
    return scheme


def _modelopt(config: ConfigFile) -> Quantisation:
    ignored = _names(config, "ignore") + _names(config, "exclude_modules")
    skipped = tuple(re.compile(fnmatch.translate(name)) for name in ignored)
    if config.get("quant_algo") != "MIXED_PRECISION":
        return Quantisation("modelopt", _modelopt_scheme(config), skipped=skipped)
    layers = config.section("quantized_layers")
    if not layers.values:
        raise config.refuse("quantized_layers", "is missing; copy it from the release's hf_quant_config.json")
    named = {text_name(name): _modelopt_scheme(layers.section(name)) for name in layers.values}
    return Quantisation("modelopt", None, named, skipped=skipped)


_READERS: dict[str, Callable[[ConfigFile], Quantisation]] = {
    "auto-round": _auto_round,
    "awq": _awq,
    "compressed-tensors": _compressed_tensors,
    "fp8": _block_fp8,
    "gptq": _gptq,
    "modelopt": _modelopt,
}


def read_quantisation(*configs: ConfigFile) -> Quantisation | None:
    """From the first of `configs` that has a quantization_config, or else from the file that ModelOpt puts beside."""
    sections = [config.section("quantization_config") for config in configs]
    config = next((section for section in sections if section.values), None)
    if config is None:
        config = ConfigFile.if_present(configs[0].path.with_name("hf_quant_config.json")).section("quantization")
        return _modelopt(config) if config.get("quant_algo") else None
    method = config.get("quant_method", "modelopt" if config.get("quant_algo") else "missing")
    if method not in list(_READERS):
        problem = f"is {method}, which is not supported; use {', '.join(_READERS)}, or the unquantised checkpoint"
        raise config.refuse("quant_method", problem)
    return _READERS[method](config)
