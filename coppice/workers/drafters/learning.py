"""A drafter's worker that records its rounds, and learns a head from them whenever it is given the time."""

import math
from collections.abc import Generator
from concurrent.futures import Future, ThreadPoolExecutor, wait

import torch
from torch import Tensor

from ...errors import ConfigError
from ...host_memory import check_fits, container_memory
from ...models.heads import ParentHead
from ...models.vocabulary import Vocabulary
from ...pair import Pair
from ...steps.plan import StepPlan
from ...steps.reports import CacheSize, Learning
from ...weights.sources import Checkpoint
from ..learning.examples import Layout
from ..learning.folder import LearnedFolder, tenants_of
from ..learning.learner import Learner, Trial
from ..learning.recorder import Recorder
from ..needs import Needs, learner_bytes
from .sources.parent_head import ParentSource
from .sources.source import Draft, Source
from .sources.weaver import WeaverSource
from .worker import DrafterWorker

_MOST_STORED_BYTES = 2**31
_SHARE_OF_MEMORY = 1 / 16
_SAVE_POLL_SECONDS = 0.01


def _store_bytes(gib: float | str) -> int:
    check_fits("learn_store_gb", gib)
    if gib == "auto":
        return min(_MOST_STORED_BYTES, int(_SHARE_OF_MEMORY * container_memory().limit))
    return int(float(gib) * 2**30)


