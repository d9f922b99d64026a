"""A Weaver head, which scores a node's children given all of its ancestors."""

import torch
from torch import Tensor

from coppice_kernels import Ops
from coppice_kernels.layouts import PLACE, TREE, Choices

from ....models.weaver import Weaver
from ..waves import Waves, grow_in_waves
from .source import Draft, Setting, Source

_CHILDREN = 32


class WeaverSource(Source):
    name = "the Weaver head"
    sees_parents = True
    model: Weaver

    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        self.model = setting.pair.weaver(setting.device, setting.dtype)
        self._depths = min(self.model.spec.depths, setting.spec.depths)
        self._candidates = min(self.model.spec.candidates, setting.spec.draft_vocab_size)
        self.ranked = min(_CHILDREN, self._candidates)
        setting.vocabulary.keep_outputs()
        # The target's, before each anchor. A cached prefix is never a whole prompt, so it need not bring one.
        self._last_states = torch.zeros(
            setting.slots, setting.spec.stack.hidden_size, dtype=setting.dtype, device=setting.device
        )

    def waves(self, nodes: int) -> Waves:
        return Waves.for_tree(nodes, self._depths, self.setting.branches)

    def passes(self, nodes: int) -> int:
        return self.waves(nodes).passes

    def working_bytes(self) -> int:
        """A wave's rows, as embeddings and corrections, inside the layers, and as logits."""
        spec = self.model.spec
        rows = max(batch * self.waves(nodes).nodes for batch, nodes in self.setting.shapes if nodes > 1 or batch == 1)
        return rows * (4 * spec.hidden_size + 12 * spec.width + 3 * spec.mlp_size + 2 * self._candidates) * 4

    def absorb(self, ops: Ops, pages: Tensor, places: Tensor, tapped: Tensor) -> None:
        is_last = places[PLACE.POSITION] + 1 == places[PLACE.LENGTH]
        null_slot = self.setting.pair.capacity.null_slot
        self._last_states[places[PLACE.SLOT].where(is_last, null_slot)] = tapped[:, -self._last_states.shape[1] :]

    def choices(self, draft: Draft) -> Choices:
        ops = draft.ops
        slots = draft.history.slots
        vocabulary = self.setting.vocabulary
        block = draft.block.hidden[:, : self._depths]
        candidates = draft.block.logits[:, : self._depths].topk(self._candidates, sorted=False).indices.int()
        prefix = self.model.prefix(self._last_states.index_select(0, slots), block)

        def score(tree: Tensor) -> Tensor:
            rows = ops.lay_out_tree(tree, slots, draft.cursor, self._depths, 2)
            depths = tree[:, TREE.DEPTH].clamp(max=self._depths - 1)  # the deepest nodes have no children
            embedded = vocabulary.embed(rows.tokens).unflatten(0, depths.shape)
            corrections = self.model(prefix, embedded, depths, rows.mask)
            return ops.score_candidates(corrections, block, depths, candidates, *vocabulary.output_rows())

        by_depth = Choices(*(table[:, : self._depths] for table in draft.stages[-1]))
        return grow_in_waves(ops, by_depth, candidates, score, self.waves(draft.nodes))
