"""Attention over a latent cache, which all heads share."""

import torch
from torch import Tensor

from ..layouts import PAGE_SIZE


def latent_attention(
    q: Tensor,
    kv: Tensor,
    scratch: Tensor,
    pages: Tensor,
    slots: Tensor,
    lengths: Tensor,
    mask: Tensor | None,
    scale: float,
) -> Tensor:
    """Each row of q [R, heads, planes * D] sees `lengths` [R] cached positions of its slot [R], and what `mask` allows.

    `kv` and `scratch` are [1, planes, locations, D]. A key is all planes, and its value all but the last, which holds
    the rotated part. Returns [R, heads, (planes - 1) * D].
    """
    parts = []
    for row, (slot, length) in enumerate(zip(slots.tolist(), lengths.tolist(), strict=True)):
        position = torch.arange(length, device=q.device)
        keys = kv[0][:, pages[slot, position // PAGE_SIZE] * PAGE_SIZE + position % PAGE_SIZE]
        if mask is not None:
            tree, node = divmod(row, mask.shape[1])
            keys = torch.cat([keys, scratch[0][:, row - node + mask[tree, node].nonzero()[:, 0]]], dim=1)
        keys = keys.transpose(0, 1).flatten(1).float()
        parts.append((q[row].float() @ keys.T * scale).softmax(1) @ keys[:, : -kv.shape[3]])
    return torch.stack(parts).to(q.dtype)
