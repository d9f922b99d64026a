"""Continuous batching: which sequences get slots and pages, and what the next step does. Integers only."""

import secrets
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from coppice_kernels.layouts import PAGE_SIZE

from .messages import Admission, Grant, Span, StepPlan, StepResult
from .pair import Pair
from .request import Delta, FinishReason, Request, RequestLimits
from .shapes import Shapes
from .tree_size import TreeSizer


@dataclass(eq=False)
class _Sequence:
    request: Request
    tokens: list[int]  # the prompt, and the output reported so far
    limit: int  # on len(tokens)
    seed: int
    stop_tokens: frozenset[int]


@dataclass(eq=False)
class _Seat:
    """A sequence's stay in a slot. A preempted sequence gets a new seat, so results for the old one are dropped."""

    sequence: _Sequence
    slot: int
    prompt: list[int]  # what is prefilled: after a preemption, the earlier output too
    prefilled: int = 0
    pages: list[int] = field(default_factory=list)
    least_owed: int = 0  # tokens that steps in flight will bring, unless it stops
    most_owed: int = 0
    last_round: int = 0


class Step(NamedTuple):
    plan: StepPlan
    seats: list[_Seat]  # those that the result will have an entry for


class Scheduler:
    """Plans may run ahead of results. Steps execute in order, so a freed slot or page can be reused at once."""

    def __init__(self, pair: Pair, limits: RequestLimits, pages: int, shapes: Shapes, sizer: TreeSizer) -> None:
        self._pair, self._limits, self._shapes, self._sizer = pair, limits, shapes, sizer
        self._free_pages = list(reversed(range(pages)))
        self._free_slots = list(reversed(range(pair.config.max_num_seqs)))
        self._waiting: deque[_Sequence] = deque()
        self._seats: dict[str, _Seat] = {}  # oldest first
        self._ids: set[str] = set()
        self._rounds = self._preemptions = 0
        self._prefilled_last = False

    def __contains__(self, request_id: str) -> bool:
        return request_id in self._ids

    def __len__(self) -> int:
        return len(self._ids)

    def counts(self) -> dict[str, int]:
        return {
            "running": len(self._seats),
            "waiting": len(self._waiting),
            "free_pages": len(self._free_pages),
            "rounds": self._rounds,
            "preemptions": self._preemptions,
        }

    def add(self, request: Request) -> None:
        prompt, sampling = request.prompt_token_ids, request.sampling
        limit = len(prompt) + sampling.max_tokens if sampling.max_tokens else self._limits.max_model_len
        seed = secrets.randbits(63) if sampling.seed is None else sampling.seed % 2**63
        self._waiting.append(_Sequence(request, list(prompt), limit, seed, self._limits.stop_tokens(sampling)))
        self._ids.add(request.id)

    def remove(self, request_id: str) -> None:
        if request_id in self._seats:
            self._unseat(self._seats[request_id])
        elif request_id in self._ids:
            self._waiting = deque(sequence for sequence in self._waiting if sequence.request.id != request_id)
        self._ids.discard(request_id)

    def plan(self) -> Step | None:
        """Prefills and rounds take turns, so that a long prompt stalls other streams for one chunk at a time."""
        turns = (self._round, self._prefill) if self._prefilled_last else (self._prefill, self._round)
        step = turns[0]() or turns[1]()
        self._prefilled_last = bool(step and step.plan.spans)
        return step

    def record(self, step: Step, result: StepResult) -> list[Delta]:
        deltas, nodes = [], step.plan.nodes
        for seat, tokens in zip(step.seats, result.tokens, strict=False):
            sequence = seat.sequence
            if self._seats.get(sequence.request.id) is not seat:
                continue
            seat.least_owed -= 1
            seat.most_owed -= self._pair.path_width(nodes) if nodes else 1
            sequence.tokens += tokens
            reason: FinishReason | None = None
            if tokens[-1] in sequence.stop_tokens:
                reason = "stop"
            elif len(sequence.tokens) >= sequence.limit:
                reason = "length"
            if reason:
                self.remove(sequence.request.id)
            deltas.append(Delta(sequence.request.id, tokens, reason, nodes))
        return deltas

    def _unseat(self, seat: _Seat) -> None:
        del self._seats[seat.sequence.request.id]
        self._free_slots.append(seat.slot)
        self._free_pages += reversed(seat.pages)

    def _grant(self, seat: _Seat, count: int) -> Grant:
        grant = Grant(seat.slot, len(seat.pages), [self._free_pages.pop() for _ in range(count)])
        seat.pages += grant.pages
        return grant

    def _prefill(self) -> Step | None:
        budget = self._pair.config.max_num_batched_tokens
        admissions, grants, spans, finishing = [], [], [], []
        begun = deque(seat for seat in self._seats.values() if seat.prefilled < len(seat.prompt))
        while budget:
            if begun:
                seat = begun.popleft()
            elif self._can_admit():
                sequence = self._waiting.popleft()
                seat = self._seats[sequence.request.id] = _Seat(sequence, self._free_slots.pop(), list(sequence.tokens))
                left = sequence.limit - len(seat.prompt)
                admissions.append(
                    Admission(seat.slot, sequence.request.sampling, sequence.seed, sequence.stop_tokens, left)
                )
                grants.append(self._grant(seat, -(-len(seat.prompt) // PAGE_SIZE)))
            else:
                break
            start, seat.prefilled = seat.prefilled, min(seat.prefilled + budget, len(seat.prompt))
            budget -= seat.prefilled - start
            spans.append(
                Span(seat.slot, start, seat.prompt[start : seat.prefilled], seat.prefilled == len(seat.prompt))
            )
            if spans[-1].last:
                seat.least_owed = seat.most_owed = 1
                finishing.append(seat)
        return Step(StepPlan(tuple(admissions), tuple(grants), tuple(spans)), finishing) if spans else None

    def _can_admit(self) -> bool:
        """A page is kept back for each running sequence, so that a newcomer is not preempted straight away."""
        if not (self._waiting and self._free_slots):
            return False
        return -(-len(self._waiting[0].tokens) // PAGE_SIZE) + len(self._seats) <= len(self._free_pages)

    def _round(self) -> Step | None:
        while True:
            seats = [
                seat
                for seat in self._seats.values()
                if seat.prefilled == len(seat.prompt)
                and len(seat.sequence.tokens) + seat.least_owed < seat.sequence.limit
            ]
            if not seats:
                return None
            nodes = self._sizer.choose(len(seats))
            batch, width = self._shapes.padded(len(seats), nodes), self._pair.path_width(nodes)
            if batch < len(seats):
                seats = sorted(seats, key=lambda seat: seat.last_round)[:batch]
            # The newest token is never in the cache.
            reaches = (
                min(len(seat.sequence.tokens) + seat.most_owed + width, seat.sequence.limit) - 1 for seat in seats
            )
            needs = [
                max(-(-reach // PAGE_SIZE) - len(seat.pages), 0) for reach, seat in zip(reaches, seats, strict=True)
            ]
            if sum(needs) <= len(self._free_pages):
                break
            newest = next(reversed(self._seats.values()))
            self._unseat(newest)
            self._waiting.appendleft(newest.sequence)
            self._preemptions += 1
        self._rounds += 1
        for seat in seats:
            seat.least_owed += 1
            seat.most_owed += width
            seat.last_round = self._rounds
        grants = tuple(self._grant(seat, need) for seat, need in zip(seats, needs, strict=True) if need)
        slots = (*(seat.slot for seat in seats), *[self._pair.config.max_num_seqs] * (batch - len(seats)))
        return Step(StepPlan(grants=grants, slots=slots, nodes=nodes), seats)
