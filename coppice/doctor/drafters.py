"""Measuring a drafter against its target: checks of its config, or a whole config for bare weights."""

import logging
import shutil
from collections.abc import Iterator, Sequence
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from ..engine.engine import USELESS_BELOW
from ..errors import ConfigError
from ..models.dflash import DFlash
from ..models.drafter_spec import DrafterSpec, parse_drafter, read_drafter, within_window
from ..pair import Pair
from ..text.tokenizer import Tokenizer
from ..train.export import head_fields
from ..weights.config_file import ConfigFile
from ..weights.hub import HEAD_FILE, SMALL_FILES, WEIGHT_FILES, fetch
from ..weights.sources import Checkpoint
from ..weights.tensor_files import weight_files
from ..weights.tokenizer_files import has_tokenizer
from ..weights.writing import write_config
from .findings import Finding
from .guesses import Guess, config_values, first_guess, read_sizes
from .probe import Probe
from .race import Lead, Race
from .search import Search, Taps, near_taps

_META = torch.device("meta")
_NAMES = {"taps": "target_layer_ids", "rotation": "rope_theta", "sliding": "layer_types", "window": "sliding_window"}
_WINDOWS = (256, 512, 1024, 2048, 4096)
_LONG_SAMPLES = 4  # the probe's long answer has this many that share no block
log = logging.getLogger(__name__)


def bare_weights(drafter: str, writing: bool) -> Path | None:
    """The file or folder, if it has no config. When one is to be written, a config that cannot be used is as none."""
    if (path := Path(drafter).expanduser()).is_file():
        return path
    if ((folder := fetch("drafter", drafter, SMALL_FILES)) / "config.json").exists():
        try:
            read_drafter(folder)
            return None
        except ConfigError as error:
            if not writing:
                raise
            log.info("ignoring its config: %s", error)
    return fetch("drafter", drafter, WEIGHT_FILES)


def check_output(output: Path, weights: Path) -> None:
    """Before any slow work. Weights may stay where they are, and gain a config."""
    own = {file.resolve() for file in weight_files(weights)}
    for file in (output / "config.json", *output.glob("*.safetensors")):
        if file.exists() and file.resolve() not in own:
            raise ConfigError(f"--write {output} already holds {file.name}; choose another folder")
    try:
        output.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ConfigError(f"--write {output} cannot be made: {error}") from None


def _write(output: Path, weights: Path, values: dict[str, Any]) -> Finding:
    """The config is written last, so that a folder with one is whole."""
    files = weight_files(weights)
    copies = {file: output / (file.name if files[1:] else "model.safetensors") for file in files}
    if values.get("coppice_head"):
        copies[weights / HEAD_FILE] = output / HEAD_FILE
    try:
        for source, copy in copies.items():
            if not copy.exists():
                copy.parent.mkdir(exist_ok=True)
                shutil.copyfile(source, copy.with_suffix(".partial")).replace(copy)
        write_config(output, values)
    except OSError as error:
        raise ConfigError(f"--write {output} cannot be written: {error}") from None
    return Finding("ok", "drafter", f"wrote {output}; serve with --drafter {output}")


def _acceptance(tokens: float, otherwise: str) -> Finding:
    text = f"a chain gets {tokens:.2f} tokens a round on the target's own answers"
    if tokens < USELESS_BELOW:
        return Finding("problem", "acceptance", f"{text}; {otherwise}")
    return Finding("ok", "acceptance", text)


def _behind(lead: Lead) -> str:
    return f"{lead.loss:+.3f} loss, {abs(lead.errors):.1f} standard errors"


def _overflow(probe: Probe, spec: DrafterSpec) -> Finding | None:
    """Nothing else can be measured on a drafter whose states are not numbers."""
    if probe.is_finite(spec):
        return None
    fix = "download the weights again, or set dtype to bfloat16 if the target overflows float16"
    return Finding("problem", "drafter", f"its states hold NaN or infinity; {fix}")


