"""How rows meet the caches when serving: a span's rows write them, and a tree's only read."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from coppice_kernels import Ops
from coppice_kernels.int8_kv import Int8Kv, Kv
from coppice_kernels.layouts import NOWHERE, PAGE_SIZE, PLACE, SPAN, DeltaGates, DeltaStash, TreeRows
from coppice_kernels.orders import plan_walk

from ..devices import upload_together
from ..steps.plan import Span, SpanSnapshot
from .cache import Cache
from .layers import Attention, GatedDeltaNet, LatentLayer
from .rope import Rope


class SpanRows(NamedTuple):
    """Spans of several prompts, end to end, and then any padding."""

    tokens: Tensor  # [R]
    places: Tensor  # [2, R] the first two fields of PLACE
    slots: Tensor  # [R]
    history: Tensor  # [R, conv_width - 1], as in `TreeRows`
    spans: Tensor  # see SPAN
    recurring: Tensor  # the same spans, and perhaps one more: the rows before a snapshot, for its slot
    ends: Tensor  # [S, 3] the position and the token of each span's last row, then 1 if that ends its prompt
    rotary: Tensor  # [R] the positions that RoPE takes; [3, R] if some rows are an image's


def inner_snapshot(span: Span) -> SpanSnapshot | None:
    """The span's snapshot, unless that is at its end, where a copy of the slot's state will do."""
    return span.snapshot if span.snapshot and span.snapshot.later_tokens else None


def pack_spans(
    spans: Sequence[Span],
    pages: np.ndarray,
    cache: Cache,
    least_rows: int = 0,
    shifts: Sequence[int] = (),
) -> SpanRows:
    """`pages` is the host's page table. The rows are padded up to `least_rows`.

    `shifts`, one for each span, are added to the rotary positions. The slot of a snapshot within the last span must
    begin with the same state as the span's own, and then goes through the same rows as far as the snapshot.
    """
    slots, starts, counts = np.array([(span.slot, span.start, len(span.tokens)) for span in spans]).T
    first_rows = counts.cumsum() - counts
    row = np.arange(counts.sum())
    row_slots = slots.repeat(counts)
    within_span = row - first_rows.repeat(counts)
    positions = starts.repeat(counts) + within_span
    rotary = positions + np.repeat(shifts, counts) if shifts else positions
    locations = pages[row_slots, positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE

    # A row's predecessors are earlier rows of its span or, counted back from the span's start, the slot's saved tail.
    back = np.arange(1 - cache.conv_width, 0)
    offsets = within_span[:, None] + back
    history = np.where(offsets >= 0, row[:, None] + back, offsets)

    table = np.empty((len(spans), SPAN.FIELDS), np.int32)
    table[:, SPAN.SLOT] = slots
    table[:, SPAN.START] = starts
    table[:, SPAN.FIRST_ROW] = first_rows
    table[:, SPAN.ROWS] = counts
    recurring = table
    snapshot = inner_snapshot(spans[-1])
    if snapshot or least_rows:  # a graph's shapes are fixed, so it always has the extra span, though perhaps empty
        recurring = np.concatenate([table, table[-1:]])
        recurring[-1, [SPAN.SLOT, SPAN.ROWS]] = (snapshot.slot, counts[-1] - snapshot.later_tokens) if snapshot else 0

    def padded(array: np.ndarray, fill: int = 0) -> np.ndarray:
        return np.concatenate([array, np.full((max(least_rows - len(array), 0), *array.shape[1:]), fill)])

    return SpanRows(
        *upload_together(
            cache.kv.device,
            padded(np.concatenate([span.tokens for span in spans])),
            np.stack([padded(positions), padded(locations, NOWHERE)]),
            padded(row_slots),
            padded(history),
            table,
            recurring,
            np.array([(span.end - 1, span.tokens[-1], span.last) for span in spans]),
            padded(rotary),
        )
    )


def _store_planes(ops: Ops, kv: Kv, planes: Tensor, locations: Tensor) -> None:
    """Of one latent-attention layer."""
    fresh = Int8Kv.encode(planes) if isinstance(kv, Int8Kv) else planes
    ops.commit_kv(kv[None], fresh[None], torch.arange(len(locations), dtype=torch.int32, device=kv.device), locations)


class PrefillBatch:
    """Pieces of prompts. Each layer writes its rows to the cache, and then reads them from there."""

    def __init__(self, ops: Ops, cache: Cache, rope: Rope, pages: Tensor, rows: SpanRows, longest: int) -> None:
        """No span has more than `longest` rows."""
        self.ops = ops
        self._cache = cache
        self._pages = pages
        self._rows = rows
        self._longest = longest
        self._recurring_ends = rows.recurring[:, SPAN.FIRST_ROW] + rows.recurring[:, SPAN.ROWS] - 1
        self.last_rows = self._recurring_ends[: len(rows.spans)]
        self._turns = rope.at(rows.rotary)

    def attend(self, layer: Attention, qkv: Tensor, gate: Tensor | None) -> Tensor:
        kv = self._cache.kv[layer.index]
        turns = self._turns.of(layer.kind)
        q = self.ops.rotate_store(qkv, *layer.head_norms, *turns, kv, self._rows.places[PLACE.LOCATION])
        return self.ops.prefill_attention(q, gate, kv, self._pages, self._rows.spans, self._longest)

    def attend_latent(self, layer: LatentLayer, q: Tensor, entry: Tensor) -> Tensor:
        kv = self._cache.kv[layer.index]
        rows = self._rows
        (q, planes) = layer.turn(q, entry, *self._turns)
        _store_planes(self.ops, kv, planes, rows.places[PLACE.LOCATION])
        lengths = rows.places[PLACE.POSITION] + 1
        return self.ops.latent_attention(q, kv, kv, self._pages, rows.slots, lengths, None, layer.scale)

    def recur(self, layer: GatedDeltaNet, x: Tensor, gates: DeltaGates) -> Tensor:
        held = self._cache.recurrent
        spec = layer.spec
        assert held
        tails = held.tails[layer.index]
        qkv = self.ops.tree_conv(
            x, layer.conv, tails, self._rows.slots, self._rows.history, spec.key_heads, spec.key_dim, None
        )
        spans = self._rows.recurring
        self.ops.commit_conv(
            tails[None], x[None], spans[:, SPAN.SLOT], self._rows.history, self._recurring_ends, spans[:, SPAN.ROWS]
        )
        silent = len(spans) - len(self._rows.spans)
        return self.ops.prefill_delta(qkv, gates, held.states[layer.index], spans, self._longest, silent)


class TreeBatch:
    """A tree for each slot. A drafter's block is a tree with one branch."""

    def __init__(
        self, ops: Ops, cache: Cache, rope: Rope, pages: Tensor, slots: Tensor, rows: TreeRows, max_depth: int
    ) -> None:
        self.ops = ops
        self._cache = cache
        self._pages = pages
        self._slots = slots
        self._rows = rows
        self._max_depth = max_depth
        self._turns = rope.at(rows.rotary)
        self._walk = plan_walk(rows.mask, max_depth) if ops.is_exact and cache.recurrent else None
        self._masks = {(0, True): rows.mask}  # by window, where 0 is none, and by whether it is causal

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
        cache = self._cache
        kind = layer.kind
        kv, pages = cache.of_layer(layer.index, self._pages)
        scratch = cache.scratch[layer.index]
        turns = self._turns.of(layer.kind)
        q = self.ops.rotate_store(qkv, *layer.head_norms, *turns, scratch, cache.scratch_rows[: len(qkv)])
        return self.ops.tree_attention(
            q,
            gate,
            kv,
            scratch,
            pages,
            self._slots,
            self._rows.positions,
            self._mask(kind.window, kind.causal),
            kind.window,
        )

    def attend_latent(self, layer: LatentLayer, q: Tensor, entry: Tensor) -> Tensor:
        rows = self._rows
        (q, planes) = layer.turn(q, entry, *self._turns)
        kv = self._cache.kv[layer.index]
        scratch = self._cache.scratch[layer.index]
        nodes = rows.mask.shape[1]
        _store_planes(self.ops, scratch, planes, self._cache.scratch_rows[: len(q)])
        lengths = rows.positions[::nodes, None].repeat(1, nodes).flatten()  # each root's position
        return self.ops.latent_attention(q, kv, scratch, self._pages, rows.slots, lengths, rows.mask, layer.scale)

    def recur(self, layer: GatedDeltaNet, x: Tensor, gates: DeltaGates) -> Tensor:
        held = self._cache.recurrent
        rows = self._rows
        spec = layer.spec
        i = layer.index
        assert held
        qkv = self.ops.tree_conv(
            x, layer.conv, held.tails[i], rows.slots, rows.history, spec.key_heads, spec.key_dim, held.conv_stash[i]
        )
        stash = DeltaStash(*(tensor[i] for tensor in held.stash))
        if self._walk is not None:
            return self.ops.walk_delta(qkv, gates, held.states[i], self._slots, self._walk, stash)
        return self.ops.tree_delta(qkv, gates, held.states[i], self._slots, rows.mask, self._max_depth, stash)


class MixedBatch:
    """Trees, and then spans. Their rows share every product, and part only where they meet the caches."""

    def __init__(self, trees: TreeBatch, tree_rows: int, spans: PrefillBatch) -> None:
        self.ops = spans.ops
        self._parts = (trees, slice(tree_rows)), (spans, slice(tree_rows, None))

    def attend(self, layer: Attention, qkv: Tensor, gate: Tensor | None) -> Tensor:
        return torch.cat(
            [batch.attend(layer, qkv[rows], None if gate is None else gate[rows]) for batch, rows in self._parts]
        )

    def attend_latent(self, layer: LatentLayer, q: Tensor, entry: Tensor) -> Tensor:
        return torch.cat([batch.attend_latent(layer, q[rows], entry[rows]) for batch, rows in self._parts])

    def recur(self, layer: GatedDeltaNet, x: Tensor, gates: DeltaGates) -> Tensor:
        return torch.cat(
            [
                batch.recur(layer, x[rows], gates._replace(a=gates.a[rows], b=gates.b[rows]))
                for batch, rows in self._parts
            ]
        )
