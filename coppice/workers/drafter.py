"""The drafter's worker: it turns the target's features into context, and drafts a tree for each round."""

import torch
from torch import Tensor

from coppice_kernels.layouts import PLACE_FIELDS

from ..devices import upload
from ..messages import CacheSize, Features, StepPlan
from ..models.batches import TreeBatch
from ..models.decoder import Vocabulary
from ..models.dflash import DFlash
from ..models.shards import Ranks
from ..pair import Pair
from .base import Worker
from .graphs import Graphs


class DrafterWorker(Worker):
    PREFILLS_THROUGH_LAYERS = False  # its context is only projected

    def __init__(self, pair: Pair, device: torch.device, vocabulary: Vocabulary | None = None) -> None:
        """Without the target's `vocabulary` to share, it loads its own copy."""
        assert pair.drafter
        super().__init__(pair, pair.drafter.stack, device)
        self.spec = spec = pair.drafter
        self.model = DFlash(pair.drafter_weights(device, self.dtype), spec)
        self.vocabulary = vocabulary or Vocabulary(pair.target_weights(device, self.dtype), pair.target, Ranks())
        # A leading part of a tree is the best tree of its size, so each batch size drafts only its largest.
        self._nodes: dict[int, int] = {}
        for batch, nodes in self.shapes:
            if nodes > 1:
                self._nodes.setdefault(batch, nodes)
        most = max(self._nodes.values(), default=2)
        self._ranks = 1 if pair.config.speculation == "chain" else min(most - 1, spec.stack.vocab_size)
        depth = torch.arange(spec.block_size, dtype=torch.int32, device=device)
        block = torch.stack([torch.full_like(depth, spec.mask_token_id), (depth - 1).clamp(min=0), depth])
        self._blocks = block.repeat(self.null_slot, 1, 1)
        rounds = (batch * pair.path_width(nodes) for batch, nodes in self.shapes)
        self._absorbed_rows = sorted({*rounds, *self.shapes.prefills})
        self._absorbs, self._drafts = Graphs(self._absorb, device), Graphs(self._draft, device)
        self.settle(self.model, self.vocabulary)

    @property
    def round_rows(self) -> int:
        return max(self._nodes, default=1) * self.spec.block_size

    @torch.no_grad()
    def allocate(self, size: CacheSize) -> None:
        super().allocate(size)
        for batch in sorted(self._nodes, reverse=True):
            self._drafts.capture(self.slots_on_device((self.null_slot,) * batch))
        for rows in reversed(self._absorbed_rows):
            self._absorbs.capture(self.integers(rows, self.feature_width, fill=-1))

    def padded(self, rows: int) -> int:
        """The rows of the smallest graph that can absorb this many, if there is one."""
        return next((size for size in self._absorbed_rows if size >= rows), rows)

    @torch.no_grad()
    def absorb(self, features: Features) -> None:
        """Every step's features must arrive, in order, before the next draft for any of its slots."""
        if len(features) in self._absorbed_rows:
            self._absorbs(features)
        else:
            self._absorb(upload(self.device, features))

    @torch.no_grad()
    def step(self, plan: StepPlan) -> Tensor | None:
        """The round's trees [B, 3, N], if the plan needs any."""
        self.take_pages(plan.grants)
        return self._drafts(self.slots_on_device(plan.slots))[:, :, : plan.nodes] if plan.nodes > 1 else None

    def logits(self, slots: Tensor) -> Tensor:
        """[B * (block_size - 1), vocabulary]: row j of a block predicts the token at its own position."""
        depths = self.spec.block_size - 1
        rows = self.ops.lay_out_tree(self._blocks[: len(slots)], slots, self.cursor, depths, self.cache.conv_width)
        batch = TreeBatch(self.ops, self.cache, self.model.stack.rope, self.pages, slots, rows, depths)
        hidden, _ = self.model.stack(batch, self.vocabulary.embed(rows.tokens))
        return self.vocabulary.logits(hidden.unflatten(0, (len(slots), -1))[:, 1:].flatten(0, 1))

    def _draft(self, slots: Tensor) -> Tensor:
        best = (tensor.unflatten(0, (len(slots), -1)) for tensor in self.ops.top_k(self.logits(slots), self._ranks))
        return self.ops.build_tree(*best, self._nodes[len(slots)])

    def _absorb(self, features: Features) -> None:
        places = features[:, :PLACE_FIELDS].T.contiguous()
        turns, tapped = self.model.stack.rope.at(places[0]), features[:, PLACE_FIELDS:].view(self.dtype)
        for attention, kv in zip(self.model.attentions, self.model.context(self.ops, tapped), strict=True):
            self.ops.rotate_store(kv, *attention.head_norms, *turns, self.cache.kv[attention.index], places[1])
        used = places[1] >= 0
        self.cursor[torch.where(used, places[2], self.null_slot), :2] = (places[3:5] * used).T
