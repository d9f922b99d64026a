"""Attention over a latent cache, which all heads share."""

import torch
from torch import Tensor

from ..int8_kv import Int8Kv, Kv
from ..layouts import PAGE_SIZE


def _entries(kv: Kv, locations: Tensor) -> Tensor:
    """[locations, planes, D] in float32."""
    if isinstance(kv, Int8Kv):
        return Int8Kv(kv.words[0][:, locations], kv.scales[0][:, locations]).decode(torch.float32).transpose(0, 1)
    return kv[0][:, locations].float().transpose(0, 1)


def latent_attention(
    q: Tensor,
    kv: Kv,
    scratch: Kv,
    pages: Tensor,
    slots: Tensor,
    lengths: Tensor,
    mask: Tensor | None,
    scale: float,
) -> Tensor:
    """Each row of q [R, heads, planes * D] sees `lengths` [R] cached positions of its slot [R], and what `mask` allows.

    `kv` and `scratch` are [1, planes, locations, D]. A key is all planes, and its value all but the last, which holds
    the rotated part. In int8 each plane has a scale, and queries are not rounded. Returns [R, heads, (planes - 1) * D].
    """
    parts = []
    for row, (slot, length) in enumerate(zip(slots.tolist(), lengths.tolist(), strict=True)):
        position = torch.arange(length, device=q.device)
        keys = _entries(kv, pages[slot, position // PAGE_SIZE] * PAGE_SIZE + position % PAGE_SIZE)
        if mask is not None:
            tree, node = divmod(row, mask.shape[1])
            keys = torch.cat([keys, _entries(scratch, row - node + mask[tree, node].nonzero()[:, 0])])
        parts.append((q[row].float() @ keys.flatten(1).T * scale).softmax(1) @ keys[:, :-1].flatten(1))
    return torch.stack(parts).to(q.dtype)
