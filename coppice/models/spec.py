"""A model's sizes and kinds of layer, in terms that belong to no one family."""

from dataclasses import dataclass
from typing import Any

from ..vision.spec import VisionSpec
from ..weights.schemes import Quantisation


@dataclass(frozen=True)
class LatentSpec:
    q_rank: int
    kv_rank: int
    plain_dim: int  # of a head's query, beside the rotated dims
    value_dim: int
    interleaved: bool


@dataclass(frozen=True)
class SharedExpert:
    """An MLP that every token passes, beside the experts that it chooses."""

    name: str  # of its tensors, within the layer's `mlp`
    size: int
    gate: str | None = None  # the tensor whose sigmoid scales its output


@dataclass(frozen=True)
class ExpertSpec:
    count: int
    active: int
    size: int
    normalise: bool
    shared: SharedExpert | None = None
    sigmoid: bool = False  # scores are sigmoids with a bias, and not a softmax
    gain: float = 1.0

    @property
    def shared_size(self) -> int:
        return self.shared.size if self.shared else 0


@dataclass(frozen=True)
class AttentionSpec:
    heads: int
    kv_heads: int
    head_dim: int
    rotary_dim: int
    rope: dict[str, Any]
    head_norm: bool
    gated: bool
    latent: LatentSpec | None = None  # then there is one key head, and `head_dim` is its rotated part
    int8_cache: bool = False  # from `kv_cache_dtype`, not from config.json

    @property
    def planes(self) -> tuple[int, int]:
        """A cached position is this many runs of `head_dim` values."""
        return (1, self.latent.kv_rank // self.head_dim + 1) if self.latent else (2, self.kv_heads)


@dataclass(frozen=True)
class DeltaTensor:
    """A stored matrix that holds some of Gated DeltaNet's input projections."""

    name: str
    outputs: str  # in the order of their rows: q, k, v, the output gate z, the decay a and the write strength b
    by_key_head: bool = False  # all of one key head's rows come before the next one's


@dataclass(frozen=True)
class DeltaSpec:
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_width: int
    tensors: tuple[DeltaTensor, ...]

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim

    def stored_rows(self, output: str, key_heads: slice) -> tuple[str, int, list[slice]]:
        """The matrix that holds one of the projections, its height, and the rows in it of these key heads."""
        values = self.value_heads // self.key_heads
        widths = dict.fromkeys("qk", self.key_dim) | dict.fromkeys("vz", values * self.value_dim)
        widths |= dict.fromkeys("ab", values)
        (tensor,) = (tensor for tensor in self.tensors if output in tensor.outputs)
        width = widths[output]
        before = sum(widths[other] for other in tensor.outputs.partition(output)[0])
        stride = sum(widths[other] for other in tensor.outputs)
        if tensor.by_key_head:
            starts = [head * stride + before for head in range(key_heads.start, key_heads.stop)]
            rows = [slice(start, start + width) for start in starts]
        else:
            first = before * self.key_heads
            rows = [slice(first + key_heads.start * width, first + key_heads.stop * width)]
        return tensor.name, stride * self.key_heads, rows


@dataclass(frozen=True)
class ConvSpec:
    """DFlash2's convolution along a block."""

    width: int
    group: int
    block_size: int


@dataclass(frozen=True)
class LayerSpec:
    recurrent: bool = False
    window: int = 0  # 0 sees everything
    causal: bool = True  # within a drafter's block
    sparse: bool = False  # experts in place of the MLP
    rope: bool = True  # otherwise attention has no positions


@dataclass(frozen=True)
class StackSpec:
    """A stack of layers: a target's or a drafter's."""

    vocab_size: int
    hidden_size: int
    mlp_size: int
    layers: tuple[LayerSpec, ...]
    attention: AttentionSpec
    delta: DeltaSpec | None
    eps: float
    norm_offset: float  # added to stored norm weights
    experts: ExpertSpec | None = None
    conv: ConvSpec | None = None

    @property
    def recurrent_layers(self) -> int:
        return sum(layer.recurrent for layer in self.layers)

    @property
    def attention_layers(self) -> int:
        return len(self.layers) - self.recurrent_layers


@dataclass(frozen=True)
class TargetSpec:
    stack: StackSpec
    tied: bool
    max_positions: int
    eos_token_ids: tuple[int, ...]
    quantisation: Quantisation | None
    has_mtp: bool
    vision: VisionSpec | None = None  # as the config has it; `Pair.vision` knows whether the weights do too
