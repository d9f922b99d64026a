"""A drafter's rounds over answers that are already known.

A tree cannot change the output, so a round's accepted path follows from the answer alone. The target therefore reads
each text once, and only the drafter runs for each round. That makes it cheap to compare drafters on the same text.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch

from coppice_kernels.layouts import PAGE_SIZE, PLACE, pages_for

from ..devices import upload_together
from ..errors import ConfigError
from ..request import SamplingParams
from ..steps.plan import Admission, NewPages, Span, StepPlan
from ..workers.base import Features
from ..workers.drafters.audit import accepted_drafts
from ..workers.drafters.worker import DrafterWorker
from ..workers.target import TargetWorker


class Reading(NamedTuple):
    """A prompt and its answer, as the target has read them."""

    text: list[int]
    prompt_length: int
    plan: StepPlan  # puts the text in slot 0
    features: Features  # a row for each token


def read(target: TargetWorker, prompt: list[int], answer: list[int], sampling: SamplingParams) -> Reading:
    """`sampling` is what the answer was drawn with. The target must be serving nothing else."""
    text = prompt + answer
    plan = StepPlan(
        admissions=(Admission(0, sampling, sampling.seed or 0, frozenset(), tokens_left=1),),
        new_pages=(NewPages(0, 0, list(range(pages_for(len(text))))),),
        segments=(Span(0, 0, text, last=True),),
    )
    _, features = target.step(plan, None)
    assert features is not None
    return Reading(text, len(prompt), plan, features[: len(text)].clone())


def replay(drafter: DrafterWorker, readings: Sequence[Reading], nodes: int) -> list[list[int]]:
    """The tokens of each text's rounds, as an engine would report them if the answer's length were its limit.

    As many texts go together as the drafter can draft for.
    """
    most = drafter.shapes.batches[nodes][-1]
    waves = (readings[first : first + most] for first in range(0, len(readings), most))
    return [rounds for wave in waves for rounds in _replay_together(drafter, wave, nodes)]


def _admit(drafter: DrafterWorker, readings: Sequence[Reading]) -> Features:
    """Give each text a slot and pages. Returns all their features, end to end."""
    features = []
    first_page = 0
    for slot, reading in enumerate(readings):
        (admission,), (span,) = reading.plan.admissions, reading.plan.spans
        pages = range(first_page, first_page + pages_for(len(reading.text)))
        if pages.stop > len(drafter.texts.by_page()):
            raise ConfigError(f"the cache has no room for {len(readings)} of these texts at once; lower max_num_seqs")
        new_pages = NewPages(slot, 0, list(pages))
        drafter.step(StepPlan((span._replace(slot=slot),), (admission._replace(slot=slot),), (new_pages,)))
        features.append(reading.features.clone())
        features[-1][:, PLACE.SLOT] = slot
        features[-1][:, PLACE.LOCATION] += first_page * PAGE_SIZE
        first_page = pages.stop
    return torch.cat(features)


def _replay_together(drafter: DrafterWorker, readings: Sequence[Reading], nodes: int) -> list[list[int]]:
    features = _admit(drafter, readings)
    texts = [reading.text for reading in readings]
    first_rows = list(accumulate(map(len, texts), initial=0))
    rounds: list[list[int]] = [[] for _ in texts]
    absorbed = [0] * len(texts)
    lengths = [reading.prompt_length for reading in readings]
    while slots := [slot for slot, text in enumerate(texts) if lengths[slot] < len(text) - 1]:
        new_rows = [
            (first_rows[slot] + position, lengths[slot], texts[slot][lengths[slot]])
            for slot in slots
            for position in range(absorbed[slot], lengths[slot])
        ]
        (table,) = upload_together(features.device, np.array(new_rows))
        committed = features[table[:, 0]]
        committed[:, PLACE.LENGTH_AND_ANCHOR] = table[:, 1:]
        drafter.absorb(committed)
        padding = [drafter.null_slot] * (drafter.shapes.padded(len(slots), nodes) - len(slots))
        trees = drafter.step(StepPlan.of_trees((*slots, *padding), nodes))
        assert trees is not None
        for slot, tree in zip(slots, trees.tolist(), strict=False):
            rounds[slot].append(1 + accepted_drafts(tree, texts[slot][lengths[slot] + 1 : -1]))
            absorbed[slot] = lengths[slot]
            lengths[slot] += rounds[slot][-1]
    return rounds


def before_loop(answer: list[int], run: int = 16) -> list[int]:
    """The answer up to where it first repeats `run` of its own tokens in a row. A loop would flatter any copier."""
    seen = set()
    for start in range(len(answer) - run + 1):
        window = tuple(answer[start : start + run])
        if window in seen:
            return answer[:start]
        seen.add(window)
    return answer
