"""A drafter's sizes and taps, read strictly from its config.json, in z-lab's layout or that of speculators."""

from dataclasses import dataclass, replace
from pathlib import Path

from ..errors import ConfigError
from ..weights.config_file import ConfigFile
from ..weights.formats import read_quantisation
from ..weights.schemes import Quantisation
from .families import qwen3
from .families.family import layer_types
from .spec import ConvSpec, LayerSpec, StackSpec, TargetSpec
from .weaver_spec import WeaverSpec

_ARCHITECTURES = {
    "DFlashDraftModel": "dflash",
    "DFlash2DraftModel": "dflash2",
    "DSparkDraftModel": "dspark",
    "Qwen3DSparkModel": "dspark",
}
_MARKOV_CANDIDATES = 64
_MTP_DRAFTS = 7
# Fields that change the forward pass in vLLM or SGLang, and the value that leaves it as ours is.
_PLAIN = {
    "is_neox_style": True,
    "rope_is_neox_style": True,
    "partial_rotary_factor": 1,
    "attention_mode": "gqa",
    "attention_value_scale": 1,
    "attention_sink_bias": False,
    "add_swa_attention_sink_bias": False,
    "use_aux_hidden_state": True,
    "input_embedding_scale": 1,
    "output_multiplier": 1,
    "logit_scale": 1,
    "final_logit_softcapping": 0,
}
MASK_EMBEDDING_FILE = "mask_embedding.pt"
WEAVER_FIELD = "coppice_weaver"
LEARNT_FIELD = "coppice_learned_for"  # in a `learned_dir`, a fingerprint of the drafter that it came from


@dataclass(frozen=True)
class HeadSpec:
    kind: str  # selector, markov, or our own: parent
    rank: int
    candidates: int
    copies: bool = False
    noise: bool = False

    def fields(self) -> dict[str, int | bool]:
        """Of `coppice_head` in a config."""
        return {"rank": self.rank, "candidates": self.candidates, "copies": self.copies, "noise": self.noise}


def own_head(sees: str = "full", rank: int = 384) -> HeadSpec:
    """`sees` is a value of `coppice train --head`."""
    return HeadSpec("parent", rank, 32, copies=sees != "parent", noise=sees == "full")


@dataclass(frozen=True)
class DrafterSpec:
    stack: StackSpec
    taps: tuple[int, ...]  # tap i is the residual stream after layer i; the one after the last is the normed output
    target_layers: int | None
    block_size: int
    mask_token_id: int
    draft_vocab_size: int
    from_anchor: bool = False  # each row predicts the next position, and not its own
    head: HeadSpec | None = None
    quantisation: Quantisation | None = None
    learnt: bool = False  # its head is from a server's traffic
    own_weaver: bool = False  # its folder holds a Weaver head
    weaver: WeaverSpec | None = None  # that one or another, once its file has been read; it takes the place of `head`

    @property
    def depths(self) -> int:
        return self.block_size if self.from_anchor else self.block_size - 1


def mtp_spec(target: TargetSpec) -> DrafterSpec:
    stack = replace(target.stack, layers=(LayerSpec(sparse=target.stack.layers[-1].sparse),), delta=None)
    return DrafterSpec(stack, (len(target.stack.layers),), None, _MTP_DRAFTS, 0, stack.vocab_size, from_anchor=True)


def within_window(spec: DrafterSpec, window: int) -> DrafterSpec:
    """No layer sees further back. Each stays causal or not, as it was."""
    layers = tuple(replace(layer, window=min(layer.window or window, window)) for layer in spec.stack.layers)
    return replace(spec, stack=replace(spec.stack, layers=layers))


def _stated_flag(config: ConfigFile, name: str, otherwise: bool | None = None) -> bool | None:
    return otherwise if config.get(name) is None else config.flag(name)


def _sliding_layers(config: ConfigFile) -> list[bool]:
    count = config.number("num_hidden_layers")
    first_sliding = count
    if config.flag("use_sliding_window") and config.get("layer_types") is None:
        first_sliding = config.number("max_window_layers", 28, least=0)  # Qwen3's rule in transformers
    default = ["sliding_attention" if layer >= first_sliding else "full_attention" for layer in range(count)]
    kinds = layer_types(config, default, ("full_attention", "sliding_attention"))
    return [kind == "sliding_attention" for kind in kinds]


def _layers(config: ConfigFile, dflash: ConfigFile, speculators: bool) -> list[LayerSpec]:
    """A sliding layer is causal within the block and a full one is not, unless the config says otherwise."""
    sliding = _sliding_layers(config)
    all_slide = dflash.flag("use_swa") and not any(sliding)
    window = dflash.number("swa_window_size", 0, least=0)
    if not window and (all_slide or any(sliding)):
        window = config.number("sliding_window")
    sliding_is_causal = not _stated_flag(dflash, "sliding_window_non_causal", speculators)
    all_causal = _stated_flag(config, "is_causal", _stated_flag(dflash, "causal"))
    return [
        LayerSpec(
            window=window if slides or all_slide else 0,
            causal=slides and sliding_is_causal if all_causal is None else all_causal,
        )
        for slides in sliding
    ]


