"""The drafter's worker: it gives the target's features to the sources, and builds each round's trees from theirs."""

import logging
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from coppice_kernels.layouts import CURSOR, NOWHERE, PLACE, Choices

from ...devices import drafter_dtype, upload
from ...models.cache import Cache
from ...models.shards import Ranks
from ...models.vocabulary import Vocabulary
from ...pair import Pair
from ...steps.plan import Span, StepPlan
from ...steps.reports import CacheSize, Learning
from ...weights.hub import HEAD_FILE
from ..base import Features, Worker
from ..graphs import Graphs
from ..learning.folder import tenants_of
from ..needs import Needs, StepBytes, drafter_step_bytes
from ..sample_answers import SampleAnswer
from ..shapes import LAUNCH_BOUND_ROWS
from .audit import SAMPLED_TREES, Audit, Drafted
from .draws import Draws
from .formats import Tokens, compare_formats, in_format
from .sources.source import Draft, Setting, Source
from .sources.table import first_source, load_sources
from .texts import Texts

_ROUNDS_OF_REST = 20_000  # for a source that did not pay, after which the traffic may be of another kind
_COPYING_BYTES = 2**24  # a few of the allocator's blocks, for a handful of integers for each node
log = logging.getLogger(__name__)


class DrafterWorker(Worker):
    """On a GPU, each set of sources in use has its own CUDA graphs."""

    name = "drafter"

    def __init__(self, pair: Pair, device: torch.device, vocabulary: Vocabulary | None = None) -> None:
        """Without the target's `vocabulary` to share, it loads its own copy."""
        assert pair.drafter
        super().__init__(pair, pair.drafter.stack, device)
        if drafter_dtype(self.dtype) != self.dtype:
            self.dtype = drafter_dtype(self.dtype)
            vocabulary = None  # the target's is in its own type
        self.spec = pair.drafter
        self.vocabulary = self._load_vocabulary(vocabulary)
        self.sources = load_sources(Setting(pair, self.spec, device, self.dtype, self.vocabulary, self.shapes))
        self.model = torch.nn.ModuleList(weights for source in self.sources for weights in source.weights())
        self.settle(self.model, self.vocabulary)

        self._padding_place = self.integers(PLACE.FIELDS, 1)
        self._padding_place[PLACE.LOCATION] = NOWHERE
        self._padding_place[PLACE.SLOT] = self.null_slot
        committed_rows = (batch * pair.speculation.path_width(nodes) for batch, nodes in self.shapes)
        short_spans = (rows for rows in self.shapes.prefills if rows <= LAUNCH_BOUND_ROWS)
        self._absorbed_rows = sorted({*committed_rows, *short_spans})  # each has a graph
        self._absorbs = Graphs(self._absorb, device)
        # A graph is found by the shapes of its inputs, so the tree size is given as the length of a tensor.
        self._sizes = {nodes: self.integers(nodes) for nodes in self.shapes.batches}
        self._drafts: dict[tuple[Source, ...], Graphs[Drafted]] = {}
        self._captured: set[tuple[tuple[Source, ...], int, int]] = set()
        self._draft_memory = Graphs(partial(self._draft, ()), device)
        self._last_span: Span | None = None  # of the step before

        self.draws = Draws(self.slot_count, device)
        self.audit = Audit(pair.speculation.deepest, device)
        self._rounds = 0
        self._resting: dict[Source, float] = {}  # until this round
        self._progress = Learning()
        if self.spec.learnt and self.spec.head and pair.config.load_format != "dummy":
            self._progress = Learning(tenants=tenants_of(pair.folder("drafter") / HEAD_FILE))

    def _load_vocabulary(self, shared: Vocabulary | None) -> Vocabulary:
        """A quantised drafter guesses through a cheap copy of the target's head."""
        pair = self.pair
        if pair.speculation.method.copies_alone:
            return Vocabulary.empty()
        weights = pair.target_weights(self.device, self.dtype, serving=True)
        if pair.numerics.drafter_format(self.device, self.dtype) != "none":
            vocabulary = Vocabulary.with_cheap_head(weights, pair.target, shared)
        else:
            vocabulary = shared or Vocabulary.read(weights, pair.target, Ranks())
        if shared is None and not pair.target.tied and pair.config.tensor_parallel_size > 1:
            vocabulary.move_embedding_to_host()  # rank 0's card is the fullest
        return vocabulary

    def compare_formats(self, answers: Sequence[SampleAnswer]) -> Tokens:
        return compare_formats(self.sources[0].setting, answers)

    def use_int8(self) -> None:
        """Before `allocate`: load the first source's weights again."""
        first = self.sources[0]
        model = first_source(first.setting._replace(pair=in_format(self.pair, "int8"))).model
        assert model
        first.model = self.model[0] = model
        self.settle(model)

    @property
    def in_use(self) -> tuple[Source, ...]:
        return tuple(source for source in self.sources if self._resting.get(source, 0) <= self._rounds)

    @property
    def round_rows(self) -> int:
        return self.shapes.most_trees * self.spec.block_size

    def step_bytes(self) -> StepBytes:
        if self.pair.speculation.method.copies_alone:
            return StepBytes(graphs=_COPYING_BYTES, eager=0)
        added = sum(source.working_bytes() for source in self.sources)
        return drafter_step_bytes(
            self.pair,
            self.dtype,
            round_rows=self.round_rows,
            absorbed_rows=self._absorbed_rows,
            added=added,
            embeds=not self.vocabulary.is_on_host,
        )

    def make_cache(self, size: CacheSize, device: torch.device) -> Cache:
        return self.sources[0].make_cache(size, device)

    def needs(self) -> Needs:
        needs = super().needs()
        beside_the_cache = Texts.PAGE_BYTES + sum(source.page_bytes() for source in self.sources)
        return needs._replace(page_bytes=needs.page_bytes + beside_the_cache)

    def by_page(self) -> list[Tensor]:
        return [*super().by_page(), self.texts.by_page(), *(held for one in self.sources for held in one.by_page())]

    @torch.no_grad()
    def allocate(self, size: CacheSize) -> None:
        self.texts = Texts(size.pages, self.cursor)
        for source in self.sources:
            source.allocate(size)
        self.use_cache(self.sources[0].cache, size)
        self.capture(self.in_use)
        self.release_cached()
        features = self.integers(max(self._absorbed_rows), self.feature_width, fill=NOWHERE)
        for rows in reversed(self._absorbed_rows):
            self._absorbs.capture(features[:rows])
        self.release_cached()

    def capture(self, sources: tuple[Source, ...]) -> None:
        for batch, nodes in sorted(self.shapes, reverse=True):
            if nodes > 1:
                self._graphs(sources, batch, nodes)

    @torch.no_grad()
    def _graphs(self, sources: tuple[Source, ...], batch: int, nodes: int) -> Graphs[Drafted]:
        """After a source is dropped, each shape is captured when it is first needed, which takes milliseconds."""
        if sources not in self._drafts:
            self._drafts[sources] = self._draft_memory.beside(partial(self._draft, sources))
        if (sources, batch, nodes) not in self._captured:
            self._drafts[sources].capture(self.slots_on_device((self.null_slot,) * batch), self._sizes[nodes])
            self._captured.add((sources, batch, nodes))
        return self._drafts[sources]

    def learn(self) -> Learning:
        """One short step towards a better head, if this worker learns one."""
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
        if plan.admissions:
            self.audit.forget_slots({admission.slot for admission in plan.admissions})
            self.draws.admit(plan.admissions)
            for source in self.sources:
                source.admit(plan.admissions)
        if plan.nodes <= 1:
            return None
        sources = self.in_use
        graphs = self._graphs(sources, len(plan.tree_slots), plan.nodes)
        slots = self.slots_on_device(plan.tree_slots)
        drafted = graphs(slots, self._sizes[plan.nodes])
        self._rounds += 1
        if self._rounds % Audit.ROUNDS_APART == 0 and self.device.type != "meta":
            self.audit.sample(self.ops, self.texts, self.pages, sources, plan.tree_slots, slots, drafted)
            self._drop_what_does_not_pay()
        return drafted.trees

    def rest(self, source: Source, rounds: float) -> None:
        """It takes no part in this many rounds from now, and is then judged afresh."""
        self._resting[source] = self._rounds + rounds
        self.audit.forget(source)

    def _drop_what_does_not_pay(self) -> None:
        for source in self.in_use[1:]:
            if (loss := self.audit.clear_loss(source)) and self.pair.config.load_format != "dummy":
                self.rest(source, _ROUNDS_OF_REST)
                log.warning(
                    "%s costs %.0f%% of the speed, so drafts go without it for the next %d rounds; "
                    "the text is unaffected",
                    source.name,
                    100 * loss,
                    _ROUNDS_OF_REST,
                )

    def _absorb(self, features: Features) -> None:
        """A padding row is known by its location. Its other fields may hold anything, so they are replaced."""
        real = features[:, PLACE.LOCATION] > NOWHERE
        places = torch.where(real, features[:, PLACE.ALL].T, self._padding_place).contiguous()
        tapped = features[:, PLACE.HIDDEN_STATES].view(self.dtype)
        for source in self.sources:
            source.absorb(self.ops, self.pages, places, tapped)
        self.cursor[places[PLACE.SLOT], CURSOR.LENGTH_AND_ANCHOR] = places[PLACE.LENGTH_AND_ANCHOR].T
        self.texts.record(places)

    def begin(self, sources: tuple[Source, ...], slots: Tensor, nodes: int) -> Draft:
        history = self.texts.of(slots, self.pages)
        return Draft(self.ops, self.cursor, history, self.draws, nodes, self.pair.speculation.deepest, sources)

    def _take_turn(self, source: Source, draft: Draft) -> None:
        draft.stages.append(source.choices(draft))

    def _draft(self, sources: tuple[Source, ...], slots: Tensor, size: Tensor) -> Drafted:
        """A tree of `len(size)` nodes for each slot."""
        draft = self.begin(sources, slots, len(size))
        for source in sources:
            self._take_turn(source, draft)
        *earlier, last = draft.stages
        if len(slots) > SAMPLED_TREES:  # whatever a graph returns stays allocated
            earlier = [Choices(*(table[:SAMPLED_TREES].clone() for table in stage)) for stage in earlier]
        return Drafted(self.ops.build_tree(*last, draft.nodes), draft.history.lengths[:SAMPLED_TREES], earlier)
