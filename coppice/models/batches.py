"""The two ways that rows meet the caches when serving: a prefill writes them, a round only reads."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from coppice_kernels import Ops
from coppice_kernels.layouts import PAGE_SIZE, DeltaGates, DeltaStash, TreeRows

from ..devices import upload_together
from ..messages import Span
from .cache import Cache
from .layers import Attention, GatedDeltaNet
from .rope import Rope


class PrefillBatch:
    """Spans of several prompts, packed end to end."""

    def __init__(
        self, ops: Ops, cache: Cache, rope: Rope, pages: Tensor, host_pages: np.ndarray, spans: Sequence[Span]
    ) -> None:
        self.ops, self._cache, self._pages = ops, cache, pages
        slots, starts, counts = np.array([(span.slot, span.start, len(span.tokens)) for span in spans]).T
        firsts, row = counts.cumsum() - counts, np.arange(counts.sum())
        within, row_slots = row - firsts.repeat(counts), slots.repeat(counts)
        positions = starts.repeat(counts) + within
        locations = host_pages[row_slots, positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE
        back = np.arange(1 - cache.conv_width, 0)
        history = np.where(within[:, None] + back >= 0, row[:, None], within[:, None]) + back
        self._longest = int(counts.max())
        self.tokens, self.places, self._slots, self._history, self.spans, self.last_rows = upload_together(
            pages.device,
            np.concatenate([span.tokens for span in spans]),
            np.stack([positions, locations]),
            row_slots,
            history,
            np.stack([slots, starts, firsts, counts], axis=1),
            firsts + counts - 1,
        )
        self._turns = rope.at(self.places[0])

    def attend(self, layer: Attention, qkv: Tensor, gate: Tensor | None) -> Tensor:
        kv = self._cache.kv[layer.index]
        q = self.ops.rotate_store(qkv, *layer.head_norms, *self._turns, kv, self.places[1])
        return self.ops.prefill_attention(q, gate, kv, self._pages, self.spans, self._longest)

    def recur(self, layer: GatedDeltaNet, x: Tensor, gates: DeltaGates) -> Tensor:
        held, spec = self._cache.recurrent, layer.spec
        assert held
        tails = held.tails[layer.index]
        qkv = self.ops.tree_conv(x, layer.conv, tails, self._slots, self._history, spec.key_heads, spec.key_dim, None)
        self.ops.commit_conv(tails[None], x[None], self.spans[:, 0], self._history, self.last_rows, self.spans[:, 3])
        return self.ops.prefill_delta(qkv, gates, held.states[layer.index], self.spans, self._longest)


class TreeBatch:
    """A tree for each slot. A drafter's block is a tree with one branch."""

    def __init__(
        self, ops: Ops, cache: Cache, rope: Rope, pages: Tensor, slots: Tensor, rows: TreeRows, max_depth: int
    ) -> None:
        self.ops, self._cache, self._pages, self._slots, self._rows = ops, cache, pages, slots, rows
        self._max_depth, self._turns = max_depth, rope.at(rows.positions)
        self._masks = {(0, True): rows.mask}

    def _mask(self, window: int, causal: bool) -> Tensor:
        """Which of a tree's own nodes each node sees."""
        if window > self._max_depth:
            window = 0
        if (window, causal) not in self._masks:
            mask = self._rows.mask if causal else torch.ones_like(self._rows.mask)
            if window:
                positions = self._rows.positions.view(len(mask), -1)
                mask = mask * ((positions[:, :, None] - positions[:, None]).abs() < window)
            self._masks[window, causal] = mask
        return self._masks[window, causal]

    def attend(self, layer: Attention, qkv: Tensor, gate: Tensor | None) -> Tensor:
        cache, kind = self._cache, layer.kind
        scratch = cache.scratch[layer.index]
        q = self.ops.rotate_store(qkv, *layer.head_norms, *self._turns, scratch, cache.scratch_rows[: len(qkv)])
        return self.ops.tree_attention(
            q,
            gate,
            cache.kv[layer.index],
            scratch,
            self._pages,
            self._slots,
            self._rows.positions,
            self._mask(kind.window, kind.causal),
            kind.window,
        )

    def recur(self, layer: GatedDeltaNet, x: Tensor, gates: DeltaGates) -> Tensor:
        held, rows, spec, i = self._cache.recurrent, self._rows, layer.spec, layer.index
        assert held
        qkv = self.ops.tree_conv(
            x, layer.conv, held.tails[i], rows.slots, rows.history, spec.key_heads, spec.key_dim, held.conv_stash[i]
        )
        stash = DeltaStash(*(tensor[i] for tensor in held.stash))
        return self.ops.tree_delta(qkv, gates, held.states[i], self._slots, rows.mask, self._max_depth, stash)
