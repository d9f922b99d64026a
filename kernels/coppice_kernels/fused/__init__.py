"""Triton kernels. Each has a twin in `coppice_kernels.reference` that states its contract."""

from .adjust import adjust
from .attention import tree_attention
from .conv import commit_conv, tree_conv
from .copies import copy_runs, find_copy
from .copy_paths import add_copy_path, tally_copies
from .delta import commit_delta, prefill_delta, tree_delta
from .dense import dense_product
from .exact import exact_replacements
from .exact_delta import walk_delta
from .exchange import exchange
from .experts import expert_product
from .gather import gather_rows
from .kv import commit_kv, rotate_store
from .latent import latent_attention
from .loss import cross_entropy
from .mixing import mix_children
from .pointwise import add_norm, gated_norm, silu_mul
from .prefill_attention import prefill_attention
from .products import gains_from_unpacked, packed_exchange, packed_product, packed_silu_mul
from .rescore import rescore
from .routing import combine, route
from .sampling import add_noise, clues, sample
from .thin import thin_product
from .top_k import top_k
from .tree import accept, build_tree, lay_out_tree
from .unpack import unpack
from .waves import list_children, score_candidates

is_exact = False

__all__ = [
    "accept",
    "add_copy_path",
    "add_noise",
    "add_norm",
    "adjust",
    "build_tree",
    "clues",
    "combine",
    "commit_conv",
    "commit_delta",
    "commit_kv",
    "copy_runs",
    "cross_entropy",
    "dense_product",
    "exact_replacements",
    "exchange",
    "expert_product",
    "find_copy",
    "gains_from_unpacked",
    "gated_norm",
    "gather_rows",
    "is_exact",
    "latent_attention",
    "lay_out_tree",
    "list_children",
    "mix_children",
    "packed_exchange",
    "packed_product",
    "packed_silu_mul",
    "prefill_attention",
    "prefill_delta",
    "rescore",
    "rotate_store",
    "route",
    "sample",
    "score_candidates",
    "silu_mul",
    "tally_copies",
    "thin_product",
    "top_k",
    "tree_attention",
    "tree_conv",
    "tree_delta",
    "unpack",
    "walk_delta",
]  # fmt: skip
