"""Multi-head latent attention. Queries are moved into the latent space, so only the latent is cached."""

import torch
from torch import Tensor, nn

from coppice_kernels import Ops
from coppice_kernels.reference.kv import rotate

from ..weights.sources import Part, Weights
from .layers import Batch, Norm
from .linear import Linear, frozen, read_matrix
from .rope import yarn_gain
from .shards import Ranks
from .spec import StackSpec

_EPS = 1e-6  # of the two inner norms, whatever rms_norm_eps says


class LatentAttention(nn.Module):
    def __init__(self, weights: Weights, name: str, spec: StackSpec, ranks: Ranks, index: int) -> None:
        super().__init__()
        whole = spec.attention
        hidden = spec.hidden_size
        assert whole.latent
        self.spec = whole.latent
        self.index = index
        self._turned = whole.head_dim
        q_rank = self.spec.q_rank
        kv_rank = self.spec.kv_rank
        plain = self.spec.plain_dim
        value = self.spec.value_dim
        heads = whole.heads
        query = plain + self._turned
        self.scale = query**-0.5 * yarn_gain(whole.rope, whole.rope.get("mscale_all_dim") or 0) ** 2
        self.compress = Linear.read(
            weights,
            Part(f"{name}.q_a_proj", (q_rank, hidden)),
            Part(f"{name}.kv_a_proj_with_mqa", (kv_rank + self._turned, hidden)),
        )
        self.q_norm = Norm(weights, f"{name}.q_a_layernorm", q_rank, _EPS)
        self.kv_norm = Norm(weights, f"{name}.kv_a_layernorm", kv_rank, _EPS)
        self.queries = Linear.read(
            weights, Part(f"{name}.q_b_proj", (heads * query, q_rank), ranks.share(heads, query))
        )
        both = plain + value
        expand = Part(f"{name}.kv_b_proj", (heads * both, kv_rank), ranks.share(heads, both), delicate=True)
        self.expand = frozen(read_matrix(weights, expand).unflatten(0, (-1, both)))
        self.out = Linear.read(
            weights, Part(f"{name}.o_proj", (hidden, heads * value), columns=ranks.share(heads, value))
        )

    def turn(self, q: Tensor, entry: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        """Rotate the last dims of queries [R, heads, width] and cache entries [R, width]; the latter as planes."""
        both = torch.cat([q, entry[:, None]], dim=1)
        turned = both[..., -self._turned :]
        if self.spec.interleaved:
            turned = turned.unflatten(2, (-1, 2)).mT.flatten(2)
        both[..., -self._turned :] = rotate(turned, None, 0, cos, sin)
        planes = both[:, -1].unflatten(1, (-1, self._turned)).transpose(0, 1)
        return both[:, :-1].contiguous(), planes[None].contiguous()

    def first_product(self, ops: Ops, x: Tensor) -> list[Tensor]:
        return self.compress.split(ops, x, (self.spec.q_rank, self.spec.kv_rank, self._turned))

    def forward(self, batch: Batch, low: Tensor, latent: Tensor, key: Tensor) -> Tensor:
        ops = batch.ops
        plain = self.spec.plain_dim
        q = self.queries(ops, self.q_norm(ops, low.contiguous(), None)[0]).unflatten(1, (len(self.expand), -1))
        absorbed = (q[..., :plain].transpose(0, 1) @ self.expand[:, :plain]).transpose(0, 1)
        entry = torch.cat([self.kv_norm(ops, latent.contiguous(), None)[0], key], dim=1)
        mixed = batch.attend_latent(self, torch.cat([absorbed, q[..., plain:]], dim=2), entry)
        return (mixed.transpose(0, 1) @ self.expand[:, plain:].mT).transpose(0, 1).flatten(1)
