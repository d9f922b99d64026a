"""What every drafter's worker does: it turns the target's features into context, and drafts a tree for each round."""

from abc import abstractmethod

import torch
from torch import Tensor

from coppice_kernels.layouts import NOWHERE, PLACE, TREE, Choices

from ...devices import drafter_dtype, upload
from ...models.shards import Ranks
from ...models.vocabulary import Vocabulary
from ...pair import Pair
from ...steps.plan import Span, StepPlan
from ...steps.reports import CacheSize, Learning
from ..base import Features, Worker
from ..graphs import Graphs
from ..needs import Needs, StepBytes, drafter_step_bytes
from ..shapes import LAUNCH_BOUND_ROWS
from .copier import Copier
from .texts import Texts

LEAF = -(2**30)  # a state with no children; it stays negative when a candidate's number is added


class DrafterWorker(Worker):
    """A kind of drafter supplies `_extend` and `_choices`. This class runs them, from CUDA graphs on a GPU."""

    name = "drafter"
    model: torch.nn.Module

    def __init__(self, pair: Pair, device: torch.device, vocabulary: Vocabulary | None) -> None:
        """Without the target's `vocabulary` to share, it loads its own copy."""
        assert pair.drafter
        super().__init__(pair, pair.drafter.stack, device)
        if drafter_dtype(self.dtype) != self.dtype:
            self.dtype = drafter_dtype(self.dtype)
            vocabulary = None  # the target's is in its own type
        self.spec = pair.drafter
        self.head_in_use = self.spec.head
        self._progress = Learning()
        self._take_vocabulary(vocabulary)

        # What the drafter is fed: for each sequence, a chain of mask tokens. Its root stands for the anchor.
        depths = torch.arange(self.spec.block_size, dtype=torch.int32, device=device)
        self._blocks = self.blank_trees(self.null_slot, self.spec.block_size)
        self._blocks[:, TREE.TOKEN] = self.spec.mask_token_id
        self._blocks[:, TREE.PARENT] = (depths - 1).clamp(min=0)
        self._blocks[:, TREE.DEPTH] = depths

        self._padding_place = self.integers(PLACE.FIELDS, 1)
        self._padding_place[PLACE.LOCATION] = NOWHERE
        self._padding_place[PLACE.SLOT] = self.null_slot

        committed_rows = (batch * pair.speculation.path_width(nodes) for batch, nodes in self.shapes)
        short_spans = (rows for rows in self.shapes.prefills if rows <= LAUNCH_BOUND_ROWS)
        self._absorbed_rows = sorted({*committed_rows, *short_spans})  # each has a graph
        self._absorbs = Graphs(self._absorb, device)
        # A graph is found by the shapes of its inputs, so the tree size is given as the length of a tensor.
        self._sizes = {nodes: self.integers(nodes) for nodes in self.shapes.batches}
        self.copier = Copier(pair.speculation, self.slot_count, device) if pair.speculation.copies else None
        self._last_span: Span | None = None  # of the step before
        self._drafts = Graphs(self._draft_sized, device)

    def _take_vocabulary(self, shared: Vocabulary | None) -> None:
        """A quantised drafter guesses through a cheap copy of the target's head."""
        pair = self.pair
        weights = pair.target_weights(self.device, self.dtype, serving=True)
        if pair.numerics.drafter_format(self.device, self.dtype) != "none":
            self.vocabulary = Vocabulary.with_cheap_head(weights, pair.target, shared)
        else:
            self.vocabulary = shared or Vocabulary.read(weights, pair.target, Ranks())
        has_own_embedding = shared is None and not pair.target.tied
        if has_own_embedding and pair.config.tensor_parallel_size > 1:
            self.vocabulary.move_embedding_to_host()  # rank 0's card is the fullest

    @property
    def round_rows(self) -> int:
        largest_batch = max((batch for batch, nodes in self.shapes if nodes > 1), default=1)
        return largest_batch * self.spec.block_size

    def step_bytes(self) -> StepBytes:
        return drafter_step_bytes(self.pair, self.dtype, round_rows=self.round_rows, absorbed_rows=self._absorbed_rows)

    def needs(self) -> Needs:
        needs = super().needs()
        return needs._replace(page_bytes=needs.page_bytes + Texts.PAGE_BYTES)

    def by_page(self) -> list[Tensor]:
        return [*super().by_page(), self.texts.by_page()]

    @torch.no_grad()
    def allocate(self, size: CacheSize) -> None:
        self.texts = Texts(size.pages, self.slot_count, self.device)
        super().allocate(size)
        self._capture(self._drafts)
        for rows in reversed(self._absorbed_rows):
            self._absorbs.capture(self.integers(rows, self.feature_width, fill=NOWHERE))
        self.release_cached()

    @torch.no_grad()
    def _capture(self, drafts: Graphs[Tensor]) -> None:
        for batch, nodes in sorted(self.shapes, reverse=True):
            if nodes > 1:
                drafts.capture(self.slots_on_device((self.null_slot,) * batch), self._sizes[nodes])

    def learn(self) -> Learning:
        """One short step towards a better head, if this kind of drafter learns one."""
        return self._progress

    @torch.no_grad()
    def absorb(self, features: Features) -> None:
        """Every step's features must arrive, in order, before the next draft for any of its slots."""
        if len(features) in self._absorbed_rows:
            self._absorbs(features)
        else:
            self._absorb(upload(self.device, features))

    @torch.no_grad()
    def step(self, plan: StepPlan) -> Tensor | None:
        """The round's trees, if the plan needs any."""
        # A prefill's rows are absorbed after its own `step` and before the next, so its snapshot is made one step late.
        # That is still before the next plan can give the slot to another sequence, or read the snapshot.
        if self._last_span and self._last_span.snapshot:
            self.mover.copy_to_snapshot(self._last_span.slot, self._last_span.snapshot.slot)
        self._last_span = next(reversed(plan.spans), None)
        self.prepare_cache(plan)
        if self.copier and plan.admissions:
            self.copier.admit([admission.slot for admission in plan.admissions])
        if plan.nodes <= 1:
            return None
        return self._drafts(self.slots_on_device(plan.tree_slots), self._sizes[plan.nodes])

    def _absorb(self, features: Features) -> None:
        """A padding row is known by its location. Its other fields may hold anything, so they are replaced."""
        real = features[:, PLACE.LOCATION] > NOWHERE
        places = torch.where(real, features[:, PLACE.ALL].T, self._padding_place).contiguous()
        self._extend(places, features[:, PLACE.HIDDEN_STATES].view(self.dtype))
        self.texts.record(places)

    def _draft_sized(self, slots: Tensor, size: Tensor) -> Tensor:
        """A tree of `len(size)` nodes for each slot."""
        nodes = len(size)
        choices = self._choices(slots, nodes)
        if self.copier:
            choices = self.copier.graft(self.ops, choices, self.texts.of(slots, self.pages), self.head_in_use)
        return self.ops.build_tree(*choices, nodes)

    @abstractmethod
    def _extend(self, places: Tensor, tapped: Tensor) -> None:
        """Add rows to the context and move the cursors. Padding is at position 0 of the null slot."""

    @abstractmethod
    def _choices(self, slots: Tensor, nodes: int) -> Choices:
        """What may follow each slot's anchor: enough for a tree of `nodes` nodes."""
