"""A rank that is timed with no peers."""

import torch

from coppice.bench.forced import LoneRank
from coppice.models.vocabulary import Vocabulary
from coppice.pair import resolve


def test_its_peers_tokens_differ_too_so_that_they_reach_their_own_experts(hybrid):
    pair = resolve(hybrid.config())
    vocabulary = Vocabulary.read(pair.target_weights(torch.device("cpu"), torch.float32), pair.target, LoneRank(0, 2))
    theirs = torch.arange(len(vocabulary.embedding), pair.target.stack.vocab_size)
    assert len(vocabulary.embed(theirs).unique(dim=0)) == len(theirs) > 1
