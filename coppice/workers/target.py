"""The target's worker. A step lays out its rows, runs the layers on them, draws tokens, and commits."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from coppice_kernels import Ops
from coppice_kernels.layouts import CURSOR, NOWHERE, PLACE, REPORT, SPAN, TREE, TreeRows

from ..devices import stopwatch, upload_together
from ..models.batches import MixedBatch, PrefillBatch, SpanRows, TreeBatch, inner_snapshot, pack_spans
from ..models.decoder import Target
from ..models.layers import Batch
from ..models.linear import keep_unpacked, unpackable_bytes
from ..models.shards import Ranks
from ..pair import Pair
from ..progress import Progress
from ..request import MOST_STOP_TOKENS
from ..steps.plan import Admission, Span, StepPlan
from ..steps.reports import CacheSize, MemoryReport
from ..steps.results import PendingResult
from .base import Features, Worker
from .constraints import Constraints
from .graphs import Graphs
from .images import ImageEncoder
from .needs import StepBytes, target_step_bytes
from .prompt_scores import PromptScorer
from .results import Extras, HostTrees, joined, queue_report, queue_trees, timed, with_extras
from .sampler import DrawMode, Sampler


class Trees(NamedTuple):
    slots: Tensor  # [B]
    tree: Tensor  # see TREE


class _Verified(NamedTuple):
    """What the layers leave for the trees' ending."""

    trees: Trees
    rows: TreeRows
    hidden: Tensor


class _Drawn(NamedTuple):
    report: Tensor  # see REPORT; that of spans has no paths
    logprobs: Tensor | None  # [segments, tokens, ...]


def _padded_stops(admission: Admission) -> list[int]:
    return [*admission.stop_tokens] + [-1] * (MOST_STOP_TOKENS - len(admission.stop_tokens))


def _lone_roots(count: int) -> HostTrees:
    return [[[0]] * TREE.FIELDS] * count


