"""The target's worker: it prefills, and it verifies, samples, accepts and commits a round."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from coppice_kernels import Ops
from coppice_kernels.layouts import CURSOR, NOWHERE, PLACE, REPORT, SPAN, TREE, TreeRows

from ..devices import upload_together
from ..models.batches import Cut, PrefillBatch, Span, SpanRows, TreeBatch, pack_spans
from ..models.decoder import Target
from ..models.shards import Ranks
from ..pair import Pair
from ..request import MOST_STOP_TOKENS
from .base import Worker
from .constraints import Constraints
from .graphs import Graphs
from .needs import StepBytes, target_step_bytes
from .plan import Admission, CacheSize, Features, PendingResult, StepPlan, StepResult
from .prompt_scores import PromptScorer
from .results import Wishes, queue_report, queue_trees, with_details
from .sampler import DrawMode, Sampler
from .sight import Sight


class _Outcome(NamedTuple):
    report: Tensor  # see REPORT; a prefill's has no path
    logprobs: Tensor | None  # [sequences, tokens, ...]
    features: Features | None


_Ending = Callable[[], _Outcome]  # queues the rest of a step whose layers are already queued


def _padded_stops(admission: Admission) -> list[int]:
    return [*admission.stop_tokens] + [-1] * (MOST_STOP_TOKENS - len(admission.stop_tokens))


class TargetWorker(Worker):
    """A step has two halves: the layers, then an ending that draws tokens and commits them.

    Each half is a CUDA graph. That gives the host time to build grammar masks while the layers run, and lets one graph
    of the layers serve an ending for each `DrawMode`. The ending's arguments are the very tensors that the layers
    returned, so nothing is copied between the two.
    """

    def __init__(self, pair: Pair, device: torch.device, ranks: Ranks | None = None) -> None:
        ranks = pair.numerics.arithmetic.ranks(ranks or Ranks())
        super().__init__(pair, pair.target.stack, device, ranks.size, pair.capacity.snapshots)
        self.model = Target(pair.target_weights(device, self.dtype, serving=True), pair.target, ranks)
        self.ranks = ranks
        self.use_ops(self.ops)
        self.name = f"rank{ranks.rank}"
        self.sight = Sight(pair, device, self.dtype, ranks)
        self._shifts = self.integers(self.slot_count)  # of each slot's rotary positions, after all of its images
        self._taps = pair.taps if ranks.rank == 0 else ()  # only rank 0 feeds the drafter
        self._sampler = Sampler(ranks, pair.target.stack.vocab_size, self.slot_count, self.round_rows, device)
        self._scorer = PromptScorer(self.ops, self.model.vocabulary, self._sampler)
        self._constraints = Constraints(pair)
        self._wishes: dict[int, Wishes] = {}  # by slot
        self._most_nodes = self.integers(self.slot_count, fill=1)  # the part of a tree that each slot uses
        self._roots = self.blank_trees(self.null_slot, 1)  # the trees of a round with no draft
        self._root_masks = torch.ones(self.null_slot, 1, 1, dtype=torch.int8, device=device)
        # Whatever a graph returns stays allocated, so graphs of all shapes return views of these two buffers.
        self._tapped_buffer = self.integers(self.round_rows, self.feature_width)
        self._features_buffer = self.integers(self.round_rows, self.feature_width)
        self._layers = Graphs(self.verify, device)
        self._endings = {mode: self._layers.beside(partial(self._end_round, mode)) for mode in self._sampler.modes}
        self._short_prefills = self._layers.beside(self._read_lone_span)
        self._short_endings = self._layers.beside(partial(self._end_prefill, DrawMode.PLAIN))
        self.settle(self.model)

    def use_ops(self, ops: Ops) -> None:
        """`self.ops` serve rounds, and give all logits."""
        self.ops = self.pair.numerics.arithmetic.ops(ops, prefill=False)
        self._prefill_ops = self.pair.numerics.arithmetic.ops(ops, prefill=True)

    def step_bytes(self) -> StepBytes:
        steps = target_step_bytes(self.pair, self.device, self.dtype, self.shapes, self.ranks)
        return steps._replace(eager=steps.eager + self.sight.working_bytes)

    @torch.no_grad()
    def allocate(self, size: CacheSize) -> None:
        super().allocate(size)
        if self.device.type != "cuda":
            return
        if self.sight.tower:
            self.sight.tower.warm_up()
        for count in reversed(self.shapes.prefills):  # on slot 0, which its first admission resets
            rows = pack_spans([Span(0, 0, [0], last=False)], self.host_pages, self.cache, count)
            self._short_prefills.capture(*rows)
            self._short_endings.capture(*self._short_prefills(*rows))
        for batch, nodes in self.shapes:
            slots = self.slots_on_device((self.null_slot,) * batch)
            tree = self.blank_trees(batch, nodes)
            self._layers.capture(slots, tree)
            halfway = self._layers(slots, tree)
            for ending in self._endings.values():
                ending.capture(*halfway)
        self.release_cached()

    @torch.no_grad()
    def step(self, plan: StepPlan, tree: Tensor | None) -> tuple[PendingResult, Features | None]:
        """Queue the step. This waits for the device only to give a constrained request its masks."""
        self.prepare_cache(plan)
        if not plan.runs_model:
            return partial(StepResult, [], []), None
        self._admit(plan.admissions)

        # The slot that each entry of the result draws tokens for. A span that does not end its prompt draws none.
        drawing: Sequence[int | None] = plan.slots or [span.slot if span.last else None for span in plan.spans]
        constraints = self._constraints.of(drawing)
        wishes = {entry: self._wishes[slot] for entry, slot in enumerate(drawing) if slot in self._wishes}
        if tree is None:
            tree = self._roots[: len(drawing)]
        read_trees = None
        if constraints or wishes:
            # A prefill draws once for each span, as if at the root of a tree. Such trees need no copy from the device.
            roots = torch.zeros(len(drawing), TREE.FIELDS, 1, dtype=torch.int32)
            read_trees = queue_trees(roots if plan.spans else tree)

        inner_cut = plan.cut if plan.cut and plan.cut.later_tokens else None
        if inner_cut:  # the layers take the copy on from here to the cut
            self.mover.copy_to_snapshot(inner_cut.slot, inner_cut.snapshot_slot)
        ending = self._begin_prefill(plan.spans, inner_cut) if plan.spans else self._begin_round(plan.slots, tree)
        if constraints and read_trees:
            self._constraints.write_masks(constraints, read_trees, self._sampler.allowed)
        outcome = ending()
        if plan.cut and not inner_cut:
            self.mover.copy_to_snapshot(plan.cut.slot, plan.cut.snapshot_slot)

        result = queue_report(outcome.report)
        if wishes:
            result = with_details(result, wishes, outcome.logprobs, None if plan.spans else read_trees)
        if constraints:
            result = self._constraints.advance_after(constraints, result)
        return self._scorer.add_to(result), outcome.features

    def _admit(self, admissions: tuple[Admission, ...]) -> None:
        if not admissions:
            return
        new_cursors = np.zeros((len(admissions), CURSOR.FIELDS), np.int64)
        new_cursors[:, CURSOR.TOKENS_LEFT] = [admission.tokens_left for admission in admissions]
        largest_tree = max(self.shapes.batches)
        slots, cursors, most_nodes, stops, shifts = upload_together(
            self.device,
            np.array([admission.slot for admission in admissions]),
            new_cursors,
            np.array([admission.sampling.tree_nodes or largest_tree for admission in admissions]),
            np.array([_padded_stops(admission) for admission in admissions]),
            np.array([sum(image.shift for image in admission.images) for admission in admissions]),
        )
        self.cursor[slots] = cursors
        self._most_nodes[slots] = most_nodes
        self._shifts[slots] = shifts
        self._sampler.stops[slots] = stops
        self._sampler.admit(admissions, slots)
        for admission in admissions:
            self._constraints.admit(admission)
            self.sight.admit(admission)
            self._scorer.admit(admission)
            self._wishes.pop(admission.slot, None)
            if admission.sampling.logprobs is not None or admission.trace:
                self._wishes[admission.slot] = Wishes(admission.sampling.logprobs, admission.trace)

    def _begin_round(self, slots: tuple[int, ...], tree: Tensor) -> _Ending:
        halfway = self._layers(self.slots_on_device(slots), tree)
        return partial(self._endings[self._sampler.mode(slots)], *halfway)

    def verify(self, slots: Tensor, tree: Tensor) -> tuple[Tensor, ...]:
        """The layers of a round, with fixed shapes and no host reads. Returns `_end_round`'s tensors."""
        depth = self.pair.speculation.path_width(tree.shape[2]) - 1
        rows = self.ops.lay_out_tree(tree, slots, self.cursor, depth, self.cache.conv_width, self._shifts)
        batch = TreeBatch(self.ops, self.cache, self.model.stack.rope, self.pages, slots, rows, depth)
        hidden, tapped = self.model(batch, rows.tokens, self._taps)
        node_features = self._tapped_buffer[: len(hidden)]  # their places are known only once a path is accepted
        if tapped is not None:
            node_features[:, PLACE.HIDDEN_STATES] = tapped.view(torch.int32)
        return slots, tree, hidden, node_features, *rows

    def draw_nodes(self, hidden: Tensor, rows: TreeRows, mode: DrawMode) -> tuple[Tensor, Tensor | None]:
        logits = self.model.vocabulary.logits(self.ops, hidden)
        return self._sampler.draw(self.ops, logits, rows, mode)

    def _end_round(
        self, mode: DrawMode, slots: Tensor, tree: Tensor, hidden: Tensor, node_features: Tensor, *laid_out: Tensor
    ) -> _Outcome:
        rows = TreeRows(*laid_out)
        width = self.pair.speculation.path_width(tree.shape[2])
        drawn, logprobs = self.draw_nodes(hidden, rows, mode)
        accepted = self.ops.accept(
            tree, rows.mask, drawn, slots, self.cursor, self._sampler.stops, self._most_nodes, self.pages, width
        )
        self.cache.commit(self.ops, slots, rows, accepted)

        path = accepted.path.flatten()
        if logprobs is not None:  # any mode but the plain one, so some slot may have penalties
            emitted = accepted.places[PLACE.LOCATION].view(-1, width) > NOWHERE
            self._sampler.count(slots, accepted.report[:, REPORT.tokens(width)], emitted)
            logprobs = logprobs.index_select(0, path).unflatten(0, (-1, width))
        features = None
        if self._taps:
            features = torch.index_select(node_features, 0, path, out=self._features_buffer[: len(path)])
            features[:, PLACE.ALL] = accepted.places.T
        return _Outcome(accepted.report, logprobs, features)

    def _begin_prefill(self, spans: tuple[Span, ...], cut: Cut | None) -> _Ending:
        """A lone short span of text is padded to the size of a graph. Anything else is launched kernel by kernel."""
        mode = self._sampler.mode(span.slot for span in spans)
        longest = max(len(span.tokens) for span in spans)
        if self.sight.has_images(spans) or self._scorer.wants(spans):
            return partial(self._end_prefill, mode, *self._read_with_extras(spans, cut, longest))
        graph_rows = self.shapes.padded_prefill(longest) if len(spans) == 1 else None
        shifts = [self.sight.shift_before(span) for span in spans]
        rows = pack_spans(spans, self.host_pages, self.cache, graph_rows or 0, shifts, cut)
        halfway = self._short_prefills(*rows) if graph_rows else self._read(rows, longest)
        if graph_rows and mode == DrawMode.PLAIN:
            return partial(self._short_endings, *halfway)
        return partial(self._end_prefill, mode, *halfway)

    def _read_lone_span(self, *laid_out: Tensor) -> tuple[Tensor, ...]:
        rows = SpanRows(*laid_out)
        return self._read(rows, longest=len(rows.tokens))

    def _read_with_extras(self, spans: tuple[Span, ...], cut: Cut | None, longest: int) -> tuple[Tensor, ...]:
        """`_read`, with what no graph can do: images are put in before the layers, and prompts scored after them."""
        (rotary,) = upload_together(self.device, self.sight.rotary_positions(spans))
        rows = pack_spans(spans, self.host_pages, self.cache, cut=cut)._replace(rotary=rotary)
        embedded = self.model.vocabulary.embed(rows.tokens)
        self.sight.show(spans, embedded)
        hidden, halfway = self._read_embedded(rows, longest, embedded)
        self._scorer.queue(spans, hidden)
        return halfway

    def _read(self, rows: SpanRows, longest: int) -> tuple[Tensor, ...]:
        """The layers of a prefill. Returns `_end_prefill`'s tensors."""
        _, halfway = self._read_embedded(rows, longest, self.model.vocabulary.embed(rows.tokens))
        return halfway

    def _read_embedded(self, rows: SpanRows, longest: int, embedded: Tensor) -> tuple[Tensor, tuple[Tensor, ...]]:
        """Every row's last hidden state, and `_end_prefill`'s tensors."""
        batch = PrefillBatch(self._prefill_ops, self.cache, self.model.stack.rope, self.pages, rows, longest)
        hidden, tapped = self.model.stack(batch, embedded, self._taps)
        places = self.integers(len(hidden), PLACE.FIELDS)
        places[:, PLACE.POSITION_AND_LOCATION] = rows.places.T
        places[:, PLACE.SLOT] = rows.slots
        places[:, PLACE.TOKEN] = rows.tokens
        features = places if tapped is None else torch.cat([places, tapped.view(torch.int32)], dim=1)
        return hidden, (features, hidden[batch.last_rows], rows.spans, rows.last)

    def _end_prefill(self, mode: DrawMode, features: Tensor, hidden: Tensor, spans: Tensor, last: Tensor) -> _Outcome:
        """A token is drawn after every span, which keeps the shapes simple. Only a prompt's last span emits it."""
        slots = spans[:, SPAN.SLOT].clone()
        lengths = spans[:, SPAN.START] + spans[:, SPAN.ROWS]
        # Each span's last row is drawn from as a tree of one node. Only its positions, slots and mask are read.
        mask = self._root_masks[: len(slots)]
        roots = TreeRows(tokens=slots, positions=lengths - 1, slots=slots, mask=mask, history=slots, rotary=slots)
        logits = self.model.vocabulary.logits(self.ops, hidden)
        anchors, logprobs = self._sampler.draw(self.ops, logits, roots, mode)

        left = self.cursor[slots, CURSOR.TOKENS_LEFT]
        stopped = (self._sampler.stops[slots] == anchors[:, None]).any(1)
        left_if_emitted = torch.where(stopped, 0, left - 1)
        left = torch.where(last > 0, left_if_emitted, left)
        self.cursor[slots] = torch.stack([lengths, anchors, left], dim=1)
        if logprobs is not None:
            self._sampler.count(slots, anchors[:, None], emitted=last[:, None] > 0)
            logprobs = logprobs[:, None]
        features[:, PLACE.LENGTH_AND_ANCHOR] = self.cursor[features[:, PLACE.SLOT], CURSOR.LENGTH_AND_ANCHOR]
        report = torch.stack([last, anchors], dim=1)  # a count of 1 or 0, and the token
        return _Outcome(report, logprobs, features if self._taps else None)
