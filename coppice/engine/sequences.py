"""A request in the scheduler: as a sequence from its arrival, and as a running one while it has a slot."""

from concurrent.futures import Future
from dataclasses import dataclass, field

import numpy as np

from coppice_kernels.layouts import PAGE_SIZE, pages_for

from ..request import FinishReason, Logprobs, Request, Reuse
from ..vision.places import Image
from .prefixes.cache import Allocation
from .prefixes.keys import Keys
from .prefixes.search import Hit


@dataclass(eq=False)
class Sequence:
    request: Request
    tokens: list[int]  # the prompt, and the output so far
    keys: Keys
    limit: int  # on len(tokens)
    seed: int
    stop_tokens: frozenset[int]
    reach: tuple[int, int, int] | None = None  # what `PrefixCache.reach` gave before its prefix was restored
    passed: int = 0  # how many later arrivals have gone ahead of it in the queue
    to_repeat: int = 0  # tokens that were reported, then forgotten, and have not been drawn again yet
    patches: dict[int, Future[np.ndarray]] = field(default_factory=dict)  # of images to be read, by their starts

    def images_to_decode(self, cached: int) -> list[Image]:
        return [image for image in self.request.images if image.end > cached and image.start not in self.patches]

    def take_patches(self, start: int, end: int) -> tuple[np.ndarray, ...]:
        """Of the images that these positions are the first to reach."""
        reached = (image for image in self.request.images if image.start < end and image.start in self.patches)
        taken = [(image, self.patches.pop(image.start)) for image in reached]
        return tuple(patches.result() for image, patches in taken if image.end > start)

    @property
    def has_output(self) -> bool:
        return len(self.tokens) + self.to_repeat > len(self.request.prompt_token_ids)

    def forget_output(self) -> None:
        """Rounds will give the same tokens again, with the same bits in the cache. A prefill would round otherwise."""
        prompt_length = len(self.request.prompt_token_ids)
        self.to_repeat += len(self.tokens) - prompt_length
        del self.tokens[prompt_length:]

    def extend(self, tokens: list[int]) -> int:
        """Returns how many of them, at their start, were reported before."""
        repeated = min(self.to_repeat, len(tokens))
        self.to_repeat -= repeated
        self.tokens += tokens
        return repeated

    @property
    def scores_prompt(self) -> bool:
        """The scores go out with the first token, so a sequence that goes on from its output owes none."""
        return self.request.score_prompt and not self.has_output and not self.request.resumed_tokens

    @property
    def reusable(self) -> int:
        """The most tokens that can come from the prefix cache. The last is always fed, and scores need all to be."""
        return 0 if self.scores_prompt else len(self.tokens) - 1

    @property
    def finish_reason(self) -> FinishReason | None:
        if self.tokens[-1] in self.stop_tokens:
            return "stop"
        return "length" if len(self.tokens) >= self.limit else None

    def reuse(self, hit: Hit) -> Reuse:
        device, memory, anywhere = (min(tokens, hit.tokens) for tokens in self.reach or (0, 0, 0))
        parted_at = max(hit.matched * PAGE_SIZE, hit.tokens)
        return Reuse(from_host=memory - device, from_disk=anywhere - memory, parted_at=parted_at)


@dataclass(eq=False)
class Running:
    """A sequence's stay in a slot. A preempted sequence later begins a new one, so results for the old are dropped."""

    sequence: Sequence
    slot: int
    allocation: Allocation
    prompt_length: int  # what is prefilled: after a preemption, the earlier output too
    cached: int  # the tokens of it that the prefix cache had
    reuse: Reuse
    prefilled: int  # the tokens of it that are cached or planned
    # Steps that are planned and not yet recorded will bring at least, and at most, this many tokens, unless it stops.
    least_owed: int = 0
    most_owed: int = 0
    last_round: int = 0  # the number of the last round that it was in
    prompt_logprobs: list[Logprobs] = field(default_factory=list)  # so far

    @property
    def tokens_to_prefill(self) -> int:
        """Those that are in no plan yet."""
        return self.prompt_length - self.prefilled

    @property
    def decoding(self) -> bool:
        """Whether its prompt is planned to the end, and it may still need more tokens than it is owed."""
        may_need_more = len(self.sequence.tokens) + self.least_owed < self.sequence.limit
        return not self.tokens_to_prefill and may_need_more

    @property
    def nodes(self) -> int | None:
        """The tree size that its request asked for."""
        return self.sequence.request.sampling.tree_nodes

    def missing_pages(self, width: int) -> int:
        """The pages that it lacks, should every step in flight and one more round all accept their longest paths."""
        longest = min(len(self.sequence.tokens) + self.most_owed + width, self.sequence.limit)
        cached = longest - 1  # the newest token is never in the cache
        return max(pages_for(cached) - len(self.allocation.pages), 0)
