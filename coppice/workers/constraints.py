"""Holding requests to their grammars and thinking budgets, by a mask of allowed tokens for each node of a tree."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from coppice_kernels.layouts import TREE

from ..grammar.compiling import compiled, vocabulary
from ..grammar.constraint import Constraint
from ..pair import Pair
from ..steps.plan import Admission
from ..steps.results import PendingResult, StepResult
from .results import HostTrees

if TYPE_CHECKING:
    from llguidance import LLTokenizer

_ALL_ALLOWED = -1  # a word of a mask with every bit set


def _vocabulary(pair: Pair) -> "LLTokenizer":
    return vocabulary(pair.config.tokenizer_source, pair.target.stack.vocab_size, pair.target.eos_token_ids)


def load_vocabulary(pair: Pair) -> None:
    """For a server's start-up, so that no step waits for it. If it cannot be had, `Judge` refuses every grammar."""
    with suppress(ImportError, OSError, ValueError):
        _vocabulary(pair)


def is_compiled(pair: Pair, grammar: str) -> bool:
    """Whether a request with this grammar can take a slot without holding up the step. The first call sets it going."""
    return compiled(_vocabulary(pair), grammar).done()


class Constraints:
    """Each slot's constraint. Every rank keeps its own, and they agree, since all see the same trees and tokens."""

    def __init__(self, pair: Pair) -> None:
        self._pair = pair
        self._by_slot: dict[int, Constraint] = {}
        self._last_step: PendingResult | None = None  # the latest step in which a constrained request took part

    def admit(self, admission: Admission) -> None:
        self._by_slot.pop(admission.slot, None)
        sampling = admission.sampling
        if not sampling.constrained:
            return
        tokens = _vocabulary(self._pair)
        constraint = Constraint(
            tokens, sampling.grammar, sampling.reasoning_end, sampling.thinking_token_budget, sampling.call_marks
        )
        constraint.advance(admission.tokens[admission.prompt_length :])  # output from before a preemption
        self._by_slot[admission.slot] = constraint

    def of(self, slots: Sequence[int | None]) -> dict[int, Constraint]:
        """The constraints of these slots, by their place in the list."""
        return {index: self._by_slot[slot] for index, slot in enumerate(slots) if slot in self._by_slot}

    def write_masks(
        self, constraints: Mapping[int, Constraint], read_trees: Callable[[], HostTrees], allowed: Tensor
    ) -> None:
        """Fill the rows of `allowed` [rows, words] that belong to constrained segments.

        The host does this while the device runs the layers.
        """
        if self._last_step:
            self._last_step()  # its tokens must reach the constraints first, and the engine may not have asked yet
        trees = read_trees()
        nodes = len(trees[0][TREE.TOKEN])
        masks = torch.empty((len(trees), nodes, allowed.shape[1]), dtype=torch.int32, pin_memory=allowed.is_cuda)
        for index, constraint in constraints.items():
            mask = masks.numpy()[index]
            mask.fill(_ALL_ALLOWED)
            constraint.fill(mask, trees[index][TREE.TOKEN], trees[index][TREE.PARENT])
        allowed[: len(trees) * nodes].copy_(masks.flatten(0, 1), non_blocking=True)

    def advance_after(self, constraints: Mapping[int, Constraint], pending: PendingResult) -> PendingResult:
        """The step's result. Reading it for the first time gives each constraint its new tokens."""

        @cache
        def result() -> StepResult:
            outcomes = pending()
            for index, constraint in constraints.items():
                satisfiable = constraint.advance(outcomes[index].tokens)
                outcomes[index] = outcomes[index]._replace(broken=not satisfiable)
            return outcomes

        self._last_step = result
        return result
