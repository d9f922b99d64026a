"""What a sequence takes from the prefix cache when it is admitted, and what it leaves there."""

import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from coppice_kernels.layouts import PAGE_SIZE, pages_for

from ...capacity import Capacity
from ...request import Request
from ...speculation import Method
from ...steps.moves import Move, Snapshot
from ...workers.offload.storage import Storage
from .keys import Entry, Keys, RecentPrompts
from .lower import LowerTiers
from .pages import Need, Pages, Snapshots
from .restorer import Restorer
from .search import Hit, Holdings, search
from .tier import Tier, worth

SNAPSHOT_INTERVAL = 4096  # tokens; an edit in a hybrid's history costs at most this much of what comes before it
MEMORY_POLL_SECONDS = 0.1
_MOST_FORKS = 64


@dataclass
class Allocation:
    """A running sequence's pages, and its snapshots that are still to be made."""

    keys: Keys
    pages: list[int]
    snapshot_slot: int | None  # the recurrent state to start from
    worth: float
    tiers: list[Tier]  # the lower ones that it is saved to
    resume_points: set[int]  # the positions from which later turns are likely to go on
    generation: int  # how often the cache had been cleared; after the next time, it leaves nothing there
    snapshots_due: list[int] = field(default_factory=list)  # their positions, falling
    prompts_need: Need = Need.LIKELY  # of the snapshots in its prompt
    answers_need: Need = Need.LIKELY  # of the one at its answer's end
    offered: int = 0  # the pages that the lower tiers have been offered
    to_revalue: int = 0  # the tokens that were found; raising their worth waits until its first step is under way


