"""`coppice train`, phase by phase: from prompt files to a drafter folder."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ..devices import choose_device
from ..errors import ConfigError
from ..models.dflash import DFlash
from ..models.drafter_spec import DrafterSpec, misfit, read_drafter
from ..models.shards import Ranks
from ..pair import Pair, check_weights, resolve
from ..weights.sources import RandomWeights
from . import data
from .answers import Answer
from .cards import card_sizes, fewest_ranks, free_memory, target_bytes
from .checkpoints import Origin, origin_of, saved_origin, sizes_to_read
from .config import TrainConfig
from .export import described
from .features import is_long
from .measuring import MEASURED_NODES, tokens_per_round
from .output import Output
from .recording import Recording, record
from .student import Student, inherits_head, taps_for
from .trainer import Trainer

_LARGE_TARGET = 0.25  # of a card: a larger one leaves too little beside it, and takes most of a step's time
_DISK_BYTES_A_WEIGHT = 26  # two checkpoints, each with the weights, the best ones and their momentum; and the result
log = logging.getLogger(__name__)


class Job(NamedTuple):
    config: TrainConfig
    pair: Pair
    output: Output
    conversations: list[list[Answer]]  # one prompt's answers count as one too
    held_out: list[list[Answer]]
    origin: Origin
    recording: Recording | None = None  # of the features of both

    @property
    def answers(self) -> list[Answer]:
        """Those that are learnt, and then those that are held out."""
        return list(chain(*self.conversations, *self.held_out))


def _resolve(config: TrainConfig) -> tuple[TrainConfig, Pair]:
    """With the number of ranks settled."""
    speculation = "tree" if config.drafter else "off"
    pair = resolve(config.engine(speculation=speculation, **config.start))
    if pair.drafter and pair.drafter.head and pair.drafter.head.kind != "parent":
        raise ConfigError(f"drafter {config.drafter} is a DFlash2 or DSpark one; start from a plain DFlash drafter")
    if pair.drafter and pair.drafter.quantisation and not config.freeze_drafter:
        raise ConfigError(f"drafter {config.drafter} is quantised; give its 16-bit release, or set freeze_drafter")
    cards = card_sizes(pair.config)
    ranks = config.tensor_parallel_size or fewest_ranks(pair, cards)
    for name, count in (("tensor_parallel_size", ranks), ("workers", config.workers)):
        if cards and count > len(cards):
            raise ConfigError(f"{name} is {count} and this machine has {len(cards)} GPUs; lower it")
    if ranks > 1:
        log.info("the target is shared among %d ranks", ranks)
    config = replace(config, tensor_parallel_size=ranks)
    return config, pair.with_config(replace(pair.config, tensor_parallel_size=ranks))


def _check_models(config: TrainConfig, pair: Pair, spec: DrafterSpec) -> None:
    """Fail before any slow work. `spec` is that of the drafter to be written."""
    if problem := misfit(spec, pair.target):
        raise ConfigError(f"the drafter would not fit {config.model}: {problem}; change taps or mask_token_id")
    check_weights(pair)  # here, since a rank's download would have a time limit
    given = pair.drafter
    if not given:
        return
    drafter = DFlash(pair.drafter_weights(torch.device("meta"), torch.bfloat16), given)
    if drafter.output or drafter.embedding is not None:
        raise ConfigError(f"drafter {config.drafter} has its own embedding or head; start from a plain DFlash one")
    if (given.head or given.weaver) and not inherits_head(config, given, spec):
        outcome = "a new one is trained" if spec.head or spec.own_weaver else "both drafters are measured without one"
        log.warning("warning: head or head_rank differs from the head of %s, so %s", config.drafter, outcome)
    elif given.weaver and given.weaver.depths < spec.depths:
        raise ConfigError(
            f"the Weaver head scores {given.weaver.depths} depths (K) and the drafter has {spec.depths}; "
            "give a head that was trained for it, or train a new one"
        )


def _gather(config: TrainConfig, pair: Pair, prompt_files: Sequence[Path], logs: Sequence[Path], output: Output) -> Job:
    values = described(config, pair, config.mask_token_id or 0)
    output.write_config(values)
    saved = saved_origin(output.checkpoint)
    sizes = sizes_to_read(logs, saved)
    prompts, groups = data.read_files(config, pair.target, prompt_files, logs, sizes)
    _check_models(config, pair, read_drafter(output.candidate))
    learnt, held_out = data.split(config, groups + data.answered(config, pair.target, prompts, output.training))
    answers = list(chain(*learnt, *held_out))
    if config.mask_token_id is None and not config.drafter:
        values = described(config, pair, data.unused_token(config, answers, pair.target.stack.vocab_size))
        output.write_config(values)
    origin = origin_of(config, values, answers, sizes)
    if saved:
        saved.require(origin, output.checkpoint)
        for path, size in zip(logs, sizes, strict=True):
            if size and path.stat().st_size > size:
                log.info("%s has grown since this run began; only what it held then is used", path)
    return Job(config, pair, output, learnt, held_out, origin)


def _choose_recording(job: Job) -> Recording | None:
    """None if the features are to be computed at each step."""
    config = job.config
    if config.features == "live":
        return None
    cards = card_sizes(job.pair.config)
    is_needed = config.features == "recorded" or job.pair.config.tensor_parallel_size > 1
    if not (
        is_needed or (cards and target_bytes(job.pair) > _LARGE_TARGET * cards[0]) or any(map(is_long, job.answers))
    ):
        return None
    spec = read_drafter(job.output.candidate)
    recording = Recording(job.output.features, job.pair, taps_for(spec, job.pair), job.answers)
    needed = recording.nbytes
    if not (config.freeze_drafter or job.output.checkpoint.exists()):
        drafter = DFlash(RandomWeights(torch.device("meta"), torch.float32), spec)
        needed += _DISK_BYTES_A_WEIGHT * sum(weight.numel() for weight in drafter.parameters())
    if needed <= (room := recording.room()):
        return recording
    problem = (
        f"the features of {recording.tree.rows} tokens and the checkpoints need {needed / 2**30:.1f} GiB, "
        f"and output {job.output.path} has room for {room / 2**30:.1f}"
    )
    if is_needed:
        raise ConfigError(f"{problem}; choose an output on a larger disk, or give less to learn from")
    log.warning("warning: %s, so the target runs again at each step, which is slower and takes more memory", problem)
    return None


def optimise(job: Job, ranks: Ranks | None = None) -> None:
    """One worker's part. Rank 0 writes the candidate, unless training diverged."""
    config = job.config
    ranks = ranks or Ranks()
    device = choose_device(job.pair.config)
    try:
        student = Student(config, job.pair, read_drafter(job.output.candidate), device, job.answers, job.recording)
        trainer = Trainer(config, student, job.output.checkpoint, ranks, job.origin)
        has_result = trainer.run(job.conversations, job.held_out)
    except torch.OutOfMemoryError:
        fix = "lower anchors or max_model_len" if job.recording else "set features to recorded, or raise accumulate"
        raise ConfigError(
            f"a training step does not fit in the GPU's free memory; stop what else uses it, {fix}"
        ) from None
    if ranks.rank == 0 and has_result:
        job.output.write_candidate(config, job.pair, student)


