"""Scoring nodes' children by two opinions: a drafter's, and that of an MTP head which has run on those nodes."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..layouts import MIXTURE, Choices, Noise
from .sampling import noise_of_children


def mix_children(
    hidden: Tensor,
    proposed: Tensor,
    states: Tensor,
    depths: Tensor,
    drafted: Choices,
    first_by_depth: int,
    mixture: Tensor,
    noise: Noise,
    rows: Tensor,
    scales: Tensor | None,
) -> tuple[Choices, Tensor]:
    """Each node's children [B, W, K + M], in no order, and what each would teach the mixture [B, W, K + M, FIELDS].

    The first K are those of its state in `drafted` [B, S, K + M], and the rest are the head's `proposed` [B, W, M]. A
    proposal that is among the first K gets no chance. Another is taken to be a little less likely to the drafter than
    all of those, and leads where the state `first_by_depth` + the node's depth does.

    The head's logits are `hidden` [B, W, H] times the children's `rows` [V, H], and their `scales` [V] if there are
    any, plus their noise. `mixture` [B, depths, FIELDS] weighs the two. If a child proves true, its weights'
    log-likelihood rises along what it teaches, and the trust moves towards how often the drafter's first child is it.
    """
    count = drafted.scores.shape[2] - proposed.shape[2]
    theirs, ids, below = (table[..., :count].take_along_dim(states.long()[..., None], 1) for table in drafted)
    listed = theirs > -1e30
    is_new = ~((proposed[..., None] == ids[:, :, None]) & listed[:, :, None]).any(3)
    exists = torch.cat([listed, is_new], dim=2)
    ids = torch.cat([ids, proposed], dim=2)
    guessed_below = drafted.below[..., 0].gather(1, first_by_depth + depths.long())
    below = torch.cat([below, guessed_below[..., None].expand_as(proposed)], dim=2)

    unlisted = theirs.where(listed, 0).amin(2, keepdim=True) - MIXTURE.UNLISTED_GAP
    drafters = torch.cat([theirs.where(listed, unlisted), unlisted.expand_as(proposed)], dim=2)
    heads = (F.embedding(ids, rows).float() @ hidden.float()[..., None])[..., 0]
    heads = (heads if scales is None else heads * scales[ids]).nan_to_num(0, 0, 0)
    opinions = torch.stack([drafters, heads + noise_of_children(ids, depths, noise)], dim=3)
    opinions = (opinions - opinions.amax(2, keepdim=True)).clamp(min=MIXTURE.LEAST_OPINION)
    weights = mixture.take_along_dim(depths.long()[..., None], 1)[:, :, None]
    scores = (opinions * weights[..., MIXTURE.WEIGHTS]).sum(3).where(exists, -torch.inf).log_softmax(2)

    slopes = opinions - (scores.exp()[..., None] * opinions).sum(2, keepdim=True)
    is_first = torch.arange(ids.shape[2], device=ids.device) == 0
    surprise = is_first.float() - weights[..., MIXTURE.TRUST] * drafters[..., :1].exp()
    taught = torch.cat([slopes.clamp(-MIXTURE.STEEPEST, MIXTURE.STEEPEST), surprise[..., None]], dim=3)
    return Choices(scores, ids, below), taught * exists[..., None]
