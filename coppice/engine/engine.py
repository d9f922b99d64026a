"""The tree-verify loop, batched over all requests. It knows nothing of Ray or HTTP and touches no tensor."""

import logging
import secrets
import time
from collections import deque
from dataclasses import replace

from ..config import EngineConfig
from ..errors import RequestError
from ..pair import resolve
from ..request import Delta, Request, RequestLimits
from ..steps.reports import Learning
from ..steps.results import PendingResult, StepResult
from ..workers.group import Workers
from ..workers.shapes import round_shapes
from .admission import Admitter
from .executor import Executor, LocalExecutor
from .prefixes.cache import PrefixCache
from .scheduler import ScheduledStep, Scheduler
from .sequences import Sequence
from .timekeeper import Timekeeper
from .tree_size import TreeSizer
from .warm_up import time_prefills, time_rounds, warm_prefill

USELESS_BELOW = 1.15  # tokens a round
_ROUNDS_TO_JUDGE = 48
_POLL_SECONDS = 0.002
log = logging.getLogger(__name__)


class Engine:
    """Call `add`, then `step` while `busy`. One thread at a time may use it."""

    def __init__(self, config: EngineConfig, *, _executor: Executor | None = None) -> None:
        executor = _executor or LocalExecutor(Workers.load(resolve(config)))
        self._executor = executor
        pair = executor.pair
        speculation, capacity, arithmetic = pair.speculation, pair.capacity, pair.numerics.arithmetic
        shapes = round_shapes(pair.target.stack, speculation, capacity, arithmetic, on_gpu=executor.on_gpu)
        self.limits = RequestLimits(
            pair.target.stack.vocab_size,
            executor.size.max_model_len,
            pair.target.eos_token_ids,
            max(shapes.batches),
            pair.config.tokenizer_source,
            pair.vision(),
        )
        if pair.target.vision and not self.limits.vision:
            log.warning("%s has no vision tower, or a quantised one, so it serves text alone", pair.config.model)
        warm_prefill(executor)
        round_seconds = time_rounds(executor, shapes) if len(shapes.choices) > 1 or shapes.riding else {}
        self._sizer = TreeSizer(shapes, round_seconds)
        prefills = time_prefills(executor, shapes)
        self._cache = PrefixCache(
            capacity, speculation.method, executor.size.pages, executor.storage, pair.config.step_timeout
        )
        self._admitter = Admitter(capacity, arithmetic, self._cache, executor.restored, self.limits.vision)
        self._scheduler = Scheduler(
            speculation, capacity, arithmetic, self._admitter, self._cache, shapes, self._sizer, prefills
        )
        self._timekeeper = Timekeeper()
        self._in_flight: deque[tuple[ScheduledStep, PendingResult]] = deque()
        self.learns = speculation.learned_head is not None
        self._learning = Learning()
        if self.learns or (pair.drafter and pair.drafter.learnt):
            self._take_report()
        self._round_ended: float | None = None  # set only while rounds follow each other
        # The first drafted rounds' lengths; None once they are judged, or if there is no drafter to judge.
        self._drafted: list[int] | None = None if speculation.method.copies_alone else []

    @property
    def busy(self) -> bool:
        return bool(len(self._admitter) or self._in_flight or self._cache.busy)

    def counts(self) -> dict[str, int]:
        """Running and waiting requests, free slots, totals of steps and preemptions, and the cache's use."""
        counts = self._admitter.counts() | self._scheduler.counts() | self._cache.counts()
        if self.learns:
            names = ("rounds", "heads", "served_tokens", "plain_tokens")
            counts |= {f"learning_{name}": getattr(self._learning, name) for name in names}
        return counts

    def add(self, request: Request) -> None:
        """Raises RequestError, and changes nothing, if the request cannot be served."""
        prompt = self.limits.check(request)
        if request.id in self._admitter:
            raise RequestError("id", f"{request.id!r} is in use; give each request its own")
        tokens = list(request.prompt_token_ids)
        sampling = request.sampling
        limit = len(tokens) + sampling.max_tokens if sampling.max_tokens else self.limits.max_model_len
        seed = secrets.randbits(63) if sampling.seed is None else sampling.seed % 2**63
        keys = self._cache.keys(tokens, prompt, request)
        self._admitter.add(Sequence(request, tokens, keys, limit, seed, self.limits.stop_tokens(sampling)))
        self._timekeeper.arrived(request.id)

    def abort(self, request_id: str) -> None:
        """Free the request's slot and pages. An unknown or finished id is ignored."""
        self._admitter.remove(request_id)
        self._timekeeper.left(request_id)

    def step(self) -> list[Delta]:
        """Finish one step, and return its new tokens. Some steps only move cached prefixes."""
        self.follow_free_memory()
        self._admitter.poll()
        self._submit_ahead()
        if not self._in_flight:
            if self.busy:  # with work on other threads
                time.sleep(_POLL_SECONDS)
            return []
        step, pending = self._in_flight.popleft()
        result = pending()
        self._cache.moved(step.plan.moves)
        now = time.perf_counter()
        if step.plan.nodes:
            self._learn_from_round(step, result, now)
        deltas = self._timekeeper.ended(step, result, self._scheduler.record(step, result))
        is_round = step.plan.nodes and not step.plan.spans
        self._round_ended = now if is_round and len(self._admitter) else None
        return [self._without_hints(delta, step) for delta in deltas]

    def reset_prefix_cache(self) -> None:
        """Empty every tier. Running requests go on. The engine is `busy` until the workers have been told."""
        self._cache.clear()

    def follow_free_memory(self) -> None:
        """Become `busy` if the prefix cache must give host memory back. Each step looks too; call it while idle."""
        self._cache.follow_free_memory()

    def learn(self) -> bool:
        """Take one short step of learning the drafter's head. Returns whether more are due; none are while `busy`."""
        if self.busy or not self.learns:
            return False
        self._take_report()
        return self._learning.has_work

    def _take_report(self) -> None:
        self._learning = self._executor.learn()
        if self._learning.news:
            log.info(self._learning.news)
        if self._learning.warning:
            log.warning(self._learning.warning)

    def _without_hints(self, delta: Delta, step: ScheduledStep) -> Delta:
        """A learnt head's wrong guesses can quote what it has learnt, so only its one tenant may see them."""
        if delta.tree is None:
            return delta
        requests = (one.sequence.request for one in step.owners if one)
        tenant = next(request.tenant for request in requests if request.id == delta.request_id)
        return delta if self._learning.tenants <= {tenant} else replace(delta, tree=delta.tree.accepted())

    def _submit_ahead(self) -> None:
        """Keep later steps queued, so that the device works while the host reads a result."""
        while len(self._in_flight) <= self._executor.lookahead and (step := self._scheduler.plan()):
            self._timekeeper.submitted()
            self._in_flight.append((step, self._executor.submit(step.plan)))
            self._scheduler.submitted(step)
            if step.plan.spans:
                self._round_ended = None  # launching a prefill holds up the host, which would spoil a round's time

    def _learn_from_round(self, step: ScheduledStep, result: StepResult, now: float) -> None:
        plan = step.plan
        # A request that set its own tree size says nothing about this one.
        paths = [
            outcome.path
            for one, outcome in zip(step.owners, result, strict=True)
            if outcome.path and one and not one.nodes
        ]
        if plan.nodes > 1 and paths:
            self._sizer.observe(plan.nodes, paths)
            self._judge_drafter(paths)
        if self._round_ended and not plan.spans:
            self._sizer.observe_time(len(plan.tree_slots), plan.nodes, now - self._round_ended)

    def _judge_drafter(self, paths: list[list[int]]) -> None:
        """A wrong drafter leaves the text right, so nothing else would show it."""
        if self._drafted is None:
            return
        self._drafted += map(len, paths)
        if len(self._drafted) >= _ROUNDS_TO_JUDGE:
            mean = sum(self._drafted) / len(self._drafted)
            self._drafted = None
            config = self._executor.pair.config
            if mean < USELESS_BELOW and config.load_format != "dummy":
                log.warning(
                    "the drafter gives only %.2f tokens a round, so it is probably not this model's or has wrong taps; "
                    "the text is unaffected. Run `coppice doctor` with the same --model and --drafter%s",
                    mean,
                    ". If that finds no fault, try without drafter_head" if config.drafter_head else "",
                )