class TargetWorker(Worker):
    """The layers run once, on the trees' rows and then the spans'. Each kind has an *ending*, which draws and commits.

    The layers and the endings are CUDA graphs of their own. That gives the host time to build grammar masks while the
    layers run, and lets one graph of the layers serve an ending for each `DrawMode`. Graphs share memory, so what must
    outlast the next replay is written to buffers outside of them.
    """

    def __init__(self, pair: Pair, device: torch.device, ranks: Ranks | None = None) -> None:
        ranks = pair.numerics.arithmetic.ranks(ranks or Ranks())
        super().__init__(pair, pair.target.stack, device, ranks.size, pair.capacity.snapshots)
        self.model = Target(pair.target_weights(device, self.dtype, serving=True), pair.target, ranks)
        self.ranks = ranks
        self.use_ops(self.ops)
        self.name = f"rank{ranks.rank}"
        self.images = ImageEncoder(pair, device, self.dtype, ranks)
        self._shifts = self.integers(self.slot_count)  # of each slot's rotary positions, after all of its images
        self._feeds_drafter = ranks.rank == 0 and pair.drafter is not None
        self._taps = pair.taps if self._feeds_drafter else ()
        self._sampler = Sampler(ranks, pair.target.stack.vocab_size, self.slot_count, self.round_rows, device)
        self._scorer = PromptScorer(self.ops, self.model.vocabulary, self._sampler)
        self._constraints = Constraints(pair)
        self._extras: dict[int, Extras] = {}  # by slot
        self._most_nodes = self.integers(self.slot_count, fill=1)  # the part of a tree that each slot uses
        self._roots = self.blank_trees(self.null_slot, 1)  # trees with no draft
        self._span_ends = torch.zeros(self.null_slot, pair.target.stack.hidden_size, dtype=self.dtype, device=device)
        self._layers = Graphs(self.run_layers, device)
        modes = self._sampler.modes
        self._tree_endings = {mode: self._layers.beside(partial(self._end_trees, mode)) for mode in modes}
        self._span_endings = {mode: self._layers.beside(partial(self._end_spans, mode)) for mode in modes}
        self.settle(self.model)

    def use_ops(self, ops: Ops) -> None:
        """`self.ops` serve rounds, and give all logits."""
        self.ops = self.pair.numerics.arithmetic.ops(ops, prefill=False)
        self._prefill_ops = self.pair.numerics.arithmetic.ops(ops, prefill=True)

    @property
    def feature_rows(self) -> int:
        """The most that a step has: one for each node, and for each token of its spans."""
        return max(self.round_rows + self.pair.capacity.step_tokens, self.shapes.most_graph_rows)

    def step_bytes(self) -> StepBytes:
        steps = target_step_bytes(self.pair, self.device, self.dtype, self.shapes, self.ranks)
        rows = self._feeds_drafter * (self.feature_rows + self.round_rows)
        features = rows * self.feature_width * torch.int32.itemsize
        return steps._replace(eager=steps.eager + self.images.working_bytes, kept=steps.kept + features)

    def memory(self) -> MemoryReport:
        gains = self.ops.gains_from_unpacked(self.device)
        return super().memory()._replace(unpackable_bytes=unpackable_bytes(self.model) if gains else 0)

    @torch.no_grad()
    def allocate(self, size: CacheSize) -> None:
        keep_unpacked(self.ops, self.model, size.unpacked_bytes)
        super().allocate(size)
        # Features for each row of a step, and for each row of its trees' accepted paths.
        self._features, self._path_features = (
            torch.empty(rows if self._feeds_drafter else 0, self.feature_width, dtype=torch.int32, device=self.device)
            for rows in (self.feature_rows, self.round_rows)
        )
        if self.device.type == "cuda":
            if self.images.tower:
                self.images.tower.warm_up()
            self.capture()
            self.release_cached()

    def capture(self) -> None:
        """Make every graph. Trees are on the null slot, and spans on slot 0, which its first admission resets."""

        def blank_trees(batch: int, nodes: int) -> Trees:
            return Trees(self.slots_on_device((self.null_slot,) * batch), self.blank_trees(batch, nodes))

        def blank_span(count: int) -> SpanRows:
            return pack_spans([Span(0, 0, [0], last=False)], self.host_pages, self.cache, count)

        with_span = list(self.shapes.with_span())
        progress = Progress("compiling kernels and capturing graphs", len(with_span) + len(list(self.shapes)))
        for batch, nodes, count in with_span:
            self._layers.capture(blank_trees(batch, nodes) if batch else None, blank_span(count))
            progress.advance()
        span = blank_span(1)
        for span_ending in self._span_endings.values():
            span_ending.capture(span.spans, span.ends)
        for batch, nodes in self.shapes:
            trees = blank_trees(batch, nodes)
            self._layers.capture(trees, None)
            verified = self._layers(trees, None)  # the endings read these very tensors, so a round copies nothing
            for tree_ending in self._tree_endings.values():
                tree_ending.capture(verified)
            progress.advance()

    @torch.no_grad()
    def step(self, plan: StepPlan, tree: Tensor | None) -> tuple[PendingResult, Features | None]:
        """Queue the step. This waits for the device only to give a constrained request its masks.

        The features hold until the next step.
        """
        self.prepare_cache(plan)
        if not plan.segments:
            return list, None
        self._admit(plan.admissions)
        slots = plan.tree_slots
        spans = plan.spans
        drawing = [span.slot if span.last else None for span in spans]
        constraints = self._constraints.of([*slots, *drawing])

        stop = None if spans else stopwatch(self.device)
        trees = read_trees = None
        if slots:
            trees = Trees(self.slots_on_device(slots), self._roots[: len(slots)] if tree is None else tree)
            if constraints or not self._extras.keys().isdisjoint(slots):
                read_trees = queue_trees(trees.tree)
        rows = None
        if spans:
            rows, verified = self._run_with_spans(trees, plan)
        else:
            verified = self._layers(trees, None)

        results = []
        if verified:
            ending = partial(self._tree_endings[self._sampler.mode(slots)], verified)
            results.append(self._end(ending, slots, read_trees))
        if rows:
            mode = self._sampler.mode(span.slot for span in spans)
            has_graph = len(spans) == 1
            ending = partial(
                self._span_endings[mode] if has_graph else partial(self._end_spans, mode), rows.spans, rows.ends
            )
            results.append(self._scorer.add_to(self._end(ending, drawing, None)))
            if spans[-1].snapshot and not inner_snapshot(spans[-1]):
                self.mover.copy_to_snapshot(spans[-1].slot, spans[-1].snapshot.slot)

        result = joined(results)
        if constraints:
            result = self._constraints.advance_after(constraints, result)
        if stop:
            result = timed(result, stop())
        return result, self._committed_features(len(slots), plan.nodes, rows) if self._feeds_drafter else None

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
            self.images.admit(admission)
            self._scorer.admit(admission)
            self._extras.pop(admission.slot, None)
            if admission.sampling.logprobs is not None or admission.trace:
                self._extras[admission.slot] = Extras(admission.sampling.logprobs, admission.trace)

    def _run_with_spans(self, trees: Trees | None, plan: StepPlan) -> tuple[SpanRows, _Verified | None]:
        """A lone span of text is padded to the size of a graph. Anything else is launched kernel by kernel."""
        spans = plan.spans
        if snapshot := inner_snapshot(spans[-1]):  # the layers take the copy on from here to the snapshot's position
            self.mover.copy_to_snapshot(spans[-1].slot, snapshot.slot)
        has_images = self.images.has_images(spans)
        graph_rows = None
        if len(spans) == 1 and not (plan.unpadded or has_images or self._scorer.wants(spans)):
            graph_rows = self.shapes.padded_span(len(spans[0].tokens), len(plan.tree_slots), plan.nodes)
        shifts = [self.images.shift_before(span) for span in spans]
        rows = pack_spans(spans, self.host_pages, self.cache, graph_rows or 0, shifts)
        if has_images:
            (rotary,) = upload_together(self.device, self.images.rotary_positions(spans))
            rows = rows._replace(rotary=rotary)
        return rows, self._layers(trees, rows) if graph_rows else self.run_layers(trees, rows, spans)

    def lay_out(self, trees: Trees, depth: int) -> TreeRows:
        return self.ops.lay_out_tree(trees.tree, trees.slots, self.cursor, depth, self.cache.conv_width, self._shifts)

    def run_layers(self, trees: Trees | None, rows: SpanRows | None, spans: Sequence[Span] = ()) -> _Verified | None:
        """Shapes are fixed and the host reads nothing, unless the `spans` of the rows are given.

        With those, it does what no graph can: it puts in their images, and scores their prompts.
        """
        stack = self.model.stack
        batch: Batch
        first = 0  # of the spans' rows
        if trees:
            depth = self.pair.speculation.path_width(trees.tree.shape[2]) - 1
            nodes = self.lay_out(trees, depth)
            batch = tree_batch = TreeBatch(self.ops, self.cache, stack.rope, self.pages, trees.slots, nodes, depth)
            tokens = nodes.tokens
            first = len(tokens)
        if rows:
            longest = max((len(span.tokens) for span in spans), default=len(rows.tokens))
            span_batch = PrefillBatch(self._prefill_ops, self.cache, stack.rope, self.pages, rows, longest)
            batch = MixedBatch(tree_batch, first, span_batch) if trees else span_batch
            tokens = torch.cat([tokens, rows.tokens]) if trees else rows.tokens

        embedded = self.model.vocabulary.embed(tokens)
        self.images.embed_into(spans, embedded[first:])
        hidden, tapped = stack(batch, embedded, self._taps)
        if tapped is not None:
            self._features[: len(hidden), PLACE.HIDDEN_STATES] = tapped.view(torch.int32)
        if self._scorer.wants(spans):
            self._scorer.queue(spans, hidden[first:])

        if rows:
            self._span_ends[: len(rows.spans)] = hidden[first:][span_batch.last_rows]
            hidden = hidden[:first].clone()  # a graph keeps all of the tensor that it returns a view of
        return _Verified(trees, nodes, hidden) if trees else None

    def _end(
        self, ending: Callable[[], _Drawn], slots: Sequence[int | None], read_trees: Callable[[], HostTrees] | None
    ) -> PendingResult:
        """Run an ending that draws for these slots. Spans have no `read_trees`: each draws as at the root of a tree."""
        if constraints := self._constraints.of(slots):
            self._constraints.write_masks(
                constraints, read_trees or partial(_lone_roots, len(slots)), self._sampler.allowed
            )
        drawn = ending()
        result = queue_report(drawn.report)
        extras = {index: self._extras[slot] for index, slot in enumerate(slots) if slot in self._extras}
        return with_extras(result, extras, drawn.logprobs, read_trees) if extras else result

    def draw_nodes(self, hidden: Tensor, rows: TreeRows, mode: DrawMode) -> tuple[Tensor, Tensor | None]:
        logits = self.model.vocabulary.logits(self.ops, hidden)
        return self._sampler.draw(self.ops, logits, rows, mode)

    def _end_trees(self, mode: DrawMode, verified: _Verified) -> _Drawn:
        (slots, tree), rows, hidden = verified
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
        if self._feeds_drafter:
            features = torch.index_select(self._features[: len(hidden)], 0, path, out=self._path_features[: len(path)])
            features[:, PLACE.ALL] = accepted.places.T
        return _Drawn(accepted.report, logprobs)

    def _end_spans(self, mode: DrawMode, spans: Tensor, ends: Tensor) -> _Drawn:
        """A token is drawn after every span, which keeps the shapes simple. Only a prompt's last span emits it."""
        slots = spans[:, SPAN.SLOT].clone()
        last = ends[:, -1]
        # With the cursor on a span's last token, that is the root of a tree of one node.
        self.cursor[slots, CURSOR.LENGTH_AND_ANCHOR] = ends[:, :-1]
        roots = self.ops.lay_out_tree(self._roots[: len(slots)], slots, self.cursor, 0, self.cache.conv_width)
        logits = self.model.vocabulary.logits(self.ops, self._span_ends[: len(slots)])
        anchors, logprobs = self._sampler.draw(self.ops, logits, roots, mode)

        left = self.cursor[slots, CURSOR.TOKENS_LEFT]
        stopped = (self._sampler.stops[slots] == anchors[:, None]).any(1)
        left_if_emitted = torch.where(stopped, 0, left - 1)
        left = torch.where(last > 0, left_if_emitted, left)
        self.cursor[slots] = torch.stack([roots.positions + 1, anchors, left], dim=1)
        if logprobs is not None:
            self._sampler.count(slots, anchors[:, None], emitted=last[:, None] > 0)
            logprobs = logprobs[:, None]
        return _Drawn(torch.stack([last, anchors], dim=1), logprobs)  # a count of 1 or 0, and the token

    def _committed_features(self, batch: int, nodes: int, rows: SpanRows | None) -> Features:
        """Those of the accepted paths, and then the spans'. The endings must have run."""
        paths = self._path_features[: batch * self.pair.speculation.path_width(nodes)]
        if rows is None:
            return paths
        first = batch * nodes
        features = self._features[first : first + len(rows.tokens)]
        features[:, PLACE.ALL] = 0
        features[:, PLACE.POSITION_AND_LOCATION] = rows.places.T
        features[:, PLACE.SLOT] = rows.slots
        features[:, PLACE.LENGTH_AND_ANCHOR] = self.cursor[rows.slots, CURSOR.LENGTH_AND_ANCHOR]
        features[:, PLACE.TOKEN] = rows.tokens
        self._features[first - len(paths) : first] = paths  # over the nodes' own, which have been used
        return self._features[first - len(paths) : first + len(rows.tokens)]
