"""The operations that models and workers may call. mypy holds both `reference` and `fused` to these signatures.

What each one does is stated once, in the docstring of its twin in `reference`.
"""

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

from .channel import Channel
from .int8_kv import Kv
from .layouts import Accepted, Adjustments, Choices, Copy, DeltaGates, DeltaStash, History, Noise, Routes, TreeRows
from .packing import Packed


class Ops(Protocol):
    is_exact: bool  # see `exact_ops`

    # adjust.py
    def adjust(self, logits: Tensor, rows: TreeRows, held: Adjustments, allowed: Tensor, first_id: int) -> Tensor: ...

    # attention.py
    def prefill_attention(
        self, q: Tensor, gate: Tensor | None, kv: Kv, pages: Tensor, spans: Tensor, longest: int
    ) -> Tensor: ...
    def tree_attention(
        self,
        q: Tensor,
        gate: Tensor | None,
        kv: Kv,
        scratch: Kv,
        pages: Tensor,
        slots: Tensor,
        positions: Tensor,
        mask: Tensor,
        window: int,
    ) -> Tensor: ...

    # conv.py
    def commit_conv(
        self, tails: Tensor, x: Tensor, slots: Tensor, history: Tensor, last: Tensor, counts: Tensor
    ) -> None: ...
    def tree_conv(
        self,
        x: Tensor,
        weight: Tensor,
        tails: Tensor,
        slots: Tensor,
        history: Tensor,
        key_heads: int,
        key_dim: int,
        stash: Tensor | None,
    ) -> Tensor: ...

    # copies.py
    def copy_runs(self, candidates: Tensor, history: History) -> Tensor: ...
    def find_copy(self, history: History, depths: int) -> Copy: ...

    # copy_paths.py
    def add_copy_path(
        self,
        choices: Choices,
        copy: Copy,
        history: History,
        tally: Tensor,
        offers: Tensor,
        sees_parents: bool,
        sees_copies: bool,
    ) -> Choices: ...
    def tally_copies(self, tally: Tensor, offers: Tensor, history: History) -> None: ...

    # delta.py
    def commit_delta(self, states: Tensor, stash: DeltaStash, slots: Tensor, path: Tensor, counts: Tensor) -> None: ...
    def prefill_delta(
        self, qkv: Tensor, gates: DeltaGates, states: Tensor, spans: Tensor, longest: int, silent: int = 0
    ) -> Tensor: ...
    def tree_delta(
        self,
        qkv: Tensor,
        gates: DeltaGates,
        states: Tensor,
        slots: Tensor,
        mask: Tensor,
        max_depth: int,
        stash: DeltaStash,
    ) -> Tensor: ...

    # dense.py
    def dense_product(self, x: Tensor, weight: Tensor, dtype: torch.dtype | None = None) -> Tensor: ...

    # exact.py
    def exact_replacements(self, prefill: bool) -> dict[str, Callable[..., Any]]: ...

    # exact_delta.py
    def walk_delta(
        self, qkv: Tensor, gates: DeltaGates, states: Tensor, slots: Tensor, walk: Tensor, stash: DeltaStash
    ) -> Tensor: ...

    # exchange.py
    def exchange(self, x: Tensor, channel: Channel, cuts: tuple[int, ...] = ()) -> Tensor: ...

    # experts.py
    def expert_product(self, x: Tensor, weights: Tensor | Packed, routes: Routes, gated: bool = False) -> Tensor: ...

    # gather.py
    def gather_rows(self, table: Tensor, ids: Tensor) -> Tensor: ...

    # kv.py
    def commit_kv(self, kv: Kv, scratch: Kv, rows: Tensor, locations: Tensor) -> None: ...
    def rotate_store(
        self,
        qkv: Tensor,
        q_norm: Tensor | None,
        k_norm: Tensor | None,
        eps: float,
        cos: Tensor,
        sin: Tensor,
        kv: Kv,
        locations: Tensor,
    ) -> Tensor: ...

    # latent.py
    def latent_attention(
        self,
        q: Tensor,
        kv: Kv,
        scratch: Kv,
        pages: Tensor,
        slots: Tensor,
        lengths: Tensor,
        mask: Tensor | None,
        scale: float,
    ) -> Tensor: ...

    # loss.py
    def cross_entropy(self, logits: Tensor, labels: Tensor, weights: Tensor) -> Tensor: ...

    # pointwise.py
    def add_norm(
        self, x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, theirs: Tensor | None = None
    ) -> tuple[Tensor, Tensor]: ...
    def gated_norm(self, x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor: ...
    def silu_mul(self, x: Tensor) -> Tensor: ...

    # products.py
    def gains_from_unpacked(self, device: torch.device) -> bool: ...
    def packed_exchange(self, x: Tensor, weight: Packed, channel: Channel) -> tuple[Tensor, Tensor]: ...
    def packed_product(self, x: Tensor, weight: Packed, dtype: torch.dtype | None = None) -> Tensor: ...
    def packed_silu_mul(self, x: Tensor, weight: Packed) -> Tensor: ...
    def unpack(self, weight: Packed, dtype: torch.dtype) -> Tensor: ...

    # rescore.py
    def rescore(self, logits: Tensor, x: Tensor, rows: Tensor, scales: Tensor, tokens: Tensor) -> None: ...

    # routing.py
    def combine(self, outputs: Tensor, weights: Tensor, shared: Tensor | None, gate: Tensor | None) -> Tensor: ...
    def route(
        self, logits: Tensor, bias: Tensor | None, k: int, normalise: bool, gain: float, gate: Tensor | None = None
    ) -> Routes: ...

    # sampling.py
    def add_noise(self, scores: Tensor, ids: Tensor, depths: Tensor, noise: Noise, weight: float) -> Tensor: ...
    def clues(self, logits: Tensor, normalisers: Tensor, ids: Tensor, noise: Noise) -> Tensor: ...
    def sample(
        self, logits: Tensor, settings: Tensor, seeds: Tensor, positions: Tensor, ids: Tensor | None = None
    ) -> Tensor: ...

    # thin.py
    def thin_product(self, x: Tensor, weight: Tensor, dtype: torch.dtype | None = None) -> Tensor: ...

    # top_k.py
    def top_k(self, logits: Tensor, k: int, temperatures: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]: ...

    # tree.py
    def accept(
        self,
        tree: Tensor,
        mask: Tensor,
        drawn: Tensor,
        slots: Tensor,
        cursor: Tensor,
        stops: Tensor,
        sizes: Tensor,
        pages: Tensor,
        width: int,
    ) -> Accepted: ...
    def build_tree(self, scores: Tensor, ids: Tensor, below: Tensor, nodes: int) -> Tensor: ...
    def lay_out_tree(
        self, tree: Tensor, slots: Tensor, cursor: Tensor, max_depth: int, conv_width: int, shifts: Tensor | None = None
    ) -> TreeRows: ...

    # mixing.py
    def mix_children(
        self,
        hidden: Tensor,
        proposed: Tensor,
        states: Tensor,
        depths: Tensor,
        drafted: Choices,
        first_by_depth: int,
        mixture: Tensor,
        noise: Noise,
        rows: Tensor,
        scales: Tensor | None,
    ) -> tuple[Choices, Tensor]: ...

    # waves.py
    def list_children(self, choices: Choices, logits: Tensor, candidates: Tensor, tree: Tensor) -> None: ...
    def score_candidates(
        self,
        corrections: Tensor,
        block: Tensor,
        depths: Tensor,
        candidates: Tensor,
        rows: Tensor,
        scales: Tensor | None,
    ) -> Tensor: ...
