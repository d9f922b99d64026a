"""The target's worker: it prefills, and it verifies, samples, accepts and commits a round."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from coppice_kernels.layouts import Accepted, TreeRows

from ..devices import download, upload_together
from ..messages import Admission, CacheSize, Features, Span, StepPlan, StepResult
from ..models.batches import PackedSpans, PrefillBatch, TreeBatch, pack_spans
from ..models.decoder import Target
from ..models.shards import Ranks
from ..pair import Pair
from ..request import MOST_STOP_TOKENS
from .base import Worker
from .graphs import Graphs
from .sampler import Sampler

PendingResult = Callable[[], StepResult]


class TargetWorker(Worker):
    def __init__(self, pair: Pair, device: torch.device, ranks: Ranks | None = None) -> None:
        ranks = ranks or Ranks()
        super().__init__(pair, pair.target.stack, device, ranks.size)
        self.model = Target(pair.target_weights(device, self.dtype), pair.target, ranks)
        self.ranks, self._taps = ranks, () if ranks.rank else pair.taps
        self._sampler = Sampler(ranks, pair.target.stack.vocab_size, self.null_slot + 1, device)
        self._stops = self.integers(self.null_slot + 1, MOST_STOP_TOKENS, fill=-1)
        self._roots = self.integers(self.null_slot, 3, 1)
        self._gather = False  # whether this step gathers all logits; each way has its own graphs
        self._rounds = {gather: Graphs(self.verify, device) for gather in {False, ranks.size > 1}}
        self._short_prefills = Graphs(lambda *rows: self._prefill_rows(PackedSpans(*rows), len(rows[0])), device)
        self.settle(self.model)

    @torch.no_grad()
    def allocate(self, size: CacheSize) -> None:
        super().allocate(size)
        for rows in reversed(self.shapes.prefills):  # on slot 0, which its first admission resets
            self._short_prefills.capture(*pack_spans([Span(0, 0, [0], last=False)], self.host_pages, self.cache, rows))
        for gather, graphs in self._rounds.items():
            self._gather = gather
            for batch, nodes in self.shapes:
                graphs.capture(self.slots_on_device((self.null_slot,) * batch), self.integers(batch, 3, nodes))

    @torch.no_grad()
    def step(self, plan: StepPlan, tree: Tensor | None) -> tuple[PendingResult, Features | None]:
        """Queue the step and return without waiting for the device."""
        self._admit(plan.admissions)
        self.take_pages(plan.grants)
        self._gather = self._sampler.must_gather(plan.slots or (span.slot for span in plan.spans))
        if plan.spans:
            return self._prefill(plan.spans)
        tree = self._roots[: len(plan.slots)] if tree is None else tree
        accepted, tapped = self._rounds[self._gather](self.slots_on_device(plan.slots), tree)
        report, width = download(accepted.report), accepted.path.shape[1]

        def result() -> StepResult:
            rows = report().tolist()
            return StepResult(
                [row[1 : 1 + row[0]] for row in rows], [row[1 + width : 1 + width + row[0]] for row in rows]
            )

        return result, None if tapped is None else Features(tapped, accepted.places, accepted.heads, graphed=True)

    def verify(self, slots: Tensor, tree: Tensor) -> tuple[Accepted, Tensor | None]:
        """A whole round, with fixed shapes and no host reads."""
        width = self.pair.path_width(tree.shape[2])
        rows = self.ops.lay_out_tree(tree, slots, self.cursor, width - 1, self.cache.conv_width)
        batch = TreeBatch(self.ops, self.cache, self.model.stack.rope, self.pages, slots, rows, width - 1)
        hidden, tapped = self.model(batch, rows.tokens, self._taps)
        accepted = self.ops.accept(
            tree, rows.mask, self.draw_nodes(hidden, rows), slots, self.cursor, self._stops, self.pages, width
        )
        self.cache.commit(self.ops, slots, rows, accepted)
        return accepted, None if tapped is None else tapped.index_select(0, accepted.path.flatten())

    def draw_nodes(self, hidden: Tensor, rows: TreeRows) -> Tensor:
        return self._draw(hidden, rows.slots, rows.positions)

    def _draw(self, hidden: Tensor, slots: Tensor, positions: Tensor) -> Tensor:
        return self._sampler.draw(self.ops, self.model.vocabulary.logits(hidden), slots, positions, self._gather)

    def _admit(self, admissions: tuple[Admission, ...]) -> None:
        if not admissions:
            return
        slots, cursors, stops = upload_together(
            self.device,
            np.array([a.slot for a in admissions]),
            np.array([(0, 0, a.tokens_left) for a in admissions]),
            np.array([[*a.stop_tokens] + [-1] * (MOST_STOP_TOKENS - len(a.stop_tokens)) for a in admissions]),
        )
        self.cursor[slots], self._stops[slots] = cursors, stops
        self._sampler.admit(admissions, slots)
        self.cache.clear(slots)

    def _prefill(self, spans: tuple[Span, ...]) -> tuple[PendingResult, Features | None]:
        longest = max(len(span.tokens) for span in spans)
        alone = len(spans) == 1 and not self._gather
        padded = next((rows for rows in self.shapes.prefills if rows >= longest), 0) if alone else 0
        rows = pack_spans(spans, self.host_pages, self.cache, padded)
        heads, tapped = self._short_prefills(*rows) if padded else self._prefill_rows(rows, longest)
        drawn = download(heads)

        def result() -> StepResult:
            return StepResult([[head[2]] for head, span in zip(drawn().tolist(), spans, strict=True) if span.last], [])

        return result, None if tapped is None else Features(tapped, rows.places, heads, graphed=bool(padded))

    def _prefill_rows(self, rows: PackedSpans, longest: int) -> tuple[Tensor, Tensor | None]:
        """The `heads` and `hidden` of the features."""
        batch = PrefillBatch(self.ops, self.cache, self.model.stack.rope, self.pages, rows, longest)
        hidden, tapped = self.model(batch, rows.tokens, self._taps)
        slots, lengths = rows.spans[:, 0], rows.spans[:, 1] + rows.spans[:, 3]
        # Every span is sampled, which keeps the shapes simple, but only a last one spends a token.
        anchors = self._draw(hidden[batch.last_rows], slots, lengths - 1)
        left = self.cursor[slots, 2]
        spent = torch.where((self._stops[slots] == anchors[:, None]).any(1), 0, left - 1)
        self.cursor[slots] = torch.stack([lengths, anchors, torch.where(rows.last > 0, spent, left)], dim=1)
        return torch.stack([slots, lengths, anchors], dim=1), tapped