def _refuse_other_passes(outer: ConfigFile, config: ConfigFile, spec: DrafterSpec) -> None:
    """Run as a plain drafter, such a one would leave the text right and the speed-up gone."""
    plain = _PLAIN | {
        "rope_dim": spec.stack.attention.head_dim,
        "shift_label": spec.from_anchor,
        "eagle_aux_hidden_state_layer_ids": [tap + 1 for tap in spec.taps],
    }
    sections = [outer.section(name) for name in ("dflash_config", "eagle_config")]
    sections += [config.section(name) for name in ("rope_parameters", "rope_scaling")]
    for section in (outer, config, *sections):
        for name, value in plain.items():
            section.expect(name, value)
        section.expect("projector_type", None, "dspark")


def _taps(config: ConfigFile, name: str) -> list[int]:
    taps = config.get(name)
    if not (isinstance(taps, list) and taps and all(type(tap) is int for tap in taps)):
        raise config.refuse(
            name,
            f"is {'missing' if taps is None else repr(taps)}; it must list the target layers that the drafter was "
            "trained on. Wrong taps leave the text right and the speed-up gone, so they are never guessed: "
            "copy them from the drafter's release, or let `coppice doctor --write` find them",
        )
    return taps


def _head(kind: str, outer: ConfigFile, dflash: ConfigFile) -> HeadSpec | None:
    if kind == "dflash2":
        return HeadSpec("selector", dflash.number("selector_rank"), dflash.number("selector_top_k"))
    if kind == "dspark" and (rank := dflash.number("markov_rank", least=0)):
        dflash.expect("markov_head_type", "vanilla")
        return HeadSpec("markov", rank, _MARKOV_CANDIDATES)
    if outer.get("coppice_head"):
        head = outer.section("coppice_head")
        head.expect("candidates", 32, 8, 16, 64)
        return HeadSpec(
            "parent", head.number("rank"), head.number("candidates"), head.flag("copies"), head.flag("noise")
        )
    return None


def read_drafter(folder: Path) -> DrafterSpec:
    if (folder / MASK_EMBEDDING_FILE).exists():
        raise ConfigError(
            f"{folder / MASK_EMBEDDING_FILE} replaces the mask token's embedding, which is not supported; "
            "use a drafter that was trained without one"
        )
    return parse_drafter(ConfigFile(folder / "config.json"))


def parse_drafter(outer: ConfigFile) -> DrafterSpec:
    outer.expect("coppice_format_version", 1)
    if speculators := bool(outer.get("speculators_model_type")):
        outer.expect("speculators_model_type", *dict.fromkeys(_ARCHITECTURES.values()))
        kind = outer.get("speculators_model_type")
        config = outer.section("transformer_layer_config")
        dflash = outer
        taps = [tap - 1 for tap in _taps(outer, "aux_hidden_state_layer_ids")]
    else:
        outer.expect("architectures", *([name] for name in _ARCHITECTURES))
        kind = _ARCHITECTURES[outer.get("architectures", ["DFlashDraftModel"])[0]]
        config = outer
        dflash = outer.section("dflash_config", inherit=True)
        taps = _taps(dflash, "target_layer_ids")
    config.expect("model_type", "qwen3")
    stack = qwen3.stack_of(config.with_defaults(qwen3.DENSE.defaults), _layers(config, dflash, speculators))
    block_size = dflash.number("block_size", least=2)
    dflash.expect("target_hidden_size", stack.hidden_size)
    if kind == "dflash2":
        conv = ConvSpec(dflash.number("conv_kernel_size"), dflash.number("conv_group_size"), block_size)
        stack = replace(stack, conv=conv)
    vocabulary = dflash.number("draft_vocab_size", stack.vocab_size)
    head = _head(kind, outer, dflash)
    spec = DrafterSpec(
        stack=stack,
        taps=tuple(taps),
        target_layers=outer.number("num_target_layers") if outer.get("num_target_layers") is not None else None,
        block_size=block_size,
        mask_token_id=dflash.number("mask_token_id", least=0),
        draft_vocab_size=vocabulary,
        from_anchor=bool(_stated_flag(dflash, "sample_from_anchor", kind == "dspark" and not speculators)),
        head=head and replace(head, candidates=min(head.candidates, vocabulary)),
        quantisation=read_quantisation(outer),
        learnt=bool(outer.get(LEARNT_FIELD)),
        own_weaver=outer.flag(WEAVER_FIELD),
    )
    _refuse_other_passes(outer, config, spec)
    return spec


def misfit(drafter: DrafterSpec, target: TargetSpec) -> str | None:
    """Why this drafter cannot serve this target, if it cannot."""
    ours = drafter.stack
    theirs = target.stack
    layers = len(theirs.layers)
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


def obstacle_to_a_head(drafter: DrafterSpec) -> str | None:
    """Why neither Weaver nor a learnt head can score this drafter's candidates again, if they cannot."""
    if drafter.head and drafter.head.kind != "parent":
        return "the drafter has a DFlash2 or DSpark head"
    if drafter.draft_vocab_size != drafter.stack.vocab_size:
        return "the drafter has a reduced vocabulary"
    return None


def weaver_misfit(weaver: WeaverSpec, drafter: DrafterSpec) -> str | None:
    """Why this head cannot correct this drafter, if it cannot."""
    if weaver.hidden_size != drafter.stack.hidden_size:
        return f"its d_model is {weaver.hidden_size} and the drafter's hidden_size is {drafter.stack.hidden_size}"
    return obstacle_to_a_head(drafter)
