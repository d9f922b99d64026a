"""Training batches: many blocks of each sequence in one pass, each seeing what it would see when serving."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import sdpa_kernel
from torch.utils.checkpoint import checkpoint

from coppice_kernels import Ops, reference
from coppice_kernels.layouts import PAGE_SIZE, DeltaGates, History
from coppice_kernels.reference.kv import rotate

from ..devices import upload, upload_together
from ..models.dflash import DFlash
from ..models.drafter_spec import DrafterSpec
from ..models.layers import Attention, GatedDeltaNet, LatentLayer
from ..models.spec import LayerSpec
from ..models.vocabulary import Vocabulary
from ..models.weaver import ATTENTION_BACKENDS
from .answers import Answer
from .features import LONGEST_SHORT, packed_rows


class Blocks(NamedTuple):
    """S sequences padded to L tokens, with A blocks each; B is S * A."""

    rows: Tensor  # [S, L] each position's row among the features
    positions: Tensor  # [S, A, block]
    inputs: Tensor  # [S, A, block] the anchor, then masks
    labels: Tensor  # [B, depths]; -1 past the end of the answer
    history: History
    temperatures: Tensor  # [B]
    seeds: Tensor  # [B]
    first_anchor: int
    predicting_rows: Tensor  # of the features: those that come just before a label, once each
    predicted_by: Tensor  # [B, depths] each label's, as a place in `predicting_rows`


def make_blocks(
    answers: Sequence[Answer],
    anchors: np.ndarray,
    spec: DrafterSpec,
    device: torch.device,
    feature_rows: Sequence[np.ndarray] | None = None,
) -> Blocks:
    """`anchors` [S, A] are positions in each sequence. By default the sequences' features lie end to end."""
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
    rows = np.stack([own.take(np.arange(width), mode="clip") for own in feature_rows or packed_rows(answers)])
    pages = np.arange(tokens.size // PAGE_SIZE).reshape(len(answers), -1)
    labels = truth[..., 1:].reshape(-1, spec.depths)
    device_rows, device_positions, device_inputs, device_labels = upload_together(
        device, rows, positions[..., : spec.block_size], inputs, labels
    )
    anchor_tokens = truth[..., 0].ravel()
    history = History(*upload_together(device, tokens.ravel(), pages, owners, anchors.ravel(), anchor_tokens))
    temperatures = upload(device, torch.tensor([answer.temperature for answer in answers], dtype=torch.float32)[owners])
    seeds = upload(device, torch.tensor([answer.seed for answer in answers])[owners])
    predicting, places = np.unique(rows[sequence[:, None, None], positions[..., :-1]], return_inverse=True)
    return Blocks(
        device_rows,
        device_positions,
        device_inputs,
        device_labels,
        history,
        temperatures,
        seeds,
        int(anchors.min()),
        *upload_together(device, predicting, places.reshape(labels.shape)),
    )


class BlockBatch:
    """Runs on the torch twins, since they can be differentiated. `context` is from `DFlash.context`."""

    ops: Ops = reference

    def __init__(self, drafter: DFlash, context: Sequence[Tensor], blocks: Blocks) -> None:
        self._blocks = blocks
        self._context = context
        self._rope = drafter.stack.rope
        self._turns = self._rope.at(blocks.positions.flatten())
        self._biases: dict[LayerSpec, Tensor] = {}

    def _bias(self, kind: LayerSpec, earlier: Tensor, group: int, dtype: torch.dtype) -> Tensor:
        """[S, 1, group * A * block, earlier + A * block]: a row sees the context before its anchor, and its block."""
        if kind not in self._biases:
            positions = self._blocks.positions
            sequences, _, size = positions.shape
            mine = positions.view(sequences, -1, 1)
            anchor = positions[..., :1].repeat_interleave(size, 1)
            block = torch.arange(mine.shape[1], device=mine.device) // size
            visible = torch.cat([earlier < anchor, (block[:, None] == block).expand(sequences, -1, -1)], dim=2)
            if kind.causal or kind.window:
                behind = torch.cat([mine - earlier, mine - mine.mT], dim=2)
                if kind.causal:
                    visible &= behind >= 0
                if kind.window:
                    visible &= behind.abs() < kind.window
            bias = torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -torch.inf)
            self._biases[kind] = bias.repeat(1, group, 1)[:, None]
        return self._biases[kind]

    def attend(self, layer: Attention, qkv: Tensor, gate: Tensor | None) -> Tensor:
        context = self._context[layer.index]
        if qkv.requires_grad and self._blocks.rows.shape[1] > LONGEST_SHORT:  # or every layer would keep its keys
            return checkpoint(self._attend, layer, qkv, context, use_reentrant=False, preserve_rng_state=False)
        return self._attend(layer, qkv, context)

    def _attend(self, layer: Attention, qkv: Tensor, context: Tensor) -> Tensor:
        spec = layer.spec
        (q_norm, k_norm, eps) = layer.head_norms
        sequences, width = self._blocks.rows.shape
        window = layer.kind.window
        first = max(self._blocks.first_anchor - window, 0) // PAGE_SIZE * PAGE_SIZE if window else 0
        earlier = torch.arange(first, width, dtype=torch.int32, device=qkv.device)
        q, k, v = qkv.split([spec.heads, spec.kv_heads, spec.kv_heads], dim=1)
        old_k, old_v = context.index_select(0, self._blocks.rows[:, first:].flatten()).chunk(2, 1)

        def by_head(*parts: Tensor) -> Tensor:
            return torch.cat([part.unflatten(0, (sequences, -1)) for part in parts], dim=1).transpose(1, 2)

        old_k = rotate(old_k, k_norm, eps, *self._rope.at(earlier.repeat(sequences)))
        keys = by_head(old_k, rotate(k, k_norm, eps, *self._turns))
        # The heads that share a key head become more rows of it, so that a long context is not copied for each.
        queries = by_head(rotate(q, q_norm, eps, *self._turns)).reshape(sequences, spec.kv_heads, -1, spec.head_dim)
        bias = self._bias(layer.kind, earlier, spec.heads // spec.kv_heads, q.dtype)
        with sdpa_kernel(ATTENTION_BACKENDS):
            out = F.scaled_dot_product_attention(queries, keys, by_head(old_v, v), bias)
        return out.reshape(sequences, spec.heads, -1, spec.head_dim).transpose(1, 2).reshape(len(qkv), -1)

    def attend_latent(self, layer: LatentLayer, q: Tensor, entry: Tensor) -> Tensor:
        raise AssertionError("a drafter has no latent attention")

    def recur(self, layer: GatedDeltaNet, x: Tensor, gates: DeltaGates) -> Tensor:
        raise AssertionError("a drafter has no recurrent layers")


def draft_blocks(drafter: DFlash, vocabulary: Vocabulary, context: Sequence[Tensor], blocks: Blocks) -> Tensor:
    """The hidden state that predicts each label, [B, depths, hidden_size]."""
    hidden, _ = drafter.stack(BlockBatch(drafter, context, blocks), vocabulary.embed(blocks.inputs.flatten()))
    return drafter.predicting(hidden)
