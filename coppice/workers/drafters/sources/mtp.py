"""A model's own MTP head, which sees the whole context and drafts one depth in each pass."""

from collections.abc import Callable

import torch
from torch import Tensor

from coppice_kernels import Ops
from coppice_kernels.layouts import CURSOR, NOWHERE, PAGE_SIZE, PLACE, TREE, Choices, TreeRows

from ....models.batches import TreeBatch
from ....models.cache import Cache
from ....models.drafter_spec import mtp_spec
from ....models.layers import Attention
from ....models.mtp import Mtp
from ....steps.reports import CacheSize
from .source import LEAF, Draft, Setting, Source

_CHILDREN = 16
_WIDTHS = range(2, 9)  # nodes in one pass, of which a tree gets one for each `_NODES_A_ROW` of its own
_NODES_A_ROW = 6
# Gives nodes' children, from their hidden states [B, W, hidden_size], the states their parents gave them, and depths.
Scorer = Callable[[Tensor, Tensor, Tensor], Choices]


class _Pass(TreeBatch):
    """Only a tree's newest nodes go through the weights. Attention takes the others' projections from `kept`."""

    def __init__(self, draft: Draft, source: "MtpSource", rows: TreeRows, depth: int, kept: list[Tensor]) -> None:
        history = draft.history
        super().__init__(draft.ops, source.cache, source.model.stack.rope, history.pages, history.slots, rows, depth)
        self._trees = len(history.slots)
        self._kept = kept

    def attend(self, layer: Attention, qkv: Tensor, gate: Tensor | None) -> Tensor:
        new = [rows.unflatten(0, (self._trees, -1)) for rows in (qkv, gate) if rows is not None]
        self._kept[:] = [torch.cat(both, dim=1) for both in zip(self._kept, new, strict=True)] if self._kept else new
        every_gate = None if gate is None else self._kept[1].flatten(0, 1)
        out = super().attend(layer, self._kept[0].flatten(0, 1), every_gate).unflatten(0, (self._trees, -1))
        return out[:, -new[0].shape[1] :].flatten(0, 1).contiguous()


