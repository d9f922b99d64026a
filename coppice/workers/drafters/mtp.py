"""The worker for a model's own MTP head, which drafts a chain one token at a time."""

import torch
from torch import Tensor

from coppice_kernels.layouts import CURSOR, NOWHERE, PAGE_SIZE, PLACE, Choices

from ...models.batches import TreeBatch
from ...models.layers import Attention
from ...models.mtp import Mtp
from ...models.vocabulary import Vocabulary
from ...pair import Pair
from ...steps.reports import CacheSize
from ..needs import Needs
from .base import LEAF, DrafterWorker


class MtpWorker(DrafterWorker):
    """Entry p of its context joins the target's hidden state at p with the token at p + 1.

    An entry can thus be written only when the next token's row arrives, and the context is one entry shorter than the
    target's. The hidden state that is still waiting is kept in `_last_states`. That table is by page and not by slot,
    so that a request which reuses a cached prefix finds the state too.
    """

    model: Mtp

    def __init__(self, pair: Pair, device: torch.device, vocabulary: Vocabulary | None = None) -> None:
        super().__init__(pair, device, vocabulary)
        self.model = Mtp(pair.drafter_weights(device, self.dtype, serving=True), self.spec.stack)
        self.settle(self.model, self.vocabulary)

    def needs(self) -> Needs:
        needs = super().needs()
        last_state_bytes = self.spec.stack.hidden_size * self.dtype.itemsize
        return needs._replace(page_bytes=needs.page_bytes + last_state_bytes)

    def allocate(self, size: CacheSize) -> None:
        shape = (size.pages + 1, self.spec.stack.hidden_size)  # rows that end no page write the last
        self._last_states = torch.zeros(shape, dtype=self.dtype, device=self.device)
        super().allocate(size)

    def by_page(self) -> list[Tensor]:
        return [*super().by_page(), self._last_states[:-1]]

    def _extend(self, places: Tensor, tapped: Tensor) -> None:
        positions = places[PLACE.POSITION]
        slots = places[PLACE.SLOT]
        lengths = places[PLACE.LENGTH]

        # Each row's token completes the entry one position back. That position's hidden state is the row above, or
        # else it came in an earlier step.
        before = (positions - 1).clamp(min=0)
        pages = self.pages[slots, before // PAGE_SIZE]
        continues_row_above = (slots.roll(1) == slots) & (positions.roll(1) == positions - 1)
        states = torch.where(continues_row_above[:, None], tapped.roll(1, 0), self._last_states[pages])
        x = self.model.join(self.ops, self.vocabulary.embed(places[PLACE.TOKEN]), states)

        layer = self.model.stack.layers[0]
        assert isinstance(layer.mixer, Attention)
        kv = layer.mixer.keys_and_values(self.ops, layer.mixer_norm(self.ops, x, None)[0])
        turns = self.model.stack.rope.at(before)
        locations = torch.where(positions > 0, pages * PAGE_SIZE + before % PAGE_SIZE, NOWHERE)
        self.ops.rotate_store(kv, *layer.mixer.head_norms, *turns, self.cache.kv[0], locations)

        ends_sequence = positions + 1 == lengths
        ends_page = (positions + 1) % PAGE_SIZE == 0
        kept_at = torch.where(ends_sequence | ends_page, places[PLACE.LOCATION] // PAGE_SIZE, -1)
        self._last_states[kept_at] = tapped
        own_lengths = (lengths - 1).clamp(min=0)
        self.cursor[slots, CURSOR.LENGTH_AND_ANCHOR] = torch.stack([own_lengths, places[PLACE.ANCHOR]], dim=1)

    def chain(self, slots: Tensor, drafts: int) -> tuple[Tensor, Tensor, Tensor]:
        """The tokens [B, 1 + drafts], the anchor first; the drafts' log-probabilities; and the last one's logits.

        Each step runs all rows so far again. That costs no more than one row, since reading the weights dominates.
        """
        cursors = self.cursor[slots]
        last_pages = self.pages[slots, cursors[:, CURSOR.LENGTH] // PAGE_SIZE]
        states = self._last_states[last_pages]
        tokens = [cursors[:, CURSOR.ANCHOR]]
        scores = []
        inputs = []
        for depth in range(drafts):
            inputs.append(self.model.join(self.ops, self.vocabulary.embed(tokens[-1]), states))
            chain = self._blocks[: len(slots), :, : depth + 1].contiguous()
            rows = self.ops.lay_out_tree(chain, slots, self.cursor, depth, self.cache.conv_width)
            batch = TreeBatch(self.ops, self.cache, self.model.stack.rope, self.pages, slots, rows, depth)
            hidden = self.model.stack(batch, torch.stack(inputs, dim=1).flatten(0, 1))[0]
            states = hidden[depth :: depth + 1]  # each sequence's last row
            logits = self.vocabulary.logits(self.ops, states)
            best, likeliest, normalisers = self.ops.top_k(logits, 1)
            tokens.append(likeliest[:, 0])
            scores.append(best[:, 0] - normalisers)
        return torch.stack(tokens, dim=1), torch.stack(scores, dim=1), logits

    def _choices(self, slots: Tensor, nodes: int) -> Choices:
        """Each depth is a state with one child."""
        tokens, scores, _ = self.chain(slots, nodes - 1)
        below = torch.arange(1, nodes, dtype=torch.int32, device=self.device).repeat(len(slots), 1)
        below[:, -1].fill_(LEAF)
        return Choices(scores[..., None], tokens[:, 1:, None].contiguous(), below[..., None])
