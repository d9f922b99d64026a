"""Qwen3.5 and 3.6: Qwen3-Next's layers, with Gated DeltaNet's projections stored apart."""

from functools import partial

from ...weights.config_file import ConfigFile
from ..spec import DeltaTensor, LayerSpec, StackSpec
from .family import Family, recurrent_layers
from .qwen3_next import HYBRID_DEFAULTS, hybrid_stack

_DELTA_TENSORS = tuple(DeltaTensor(f"in_proj_{outputs}", outputs) for outputs in ("qkv", "z", "a", "b"))


def _read(config: ConfigFile, sparse: bool) -> StackSpec:
    layers = [LayerSpec(recurs, sparse=sparse) for recurs in recurrent_layers(config)]
    return hybrid_stack(config, layers, _DELTA_TENSORS, normalise=True)


DENSE = Family(partial(_read, sparse=False), HYBRID_DEFAULTS | {"num_key_value_heads": 4}, mtp=True)
SPARSE = Family(partial(_read, sparse=True), HYBRID_DEFAULTS, mtp=True)
