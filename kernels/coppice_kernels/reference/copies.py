"""What a sequence's own text suggests for its next block.

A source is an earlier position, laid against the anchor. It proposes the tokens after it, and then those again if they
run into the anchor. Its run is how many tokens in a row, up to MOST_MATCHED, match the text's end.
"""

import torch
from torch import Tensor

from ..layouts import MOST_MATCHED, PAGE_SIZE, Copy, History


def text_of(history: History, b: int) -> Tensor:
    """Sequence b's tokens, the anchor last."""
    position = torch.arange(int(history.lengths[b]), device=history.tokens.device)
    locations = history.pages[history.slots[b], position // PAGE_SIZE] * PAGE_SIZE + position % PAGE_SIZE
    return torch.cat([history.tokens[locations], history.anchors[b, None]])


def _sources(history: History, b: int, depths: int) -> tuple[Tensor, Tensor]:
    """Each source's run [L] and proposals [L, depths]."""
    text = text_of(history, b)
    length = len(text) - 1
    source, step = (torch.arange(n, device=text.device) for n in (length, max(depths, MOST_MATCHED)))
    source = source[:, None]
    back = step[:MOST_MATCHED]
    same = (source >= back) & (text[(source - back).clamp(min=0)] == text[(length - back).clamp(min=0)])
    return same.cumprod(1).sum(1), text[source + 1 + step[:depths] % (length - source)]


def find_copy(history: History, depths: int) -> Copy:
    """The proposals of the latest source with the longest run."""
    copy = Copy(torch.zeros_like(history.anchors), history.anchors.new_full((len(history.anchors), depths), -1))
    for b in range(len(history.anchors)):
        runs, proposals = _sources(history, b, depths)
        if runs.any():
            latest = (runs == runs.max()).nonzero()[-1, 0]
            copy.runs[b] = runs[latest]
            copy.tokens[b] = proposals[latest]
    return copy


def copy_runs(candidates: Tensor, history: History) -> Tensor:
    """[B, depths, K, K]: for a parent and a child, the longest run up to the parent of a source that proposes both.

    A run goes on through the block for as long as its proposals are candidates. The anchor is parent 0. This is no
    second way to copy, but an input that stored heads were trained with.
    """
    batch, depths, count = candidates.shape
    out = candidates.new_zeros(batch, depths, count * count)
    for b, mine in enumerate(candidates):
        runs, proposals = _sources(history, b, depths)
        parents = torch.zeros_like(runs)
        for depth in range(depths):
            found, children = (proposals[:, depth, None] == mine[depth]).max(1)
            out[b, depth].scatter_reduce_(0, parents * count + children, (runs * found).int(), "amax")
            runs = (runs + 1) * found
            parents = children
    return out.unflatten(2, (count, count))
