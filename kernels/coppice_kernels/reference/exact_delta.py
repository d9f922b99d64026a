"""The gated delta rule one token at a time, so that no bit depends on how tokens are grouped."""

import torch
from torch import Tensor

from ..layouts import DeltaGates, DeltaStash
from ..orders import WALK
from .delta import per_head


def walk_delta(
    qkv: Tensor, gates: DeltaGates, states: Tensor, slots: Tensor, walk: Tensor, stash: DeltaStash
) -> Tensor:
    """`tree_delta` along a `walk` (see WALK), for `commit_walk`. The stash gets each node's own factor of decay."""
    nodes = len(qkv) // len(slots)
    repeats = states.shape[1] // stash.keys.shape[1]
    out = qkv.new_empty(len(qkv), *stash.updates.shape[1:])
    for b, (slot, (count, *steps)) in enumerate(zip(slots.tolist(), walk.tolist(), strict=True)):
        state = saved = states[slot]
        for step in steps[:count]:
            row = b * nodes + step % WALK.RESTORE
            own_gates = gates._replace(a=gates.a[row, None], b=gates.b[row, None])
            q, k, v, beta, log_decay = per_head(qkv[row, None], own_gates, states)
            decay = log_decay.exp()
            decayed = (saved if step & WALK.RESTORE else state) * decay
            update = beta * (v - (k.mT * decayed).sum(1, keepdim=True))
            state = decayed + k.mT * update
            if step & WALK.SAVE:
                saved = state
            out[row] = (q.mT * state).sum(1)
            stash.keys[row] = k[::repeats, 0]
            stash.updates[row] = update[:, 0]
            stash.decays[row] = decay.flatten()
    return out


def commit_walk(states: Tensor, stash: DeltaStash, slots: Tensor, path: Tensor, counts: Tensor) -> None:
    """`commit_delta` after `walk_delta`. It leaves the very state that the walk had at the path's end."""
    repeats = states.shape[2] // stash.keys.shape[2]
    for slot, rows, count in zip(slots.tolist(), path.tolist(), counts.tolist(), strict=True):
        for row in rows[:count]:
            keys = stash.keys[:, row, :, :, None].to(torch.float32).repeat_interleave(repeats, 1)
            decayed = states[:, slot] * stash.decays[:, row, :, None, None]
            states[:, slot] = decayed + keys * stash.updates[:, row, :, None]
