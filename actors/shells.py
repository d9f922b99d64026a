"""The actors: each holds workers, and the mailboxes through which trees and features pass."""

import logging
import os
from collections import deque
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import ray
import torch

from coppice.config import EngineConfig
from coppice.devices import choose_device
from coppice.link.member import Member, Timing
from coppice.pair import Pair
from coppice.progress import show_progress
from coppice.steps.moves import Shard
from coppice.steps.plan import StepPlan
from coppice.steps.reports import CacheSize, Learning, MemoryReport
from coppice.steps.results import PendingResult, StepResult
from coppice.workers import constraints
from coppice.workers.drafters.formats import Tokens
from coppice.workers.group import Workers, load_drafter
from coppice.workers.kernel_check import check_kernels
from coppice.workers.sample_answers import SampleAnswer, sample_answers
from coppice_kernels.layouts import TREE

from .mailboxes import Address, Mailbox, Ticket, driver_files

_MOST_THREADS = 16
_TRIAL_WORDS = 256
log = logging.getLogger(__name__)


class _Shell:
    def __init__(self) -> None:
        show_progress()
        self._driver_files: set[Path] = set()

    def claim_device(self, config: EngineConfig) -> None:
        """An actor that Ray gave no GPU can still see them all, and must not take one."""
        self.device = choose_device(config) if ray.get_gpu_ids() else torch.device("cpu")
        torch.zeros(1, device=self.device).item()  # makes the CUDA context, which later calls have no time for
        if self.device.type == "cpu":
            if ray.get_gpu_ids():
                log.warning("Ray assigned a GPU, but torch %s cannot use it; running on CPU", torch.__version__)
            here = ray.get_runtime_context().get_node_id()
            cpus = next(node["Resources"].get("CPU", 1) for node in ray.nodes() if node["NodeID"] == here)
            threads = max(int(cpus) // config.tensor_parallel_size, 1)
            torch.set_num_threads(min(threads, _MOST_THREADS))  # Ray sets 1

    def set_environment(self, variables: Mapping[str, str]) -> None:
        os.environ.update(variables)

    def whereabouts(self) -> dict[str, Any]:
        group = ray.util.get_current_placement_group()
        return {
            "pid": os.getpid(),
            "device": self.device.type,
            "gpu_ids": [str(gpu) for gpu in ray.get_gpu_ids()],
            "placement_group": group and group.id.hex(),
        }

    def open_outbox(self, kind: type[Mailbox], words: int) -> tuple[Address, Ticket]:
        """Its first post is a trial, which the reader checks."""
        earlier_files = driver_files()
        self._outbox = kind(words, self.device)
        self._driver_files |= driver_files() - earlier_files
        return self._outbox.address, self._outbox.post(self._trial())

    def open_inbox(self, kind: type[Mailbox], address: Address, trial: Ticket) -> None:
        earlier_files = driver_files()
        self._inbox = kind(address.words, self.device, address.handles)
        self._driver_files |= driver_files() - earlier_files
        arrived = self._inbox.fetch(trial)
        if arrived is None or not torch.equal(arrived, self._trial()):
            raise RuntimeError("what one actor wrote to shared memory did not reach the other")

    def _trial(self) -> torch.Tensor:
        return torch.arange(_TRIAL_WORDS, dtype=torch.int32, device=self.device)

    def unlink_driver_files(self) -> None:
        """Both actors have them open by now, so their names are not needed."""
        for file in self._driver_files:
            file.unlink(missing_ok=True)


class TargetActor(_Shell):
    def join(self, config: EngineConfig, rank: int, meeting_file: str) -> None:
        # Twice the timeout, so that the router's own wait ends first. Its error can name the missing rank.
        self._member = Member(rank, config.tensor_parallel_size, self.device, meeting_file, 2 * config.step_timeout)

    def try_way(self, way: str) -> Timing | str:
        return self._member.try_way(way)

    def use_way(self, way: str) -> None:
        self._member.use_way(way)

    def load(self, pair: Pair) -> None:
        self._workers = Workers.load(
            pair, self.device, self._member.ranks, with_drafter=pair.config.placement == "fused"
        )
        check_kernels(self._workers.target, self._workers.drafter)
        self._launched: deque[PendingResult] = deque()  # the steps whose results have not been asked for
        constraints.load_vocabulary(pair)

    def is_compiled(self, grammar: str) -> bool:
        return constraints.is_compiled(self._workers.target.pair, grammar)

    def memory(self) -> list[MemoryReport]:
        return self._workers.memory()

    def allocate(self, size: CacheSize) -> None:
        self._workers.allocate(size)

    def shards(self) -> list[Shard]:
        return self._workers.shards()

    def restored(self, number: int) -> Collection[str] | None:
        return self._workers.restored(number)

    def learn(self) -> Learning:
        return self._workers.learn()

    def sample_answers(self) -> list[SampleAnswer]:
        answers = sample_answers(self._workers.target)
        return answers if self._member.ranks.rank == 0 else []

    def compare_formats(self, answers: list[SampleAnswer]) -> Tokens:
        assert self._workers.drafter
        return self._workers.drafter.compare_formats(answers)

    def use_int8(self) -> None:
        assert self._workers.drafter
        self._workers.drafter.use_int8()

    def mailbox_words(self) -> tuple[int, int]:
        """The sizes of the mailboxes for features and for trees. Each holds the largest step's."""
        target = self._workers.target
        features = target.feature_rows * target.feature_width
        return max(features, _TRIAL_WORDS), max(target.round_rows * TREE.FIELDS, _TRIAL_WORDS)

    def launch(self, plan: StepPlan) -> None:
        """Queue a step that takes nothing from a drafter actor. Ranks other than 0 get the tree from rank 0."""
        result = self._workers.submit(plan)
        if self._member.ranks.rank == 0:
            self._launched.append(result)

    def verify(self, plan: StepPlan, drafted: Ticket) -> Ticket:
        """Queue a step on rank 0, behind the drafter actor's part of it. The ticket is for its features."""
        tree = self._inbox.fetch(drafted)
        if tree is not None:
            tree = tree.clone()  # a traced request reads it after the mailbox has been used again
        result, features = self._workers.verify(plan, tree)
        self._launched.append(result)
        return self._outbox.post(features)

    def result(self, _launched: Ticket | None) -> StepResult:
        """Wait for the oldest step. It is given what its launch returned, so that a failure there is raised."""
        return self._launched.popleft()()


class DrafterActor(_Shell):
    def load(self, pair: Pair) -> None:
        self._worker = load_drafter(pair, self.device)
        check_kernels(self._worker)

    def memory(self) -> list[MemoryReport]:
        return [self._worker.memory()]

    def allocate(self, size: CacheSize) -> None:
        self._worker.allocate(size)

    def shards(self) -> list[Shard]:
        return [self._worker.mover.shard]

    def restored(self, number: int) -> Collection[str] | None:
        return self._worker.mover.restored(number)

    def learn(self) -> Learning:
        return self._worker.learn()

    def compare_formats(self, answers: list[SampleAnswer]) -> Tokens:
        return self._worker.compare_formats(answers)

    def use_int8(self) -> None:
        self._worker.use_int8()

    def draft(self, plan: StepPlan, *verified: Ticket) -> Ticket:
        """Queue the absorbing of earlier steps' features, and then the draft. The ticket is for the tree, if any."""
        for ticket in verified:
            if (features := self._inbox.fetch(ticket)) is not None:  # a step of moves alone has none
                self._worker.absorb(features)
        return self._outbox.post(self._worker.step(plan))
