"""A Weaver head, which scores a node's children given all of its ancestors."""

import torch
import torch.nn.functional as F
from torch import Tensor

from coppice_kernels import Ops
from coppice_kernels.layouts import CLUE, PLACE, TREE, Choices

from ....models.vocabulary import in_host_memory
from ....models.weaver import Weaver
from ....speculation import LISTED_CHILDREN, full_tree_nodes
from ....weights.quantise import to_int8_rows
from ..waves import Waves, grow_in_waves
from .source import Draft, Setting, Source

_TOKENS_AT_ONCE = 4096


class WeaverSource(Source):
    """The target draws the best of its logits plus noise that is known in advance, so that is added to the head's."""

    name = "the Weaver head"
    sees_parents = True
    model: Weaver

    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        self.model = setting.pair.weaver(setting.device, setting.dtype)
        self._depths = min(self.model.spec.depths, setting.spec.depths)
        self._candidates = min(self.model.spec.candidates, setting.spec.draft_vocab_size)
        self.ranked = min(LISTED_CHILDREN, self._candidates)
        setting.vocabulary.keep_outputs()
        # The target's, before each anchor. A cached prefix is never a whole prompt, so it need not bring one.
        self._last_states = torch.zeros(
            setting.slots, setting.spec.stack.hidden_size, dtype=setting.dtype, device=setting.device
        )
        self._table = self._make_table() if setting.vocabulary.is_on_host else None

    def _make_table(self) -> tuple[Tensor, Tensor]:
        """`about_tokens` for every token, as rows in int8 and their scales.

        A round scores hundreds of nodes for each sequence. These rows are a fifth of the 27B's embeddings in bytes.
        They too stay in host memory, since on the card they would take the room of 13,000 tokens of cache.
        """
        setting = self.setting
        device = setting.device
        tokens = torch.arange(setting.spec.stack.vocab_size, dtype=torch.int32, device=device)
        rows = torch.empty(len(tokens), self.model.spec.width, dtype=torch.int8, device=device)
        scales = torch.empty(len(tokens), 1, dtype=setting.dtype, device=device)
        for first in range(0, len(tokens), _TOKENS_AT_ONCE):
            some = slice(first, first + _TOKENS_AT_ONCE)
            rows[some], scales[some, 0] = to_int8_rows(self.model.about_tokens(setting.vocabulary.embed(tokens[some])))
        return in_host_memory(rows), scales

    def _about_tokens(self, ops: Ops, tokens: Tensor) -> Tensor:
        if self._table is None:
            return self.model.about_tokens(self.setting.vocabulary.embed(tokens))
        rows, scales = self._table
        return ops.gather_rows(rows, tokens) * F.embedding(tokens, scales)

    def waves(self, nodes: int) -> Waves:
        waves = Waves.for_tree(nodes, self._depths, self.setting.branches)
        return waves._replace(nodes=min(waves.nodes, full_tree_nodes(self.ranked, self._depths)))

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

    def _shortlist(self, draft: Draft) -> tuple[Tensor, Tensor, Tensor]:
        """Each depth's, [B, depths, C]; the drafter's log-probabilities for them; and the target's noise for them."""
        logits = draft.block.logits
        ids = logits.topk(self._candidates, sorted=False).indices.int()
        normalisers = draft.block.best(1).normalisers
        clues = draft.ops.clues(logits, normalisers, ids, draft.noise)[:, : self._depths]
        return ids[:, : self._depths].contiguous(), clues[..., CLUE.OWN], clues[..., CLUE.NOISE]

    def choices(self, draft: Draft) -> Choices:
        ops = draft.ops
        slots = draft.history.slots
        block = draft.block.hidden[:, : self._depths]
        candidates, drafted, noise = self._shortlist(draft)
        prefix = self.model.prefix(self._last_states.index_select(0, slots), block)

        def score(tree: Tensor) -> Tensor:
            rows = ops.lay_out_tree(tree, slots, draft.cursor, self._depths, 2)
            depths = tree[:, TREE.DEPTH].clamp(max=self._depths - 1)  # the deepest nodes have no children
            corrections = self.model(
                prefix, self._about_tokens(ops, rows.tokens).unflatten(0, depths.shape), depths, rows.mask
            )
            logits = ops.score_candidates(
                corrections, block, depths, candidates, *self.setting.vocabulary.output_rows()
            )
            return logits.add_(noise.take_along_dim(depths[..., None].long(), 1))

        below = draft.stages[-1].below[:, : self._depths]
        scores, columns = (drafted + noise).log_softmax(2).topk(below.shape[2])
        by_depth = Choices(scores, candidates.gather(2, columns), below)
        return grow_in_waves(ops, by_depth, candidates, score, self.waves(draft.nodes))
