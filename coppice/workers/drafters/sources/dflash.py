"""DFlash and its descendants: one pass over a block of mask tokens scores every depth, each on its own."""

import torch
import torch.nn.functional as F
from torch import Tensor

from coppice_kernels import Ops
from coppice_kernels.layouts import PLACE, TREE, Choices

from ....models.batches import TreeBatch
from ....models.cache import Cache, Rings
from ....models.dflash import DFlash
from ....steps.reports import CacheSize
from .source import LEAF, Block, Draft, Setting, Source


class DFlashSource(Source):
    """Its own choices give DDTree, with the sampler's noise: a node's state is just its depth."""

    name = "the drafter"
    model: DFlash

    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        spec = setting.spec
        self.model = DFlash(setting.pair.drafter_weights(setting.device, setting.dtype, serving=True), spec)
        # What it is fed: for each sequence, a chain of mask tokens. The root stands for the anchor.
        depths = torch.arange(spec.block_size, dtype=torch.int32, device=setting.device)
        self._blocks = setting.integers(setting.slots, TREE.FIELDS, spec.block_size)
        self._blocks[:, TREE.TOKEN] = spec.mask_token_id
        self._blocks[:, TREE.PARENT] = (depths - 1).clamp(min=0)
        self._blocks[:, TREE.DEPTH] = depths
        self._depths = depths[: spec.depths]
        self._next_depths = (self._depths + 1)[:, None]
        self._next_depths[-1] = LEAF
        all_but_the_root = max(max(setting.shapes.batches) - 1, 1)
        self._children = min(all_but_the_root, spec.draft_vocab_size)

    @property
    def has_rings(self) -> bool:
        """A prefix hit must restore a ring, and only a hybrid's hits all end at a snapshot, which can hold one."""
        is_hybrid = self.setting.pair.target.stack.delta is not None
        return is_hybrid and any(layer.window for layer in self.setting.spec.stack.layers)

    def make_cache(self, size: CacheSize, device: torch.device) -> Cache:
        setting = self.setting
        stack = setting.spec.stack
        slots = setting.slots + setting.pair.capacity.snapshots
        rings = Rings(stack, slots, size.max_model_len, device, setting.dtype) if self.has_rings else None
        rows = setting.shapes.most_trees * setting.spec.block_size
        return Cache(stack, size.pages, slots, rows, device, setting.dtype, rings)

    def allocate(self, size: CacheSize) -> None:
        self.cache = self.make_cache(size, self.setting.device)

    def absorb(self, ops: Ops, pages: Tensor, places: Tensor, tapped: Tensor) -> None:
        spec = self.setting.spec
        locations = places[PLACE.LOCATION]
        ring_locations = self.cache.rings.locations(places) if self.cache.rings else locations
        turns = self.model.stack.rope.at(places[PLACE.POSITION])
        context = self.model.context(ops, tapped[:, : len(spec.taps) * spec.stack.hidden_size])
        for attention, kv in zip(self.model.attentions, context, strict=True):
            held, _ = self.cache.of_layer(attention.index, pages)
            where = ring_locations if self.cache.has_ring(attention.index) else locations
            ops.rotate_store(kv, *attention.head_norms, *turns, held, where)

    def predict(self, draft: Draft) -> Block:
        model = self.model
        vocabulary = self.setting.vocabulary
        ops = draft.ops
        slots = draft.history.slots
        deepest = self.setting.spec.block_size - 1
        rows = ops.lay_out_tree(self._blocks[: len(slots)], slots, draft.cursor, deepest, self.cache.conv_width)
        batch = TreeBatch(ops, self.cache, model.stack.rope, draft.history.pages, slots, rows, deepest)
        x = vocabulary.embed(rows.tokens) if model.embedding is None else F.embedding(rows.tokens, model.embedding)
        hidden = model.predicting(model.stack(batch, x)[0])
        logits = (model.output or vocabulary.head).in_float32(ops, hidden.flatten(0, 1))
        return Block(ops, hidden, logits.unflatten(0, hidden.shape[:2]))

    def choices(self, draft: Draft) -> Choices:
        draft.block = self.predict(draft)
        # Beside a head these choices are only a yardstick, for which the head's own candidates will do.
        children = next((source.ranked for source in draft.sources if source.ranked), self._children)
        best = draft.block.best(children) if self.setting.branches else draft.block.best(1)
        scores = best.logits - best.normalisers[..., None]
        choices = Choices(scores, self.model.tokens(best.columns), self._next_depths.expand(scores.shape).contiguous())
        return draft.with_noise(choices, self._depths.expand(scores.shape[:2]))