class PrefixCache:
    def __init__(
        self, capacity: Capacity, method: Method, pages: int, storage: Storage, restore_seconds: float
    ) -> None:
        self._enabled = capacity.caches_prefixes
        self._recurrent = bool(capacity.snapshot_slots)
        self._late_rows = int(method.runs_mtp)  # that head writes a row when the next token comes
        self._identity = storage.identity
        self.pages = Pages(pages)
        self._snapshots = Snapshots(capacity.snapshot_slots)
        self._lower = LowerTiers(storage)
        self._on_device = Holdings(self.pages.by_entry, self._snapshots.by_entry)
        self._in_memory = Holdings(*self._on_device.tiers, self._lower.host.sizes)
        self._anywhere = Holdings(*self._in_memory.tiers, self._lower.disk.sizes)
        self.restorer = Restorer(self.pages, self._snapshots, self._lower, restore_seconds)
        self._recent = RecentPrompts()
        self._forks: deque[Entry] = deque(maxlen=_MOST_FORKS)  # see `_forks_in`
        self._generation = 0
        self._next_look = 0.0  # at the free memory

    @property
    def busy(self) -> bool:
        return bool(self._lower.moves or self.restorer.number)

    def counts(self) -> dict[str, int]:
        return {
            "pages": self.pages.count,
            "free_pages": self.pages.free,
            "host_cache_bytes": self._lower.host.used,
            "disk_cache_bytes": self._lower.disk.used,
        }

    def take_moves(self) -> tuple[Move, ...]:
        """They must run after all steps that were planned before them, and before any that is planned later."""
        moves = tuple(self._lower.moves)
        self._lower.moves.clear()
        return moves

    def moved(self, moves: Sequence[Move]) -> None:
        """The step that carried them has ended."""
        self._lower.moved(moves)

    def follow_free_memory(self) -> None:
        """It may be called at any rate."""
        if self._lower.host.used and (now := time.monotonic()) >= self._next_look:
            self._next_look = now + MEMORY_POLL_SECONDS
            self._lower.follow_free_memory()

    def clear(self) -> None:
        """Empty every tier, the files of other models included. Running sequences go on with their pages."""
        self._generation += 1
        self._recent.clear()
        self._forks.clear()
        self.pages.withdraw_all()
        for entry in list(self._snapshots.by_entry):
            self._snapshots.forget(entry)
        self._lower.clear()
        self.restorer.disown()

    def keys(self, tokens: list[int], prompt: np.ndarray, request: Request) -> Keys:
        """`tokens` are the prompt too, but will grow."""
        keys = Keys(tokens, self._identity, request.tenant, request.cache_salt, request.images)
        if self._enabled:
            keys.start_from(self._recent, prompt, request.stable_tokens or len(prompt))
        return keys

    def look_up(self, keys: Keys, length: int) -> Hit:
        """The best hit within `length` tokens, from all tiers together."""
        return search(keys, length if self._enabled else 0, self._anywhere, self._recurrent)

    def reach(self, keys: Keys, length: int) -> tuple[int, int, int]:
        """The tokens that a hit would have from the device alone, with host memory, and with the disk as well."""
        reaches = (self._on_device, self._in_memory, self._anywhere)
        device, memory, anywhere = (search(keys, length, held, self._recurrent).tokens for held in reaches)
        return min(device, memory, anywhere), min(memory, anywhere), anywhere

    def is_ready(self, hit: Hit) -> bool:
        """Whether it can be used with no restore. A tail is written on, so it must not be held by one either."""
        tail_is_held = hit.ends_in_tail and self.pages.in_use(hit.pages[-1:])
        return self._on_device.first_missing(hit.entries) is None and not tail_is_held

    def pages_needed(self, hit: Hit, length: int) -> int:
        """Of the free ones."""
        return pages_for(length) - self.pages.in_use(hit.pages)

    def allocate(self, request: Request, keys: Keys, hit: Hit, length: int) -> Allocation:
        """Pages for a prompt of `length` tokens. The hit must be ready."""
        pages = [self.pages.by_entry[entry] for entry in hit.pages]
        self.pages.hold(pages)
        snapshot_slot = self._snapshots.by_entry[hit.snapshot] if hit.snapshot else None
        if hit.ends_in_tail:
            self.pages.withdraw(pages[-1])
            self._snapshots.forget(hit.pages[-1].snapshot)
        pages += self.pages.take(pages_for(length) - len(pages))

        self._lower.follow_free_memory()
        self._lower.follow_folder()
        # A hybrid's first pages are of no use without the snapshot at their end.
        tiers = self._lower.with_room_for(len(pages) if self._recurrent else 1)
        positions = (request.stable_tokens or length, request.turn_start)
        resume_points = {min(position, length - 1) // PAGE_SIZE * PAGE_SIZE for position in positions}
        allocation = Allocation(
            keys, pages, snapshot_slot, worth(length, time.time()), tiers, resume_points, self._generation
        )
        if self._recurrent:
            allocation.resume_points |= self._forks_in(keys.upto(length - 1), hit)
            allocation.snapshots_due = self._snapshot_positions(allocation, hit, length)
            if hit.snapshot and keys.is_next_turn and self._lower.host in tiers:
                self._expect_a_like_turn(allocation, hit)
        allocation.to_revalue = hit.matched * PAGE_SIZE
        return allocation

    def _expect_a_like_turn(self, allocation: Allocation, hit: Hit) -> None:
        """A conversation's next turn will probably go on as this one did: from the answer's end, or from before it.

        Its other snapshots give way first, so that each conversation needs about one slot. Host memory has them too.
        """
        if hit.ends_in_tail:
            allocation.prompts_need = Need.UNLIKELY
            return
        allocation.answers_need = Need.UNLIKELY
        if hit.snapshot and hit.tokens not in allocation.resume_points:
            self._snapshots.use(hit.snapshot, Need.UNLIKELY)

    def _forks_in(self, pages: list[Entry], hit: Hit) -> set[int]:
        """Where prompts have parted from a cached one far past any snapshot, as at the end of a system prompt.

        A full tier drops the snapshots within a conversation, so one that other conversations need must count as a
        place to resume from.
        """
        if hit.matched * PAGE_SIZE - hit.tokens >= SNAPSHOT_INTERVAL:
            self._forks.append(pages[hit.matched - 1])
        within = (fork for fork in self._forks if fork.tokens <= len(pages) * PAGE_SIZE)
        return {fork.tokens for fork in within if pages[fork.tokens // PAGE_SIZE - 1] == fork}

    def _snapshot_positions(self, allocation: Allocation, hit: Hit, length: int) -> list[int]:
        """Where later turns will resume, where this prompt parts from one seen before, and at intervals between.

        A snapshot that the device already has at such a place is marked as just used.
        """
        pages = allocation.keys.upto(length - 1)
        ends = allocation.resume_points | {hit.matched * PAGE_SIZE, hit.tokens // PAGE_SIZE * PAGE_SIZE}
        positions = set(range(0, length, SNAPSHOT_INTERVAL) if allocation.tiers else ())
        for end in sorted(ends - {0}, reverse=True):
            if self._snapshots.use(pages[end // PAGE_SIZE - 1].snapshot):
                positions.discard(end)
            else:
                positions.add(end)
        return sorted((position for position in positions if position > hit.tokens), reverse=True)

    def take_snapshot_slot(self, allocation: Allocation) -> int | None:
        """The slot for the next snapshot that is due. None if it is not to be made.

        That is when a restore has the only slot, or the cache has been cleared.
        """
        end = allocation.snapshots_due.pop()
        slot = self._snapshots.take() if allocation.generation == self._generation else None
        if slot is not None:
            in_passing = end % SNAPSHOT_INTERVAL == 0 and end not in allocation.resume_points
            need = Need.NONE if in_passing else allocation.prompts_need
            self._snapshots.publish(allocation.keys.upto(end)[-1].snapshot, slot, need)
        return slot

    def keep(self, allocation: Allocation, length: int) -> None:
        """Offer the first `length` tokens for reuse. The step that computes them must have taken its moves already."""
        if allocation.to_revalue:
            self._revalue(allocation, allocation.to_revalue)
            allocation.to_revalue = 0
        if self._enabled and allocation.generation == self._generation:
            self._keep(allocation, allocation.keys.upto(length), length)

    def _keep(self, allocation: Allocation, entries: list[Entry], length: int) -> None:
        self.pages.publish(entries, allocation.pages)
        complete = max(length - self._late_rows, 0) // PAGE_SIZE
        for number, entry in enumerate(entries[allocation.offered :], allocation.offered):
            if number < complete:
                self._lower.save(entry, allocation.pages[number], allocation.worth, allocation.tiers)
            if (slot := self._snapshots.by_entry.get(entry.snapshot)) is not None:
                resumed_from = entry.tokens in allocation.resume_points
                value = allocation.worth if resumed_from else worth(min(entry.tokens, SNAPSHOT_INTERVAL), time.time())
                self._lower.save(entry.snapshot, slot, value, allocation.tiers)
        allocation.offered = complete

    def release(self, allocation: Allocation, prefilled: int, length: int, ended_in_slot: int | None) -> None:
        """The device has at least `length` tokens, `prefilled` of them from the prompt.

        A hybrid's output can be reused only if its sequence has ended, since its state may otherwise be further on.
        """
        allocation.worth = max(allocation.worth, worth(max(length, 1), time.time()))
        if not self._recurrent:
            self.keep(allocation, length)
        elif ended_in_slot is not None and length > prefilled and allocation.generation == self._generation:
            self._keep_answer(allocation, length, ended_in_slot)
        self._revalue(allocation, length)
        self.pages.release(allocation.pages)

    def _keep_answer(self, allocation: Allocation, length: int, slot: int) -> None:
        """Keep the state at the end of an answer, unless there is a snapshot at the start of its last page."""
        entries = allocation.keys.upto(length - 1)
        last_snapshot = next((entry.tokens for entry in reversed(entries) if entry.snapshot in self._anywhere), 0)
        if length - last_snapshot < PAGE_SIZE or (snapshot_slot := self._snapshots.take()) is None:
            return
        self._keep(allocation, entries, length)
        tail = allocation.keys.tail(length)
        tail_page = allocation.pages[len(entries)]
        self._lower.moves.append(Snapshot(slot, snapshot_slot))
        self._snapshots.publish(tail.snapshot, snapshot_slot, allocation.answers_need)
        self.pages.publish([tail], [tail_page])
        value = worth(length - last_snapshot, time.time())
        self._lower.save(tail, tail_page, value, allocation.tiers)
        self._lower.save(tail.snapshot, snapshot_slot, value, allocation.tiers)

    def _revalue(self, allocation: Allocation, length: int) -> None:
        """Its pages and its last snapshot are worth the whole prefix.

        An earlier snapshot saves only the way from the one before, so old turns give way before a conversation does.
        """
        now = time.time()
        for tier in (self._lower.host, self._lower.disk):
            if not tier.sizes:
                continue
            pages = allocation.keys.upto(length)
            for entry in pages:
                tier.raise_worth(entry, allocation.worth)
            snapshots = [entry.snapshot for entry in pages if entry.snapshot in tier.sizes]
            previous = 0
            for entry in snapshots:
                if entry is snapshots[-1] or entry.tokens in allocation.resume_points:
                    tier.raise_worth(entry, allocation.worth)
                else:
                    saved = SNAPSHOT_INTERVAL if entry.tokens % SNAPSHOT_INTERVAL == 0 else entry.tokens - previous
                    tier.set_worth(entry, worth(saved, now))
                previous = entry.tokens
