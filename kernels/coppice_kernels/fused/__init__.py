"""Triton kernels. Each has a twin in `coppice_kernels.reference` that states its contract."""

from .adjust import adjust
from .attention import prefill_attention, tree_attention
from .conv import commit_conv, tree_conv
from .delta import commit_delta, prefill_delta, tree_delta
from .kv import commit_kv, rotate_store
from .loss import cross_entropy
from .pointwise import add_norm, gated_norm, silu_mul
from .sampling import sample
from .top_k import top_k
from .tree import accept, build_tree, lay_out_tree

__all__ = [
    "accept", "add_norm", "adjust", "build_tree", "commit_conv", "commit_delta", "commit_kv", "cross_entropy",
    "gated_norm", "lay_out_tree", "prefill_attention", "prefill_delta", "rotate_store", "sample", "silu_mul", "top_k",
    "tree_attention", "tree_conv", "tree_delta",
]  # fmt: skip
