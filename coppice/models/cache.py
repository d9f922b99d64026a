"""What a stack remembers between steps, and the scratch that holds a round's rows until they are committed."""

import torch
from torch import Tensor

from coppice_kernels import Ops
from coppice_kernels.int8_kv import Int8Kv, Kv, tensors_of
from coppice_kernels.layouts import NOWHERE, PAGE_SIZE, PLACE, REPORT, Accepted, DeltaStash, TreeRows, pages_for

from ..steps.plan import MOST_TOKENS_PAST_A_SNAPSHOT
from .spec import AttentionSpec, DeltaSpec, StackSpec


def _blank_kv(spec: AttentionSpec, layers: int, locations: int, device: torch.device, dtype: torch.dtype) -> Kv:
    shape = (layers, *spec.planes, locations, spec.head_dim)
    return Int8Kv.blank(shape, device) if spec.int8_cache else torch.empty(shape, device=device, dtype=dtype)


def _in_runs(kv: Kv, length: int) -> list[Tensor]:
    """Views with the locations cut into runs of this length, and the run's number as the first axis."""
    return [held.unflatten(3, (held.shape[3] // length, length)).movedim(3, 0) for held in tensors_of(kv)]


class Recurrent:
    """Gated DeltaNet state for each slot. Every tensor has a leading axis of layers."""

    def __init__(
        self, spec: DeltaSpec, layers: int, slots: int, rows: int, device: torch.device, dtype: torch.dtype
    ) -> None:
        def zeros(*shape: int, dtype: torch.dtype = dtype) -> Tensor:
            return torch.zeros(layers, *shape, device=device, dtype=dtype)

        self.states = zeros(slots, spec.value_heads, spec.key_dim, spec.value_dim, dtype=torch.float32)
        self.tails = zeros(slots, spec.conv_width - 1, spec.channels)
        self.conv_stash = zeros(rows, spec.channels)
        self.stash = DeltaStash(
            zeros(rows, spec.key_heads, spec.key_dim),
            zeros(rows, spec.value_heads, spec.value_dim, dtype=torch.float32),
            zeros(rows, spec.value_heads, dtype=torch.float32),
        )


class Rings:
    """A drafter's sliding layers need only the last window of positions. So each slot has a ring of pages for them.

    `pages` is a page table whose entries go round and round the slot's ring, so attention reads a ring as it reads
    any sequence. The positions that have been written over are those that the window hides. A ring is longer than
    its window, so one that is saved a little past a snapshot's position still serves that position.
    """

    def __init__(self, spec: StackSpec, slots: int, longest: int, device: torch.device, dtype: torch.dtype) -> None:
        windows = {index: layer.window for index, layer in enumerate(spec.layers) if layer.window}
        ring_pages = pages_for(min(max(windows.values()) + MOST_TOKENS_PAST_A_SNAPSHOT, longest))
        self.layers = list(windows)
        self.length = ring_pages * PAGE_SIZE
        self.kv = _blank_kv(spec.attention, len(windows), slots * self.length, device, dtype)
        for held in tensors_of(self.kv):
            held.zero_()
        first_pages = torch.arange(slots, dtype=torch.int32, device=device) * ring_pages
        entries = torch.arange(pages_for(longest), dtype=torch.int32, device=device)
        self.pages = first_pages[:, None] + entries % ring_pages

    def locations(self, places: Tensor) -> Tensor:
        """Where each row goes. Of a span longer than the ring, only the end is written, so no two rows collide."""
        positions = places[PLACE.POSITION]
        is_real = places[PLACE.LOCATION] > NOWHERE
        is_recent = places[PLACE.LENGTH] - positions <= self.length
        return torch.where(is_real & is_recent, places[PLACE.SLOT] * self.length + positions % self.length, NOWHERE)


class Cache:
    """`kv` holds committed keys and values by cache location, and `scratch` those of one round's nodes by row.

    In int8 the scratch is quantised too. A node then sees its ancestors just as plain decoding would, from the cache.
    """

    def __init__(
        self,
        spec: StackSpec,
        pages: int,
        slots: int,
        rows: int,
        device: torch.device,
        dtype: torch.dtype,
        rings: Rings | None = None,
    ) -> None:
        """The layers that have `rings` get no pages in `kv`."""
        self.rings = rings
        self._paged_layers = [index for index in range(spec.attention_layers) if not self.has_ring(index)]
        self.kv = _blank_kv(spec.attention, len(self._paged_layers), pages * PAGE_SIZE, device, dtype)
        self.scratch = _blank_kv(spec.attention, spec.attention_layers, rows, device, dtype)
        self.scratch_rows = torch.arange(rows, device=device, dtype=torch.int32)
        self.recurrent = spec.delta and Recurrent(spec.delta, spec.recurrent_layers, slots, rows, device, dtype)
        self.conv_width = spec.delta.conv_width if spec.delta else 2  # the least that `lay_out_tree` takes

    @staticmethod
    def size(spec: StackSpec, dtype: torch.dtype, *, pages: int = 0, slots: int = 0, rows: int = 0) -> int:
        """The bytes that such a cache would take."""
        return Cache(spec, pages, slots, rows, torch.device("meta"), dtype).nbytes

    @property
    def nbytes(self) -> int:
        held = self.recurrent
        scratch = [*tensors_of(self.scratch), *([held.conv_stash, *held.stash] if held else [])]
        return self.lasting_bytes + sum(tensor.nbytes for tensor in scratch)

    @property
    def lasting_bytes(self) -> int:
        tensors = tensors_of(self.kv)
        if self.recurrent:
            tensors += [self.recurrent.states, self.recurrent.tails]
        if self.rings:
            tensors += tensors_of(self.rings.kv)
        return sum(tensor.nbytes for tensor in tensors)

    def has_ring(self, index: int) -> bool:
        return self.rings is not None and index in self.rings.layers

    def of_layer(self, index: int, pages: Tensor) -> tuple[Kv, Tensor]:
        """An attention layer's keys and values, and the table to read them through: `pages`, unless it has a ring."""
        if self.rings and self.has_ring(index):
            return self.rings.kv[self.rings.layers.index(index)], self.rings.pages
        return self.kv[self._paged_layers.index(index)], pages

    def clear(self, slots: Tensor) -> None:
        if self.recurrent:
            self.recurrent.states.index_fill_(1, slots.long(), 0)
            self.recurrent.tails.index_fill_(1, slots.long(), 0)

    def by_page(self) -> list[Tensor]:
        """Views of all that the pages hold, with the page's number as the first axis."""
        return _in_runs(self.kv, PAGE_SIZE)

    def by_slot(self) -> list[Tensor]:
        """Views of all that a snapshot holds, with the slot's number as the first axis."""
        views = []
        if self.recurrent:
            views += [self.recurrent.states.movedim(1, 0), self.recurrent.tails.movedim(1, 0)]
        if self.rings:
            views += _in_runs(self.rings.kv, self.rings.length)
        return views

    def commit(self, ops: Ops, slots: Tensor, rows: TreeRows, accepted: Accepted) -> None:
        """Make the accepted paths part of their sequences."""
        ops.commit_kv(self.kv, self.scratch, accepted.path.flatten(), accepted.places[PLACE.LOCATION])
        if held := self.recurrent:
            counts = accepted.report[:, REPORT.COUNT]
            ops.commit_delta(held.states, held.stash, slots, accepted.path, counts)
            ops.commit_conv(held.tails, held.conv_stash, slots, rows.history, accepted.path[:, -1], counts)
