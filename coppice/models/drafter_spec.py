"""A drafter's sizes and taps, read strictly from its config.json."""

from dataclasses import dataclass
from pathlib import Path

from .spec import ConfigFile, LayerSpec, StackSpec, TargetSpec, layer_types, read_stack, refuse_quantised


@dataclass(frozen=True)
class DrafterSpec:
    stack: StackSpec
    taps: tuple[int, ...]  # tap i is the residual stream after layer i
    target_layers: int | None
    block_size: int
    mask_token_id: int


def _drafter_layers(config: ConfigFile, dflash: ConfigFile) -> list[LayerSpec]:
    """A sliding layer is causal within the block and a full one is not, unless the config says otherwise."""
    default = ["full_attention"] * config.number("num_hidden_layers")
    sliding = [
        kind == "sliding_attention" for kind in layer_types(config, default, ("full_attention", "sliding_attention"))
    ]
    all_slide = dflash.get("use_swa", False) and not any(sliding)
    window = config.number("sliding_window") if (any(sliding) or all_slide) and not dflash.get("swa_window_size") else 0
    window = dflash.number("swa_window_size", window, least=0)
    causal = config.get("is_causal", dflash.get("causal"))
    return [
        LayerSpec(window=window if slides or all_slide else 0, causal=slides if causal is None else bool(causal))
        for slides in sliding
    ]


def read_drafter(folder: Path) -> DrafterSpec:
    config = ConfigFile(folder / "config.json")
    config.expect("architectures", ["DFlashDraftModel"])
    config.expect("coppice_format_version", 1)
    refuse_quantised(config)
    dflash = config.section("dflash_config")
    taps = dflash.get("target_layer_ids")
    if not (isinstance(taps, list) and taps and all(type(tap) is int for tap in taps)):
        found = "missing" if taps is None else repr(taps)
        raise dflash.refuse(
            "target_layer_ids",
            f"is {found}; it must list the target layers that the drafter was trained on. "
            "Wrong taps leave the text right and the speed-up gone, so they are never guessed: "
            "copy them from the drafter's release",
        )
    return DrafterSpec(
        stack=read_stack(config, "qwen3", _drafter_layers(config, dflash), None),
        taps=tuple(taps),
        target_layers=config.number("num_target_layers") if config.get("num_target_layers") is not None else None,
        block_size=(dflash if dflash.get("block_size") else config).number("block_size", least=2),
        mask_token_id=dflash.number("mask_token_id", least=0),
    )


def misfit(drafter: DrafterSpec, target: TargetSpec) -> str | None:
    """Why this drafter cannot serve this target, if it cannot."""
    ours, theirs, layers = drafter.stack, target.stack, len(target.stack.layers)
    for name, own, wanted in (
        ("hidden_size", ours.hidden_size, theirs.hidden_size),
        ("vocab_size", ours.vocab_size, theirs.vocab_size),
        ("num_target_layers", drafter.target_layers or layers, layers),
    ):
        if own != wanted:
            return f"its {name} is {own} and the target's is {wanted}"
    if not all(0 <= tap < layers for tap in drafter.taps):
        return f"its target_layer_ids are {list(drafter.taps)} and the target has {layers} layers, 0 to {layers - 1}"
    if drafter.mask_token_id >= theirs.vocab_size:
        return f"its mask_token_id is {drafter.mask_token_id} and the target's vocab_size is {theirs.vocab_size}"
    return None
