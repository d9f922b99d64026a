"""The worker for DFlash and its descendants: one pass over a block, then a best-first tree."""

import torch
import torch.nn.functional as F
from torch import Tensor

from coppice_kernels.layouts import CURSOR, PLACE, Choices, History

from ...devices import upload
from ...models.batches import TreeBatch
from ...models.cache import Cache, Rings
from ...models.dflash import DFlash
from ...models.drafter_spec import HeadSpec
from ...models.heads import Evidence, ParentHead, find_evidence, of_parents
from ...models.vocabulary import Vocabulary
from ...pair import Pair
from ...steps.plan import Admission, StepPlan
from ...steps.reports import CacheSize, Learning
from ...weights.hub import HEAD_FILE
from ..learning.folder import tenants_of
from .base import LEAF, DrafterWorker

_HOTTEST = 1.0  # a head is told this temperature in place of any higher one


class DFlashWorker(DrafterWorker):
    model: DFlash

    def __init__(self, pair: Pair, device: torch.device, vocabulary: Vocabulary | None = None) -> None:
        super().__init__(pair, device, vocabulary)
        spec = self.spec
        self.model = DFlash(pair.drafter_weights(device, self.dtype, serving=True), spec)
        self.head: ParentHead | None = (
            None  # our own kind of head; the kinds that come with a drafter are part of its model
        )
        if spec.head and spec.head.kind == "parent":
            self.head = ParentHead(pair.head_weights(device, self.dtype), spec, spec.head)
            self.vocabulary.keep_outputs()
            if spec.learnt and pair.config.load_format != "dummy":
                self._progress = Learning(tenants=tenants_of(pair.folder("drafter") / HEAD_FILE))
        self._temperatures = torch.zeros(self.slot_count, device=device)
        self._seeds = torch.zeros(self.slot_count, dtype=torch.int64, device=device)

        # For `build_tree`: nodes in the same state have the same children. Without a head, a node's state is just its
        # depth. With one, scores depend on the parent, so each depth has a state for each candidate.
        all_but_the_root = max(max(self.shapes.batches) - 1, 1)
        children = min(all_but_the_root, spec.draft_vocab_size) if pair.speculation.method.branches else 1
        self._next_depths = self._first_states_below(1)[:, None].repeat(self.null_slot, 1, children)
        if head := spec.head or pair.speculation.learned_head:
            self._first_of_next_depth = self._first_states_below(head.candidates)[:, None, None]
        self.settle(self.model, self.vocabulary)

    def _first_states_below(self, states_per_depth: int) -> Tensor:
        below = torch.arange(1, self.spec.depths + 1, dtype=torch.int32, device=self.device) * states_per_depth
        below[-1] = LEAF
        return below

    @property
    def has_rings(self) -> bool:
        """A prefix hit must restore a ring, and only a hybrid's hits all end at a snapshot, which can hold one."""
        return self.pair.target.stack.delta is not None and any(layer.window for layer in self.spec.stack.layers)

    def make_cache(self, size: CacheSize, device: torch.device) -> Cache:
        if not self.has_rings:
            return super().make_cache(size, device)
        stack = self.spec.stack
        slots = self.slot_count + self.pair.capacity.snapshots
        rings = Rings(stack, slots, size.max_model_len, device, self.dtype)
        return Cache(stack, size.pages, slots, self.round_rows, device, self.dtype, rings)

    def step(self, plan: StepPlan) -> Tensor | None:
        if self.head and plan.admissions:
            self._admit(plan.admissions)
        return super().step(plan)

    def _admit(self, admissions: tuple[Admission, ...]) -> None:
        """From a request's seed and temperature, the head knows the noise that the target will add."""
        slots, seeds = upload(self.device, torch.tensor([(one.slot, one.seed) for one in admissions])).T
        temperatures = torch.tensor([min(one.sampling.temperature, _HOTTEST) for one in admissions])
        self._seeds[slots] = seeds
        self._temperatures[slots] = upload(self.device, temperatures.float())

    def _extend(self, places: Tensor, tapped: Tensor) -> None:
        locations = places[PLACE.LOCATION]
        ring_locations = self.cache.rings.locations(places) if self.cache.rings else locations
        turns = self.model.stack.rope.at(places[PLACE.POSITION])
        for attention, kv in zip(self.model.attentions, self.model.context(self.ops, tapped), strict=True):
            held, _ = self.cache.of_layer(attention.index, self.pages)
            where = ring_locations if self.cache.has_ring(attention.index) else locations
            self.ops.rotate_store(kv, *attention.head_norms, *turns, held, where)
        self.cursor[places[PLACE.SLOT], CURSOR.LENGTH_AND_ANCHOR] = places[PLACE.LENGTH_AND_ANCHOR].T

    def _predict(self, slots: Tensor) -> tuple[Tensor, Tensor]:
        """The hidden states [B, depths, hidden_size], and their logits as rows."""
        model = self.model
        deepest = self.spec.block_size - 1
        rows = self.ops.lay_out_tree(self._blocks[: len(slots)], slots, self.cursor, deepest, self.cache.conv_width)
        batch = TreeBatch(self.ops, self.cache, model.stack.rope, self.pages, slots, rows, deepest)
        x = self.vocabulary.embed(rows.tokens) if model.embedding is None else F.embedding(rows.tokens, model.embedding)
        hidden = model.predicting(model.stack(batch, x)[0])
        output = model.output or self.vocabulary.head
        return hidden, output.in_float32(self.ops, hidden.flatten(0, 1))

    def logits(self, slots: Tensor) -> Tensor:
        return self._predict(slots)[1]

    def _token_ids(self, columns: Tensor) -> Tensor:
        """Some drafters have a smaller vocabulary of their own."""
        return columns if self.model.token_ids is None else self.model.token_ids[columns]

    def _evidence(self, head: HeadSpec, logits: Tensor, history: History) -> tuple[Evidence, Tensor]:
        """For our own kind of head, from logits [B, depths, V]; and the sequences' temperatures."""
        temperatures = self._temperatures.index_select(0, history.slots)
        seeds = self._seeds.index_select(0, history.slots)
        return find_evidence(self.ops, head, logits, history, temperatures, seeds), temperatures

    def edges(self, slots: Tensor) -> tuple[Tensor, Tensor]:
        """With a head: the candidates [B, depths, K], and each one's log-probability after each parent."""
        head = self.spec.head
        assert head
        hidden, logits = self._predict(slots)
        by_depth = (*hidden.shape[:2], -1)
        history = self.texts.of(slots, self.pages)
        anchors = history.anchors
        if self.head:
            evidence, temperatures = self._evidence(head, logits.view(by_depth), history)
            del logits  # the head works in their memory
            scores = self.head(self.ops, self.vocabulary, hidden, evidence, anchors, temperatures)
            return evidence.ids, scores[..., :-1]  # the last column is for all other tokens
        assert self.model.product_head
        values, columns, _ = self.ops.top_k(logits, head.candidates)
        columns = columns.view(by_depth)
        ids = self._token_ids(columns)
        return ids, self.model.product_head(self.ops, hidden, values.view(by_depth), columns, of_parents(ids, anchors))

    def _choices(self, slots: Tensor, nodes: int) -> Choices:
        return self._choices_from(*self.edges(slots)) if self.spec.head else self._plain_choices(self.logits(slots))

    def _plain_choices(self, logits: Tensor) -> Choices:
        below = self._next_depths[: len(logits) // self.spec.depths]
        values, columns, normalisers = self.ops.top_k(logits, below.shape[2])
        scores = (values - normalisers[:, None]).view(below.shape)
        return Choices(scores, self._token_ids(columns).view(below.shape), below)

    def _choices_from(self, candidates: Tensor, edges: Tensor) -> Choices:
        children = None if self.pair.speculation.method.branches else 1

        def by_state(table: Tensor) -> Tensor:
            """[B, depths, parents, K] as [B, states, children]."""
            return table[..., :children].flatten(1, 2).contiguous()

        scores, order = edges.sort(descending=True)
        ids = candidates[:, :, None].expand_as(order).gather(3, order)
        below = self._first_of_next_depth + order.int()
        return Choices(by_state(scores), by_state(ids), by_state(below))
