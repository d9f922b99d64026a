"""Continuous batching: which sequences get slots and pages, and what the next step does. Integers only."""

import secrets
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

from coppice_kernels.layouts import pages_for

from ..models.batches import Cut, Span
from ..models.cache import MOST_TOKENS_PAST_A_CUT
from ..pair import Pair
from ..request import Delta, Request, RequestLimits, Tree
from ..workers.plan import Admission, Details, Grant, StepPlan, StepResult
from ..workers.shapes import Shapes
from .prefill_costs import PrefillCosts
from .prefixes.cache import PrefixCache
from .prefixes.search import Hit
from .seats import Seat, Sequence
from .tree_size import TreeSizer


class ScheduledStep(NamedTuple):
    """A plan for the workers, and what the scheduler needs to record its result."""

    plan: StepPlan
    seats: list[Seat]  # those that the result will have an entry for


def _longest_waiting(seats: list[Seat], count: int) -> list[Seat]:
    return sorted(seats, key=lambda seat: seat.last_round)[:count]


def _may_pass_cut(seat: Seat, end: int) -> bool:
    """Whether a span may run past its one cut to `end`, which spares the prompt's last few tokens another step."""
    cuts = seat.lease.cuts
    return len(cuts) == 1 and end == seat.prompt_length and end - cuts[0] <= MOST_TOKENS_PAST_A_CUT


def _apart(step: ScheduledStep) -> Iterator[ScheduledStep]:
    """A prefill as one step for each span."""
    admissions = step.plan.admissions
    grants = step.plan.grants
    spans = step.plan.spans
    for span, seat in zip(spans, step.seats, strict=True):
        plan = StepPlan(
            tuple(admission for admission in admissions if admission.slot == span.slot),
            tuple(grant for grant in grants if grant.slot == span.slot),
            (span,),
            step.plan.cut if span is spans[-1] else None,
        )
        yield ScheduledStep(plan, [seat])


