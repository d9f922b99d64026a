"""What a step gives back."""

from collections.abc import Callable
from typing import NamedTuple

from ..request import Logprobs


class Outcome(NamedTuple):
    """Of one segment. The fields after `path` are there only for requests that want them."""

    tokens: list[int]  # a span has one if it ends its prompt, and a tree has none if its sequence had ended
    path: list[int]  # a tree's accepted nodes, the root first
    logprobs: list[Logprobs] | None = None
    tree: list[list[int]] | None = None  # tokens, parents
    broken: bool = False  # the grammar could not go on
    prompt_logprobs: list[Logprobs] | None = None  # of the prompt's token after each of the span's


StepResult = list[Outcome]  # one for each segment
PendingResult = Callable[[], StepResult]


class TimedResult(list[Outcome]):
    """A round's result, with the seconds that the target's device took over it."""

    def __init__(self, outcomes: StepResult, seconds: float) -> None:
        super().__init__(outcomes)
        self.seconds = seconds
