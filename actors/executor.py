"""The executor that runs steps on actors."""

import logging
import tempfile
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import ray
import torch
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from coppice.link.trial import Ask, Link, LinkError, advice, connect
from coppice.pair import Pair
from coppice.steps.moves import all_restored
from coppice.steps.plan import StepPlan
from coppice.steps.reports import Learning
from coppice.steps.results import PendingResult
from coppice.workers.drafters.formats import Tokens, in_format, needs_int8
from coppice.workers.memory import size_cache
from coppice.workers.offload.storage import Storage, prepare_tiers

from .faults import StalledError, wait_for_all
from .mailboxes import GpuMailbox, HostMailbox, Mailbox
from .placement import Place, Placement
from .shells import DrafterActor, TargetActor
from .transports import Actors, ByRefs, rank_name

_START_SECONDS = 1800  # imports, and compiling kernels with a cold cache
_JOIN_SECONDS = 120  # it compiles a kernel
log = logging.getLogger("coppice.actors")


def _start(shell: type, group: Any, place: Place) -> Any:
    strategy = PlacementGroupSchedulingStrategy(group, placement_group_bundle_index=place.bundle)
    return (
        ray.remote(shell)
        .options(num_cpus=0, num_gpus=place.gpus, scheduling_strategy=strategy, enable_task_events=False)
        .remote()
    )


