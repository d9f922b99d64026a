"""Weaver (Oda et al., 2026): a small transformer that corrects a DFlash block's scores, given a node's ancestors.

Its prefix is the target's last hidden state, then the block's hidden states. A node attends to those, to its ancestors
and to itself. The result is added to the block's hidden state for the node's children, before the target's head.
Modules are named as in the released files.
"""

from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from coppice_kernels.reference.kv import rotate

from ..errors import ConfigError
from .weaver_spec import WeaverSpec, read_weaver

_EPS = 1e-6
ATTENTION_BACKENDS = [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]  # cuDNN's plans anew for every length
Prefix = list[Tensor]  # for each layer, keys and values [2, B, heads, rows, head_dim]
Turns = tuple[Tensor, Tensor] | None


class _Norm(nn.Module):
    def __init__(self, size: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(size))
        self.bias = nn.Parameter(torch.zeros(size))

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x.to(self.weight.dtype), self.weight.shape, self.weight, _EPS) + self.bias


class _Block(nn.Module):
    def __init__(self, spec: WeaverSpec) -> None:
        super().__init__()
        self._spec = spec
        width = spec.width
        self.norm_attn = _Norm(width)
        self.qkv_proj = nn.Linear(width, 3 * width, bias=False)
        self.o_proj = nn.Linear(width, width, bias=False)
        self.norm_mlp = _Norm(width)
        if spec.rope_base:
            self.gate_up_proj = nn.Linear(width, 2 * spec.mlp_size)
            self.down_proj = nn.Linear(spec.mlp_size, width)
        else:
            self.fc1 = nn.Linear(width, spec.mlp_size)
            self.fc2 = nn.Linear(spec.mlp_size, width)

    def project(self, x: Tensor, turns: Turns) -> Tensor:
        """Queries, keys and values, [3, B, heads, rows, head_dim]."""
        heads = self._spec.heads
        qkv = self.qkv_proj(self.norm_attn(x)).flatten(0, 1).unflatten(1, (3 * heads, -1))
        if turns:
            qkv = torch.cat([rotate(qkv[:, : 2 * heads], None, _EPS, *turns), qkv[:, 2 * heads :]], dim=1)
        return qkv.view(*x.shape[:2], 3, heads, -1).permute(2, 0, 3, 1, 4)

    def finish(self, x: Tensor, queries: Tensor, kv: Tensor, visible: Tensor | None) -> Tensor:
        """With no `visible`, attention is causal."""
        with sdpa_kernel(ATTENTION_BACKENDS):
            mixed = F.scaled_dot_product_attention(queries, kv[0], kv[1], visible, is_causal=visible is None)
        x = x + self.o_proj(mixed.transpose(1, 2).flatten(2))
        normed = self.norm_mlp(x)
        if not self._spec.rope_base:
            return x + self.fc2(F.gelu(self.fc1(normed), approximate="tanh"))
        gate, up = self.gate_up_proj(normed).chunk(2, dim=2)
        return x + self.down_proj(F.silu(gate) * up)


class Weaver(nn.Module):
    def __init__(self, spec: WeaverSpec) -> None:
        super().__init__()
        self.spec = spec
        self.output_norm = _Norm(spec.hidden_size)
        self.proposal_in = nn.Linear(spec.hidden_size, spec.width)
        self.embed_norm = _Norm(spec.hidden_size)
        self.token_in = nn.Linear(spec.hidden_size, spec.width)
        self._layers = [_Block(spec) for _ in range(spec.layers)]
        self.blocks = nn.ModuleList(self._layers)
        self.out_norm = _Norm(spec.width)
        self.lm_head_query_in = nn.Linear(spec.width, spec.hidden_size, bias=False)
        self.pos_emb = None if spec.rope_base else nn.Parameter(torch.zeros(spec.depths, spec.width))

    @classmethod
    def random(cls, spec: WeaverSpec, device: torch.device, dtype: torch.dtype) -> "Weaver":
        """Every process makes the same one."""
        with torch.random.fork_rng(devices=[]), torch.device("meta" if device.type == "meta" else "cpu"):
            torch.default_generator.manual_seed(0)
            return cls(spec).to(device, dtype).requires_grad_(False)

    @classmethod
    def untrained(cls, spec: WeaverSpec, device: torch.device) -> "Weaver":
        """It scores as the drafter alone does."""
        made = cls.random(spec, device, torch.float32)
        made.lm_head_query_in.weight.zero_()
        return made

    @classmethod
    def read(cls, path: Path, device: torch.device, dtype: torch.dtype) -> "Weaver":
        spec, tensors = read_weaver(path)
        with torch.device("meta"):
            weaver = cls(spec).requires_grad_(False)
        try:
            weaver.load_state_dict(tensors, assign=True)
        except RuntimeError as error:
            problem = " ".join(str(error).split())[:300]
            raise ConfigError(f"{path} does not fit its config ({problem}); download it again") from None
        for parameter in weaver.parameters():
            parameter.data = parameter.data.clone()  # the file may be replaced while we serve
        return weaver.to(device, dtype)

    def _turns(self, positions: Tensor) -> Turns:
        if not self.spec.rope_base:
            return None
        size = self.spec.width // self.spec.heads
        rates = self.spec.rope_base ** torch.arange(0, -1 + 1 / size, -2 / size, device=positions.device)
        angles = positions.reshape(-1, 1) * rates
        return angles.cos(), angles.sin()

    def prefix(self, last: Tensor, block: Tensor) -> Prefix:
        """From the target's normed state before each anchor [B, hidden_size], and the block's [B, depths, the same]."""
        x = self.proposal_in(self.output_norm(torch.cat([last[:, None], block], dim=1)))
        if self.pos_emb is not None:
            x = x + F.pad(self.pos_emb[: block.shape[1]], (0, 0, 1, 0))
        turns = self._turns(torch.arange(x.shape[1], device=x.device).expand(len(x), -1))
        prefix = []
        for layer in self._layers:
            qkv = layer.project(x, turns)
            prefix.append(qkv[1:])
            if layer is not self._layers[-1]:
                x = layer.finish(x, qkv[0], qkv[1:], None)
        return prefix

    def about_tokens(self, embedded: Tensor) -> Tensor:
        """A node's input, which depends only on its token."""
        return self.token_in(self.embed_norm(embedded))

    def forward(self, prefix: Prefix, x: Tensor, depths: Tensor, mask: Tensor) -> Tensor:
        """Each node's correction [B, N, hidden_size], from `about_tokens`.

        `depths` [B, N] are below `spec.depths`, and `mask` is a tree's.
        """
        if self.pos_emb is not None:
            x = x + F.embedding(depths, self.pos_emb)
        turns = self._turns(depths + 1) if self.spec.rope_base else None
        visible = F.pad(mask.bool(), (prefix[0].shape[3], 0), value=True)[:, None]
        for layer, earlier in zip(self._layers, prefix, strict=True):
            qkv = layer.project(x, turns)
            x = layer.finish(x, qkv[0], torch.cat([earlier, qkv[1:]], dim=3), visible)
        return self.lm_head_query_in(self.out_norm(x))