class MtpSource(Source):
    """Entry p of its context joins the target's hidden state at p with the token at p + 1.

    An entry can thus be written only when the next token's row arrives, and the context is one entry shorter than the
    target's. The hidden state that is still waiting is kept in `_last_states`. That table is by page and not by slot,
    so that a request which reuses a cached prefix finds the state too.
    """

    name = "the MTP head"
    sees_parents = True
    model: Mtp

    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        pair = setting.pair
        self._spec = setting.spec if pair.speculation.method.mtp else mtp_spec(pair.target)
        self.model = Mtp(pair.mtp_weights(setting.device, setting.dtype, serving=True), self._spec.stack)
        self._children = min(_CHILDREN, self._spec.draft_vocab_size) if setting.branches else 1
        self._one_shorter = setting.integers(CURSOR.FIELDS)
        self._one_shorter[CURSOR.LENGTH] = 1

    def passes(self, nodes: int) -> int:
        return min(nodes - 1, self._spec.depths)

    def width(self, nodes: int) -> int:
        return min(max(nodes // _NODES_A_ROW, _WIDTHS[0]), _WIDTHS[-1], self._children)

    def make_cache(self, size: CacheSize, device: torch.device) -> Cache:
        setting = self.setting
        rows = max(batch * (1 + (self._spec.depths - 1) * self.width(nodes)) for batch, nodes in setting.shapes)
        return Cache(self._spec.stack, size.pages, setting.slots, rows, device, setting.dtype)

    def allocate(self, size: CacheSize) -> None:
        self.cache = self.make_cache(size, self.setting.device)
        shape = (size.pages + 1, self._spec.stack.hidden_size)  # rows that end no page write the last
        self._last_states = torch.zeros(shape, dtype=self.setting.dtype, device=self.setting.device)

    def by_page(self) -> list[Tensor]:
        return [self._last_states[:-1]]

    def page_bytes(self) -> int:
        return self._spec.stack.hidden_size * self.setting.dtype.itemsize

    def absorb(self, ops: Ops, pages: Tensor, places: Tensor, tapped: Tensor) -> None:
        tapped = tapped[:, -self._spec.stack.hidden_size :]
        positions = places[PLACE.POSITION]
        slots = places[PLACE.SLOT]

        # Each row's token completes the entry one position back. That position's hidden state is the row above, or
        # else it came in an earlier step.
        before = (positions - 1).clamp(min=0)
        own_pages = pages[slots, before // PAGE_SIZE]
        continues_row_above = (slots.roll(1) == slots) & (positions.roll(1) == positions - 1)
        states = torch.where(continues_row_above[:, None], tapped.roll(1, 0), self._last_states[own_pages])
        x = self.model.join(ops, self.setting.vocabulary.embed(places[PLACE.TOKEN]), states)

        layer = self.model.stack.layers[0]
        assert isinstance(layer.mixer, Attention)
        kv = layer.mixer.keys_and_values(ops, layer.mixer_norm(ops, x, None)[0])
        turns = self.model.stack.rope.at(before)
        locations = torch.where(positions > 0, own_pages * PAGE_SIZE + before % PAGE_SIZE, NOWHERE)
        ops.rotate_store(kv, *layer.mixer.head_norms, *turns, self.cache.kv[0], locations)

        ends_sequence = positions + 1 == places[PLACE.LENGTH]
        ends_page = (positions + 1) % PAGE_SIZE == 0
        kept_at = torch.where(ends_sequence | ends_page, places[PLACE.LOCATION] // PAGE_SIZE, -1)
        self._last_states[kept_at] = tapped

    def grow(self, draft: Draft, score: Scorer) -> tuple[Choices, Tensor]:
        """A state for each node that was run, and those nodes as a tree. The root's state is given as 0.

        Each pass after the root's takes the likeliest children that have not been run, at whatever depth.
        """
        ops = draft.ops
        history = draft.history
        batch = len(history.slots)
        width = self.width(draft.nodes)
        cursor = (draft.cursor - self._one_shorter).clamp(min=0)
        last_pages = history.pages[history.slots, (history.lengths - 1).clamp(min=0) // PAGE_SIZE]
        kept: list[Tensor] = []

        def run(tree: Tensor, tokens: Tensor, states: Tensor, depth: int) -> Tensor:
            rows = ops.lay_out_tree(tree, history.slots, cursor, depth, self.cache.conv_width)
            x = self.model.join(ops, self.setting.vocabulary.embed(tokens.flatten()), states.flatten(0, 1))
            return self.model.stack(_Pass(draft, self, rows, depth, kept), x)[0].unflatten(0, (batch, -1))

        tree = self.setting.integers(batch, TREE.FIELDS, 1)
        hidden = run(tree, history.anchors, self._last_states[last_pages][:, None], 0)
        choices = score(hidden, tree[:, TREE.PARENT], tree[:, TREE.DEPTH])
        waiting = choices.scores.flatten(1).clone()  # each child's whole path's score, until it is run
        for depth in range(1, self.passes(draft.nodes)):
            totals, picked = waiting.topk(width, sorted=False)
            parents = picked // choices.scores.shape[2]
            tokens = choices.ids.flatten(1).gather(1, picked)
            states = choices.below.flatten(1).gather(1, picked)
            numbers = torch.arange(tree.shape[2], tree.shape[2] + width, dtype=torch.int32, device=tree.device)
            choices.below.view(batch, -1).scatter_(1, picked, numbers.expand(batch, -1))
            waiting.scatter_(1, picked, -torch.inf)
            nodes = torch.stack([tokens, parents.int(), tree[:, TREE.DEPTH].gather(1, parents) + 1], dim=1)
            tree = torch.cat([tree, nodes], dim=2)

            new = run(tree, tokens, hidden.take_along_dim(parents[..., None], 1), depth)
            children = score(new, states, nodes[:, TREE.DEPTH])
            hidden = torch.cat([hidden, new], dim=1)
            waiting = torch.cat([waiting, (children.scores + totals[..., None]).flatten(1)], dim=1)
            choices = Choices(*(torch.cat(both, dim=1) for both in zip(choices, children, strict=True)))
        return choices, tree

    def choices(self, draft: Draft) -> Choices:
        def score(hidden: Tensor, states: Tensor, depths: Tensor) -> Choices:
            logits = self.setting.vocabulary.logits(draft.ops, hidden.flatten(0, 1))
            best, ids, normalisers = draft.ops.top_k(logits, self._children)
            tables = best - normalisers[:, None], ids, torch.full_like(ids, LEAF)
            return draft.with_noise(Choices(*(table.unflatten(0, hidden.shape[:2]) for table in tables)), depths)

        return self.grow(draft, score)[0]