class RayExecutor:
    """The actors end with the process that made this, or when it is collected."""

    def __init__(self, pair: Pair, placement: Placement, group: Any) -> None:
        prepare_tiers(pair.config)  # before the minutes of loading
        self.pair = pair
        config = pair.config
        self._placement = placement
        self._group = group
        self._actors = Actors([], None, config.step_timeout)
        self._start_seconds = max(config.step_timeout, _START_SECONDS)
        self._meeting_files: list[Path] = []
        self._restore_questions: dict[str, Any] = {}  # the calls that are still unanswered
        self.link: Link | None = None  # if it was tried
        try:
            self._start_actors()
            if config.tensor_parallel_size > 1 and (self.on_gpu or config.link != "auto"):
                self.link = connect(self._start_ranks, config.link, config.tensor_parallel_size, self.on_gpu)
                log.info("between the ranks, %s", self.link)
                if self.link.stalled:
                    log.warning("%s", advice(self.link))
            else:
                wait_for_all(self._join(), "joining the other ranks", config.step_timeout)
            log.info("loading the weights")
            self._on_all("load", pair)
            if needs_int8(pair, torch.device("cuda" if self.on_gpu else "cpu"), self._compare_formats):
                self._on_drafter("use_int8")
                self.pair = in_format(pair, "int8")
            if self._actors.drafter:  # before the cache is sized, which thus counts the mailboxes' memory
                self._connect(share_gpu=self._places["drafter"]["gpu_ids"] == self._places[rank_name(0)]["gpu_ids"])
            self.size = size_cache(pair, [report for reports in self._on_all("memory") for report in reports])
            if self.on_gpu:
                log.info("compiling kernels and capturing graphs; the first start takes a few minutes")
            self._on_all("allocate", self.size, seconds=self._start_seconds)
            self.storage = Storage(config, [shard for shards in self._on_all("shards") for shard in shards])
            self._on_all("unlink_driver_files", seconds=self._start_seconds)
        except BaseException:
            self._kill_actors()
            raise
        finally:
            for file in self._meeting_files:
                file.unlink(missing_ok=True)
        self._transport = ByRefs(self._actors)
        self.lookahead = self._transport.lookahead

    def _start_actors(self) -> None:
        config = self.pair.config
        ranks = [_start(TargetActor, self._group, place) for place in self._placement.ranks]
        drafter = None
        if place := self._placement.drafter:
            drafter = _start(DrafterActor, self._group, place)
        self._actors = Actors(ranks, drafter, config.step_timeout)
        self._on_all("claim_device", config, seconds=self._start_seconds)
        places = self._on_all("whereabouts", seconds=self._start_seconds)
        self._places = dict(zip(self._actors.by_name(), places, strict=True))
        self._actors.pids = {name: place["pid"] for name, place in self._places.items()}
        self.on_gpu = self._places[rank_name(0)]["device"] == "cuda"
        self._actors.on_gpu = self.on_gpu

    def _kill_actors(self) -> None:
        for actor in self._actors.by_name().values():  # one that hangs would outlive its handle
            ray.kill(actor)

    def _join(self) -> dict[str, Any]:
        file = Path(tempfile.gettempdir(), f"coppice-ranks-{uuid.uuid4().hex}")
        self._meeting_files.append(file)
        ranks = enumerate(self._actors.ranks)
        return {rank_name(i): rank.join.remote(self.pair.config, i, str(file)) for i, rank in ranks}

    def _start_ranks(self, environment: Mapping[str, str]) -> Ask:
        """For `connect`. Actors that have not met yet count as new."""
        if self._meeting_files:
            self._kill_actors()
            self._start_actors()
        self._on_all("set_environment", environment, seconds=self._start_seconds)
        wait_for_all(self._join(), "joining the other ranks", max(self.pair.config.step_timeout, _JOIN_SECONDS))
        return self._ask_ranks

    def _ask_ranks(self, method: str, way: str, seconds: float) -> list[Any]:
        calls = {rank_name(i): getattr(rank, method).remote(way) for i, rank in enumerate(self._actors.ranks)}
        try:
            return wait_for_all(calls, "a sum", seconds)
        except StalledError:
            raise LinkError(f"the ranks did not finish within {seconds:g} s") from None
        except ray.exceptions.RayTaskError as error:
            raise LinkError(str(error.cause).splitlines()[0]) from None
        except ray.exceptions.RayActorError:
            raise LinkError("a rank crashed") from None

    def _on_drafter(self, method: str, *arguments: Any) -> Any:
        """Or on the rank that holds the drafter's worker."""
        name = "drafter" if self._actors.drafter else rank_name(0)
        return wait_for_all(
            {name: getattr(self._actors.by_name()[name], method).remote(*arguments)}, f"`{method}`", None
        )[0]

    def _compare_formats(self) -> Tokens:
        log.info("comparing the drafter in int4 with the exact one, once for this pair")
        calls = {rank_name(i): rank.sample_answers.remote() for i, rank in enumerate(self._actors.ranks)}
        answers, *_ = wait_for_all(calls, "answering sample prompts", self._start_seconds)
        return self._on_drafter("compare_formats", answers)

    def _connect(self, share_gpu: bool) -> None:
        """Give rank 0 and the drafter a mailbox each way: on their GPU if that can be, and else in host memory."""
        if self.on_gpu and share_gpu and self.pair.config.transport != "staged":
            try:
                self._open_mailboxes(GpuMailbox)
            except ray.exceptions.RayTaskError as error:
                log.warning("the actors cannot share GPU memory, which makes rounds slower: %s", error.cause)
            else:
                log.info("trees and hidden states pass through shared GPU memory")
                return
        self._open_mailboxes(HostMailbox)
        log.info("trees and hidden states pass through shared host memory")

    def _open_mailboxes(self, kind: type[Mailbox]) -> None:
        def answer(name: str, call: Any) -> Any:
            return wait_for_all({name: call}, "sharing memory", _START_SECONDS)[0]

        actors = self._actors.by_name()
        target = rank_name(0)
        feature_words, tree_words = answer(target, actors[target].mailbox_words.remote())
        for writer, reader, words in ((target, "drafter", feature_words), ("drafter", target, tree_words)):
            address, trial = answer(writer, actors[writer].open_outbox.remote(kind, words))
            answer(reader, actors[reader].open_inbox.remote(kind, address, trial))

    def _calls(self, method: str, *arguments: Any) -> dict[str, Any]:
        return {name: getattr(actor, method).remote(*arguments) for name, actor in self._actors.by_name().items()}

    def _on_all(self, method: str, *arguments: Any, seconds: float | None = None) -> list[Any]:
        return wait_for_all(self._calls(method, *arguments), f"`{method}`", seconds)

    def whereabouts(self) -> dict[str, dict[str, Any]]:
        """Each actor's process and device. Raises if one has died or does not answer."""
        calls = self._calls("whereabouts")
        return dict(zip(calls, self._actors.wait(calls, "`whereabouts`"), strict=True))

    def is_compiled(self, grammar: str) -> bool:
        """Whether every rank has the grammar ready. Those that do not start on it, beside their steps."""
        calls = {rank_name(i): rank.is_compiled.remote(grammar) for i, rank in enumerate(self._actors.ranks)}
        return all(self._actors.wait(calls, "`is_compiled`"))

    def restored(self, number: int) -> set[str] | None:
        """The question queues behind the actors' steps, so a later call picks up the answers."""
        calls = self._restore_questions = self._restore_questions or self._calls("restored", number)
        _, unanswered = ray.wait(list(calls.values()), num_returns=len(calls), timeout=0)
        if unanswered:
            return None
        self._restore_questions = {}
        return all_restored(self._actors.wait(calls, "`restored`"))

    def learn(self) -> Learning:
        name = "drafter" if self._actors.drafter else rank_name(0)
        return self._actors.wait({name: self._actors.by_name()[name].learn.remote()}, "`learn`")[0]

    def submit(self, plan: StepPlan) -> PendingResult:
        return self._transport.submit(plan)