class Scheduler:
    """Plans may run ahead of results. Steps execute in order, so a freed slot or page can be reused at once."""

    def __init__(
        self,
        pair: Pair,
        limits: RequestLimits,
        cache: PrefixCache,
        shapes: Shapes,
        sizer: TreeSizer,
        prefills: PrefillCosts,
    ) -> None:
        self._pair = pair
        self._limits = limits
        self._shapes = shapes
        self._sizer = sizer
        self._cache = cache
        self._pages = cache.pages
        self._being_restored: Sequence | None = None  # has no meaning once its restore has ended
        self._pages_after_restore = 0  # those that the sequence being restored will need beyond its prefix
        self._free_slots = list(reversed(range(pair.capacity.sequences)))
        self._waiting: deque[Sequence] = deque()
        self._seats: dict[str, Seat] = {}  # oldest first
        self._ids: set[str] = set()
        self._rounds = 0
        self._preemptions = 0
        self._prefilled_last = False
        self._overtook_last = False
        self._prefills = prefills
        # The rest of a prefill that was taken apart. These steps run even if their request is removed, because its
        # pages are already on offer in the prefix cache.
        self._planned: deque[ScheduledStep] = deque()

    def __contains__(self, request_id: str) -> bool:
        return request_id in self._ids

    def __len__(self) -> int:
        return len(self._ids)

    def counts(self) -> dict[str, int]:
        return {
            "running": len(self._seats),
            "waiting": len(self._waiting),
            "free_slots": len(self._free_slots),
            "rounds": self._rounds,
            "preemptions": self._preemptions,
        }

    def add(self, request: Request) -> None:
        tokens = list(request.prompt_token_ids)
        sampling = request.sampling
        limit = len(tokens) + sampling.max_tokens if sampling.max_tokens else self._limits.max_model_len
        seed = secrets.randbits(63) if sampling.seed is None else sampling.seed % 2**63
        keys = self._cache.keys(tokens, request)
        self._waiting.append(Sequence(request, tokens, keys, limit, seed, self._limits.stop_tokens(sampling)))
        self._ids.add(request.id)

    def remove(self, request_id: str) -> None:
        if request_id in self._seats:
            self._unseat(self._seats[request_id])
        elif request_id in self._ids:
            self._waiting = deque(sequence for sequence in self._waiting if sequence.request.id != request_id)
        self._ids.discard(request_id)

    def plan(self) -> ScheduledStep | None:
        """Prefills and rounds take turns, so that a long prompt stalls other streams for one chunk at a time."""
        if self._planned:
            return self._planned.popleft()
        self._start_restore()
        first, second = (self._round, self._prefill) if self._prefilled_last else (self._prefill, self._round)
        step = first() or second()
        moves = self._cache.take_moves()
        if step is None:
            return ScheduledStep(StepPlan(moves=moves), []) if moves else None
        spans = step.plan.spans
        self._prefilled_last = bool(spans)
        for seat in step.seats if spans else ():
            self._cache.keep(seat.lease, seat.prefilled)
        if len(spans) > 1 and self._prefills.sooner_apart(spans):
            step, *rest = _apart(step)
            self._planned += rest
        if moves:  # the drafter must first have all earlier steps' features, so this one cannot overlap
            step = ScheduledStep(replace(step.plan, moves=moves, overlaps=False), step.seats)
        return step

    def record(self, step: ScheduledStep, result: StepResult) -> list[Delta]:
        """Give each sequence its new tokens, and remove those that have finished."""
        deltas = []
        nodes = step.plan.nodes
        for entry, (seat, tokens) in enumerate(zip(step.seats, result.tokens, strict=False)):
            sequence = seat.sequence
            request = sequence.request
            still_seated = self._seats.get(request.id) is seat
            details = (result.details or {}).get(entry, Details())
            seat.prompt_logprobs += details.prompt_logprobs or ()
            if not still_seated or not tokens:
                continue
            seat.least_owed -= 1
            seat.most_owed -= self._pair.speculation.path_width(nodes) if nodes else 1

            own_nodes = min(nodes, seat.nodes or nodes)
            tree = None
            if details.tree:
                drafts, parents = details.tree
                anchor = sequence.tokens[-1]
                tree = Tree([anchor, *drafts[1:own_nodes]], parents[:own_nodes], result.paths[entry])
            cached, reuse = (0, None) if sequence.has_output else (seat.cached, seat.reuse)
            scores = seat.prompt_logprobs if sequence.scores_prompt else None

            repeated = sequence.extend(tokens)
            reason = "error" if details.broken else sequence.finish_reason
            if reason:
                self._unseat(seat, ended=not details.broken)
                self._ids.remove(request.id)
            logprobs = details.logprobs
            if repeated:
                tokens, logprobs, tree = tokens[repeated:], logprobs and logprobs[repeated:], None
            if tokens or reason:
                deltas.append(Delta(request.id, tokens, reason, own_nodes, cached, logprobs, tree, scores, reuse))
        return deltas

    def _unseat(self, seat: Seat, *, ended: bool = False) -> None:
        sequence = seat.sequence
        # With exact, a hit must equal a prefill bit for bit, which what rounds wrote does not.
        keeps_output = seat.prefilled == seat.prompt_length and self._pair.numerics.arithmetic.reuses_output
        length = len(sequence.tokens) - 1 if keeps_output else seat.prefilled
        self._cache.release(seat.lease, seat.prefilled, length, seat.slot if ended else None)
        self._free_slots.append(seat.slot)
        del self._seats[sequence.request.id]

    def _may_overtake(self, sequence: Sequence, hit: Hit, leader: Seat) -> bool:
        """Whether it has less left to prefill than one step and than the leader, and gains nothing by waiting."""
        left = len(sequence.tokens) - hit.tokens
        if left > self._pair.capacity.step_tokens or left >= leader.prompt_length - leader.prefilled:
            return False
        if not self._pair.config.enable_prefix_caching:
            return True
        next_page = sequence.keys.upto(sequence.reusable)[hit.matched :][:1]
        leaders_page = leader.sequence.keys.upto(leader.prompt_length)[hit.matched :][:1]
        leader_will_compute_it = bool(next_page) and next_page == leaders_page
        return not leader_will_compute_it

    def _next_waiting(self, leader: Seat | None) -> tuple[Sequence, Hit] | None:
        """The one that has waited longest or, if there is a `leader` to overtake, the first near it that may.

        None if there is no room for that one. While a prefix is being restored, those that need no restore may pass,
        but must leave a slot and pages for its sequence.
        """
        restoring = self._cache.restorer.number is not None
        if len(self._free_slots) <= restoring:
            return None
        for sequence in islice(self._waiting, self._pair.capacity.sequences):
            if restoring and sequence is self._being_restored:  # a long search, which would hold up the copying threads
                continue
            hit = self._cache.look_up(sequence.keys, sequence.reusable)
            if (leader and not self._may_overtake(sequence, hit, leader)) or (
                restoring and not self._cache.is_ready(hit)
            ):
                continue
            # A page for each running sequence, so that the newcomer is not preempted at once.
            kept_back = len(self._seats) + (self._pages_after_restore if restoring else 0)
            fits = self._cache.pages_needed(hit, len(sequence.tokens)) + kept_back <= self._pages.free
            return (sequence, hit) if fits else None
        return None

    def _start_restore(self) -> None:
        if self._cache.restorer.number is None and (chosen := self._next_waiting(next(iter(self._begun()), None))):
            sequence, hit = chosen
            if not self._cache.is_ready(hit):
                sequence.reach = sequence.reach or self._cache.reach(sequence.keys, sequence.reusable)
                self._pages_after_restore = pages_for(len(sequence.tokens)) - len(hit.pages) + 1
                self._being_restored = sequence
                self._cache.restorer.start(hit)

    def _admit_next(self, leader: Seat | None) -> tuple[Seat, Admission] | None:
        chosen = self._next_waiting(leader)
        if chosen is None or not self._cache.is_ready(chosen[1]):
            return None
        sequence, hit = chosen
        request = sequence.request
        length = len(sequence.tokens)
        self._waiting.remove(sequence)
        lease = self._cache.lease(request, sequence.keys, hit, length)
        cached = hit.tokens
        seat = Seat(sequence, self._free_slots.pop(), lease, length, cached, sequence.reuse(hit), prefilled=cached)
        self._seats[request.id] = seat
        sampling = request.sampling
        needs_tokens = sampling.penalised or sampling.constrained or sequence.scores_prompt
        return seat, Admission(
            seat.slot,
            sampling,
            sequence.seed,
            sequence.stop_tokens,
            sequence.limit - length,
            prompt_length=len(request.prompt_token_ids) - request.resumed_tokens,
            tokens=tuple(sequence.tokens) if needs_tokens else (),
            snapshot=lease.snapshot_slot,
            trace=request.trace,
            images=tuple(image if image.end > cached else replace(image, file=b"") for image in request.images),
            score_prompt=sequence.scores_prompt,
            private=bool(request.cache_salt),
        )

    def _begun(self) -> list[Seat]:
        """Those in the middle of their prompts, the oldest first."""
        return [seat for seat in self._seats.values() if seat.prefilled < seat.prompt_length]

    def _prefill(self) -> ScheduledStep | None:
        """The oldest prompt in progress, the leader, has at least every other step. Short ones may have the rest."""
        begun = self._begun()
        step = None
        if begun and not self._overtook_last:
            leader, *others = begun
            step = self._fill_prefill(deque(others), leader)
        self._overtook_last = step is not None
        return step or self._fill_prefill(deque(begun), None)

    def _fill_prefill(self, begun: deque[Seat], leader: Seat | None) -> ScheduledStep | None:
        """Up to a step's budget of tokens: first of the `begun` prompts, then of new ones that may pass a `leader`."""
        budget = self._pair.capacity.step_tokens
        if any(seat.decoding for seat in self._seats.values()):
            budget = self._prefills.brief_chunk(budget)
        unit = self._pair.numerics.arithmetic.prefill_unit
        admissions = []
        grants = []
        spans = []
        seats = []
        cut = None
        # A snapshot ends the step, so that whoever waits with the same prefix is admitted after it exists.
        while budget >= unit and not cut:
            if begun:
                seat = begun.popleft()
            elif admitted := self._admit_next(leader):
                seat, admission = admitted
                admissions.append(admission)
                grants.append(Grant(seat.slot, 0, list(seat.lease.pages)))
            else:
                break
            start = seat.prefilled
            end = min(start + budget // unit * unit, seat.prompt_length)
            cuts = seat.lease.cuts
            if cuts and not _may_pass_cut(seat, end):
                end = min(end, cuts[-1])
            seat.prefilled = end
            budget -= end - start
            ends_prompt = end == seat.prompt_length
            spans.append(Span(seat.slot, start, seat.sequence.tokens[start:end], ends_prompt))
            seats.append(seat)
            if ends_prompt:
                seat.least_owed = 1
                seat.most_owed = 1
            if cuts and (later_tokens := end - cuts[-1]) >= 0:
                snapshot_slot = self._cache.cut(seat.lease)
                cut = None if snapshot_slot is None else Cut(seat.slot, snapshot_slot, later_tokens)
        if not spans:
            return None
        return ScheduledStep(StepPlan(tuple(admissions), tuple(grants), tuple(spans), cut), seats)

    def _choose(self, seats: list[Seat]) -> tuple[list[Seat], int]:
        """Who is in the round, and its tree size. A request that set a smaller size uses a leading part of the tree."""
        wanted = max(seat.nodes or 1 for seat in seats)
        if any(seat.nodes is None for seat in seats):
            wanted = max(wanted, self._sizer.choose(len(seats)))
        nodes = next(size for size in self._shapes.batches if size >= wanted)
        batch = self._shapes.padded(len(seats), nodes)
        if batch < len(seats):
            seats = _longest_waiting(seats, batch)
        return seats, nodes

    def _preempt_newest(self) -> None:
        newest = next(reversed(self._seats.values()))
        self._unseat(newest)
        if not self._pair.numerics.arithmetic.reuses_output:
            newest.sequence.forget_output()
        self._waiting.appendleft(newest.sequence)
        self._preemptions += 1

    def _round(self) -> ScheduledStep | None:
        while True:
            seats = [seat for seat in self._seats.values() if seat.decoding]
            if not seats:
                return None
            seats, nodes = self._choose(seats)
            width = self._pair.speculation.path_width(nodes)
            needs = [seat.missing_pages(width) for seat in seats]
            if sum(needs) <= self._pages.free:
                break
            self._preempt_newest()

        all_sat_out = all(seat.last_round < self._rounds for seat in seats)
        overlaps = all_sat_out and not self._prefilled_last
        self._rounds += 1
        grants = []
        for seat, need in zip(seats, needs, strict=True):
            seat.least_owed += 1
            seat.most_owed += width
            seat.last_round = self._rounds
            if need:
                pages = self._pages.take(need)
                grants.append(Grant(seat.slot, len(seat.lease.pages), pages))
                seat.lease.pages += pages
        null_slot = self._pair.capacity.sequences
        padding = [null_slot] * (self._shapes.padded(len(seats), nodes) - len(seats))
        slots = (*(seat.slot for seat in seats), *padding)
        return ScheduledStep(StepPlan(grants=tuple(grants), slots=slots, nodes=nodes, overlaps=overlaps), seats)
