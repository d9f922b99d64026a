"""Training batches: many blocks of each sequence in one pass, each seeing what it would see when serving."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import sdpa_kernel

from coppice_kernels import Ops, ops_for, reference
from coppice_kernels.layouts import PAGE_SIZE, DeltaGates, History
from coppice_kernels.reference.kv import rotate

from ..devices import upload, upload_together
from ..models.batches import PrefillBatch, pack_spans
from ..models.cache import Cache
from ..models.decoder import Target
from ..models.dflash import DFlash
from ..models.drafter_spec import DrafterSpec
from ..models.layers import Attention, GatedDeltaNet, LatentLayer
from ..models.spec import LayerSpec
from ..models.weaver import ATTENTION_BACKENDS
from ..steps.plan import Span
from .answers import Answer


class Blocks(NamedTuple):
    """S sequences padded to L tokens, with A blocks each; B is S * A."""

    rows: Tensor  # [S, L] each position's row among the packed tokens
    positions: Tensor  # [S, A, block]
    inputs: Tensor  # [S, A, block] the anchor, then masks
    labels: Tensor  # [B, depths]; -1 past the end of the answer
    history: History
    temperatures: Tensor  # [B]
    seeds: Tensor  # [B]


def make_blocks(answers: Sequence[Answer], anchors: np.ndarray, spec: DrafterSpec, device: torch.device) -> Blocks:
    """`anchors` [S, A] are positions in each sequence."""
    lengths = np.array([len(answer.tokens) for answer in answers])
    sequence = np.arange(len(answers))
    width = math.ceil((lengths.max() + spec.block_size) / PAGE_SIZE) * PAGE_SIZE
    tokens = np.full((len(answers), width), -1)
    for padded, answer in zip(tokens, answers, strict=True):
        padded[: len(answer.tokens)] = answer.tokens
    positions = anchors[..., None] + np.arange(spec.depths + 1)
    truth = tokens[sequence[:, None, None], positions]
    owners = sequence.repeat(anchors.shape[1])  # each block's sequence
    inputs = np.where(np.arange(spec.block_size) == 0, truth[..., :1], spec.mask_token_id)
    # Padding repeats a sequence's last row, which no block can see.
    rows = (lengths.cumsum() - lengths)[:, None] + np.minimum(np.arange(width), lengths[:, None] - 1)
    pages = np.arange(tokens.size // PAGE_SIZE).reshape(len(answers), -1)
    labels = truth[..., 1:].reshape(-1, spec.depths)
    device_rows, device_positions, device_inputs, device_labels = upload_together(
        device, rows, positions[..., : spec.block_size], inputs, labels
    )
    anchor_tokens = truth[..., 0].ravel()
    history = History(*upload_together(device, tokens.ravel(), pages, owners, anchors.ravel(), anchor_tokens))
    temperatures = upload(device, torch.tensor([answer.temperature for answer in answers], dtype=torch.float32)[owners])
    seeds = upload(device, torch.tensor([answer.seed for answer in answers])[owners])
    return Blocks(device_rows, device_positions, device_inputs, device_labels, history, temperatures, seeds)


@torch.no_grad()
def tap(target: Target, answers: Sequence[Answer], taps: tuple[int, ...]) -> Tensor:
    """The tapped states of the packed tokens, from the engine's own prefill."""
    device = target.vocabulary.embedding.device
    dtype = target.vocabulary.embedding.dtype
    each = math.ceil(max(len(answer.tokens) for answer in answers) / PAGE_SIZE)  # pages for each sequence
    host_pages = np.arange(len(answers) * each).reshape(-1, each)
    cache = Cache(target.stack.spec, host_pages.size, len(answers), 0, device, dtype)
    spans = [Span(slot, 0, answer.tokens.tolist(), last=False) for slot, answer in enumerate(answers)]
    rows = pack_spans(spans, host_pages, cache)
    (pages,) = upload_together(device, host_pages)
    batch = PrefillBatch(ops_for(device), cache, target.stack.rope, pages, rows, each * PAGE_SIZE)
    _, tapped = target(batch, rows.tokens, taps)
    return tapped


class BlockBatch:
    """Runs on the torch twins, since they can be differentiated."""

    ops: Ops = reference

    def __init__(self, drafter: DFlash, tapped: Tensor, blocks: Blocks) -> None:
        self._blocks = blocks
        self._context = drafter.context(self.ops, tapped)
        self._earlier = torch.arange(blocks.rows.shape[1], device=tapped.device)
        self._turns = drafter.stack.rope.at(blocks.positions.flatten())
        self._context_turns = drafter.stack.rope.at(self._earlier.repeat(len(blocks.rows)))
        self._biases: dict[LayerSpec, Tensor] = {}

    def _bias(self, kind: LayerSpec, dtype: torch.dtype) -> Tensor:
        """[S, 1, A * block, L + A * block]: a row sees the context before its anchor, and its own block."""
        if kind not in self._biases:
            positions = self._blocks.positions
            sequences, _, size = positions.shape
            mine = positions.view(sequences, -1, 1)
            anchor = positions[..., :1].repeat_interleave(size, 1)
            block = torch.arange(mine.shape[1], device=mine.device) // size
            visible = torch.cat([self._earlier < anchor, (block[:, None] == block).expand(sequences, -1, -1)], dim=2)
            behind = torch.cat([mine - self._earlier, mine - mine.mT], dim=2)
            if kind.causal:
                visible &= behind >= 0
            if kind.window:
                visible &= behind.abs() < kind.window
            self._biases[kind] = torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -torch.inf)[:, None]
        return self._biases[kind]

    def attend(self, layer: Attention, qkv: Tensor, gate: Tensor | None) -> Tensor:
        spec = layer.spec
        (q_norm, k_norm, eps) = layer.head_norms
        q, k, v = qkv.split([spec.heads, spec.kv_heads, spec.kv_heads], dim=1)
        old_k, old_v = self._context[layer.index].index_select(0, self._blocks.rows.flatten()).chunk(2, dim=1)

        def by_head(*parts: Tensor) -> Tensor:
            joined = torch.cat([part.unflatten(0, (len(self._blocks.rows), -1)) for part in parts], dim=1)
            return joined.repeat_interleave(spec.heads // joined.shape[2], dim=2).transpose(1, 2)

        keys = by_head(rotate(old_k, k_norm, eps, *self._context_turns), rotate(k, k_norm, eps, *self._turns))
        queries = rotate(q, q_norm, eps, *self._turns).unflatten(0, (len(keys), -1)).transpose(1, 2)
        with sdpa_kernel(ATTENTION_BACKENDS):
            out = F.scaled_dot_product_attention(queries, keys, by_head(old_v, v), self._bias(layer.kind, q.dtype))
        return out.transpose(1, 2).reshape(len(qkv), -1)

    def attend_latent(self, layer: LatentLayer, q: Tensor, entry: Tensor) -> Tensor:
        raise AssertionError("a drafter has no latent attention")

    def recur(self, layer: GatedDeltaNet, x: Tensor, gates: DeltaGates) -> Tensor:
        raise AssertionError("a drafter has no recurrent layers")


def draft_blocks(drafter: DFlash, target: Target, tapped: Tensor, blocks: Blocks) -> Tensor:
    """The hidden state that predicts each label, [B, depths, hidden_size]."""
    hidden, _ = drafter.stack(BlockBatch(drafter, tapped, blocks), target.vocabulary.embed(blocks.inputs.flatten()))
    return drafter.predicting(hidden)
