"""Sampling as a race: the winner of logit / temperature + Gumbel noise, where the noise is a hash and has no state."""

import torch
from torch import Tensor

from ..layouts import SAMPLING, Noise

_WORD = 0xFFFFFFFF


def _mix(x: Tensor) -> Tensor:
    """A 32-bit multiply-xorshift hash, held in int64. Both multipliers are below 2**31, so nothing overflows."""
    x = ((x ^ (x >> 16)) * 0x21F0AAAD) & _WORD
    x = ((x ^ (x >> 15)) * 0x735A2D97) & _WORD
    return x ^ (x >> 15)


def _noise(seed: Tensor, position: Tensor, tokens: Tensor) -> Tensor:
    first = _mix(_mix(position.long() + 1) ^ (seed & _WORD))
    second = _mix(first ^ ((seed >> 32) & _WORD) ^ 0x3C6EF372)
    bits = _mix(_mix(tokens ^ first) ^ second)
    # Small values make the winners, and float32 resolves them far better than values near 1.
    uniform = (((bits >> 1).float() + 0.5) * 2.0**-31).clamp(max=1 - 2.0**-24)
    return -(-(-uniform).log1p()).log()


def _cutoff(logits: Tensor, temperature: float, k: int, p: float) -> Tensor | float:
    if not k and p >= 1:
        return -torch.inf
    if k:
        logits = logits[logits >= logits.topk(min(k, len(logits))).values[-1]]
    ranked = logits.sort(descending=True).values
    mass = (ranked.double() / temperature).softmax(0)
    return ranked[-1] if p >= 1 else ranked[mass.cumsum(0) - mass < p][-1]


def sample(logits: Tensor, settings: Tensor, seeds: Tensor, positions: Tensor, ids: Tensor | None = None) -> Tensor:
    """Draw a token from each row of float32 logits [R, V]: a function of the row, its seed and its position alone.

    `settings` has a row for each; see SAMPLING. Tokens that tie with the last one kept are kept too. The result is a
    column. A column's noise is that of the token id in `ids` [R, V], which by default is the column itself.
    """
    drawn = logits.argmax(1)
    for row, values in enumerate(settings.tolist()):
        temperature = values[SAMPLING.TEMPERATURE]
        if temperature > 0:
            cutoff = _cutoff(logits[row], temperature, int(values[SAMPLING.TOP_K]), values[SAMPLING.TOP_P])
            min_p_cutoff = logits[row].max() + temperature * settings[row, SAMPLING.MIN_P].log()
            kept = (logits[row] >= cutoff) & (logits[row] >= min_p_cutoff)
            columns = kept.nonzero()[:, 0]
            tokens = columns if ids is None else ids[row, columns].long()
            scores = logits[row, columns] / temperature + _noise(seeds[row], positions[row], tokens)
            drawn[row] = columns[scores.argmax()]
    return drawn.int()


def noise_of_children(ids: Tensor, depths: Tensor, noise: Noise) -> Tensor:
    """What `sample` will add to the logits of `ids` [B, S, K], at nodes whose depths are [B, S] or [S]."""
    positions = noise.lengths[:, None] + depths
    return _noise(noise.seeds[:, None, None], positions[..., None], ids.long()) * noise.temperatures[:, None, None]


def add_noise(scores: Tensor, ids: Tensor, depths: Tensor, noise: Noise, weight: float) -> Tensor:
    """The log-probabilities [B, S, K] of the children `ids`, with `weight` times their noise. `depths` are [B, S].

    A node's children keep their total. At temperature 0 no bit changes.
    """
    noisy = scores + weight * noise_of_children(ids, depths, noise)
    return noisy + (scores.logsumexp(2, keepdim=True) - noisy.logsumexp(2, keepdim=True))


def clues(logits: Tensor, normalisers: Tensor, ids: Tensor, noise: Noise) -> Tensor:
    """The clues (see CLUE) for the tokens `ids` of the blocks that follow the anchors.

    The first three are log-probabilities, no lower than -16, at the depth before, the token's own and the next; a
    block's ends stand in for what lies beyond. The last is the token's noise.
    """
    depth = torch.arange(ids.shape[1], device=ids.device)
    near = [(depth + shift).clamp(0, len(depth) - 1) for shift in (-1, 0, 1)]
    parts = [(logits[:, at].gather(2, ids.long()) - normalisers[:, at, None]).clamp(min=-16) for at in near]
    return torch.stack([*parts, noise_of_children(ids, depth, noise)], dim=3)