def _measure(job: Job, **drafter: Any) -> float:
    figure = tokens_per_round(job.config, job.held_out, **drafter)
    free_memory()
    return figure


def _judge(job: Job, before: float | None) -> str | None:
    """What is wrong with the candidate, if anything. `before` is what the starting drafter gave."""
    if not job.output.has_candidate:
        return "training diverged"
    if not job.held_out:
        return None
    after = _measure(job, drafter=str(job.output.candidate))
    change = f"{after:.2f} tokens a round" + ("" if before is None else f" after training and {before:.2f} before,")
    log.info("held out: %s with %d nodes", change, MEASURED_NODES)
    if before is not None and after < before:
        return f"at its best step the drafter gives {after:.3f} tokens a round, and it began with {before:.3f}"
    return None


def train(
    config: TrainConfig,
    prompt_files: Sequence[Path],
    logs: Sequence[Path],
    folder: Path,
    run: Callable[[Job], None] = optimise,
) -> None:
    config, pair = _resolve(config)
    output = Output(folder.absolute())
    with output.claimed():
        job = _gather(config, pair, prompt_files, logs, output)
        tokens = sum(answer.output_length for answer in chain(*job.conversations))
        log.info("training on %d answer tokens; %d answers are held out", tokens, sum(map(len, job.held_out)))
        job = job._replace(recording=_choose_recording(job))
        before = None
        if config.drafter:
            before = _measure(job, **config.start)
            log.info("held out: %.2f tokens a round with %d nodes before training", before, MEASURED_NODES)
        if job.recording:
            record(job.recording)
            free_memory()
        run(job)
        free_memory()
        if fault := _judge(job, before):
            output.checkpoint.unlink(missing_ok=True)
            raise ConfigError(f"{fault}, so no drafter was written; lower learning_rate, or give more to learn from")
        output.publish()
    log.info("wrote %s", output.path)