def _correction(topic: str, text: str, output: Path | None) -> Finding:
    if output:
        return Finding("warning", topic, f"{text}; the new folder has the better")
    return Finding("problem", topic, f"{text}; correct config.json, or add --write DIR")


def _check_taps(probe: Probe, config: ConfigFile, output: Path | None) -> Finding:
    """`config` is left with the better taps."""
    spec = parse_drafter(config)
    race = Race[Taps](lambda taps, sample: probe.losses(replace(spec, taps=taps), sample), probe.samples)
    taps = spec.taps
    while (better := race.best(taps, near_taps(taps, probe.layers))) != taps:
        taps = better
    section = config.values
    name = "target_layer_ids"
    shift = 0
    if config.get("speculators_model_type"):
        name = "aux_hidden_state_layer_ids"
        shift = 1
    elif name in config.get("dflash_config", {}):
        section = config.get("dflash_config")
    stated = section[name]
    if taps == spec.taps:
        return Finding("ok", name, f"{stated} is as good as any that are one layer off")
    section[name] = [tap + shift for tap in taps]
    before = probe.tokens_per_round(spec)
    after = probe.tokens_per_round(replace(spec, taps=taps))
    return _correction(name, f"{stated} gets {before:.2f} tokens a round and {section[name]} gets {after:.2f}", output)


def _slides_causally(spec: DrafterSpec) -> bool:
    return any(layer.window and layer.causal for layer in spec.stack.layers)


def _with_other_causality(config: ConfigFile) -> tuple[ConfigFile, str]:
    """A copy whose sliding layers are causal if `config`'s are not, and the reverse; and the edit, in words."""
    other = ConfigFile(config.path, deepcopy(config.values))
    layers = other.get("transformer_layer_config") if other.get("speculators_model_type") else other.values
    if _slides_causally(parse_drafter(config)):
        layers["is_causal"] = False
        return other, '"is_causal": false'
    layers.pop("is_causal", None)
    other.values.pop("causal", None)
    other.get("dflash_config", {}).pop("causal", None)
    if other.get("speculators_model_type"):
        other.values["sliding_window_non_causal"] = False
        return other, '"sliding_window_non_causal": false, with no is_causal'
    if _slides_causally(parse_drafter(other)):
        return other, "is_causal and causal removed"
    layers["is_causal"] = True
    return other, '"is_causal": true'


def _check_causality(probe: Probe, config: ConfigFile, output: Path | None) -> Finding:
    """Implementations differ on whether a sliding layer is causal. `config` is left the better way."""
    other, edit = _with_other_causality(config)
    stated = parse_drafter(config)
    rival = parse_drafter(other)
    specs = {"stated": stated, "rival": rival}
    race = Race[str](lambda way, sample: probe.losses(specs[way], sample), probe.samples)
    lead = race.lead("rival", "stated")
    ways = ("causal", "not causal") if _slides_causally(stated) else ("not causal", "causal")
    text = (
        f"sliding layers get {probe.tokens_per_round(stated):.2f} tokens a round {ways[0]}, as configured, and "
        f"{probe.tokens_per_round(rival):.2f} {ways[1]}, with {edit} ({_behind(race.lead('stated', 'rival'))})"
    )
    if not lead.clear:
        return Finding("ok", "is_causal", text)
    config.values = other.values
    return _correction("is_causal", text, output)


def _check_window(probe: Probe, spec: DrafterSpec, given: int | None) -> Finding:
    """`spec` is the drafter's own, and `given` is the setting."""
    length = probe.long_answer.prompt_length
    windows = [None, *(window for window in _WINDOWS if window < length)]

    def losses(window: int | None, sample: int) -> torch.Tensor:
        return probe.losses(within_window(spec, window) if window else spec, sample, long=True)

    def named(window: int | None) -> str:
        return f"a window of {window}" if window else "no window"

    race = Race[int | None](losses, _LONG_SAMPLES)
    best = race.best(given, windows)
    after = f"after {length:,} tokens of context"
    if best == given:
        return Finding("ok", "drafter_window", f"{after}, no other choice is clearly better than {named(given)}")
    fix = f"set drafter_window to {best}" if best else "leave drafter_window out"
    lead = _behind(race.lead(best, given))
    return Finding(
        "warning", "drafter_window", f"{after}, {named(best)} does better than {named(given)} ({lead}); {fix}"
    )


