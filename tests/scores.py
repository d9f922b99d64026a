"""A prompt's log-probabilities by transformers."""

import torch


@torch.no_grad()
def transformers_scores(model, prompt):
    """For each token but the first: its log-probability, and the two likeliest tokens in its place."""
    logprobs = model(torch.tensor([prompt])).logits[0, :-1].log_softmax(1)
    return logprobs[range(len(logprobs)), prompt[1:]].tolist(), logprobs.topk(2).indices.tolist()