class LearningWorker(DrafterWorker):
    """Until a head has won a trial, it takes no part.

    Beside a Weaver head, it drafts and its rounds are recorded only while that one rests, so it costs Weaver's nothing.
    """

    def __init__(self, pair: Pair, device: torch.device, vocabulary: Vocabulary | None = None) -> None:
        assert pair.speculation.learned_head
        kept_in = pair.config.learned_dir
        self._folder = LearnedFolder(kept_in, pair.folder("drafter")) if kept_in and device.type != "meta" else None
        super().__init__(pair, device, vocabulary)
        self._learned = pair.speculation.learned_head
        self._store_bytes = _store_bytes(pair.config.learn_store_gb)
        self.head = next(source for source in self.sources if isinstance(source, ParentSource))
        self._weaver = next((source for source in self.sources if isinstance(source, WeaverSource)), None)
        if self.spec.head is None:
            self.rest(self.head, math.inf)
        if self._folder and self._folder.head_file.exists():
            self._load_saved_head(self._folder)
        self._layout = Layout(self.spec, self._learned, pair.speculation.deepest + 1)
        self._training: Generator[None, None, Trial] | None = None
        self._saver = ThreadPoolExecutor(1, "save-head")
        self._saving: Future[None] | None = None

    @property
    def in_use(self) -> tuple[Source, ...]:
        sources = super().in_use
        return tuple(one for one in sources if one is not self.head) if self._weaver in sources else sources

    def _load_saved_head(self, folder: LearnedFolder) -> None:
        try:
            saved = ParentHead(Checkpoint(folder.head_file, self.device, self.dtype), self.spec, self._learned)
            if not all(tensor.isfinite().all() for tensor in saved.parameters()):
                raise ConfigError(f"{folder.head_file} holds numbers that are not finite")
        except ConfigError as error:
            warning = f"the head in learned_dir is not used, and will be learnt again: {error}"
            self._progress = self._progress._replace(warning=warning)
        else:
            self.head.model.load_state_dict(saved.state_dict())
            self.head.take_new_weights()
            self.rest(self.head, 0)
            when = "whenever the Weaver head is dropped, " if self._weaver else ""
            news = f"{when}drafting with the head that was learnt before, {folder.head_file}"
            self._progress = Learning(tenants=tenants_of(folder.head_file), news=news)

    def needs(self) -> Needs:
        needs = super().needs()
        kept, passing = learner_bytes(self.pair, self.head.model, self.dtype)
        records = self.null_slot * self._layout.round.itemsize
        return needs._replace(states=needs.states + kept + records, working=max(needs.working, passing))

    def allocate(self, size: CacheSize) -> None:
        self._records = torch.zeros(self.null_slot, self._layout.round.itemsize, dtype=torch.uint8, device=self.device)
        super().allocate(size)
        # So that no request waits when the learnt head first takes part.
        self.capture(tuple(source for source in self.sources if source is not self._weaver))

        self._recorder = Recorder(self._layout, self._store_bytes)
        self._learner: Learner | None = None
        try:
            self._learner = Learner(self.head.model, self.vocabulary, self._recorder.training, self._recorder.held_out)
            if self.device.type == "cuda":
                self._learner.warm_up(self._layout.row)
        except Exception as error:
            self._give_up(error)
        self.release_cached()

    def step(self, plan: StepPlan) -> Tensor | None:
        is_recorded = plan.nodes > 1 and self._weaver not in self.in_use
        trees = super().step(plan)
        if self._learner and plan.admissions:
            self._recorder.admit(plan.admissions)
        if self._learner and plan.tree_slots:
            self._recorder.record(plan.tree_slots, self._records[: len(plan.tree_slots)] if is_recorded else None)
        return trees

    def _take_turn(self, source: Source, draft: Draft) -> None:
        super()._take_turn(source, draft)
        if source is self.sources[0] and self._weaver not in draft.sources:
            records = self._records[: len(draft.history.slots)]
            self._layout.pack(records, draft.block.hidden, self.head.evidence(draft), draft.history)

    def learn(self) -> Learning:
        """Whatever goes wrong here ends the learning, and leaves the drafts as they were."""
        try:
            has_work = self._learner is not None and self._learn(self._learner)
        except Exception as error:
            self._give_up(error)
            has_work = False
        self.audit.settle()
        plain, served = self.audit.totals
        progress = self._progress._replace(rounds=self._recorder.rounds, served_tokens=served, plain_tokens=plain)
        self._progress = progress._replace(news="", warning="")
        return progress._replace(has_work=has_work)

    def _learn(self, learner: Learner) -> bool:
        self._recorder.settle()
        if self._recorder.failure:
            raise self._recorder.failure
        if self._training is None and (updates := learner.due_updates()):
            self._training = learner.train(updates)
        is_saving = self._is_saving()
        if self._training is None:
            return is_saving
        try:
            next(self._training)
        except StopIteration as end:
            self._training = None
            if end.value.won:
                self._use_new_head(end.value)
        if self.device.type == "cuda":
            torch.cuda.synchronize()  # or short steps would pile up before a request
        return True

    def _use_new_head(self, trial: Trial) -> None:
        self.head.take_new_weights()
        self.rest(self.head, 0)
        news = (
            f"drafting with a better head, after {self._recorder.rounds} rounds: it finds held-out tokens "
            f"{math.exp(trial.old_loss - trial.new_loss):.2f} times as likely"
        )
        plain, served = self.audit.totals
        if plain:
            news += f"; recent rounds gave {served / plain:.2f} times the tokens of plain DDTree"
        tenants = self._progress.tenants | self._recorder.tenants
        self._progress = self._progress._replace(heads=self._progress.heads + 1, tenants=tenants, news=news)
        if self._folder:
            tensors = {name: tensor.to("cpu", copy=True) for name, tensor in self.head.model.stored()}
            self._saving = self._saver.submit(self._folder.save, self._learned, tensors, tenants)

    def _is_saving(self) -> bool:
        """A save that has failed is reported, and the next head's is tried all the same."""
        if self._saving and wait([self._saving], timeout=_SAVE_POLL_SECONDS).done:
            if error := self._saving.exception():
                self._progress = self._progress._replace(warning=f"the head was not saved in learned_dir: {error}")
            self._saving = None
        return self._saving is not None

    def _give_up(self, error: Exception) -> None:
        self._learner = self._training = None
        warning = f"learning has stopped until the next start, and serving goes on: {type(error).__name__}: {error}"
        self._progress = self._progress._replace(warning=warning)
