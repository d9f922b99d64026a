"""Which sequences get slots and pages, and in what order."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import islice, takewhile
from typing import NamedTuple

from coppice_kernels.layouts import pages_for

from ..capacity import Capacity
from ..numerics import Arithmetic
from ..steps.plan import Admission
from ..vision.files import ImageReader
from ..vision.spec import VisionSpec
from .prefixes.cache import PrefixCache
from .prefixes.search import Hit
from .sequences import Running, Sequence

MOST_PASSES = 32  # by requests of an earlier priority, so that none waits for ever
_DECODING_THREADS = 2


class _Preparing(NamedTuple):
    sequence: Sequence
    pages_after: int  # those that it will need beyond its prefix


class Admitter:
    """Sequences wait, run, and end or are preempted. A freed slot or page can be given out at once, since steps run in
    the order of their plans.

    A waiting sequence may first need *preparing*, which goes on beside the steps, for one sequence at a time: its
    prefix is restored to the device, and its images are decoded.

    A `leader` is a running sequence in the middle of its prompt. Where one is given, only those that may pass it count.
    """

    def __init__(
        self,
        capacity: Capacity,
        arithmetic: Arithmetic,
        cache: PrefixCache,
        restored: Callable[[int], set[str] | None],
        vision: VisionSpec | None,
    ) -> None:
        """`restored` is the executor's."""
        self._capacity = capacity
        self._reuses_output = arithmetic.reuses_output
        self._cache = cache
        self._restored = restored
        self._reader = ImageReader(vision) if vision else None
        self._decoder = ThreadPoolExecutor(_DECODING_THREADS, "decode-image")
        self._preparing: _Preparing | None = None
        self._free_slots = list(reversed(range(capacity.sequences)))
        self._waiting: OrderedDict[str, Sequence] = OrderedDict()  # by request id
        self.running: dict[str, Running] = {}  # likewise, the oldest first
        self._preemptions = 0

    def __contains__(self, request_id: str) -> bool:
        return request_id in self._waiting or request_id in self.running

    def __len__(self) -> int:
        return len(self._waiting) + len(self.running)

    def counts(self) -> dict[str, int]:
        return {
            "running": len(self.running),
            "waiting": len(self._waiting),
            "free_slots": len(self._free_slots),
            "preemptions": self._preemptions,
        }

    @property
    def prefilling(self) -> list[Running]:
        """Those in the middle of their prompts, the oldest first."""
        return [one for one in self.running.values() if one.tokens_to_prefill]

    @property
    def decoding(self) -> list[Running]:
        return [one for one in self.running.values() if one.decoding]

    def add(self, sequence: Sequence) -> None:
        """It passes those of a later priority, back to one that has been passed too often or has already run."""

        def gives_way(other: Sequence) -> bool:
            return (
                other.request.priority > sequence.request.priority
                and other.passed < MOST_PASSES
                and not other.has_output
            )

        passed = list(takewhile(gives_way, reversed(self._waiting.values())))
        self._waiting[sequence.request.id] = sequence
        for other in reversed(passed):
            other.passed += 1
            self._waiting.move_to_end(other.request.id)

    def remove(self, request_id: str) -> None:
        if sequence := self._waiting.pop(request_id, None):
            for patches in sequence.patches.values():
                patches.cancel()
        if request_id in self.running:
            self.release(self.running[request_id])

    def release(self, one: Running, *, ended: bool = False) -> None:
        """Take back its slot and pages."""
        sequence = one.sequence
        keeps_output = self._reuses_output and not one.tokens_to_prefill
        length = len(sequence.tokens) - 1 if keeps_output else one.prefilled
        self._cache.release(one.allocation, one.prefilled, length, one.slot if ended else None)
        self._free_slots.append(one.slot)
        del self.running[sequence.request.id]

    def preempt_newest(self) -> None:
        newest = next(reversed(self.running.values()))
        self.release(newest)
        if not self._reuses_output:
            newest.sequence.forget_output()
        self._waiting[newest.sequence.request.id] = newest.sequence
        self._waiting.move_to_end(newest.sequence.request.id, last=False)
        self._preemptions += 1

    def poll(self) -> None:
        """Take note if the preparation has ended. This never waits."""
        restorer = self._cache.restorer
        if restorer.number:
            restorer.report(self._restored(restorer.number))
        decoding = self._preparing.sequence.patches.values() if self._preparing else ()
        if not restorer.number and all(patches.done() for patches in decoding):
            self._preparing = None

    def prepare_next(self) -> None:
        """Start to prepare the sequence that is next, if it needs that and no other is being prepared."""
        chosen = None if self._preparing else self._next(next(iter(self.prefilling), None))
        if chosen is None or self._is_ready(*chosen):
            return
        sequence, hit = chosen
        self._preparing = _Preparing(sequence, pages_for(len(sequence.tokens)) - len(hit.pages) + 1)
        for image in sequence.images_to_decode(hit.tokens):
            assert self._reader
            sequence.patches[image.start] = self._decoder.submit(self._reader.patches, image)
        if not self._cache.is_ready(hit):
            sequence.reach = sequence.reach or self._cache.reach(sequence.keys, sequence.reusable)
            self._cache.restorer.start(hit)

    def _is_ready(self, sequence: Sequence, hit: Hit) -> bool:
        return self._cache.is_ready(hit) and not sequence.images_to_decode(hit.tokens)

    def upcoming(self, leader: Running | None) -> Iterator[int]:
        """The tokens to prefill of those that could be admitted now, if pages suffice."""
        for sequence, hit in islice(self._candidates(leader), len(self._free_slots)):
            yield len(sequence.tokens) - hit.tokens

    def can_admit(self) -> bool:
        chosen = self._next(None)
        return chosen is not None and self._is_ready(*chosen)

    def admit(self, leader: Running | None) -> tuple[Running, Admission] | None:
        chosen = self._next(leader)
        if chosen is None or not self._is_ready(*chosen):
            return None
        sequence, hit = chosen
        request = sequence.request
        length = len(sequence.tokens)
        del self._waiting[request.id]
        allocation = self._cache.allocate(request, sequence.keys, hit, length)
        cached = hit.tokens
        one = Running(
            sequence, self._free_slots.pop(), allocation, length, cached, sequence.reuse(hit), prefilled=cached
        )
        self.running[request.id] = one
        sampling = request.sampling
        needs_tokens = sampling.penalised or sampling.constrained or sequence.scores_prompt
        return one, Admission(
            one.slot,
            sampling,
            sequence.seed,
            sequence.stop_tokens,
            sequence.limit - length,
            prompt_length=len(request.prompt_token_ids) - request.resumed_tokens,
            tokens=tuple(sequence.tokens) if needs_tokens else (),
            snapshot=allocation.snapshot_slot,
            trace=request.trace,
            images=tuple(replace(image, file=b"") for image in request.images),
            score_prompt=sequence.scores_prompt,
            private=bool(request.cache_salt),
            tenant=request.tenant,
        )

    def _next(self, leader: Running | None) -> tuple[Sequence, Hit] | None:
        """The first candidate, if it fits beside the slot and pages kept for one that is being prepared."""
        if len(self._free_slots) <= bool(self._preparing):
            return None
        for sequence, hit in self._candidates(leader):
            # A page for each running sequence, so that the newcomer is not preempted at once.
            kept_back = len(self.running) + (self._preparing.pages_after if self._preparing else 0)
            fits = self._cache.pages_needed(hit, len(sequence.tokens)) + kept_back <= self._cache.pages.free
            return (sequence, hit) if fits else None
        return None

    def _candidates(self, leader: Running | None) -> Iterator[tuple[Sequence, Hit]]:
        """Those near the front, the longest waiting first. While one is prepared, only those that are ready."""
        for sequence in islice(self._waiting.values(), self._capacity.sequences):
            if (
                self._preparing and sequence is self._preparing.sequence
            ):  # a long search would hold up the copying threads
                continue
            hit = self._cache.look_up(sequence.keys, sequence.reusable)
            if (not leader or self._may_pass(sequence, hit, leader)) and (
                not self._preparing or self._is_ready(sequence, hit)
            ):
                yield sequence, hit

    def _may_pass(self, sequence: Sequence, hit: Hit, leader: Running) -> bool:
        """Whether it has at most a step and half the leader's rest to prefill, and gains nothing by waiting.

        One that was nearly as long as the leader would only make both late, and hold up those that are really short.
        """
        left = len(sequence.tokens) - hit.tokens
        if left > self._capacity.step_tokens or 2 * left > leader.tokens_to_prefill:
            return False
        if not self._capacity.caches_prefixes:
            return True
        next_page = sequence.keys.upto(sequence.reusable)[hit.matched :][:1]
        leaders_page = leader.sequence.keys.upto(leader.prompt_length)[hit.matched :][:1]
        leader_will_compute_it = bool(next_page) and next_page == leaders_page
        return not leader_will_compute_it