def check_drafter(pair: Pair, prompts: Sequence[list[int]], output: Path | None) -> Iterator[Finding]:
    """For a drafter that has a config."""
    spec = pair.drafter
    assert spec
    folder = pair.folder("drafter")
    if output:
        check_output(output, folder)
    probe = Probe(pair, prompts)
    probe.load(Checkpoint(folder, probe.device, probe.dtype, spec.quantisation), spec)
    if overflow := _overflow(probe, spec):
        yield overflow
        return
    config = ConfigFile(folder / "config.json")
    yield _check_taps(probe, config, output)
    if any(layer.window for layer in parse_drafter(config).stack.layers):
        yield _check_causality(probe, config, output)
    yield _check_window(probe, parse_drafter(config), pair.config.drafter_window)
    advice = "to search for a whole new config, give its .safetensors file as --drafter, with --write"
    yield _acceptance(probe.tokens_per_round(parse_drafter(config)), advice)
    if output:
        yield _write(output, folder, config.values)


def _shown(guess: Guess, field: str) -> str:
    if field == "sliding":
        return ", ".join("sliding" if slides else "full" for slides in guess.sliding)
    return str(list(guess.taps) if field == "taps" else getattr(guess, field))


def _evidence(search: Search, guess: Guess) -> Iterator[Finding]:
    for field, found in search.evidence(guess):
        name = _NAMES.get(field, field)
        value = _shown(guess, field)
        if found and found[1].clear:
            yield Finding("ok", name, f"{value}; the next best is {_shown(found[0], field)} ({_behind(found[1])})")
        elif found:
            rival = f"{_shown(found[0], field)} does about as well ({_behind(found[1])})"
            yield Finding("warning", name, f"{value}, but not determined: {rival}")
        else:
            yield Finding("warning", name, "not determined: no layer is causal, so none is assumed to have a window")
    yield Finding("warning", "rms_norm_eps", "not determined: 1e-06 is assumed, as in every release")


def repair(pair: Pair, weights: Path, prompts: Sequence[list[int]], output: Path) -> Iterator[Finding]:
    """`pair` has only the target."""
    check_output(output, weights)
    headers = Checkpoint(weights, _META, torch.float32)
    model = pair.config.tokenizer_source
    sizes = read_sizes(weights, headers.shapes(), pair.target)
    specials = Tokenizer(model, pair.config.own_template).special_ids if has_tokenizer(model) else []

    def spec(guess: Guess) -> DrafterSpec:
        return parse_drafter(ConfigFile(weights, config_values(sizes, guess)))

    guess = first_guess(sizes, pair.target, specials)
    DFlash(headers, spec(guess))  # an unknown tensor fails before the target loads
    names = ("num_hidden_layers", "intermediate_size", "num_attention_heads", "num_key_value_heads", "head_dim")
    yield Finding("ok", "sizes", ", ".join([*(f"{name} {sizes.values[name]}" for name in names), f"{sizes.taps} taps"]))
    probe = Probe(pair, prompts)
    probe.load(Checkpoint(weights, probe.device, probe.dtype), spec(guess))
    if overflow := _overflow(probe, spec(guess)):
        yield overflow
        return
    search = Search(probe, spec, specials)
    guess = search.run(guess)
    yield from _evidence(search, guess)
    values = config_values(sizes, guess)
    if (weights / HEAD_FILE).is_file():
        rank = Checkpoint(weights / HEAD_FILE, _META, torch.float32).shapes()["state"][0]
        values |= head_fields("full", rank)
        yield Finding("warning", "coppice_head", "not determined: it is assumed to come from `--head full`")
    yield _acceptance(probe.tokens_per_round(spec(guess)), "the weights may be for another target")
    yield _write(output, weights, values)
