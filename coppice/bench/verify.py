"""Speculation against plain decoding on one engine: where they part, and whether rounding can explain it."""

from dataclasses import dataclass, replace
from typing import Literal

from ..engine.engine import Engine
from ..request import MOST_LOGPROBS, Logprobs, Request, SamplingParams

# How far apart two logits may be and still swap. bfloat16 itself steps by 0.25 between 32 and 64.
TOLERANCES = {"float32": 0.001, "float16": 0.1, "bfloat16": 0.5}
# In any dtype. The least rounding can tip a code, whose step is large enough to tip more of them in the next layer.
INT8_CACHE_TOLERANCE = 0.5


@dataclass(frozen=True)
class Verdict:
    label: Literal["same", "near-tie", "fault"]
    agreed: int  # tokens before the first difference, or all of them
    plain_token: int | None = None  # None if that answer had ended
    speculative_token: int | None = None
    gap: float | None = None  # between the two tokens' logits in plain decoding
    gap_is_bound: bool = False  # the speculative token was not among the likeliest, so the true gap is no smaller


def judge(
    prompt: list[int], engine: Engine, speculative: list[int], sampling: SamplingParams, tolerance: float | None
) -> Verdict:
    """Decodes plainly, and only as far as the first difference. The engine must be idle.

    With no `tolerance`, even an exact tie is a fault.
    """
    sampling = replace(sampling, tree_nodes=1, logprobs=min(MOST_LOGPROBS, engine.limits.vocab_size))
    engine.add(Request("plain", prompt, sampling))
    agreed = 0
    try:
        while engine.busy:
            for delta in engine.step():
                for token, scores in zip(delta.token_ids, delta.logprobs or (), strict=True):
                    if agreed == len(speculative):
                        return Verdict("fault", agreed, plain_token=token)
                    if token != speculative[agreed]:
                        return _difference(agreed, token, speculative[agreed], scores, tolerance)
                    agreed += 1
    finally:
        engine.abort("plain")
        while engine.busy:
            engine.step()
    if agreed < len(speculative):
        return Verdict("fault", agreed, speculative_token=speculative[agreed])
    return Verdict("same", agreed)


def _difference(agreed: int, plain: int, speculative: int, scores: Logprobs, tolerance: float | None) -> Verdict:
    top = dict(scores.top)
    gap = scores.chosen - top.get(speculative, min(top.values()))
    near = tolerance is not None and speculative in top and abs(gap) <= tolerance
    return Verdict("near-tie" if near else "fault", agreed, plain, speculative, gap, speculative not in top)
