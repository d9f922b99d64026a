"""The gated delta rule over a tree, as one triangular solve per head (see docs/architecture.md)."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..layouts import DeltaGates, DeltaStash

_CHUNK = 64


def per_head(qkv: Tensor, gates: DeltaGates, states: Tensor) -> list[Tensor]:
    """q, k, v, beta and log-decay in float32, each [value_heads, R, width]."""
    _, heads, key_dim, value_dim = states.shape
    qk = qkv[:, : -heads * value_dim].unflatten(1, (2, -1, key_dim))
    q, k = qk.repeat_interleave(heads // qk.shape[2], dim=2).unbind(1)
    v = qkv[:, -heads * value_dim :].unflatten(1, (heads, value_dim))
    beta = gates.b.float().sigmoid()
    decay = -gates.a_log.exp() * F.softplus(gates.a.float() + gates.dt_bias)
    return [t.float().transpose(0, 1) for t in (q, k, v, beta[..., None], decay[..., None])]


def _solve(inputs: list[Tensor], rows: slice, state: Tensor, mask: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Outputs, updates and summed log-decays for the rows of one tree."""
    q, k, v, beta, decay = (t[:, rows] for t in inputs)
    total = mask.float() @ decay
    between = (total - total.mT).masked_fill(~mask, -torch.inf).exp()
    wanted = beta * (v - total.exp() * (k @ state))
    updates = torch.linalg.solve_triangular(beta * between * (k @ k.mT), wanted, upper=False, unitriangular=True)
    return total.exp() * (q @ state) + (between * (q @ k.mT)) @ updates, updates, total


def _advance(state: Tensor, keys: Tensor, updates: Tensor, total: Tensor) -> Tensor:
    """The state after a path, whose rows are the second-last axis."""
    end = total[..., -1:, :]
    return end.exp() * state + ((end - total).exp() * keys).mT @ updates


def tree_delta(
    qkv: Tensor, gates: DeltaGates, states: Tensor, slots: Tensor, mask: Tensor, max_depth: int, stash: DeltaStash
) -> Tensor:
    """Outputs [R, value_heads, value_dim] for the rows that `tree_conv` made, and the stash for `commit_delta`.

    `states` [slots, value_heads, key_dim, value_dim] is float32 and only read. No node is deeper than `max_depth`.
    """
    inputs = per_head(qkv, gates, states)
    nodes = mask.shape[1]
    key_width = stash.keys[0].numel()
    stash.keys.flatten(1)[: len(qkv)] = qkv[:, key_width : 2 * key_width]
    parts = []
    for b, slot in enumerate(slots.tolist()):
        rows = slice(b * nodes, (b + 1) * nodes)
        out, updates, total = _solve(inputs, rows, states[slot], mask[b].bool())
        stash.updates[rows] = updates.transpose(0, 1)
        stash.decays[rows] = total[..., 0].T
        parts.append(out.transpose(0, 1))
    return torch.cat(parts).to(qkv.dtype)


def commit_delta(states: Tensor, stash: DeltaStash, slots: Tensor, path: Tensor, counts: Tensor) -> None:
    """Advance each slot's state in every layer along the first `counts` rows of its `path` [B, P]."""
    repeats = states.shape[2] // stash.keys.shape[2]
    for slot, rows, count in zip(slots.tolist(), path, counts.tolist(), strict=True):
        if count:
            keys, updates, total = (t[:, rows[:count]].float().transpose(1, 2) for t in stash)
            states[:, slot] = _advance(states[:, slot], keys.repeat_interleave(repeats, 1), updates, total[..., None])


def prefill_delta(
    qkv: Tensor, gates: DeltaGates, states: Tensor, spans: Tensor, longest: int, silent: int = 0
) -> Tensor:
    """Outputs for packed spans, whose slots' states advance. `longest` bounds a span's rows.

    The last `silent` spans give no outputs. Each is a leading part, perhaps empty, of another span's rows.
    """
    inputs = per_head(qkv, gates, states)
    causal = torch.ones(_CHUNK, _CHUNK, dtype=torch.bool, device=qkv.device).tril()
    parts = []
    for number, (slot, _, row, count) in enumerate(spans.tolist()):
        for first in range(row, row + count, _CHUNK):
            size = min(_CHUNK, row + count - first)
            rows = slice(first, first + size)
            out, updates, total = _solve(inputs, rows, states[slot], causal[:size, :size])
            states[slot] = _advance(states[slot], inputs[1][:, rows], updates, total)
            if number < len(spans) - silent:
                parts.append(out.transpose(0, 1))
    return torch.cat(parts).to(qkv.dtype)
