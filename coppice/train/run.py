"""`coppice train`, from prompt files to a drafter folder."""

import gc
import logging
import random
import shutil
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from ..devices import choose_device
from ..errors import ConfigError
from ..models.dflash import DFlash
from ..models.drafter_spec import misfit, read_drafter
from ..models.shards import Ranks
from ..models.weaver_spec import write_weaver
from ..offline import generate
from ..pair import Pair, check_weights, resolve
from ..request import SamplingParams
from ..text.prompts import read_prompts
from ..text.tokenizer import Tokenizer, has_tokenizer
from ..weights.config_file import ConfigFile
from ..weights.hub import HEAD_FILE, SMALL_FILES, fetch
from ..weights.sources import RandomWeights
from ..weights.writing import write_config, write_weights
from .answers import FEWEST_ANSWER_TOKENS, Answer, answer_prompts
from .cards import card_sizes, fewest_ranks, running_engine, target_bytes
from .config import LONGEST_CONVERSATION, LONGEST_PROMPTED, TrainConfig
from .conversations import read_conversations
from .export import drafter_config, with_head
from .features import is_long
from .recording import Recording, record
from .student import Student, inherits_head, taps_for
from .trainer import Trainer

_MOST_HELD_OUT = 128
_FEW_HELD_OUT = 16
_EVALUATION_NODES = 32
_MOST_TURNS_MEASURED = 4  # of each held-out conversation
_MOST_CONTEXT_MEASURED = 2**20  # tokens, in all
_MOST_ANSWER_MEASURED = 1024
_LARGE_TARGET = 0.25  # of a card: a larger one leaves too little beside it, and takes most of a step's time
_DISK_BYTES_A_WEIGHT = 26  # two checkpoints, each with the weights, the best ones and their momentum; and the result
_WEAVER_FILE = "head/weaver.pth"
log = logging.getLogger(__name__)


class Job(NamedTuple):
    config: TrainConfig
    pair: Pair
    output: Path
    conversations: list[list[Answer]]  # one prompt's answers count as one too
    held_out: list[list[Answer]]
    recording: Recording | None = None  # of the features of both

    @property
    def answers(self) -> list[Answer]:
        """Those that are learnt, and then those that are held out."""
        return list(chain(*self.conversations, *self.held_out))

    @property
    def checkpoint(self) -> Path:
        return self.output / "training" / "checkpoint.pt"


def _candidate(output: Path) -> Path:
    """Where the trained drafter waits until it has been measured."""
    return output / "training" / "candidate"


def distinct_prompts(config: TrainConfig, files: Sequence[Path], longest: int) -> list[list[int]]:
    tokenizer = cache(lambda: Tokenizer(config.model))
    distinct: dict[tuple[int, ...], None] = {}
    for file in files:
        read = [tuple(prompt.token_ids) for prompt in read_prompts(file, tokenizer)]
        fitting = [tokens for tokens in read if len(tokens) + FEWEST_ANSWER_TOKENS <= longest]
        before = len(distinct)
        distinct |= dict.fromkeys(fitting)
        used = len(distinct) - before
        text = f"{file}: using {used} of {len(read)} prompts"
        if used < len(fitting):
            text += f"; {len(fitting) - used} repeat others"
        if len(fitting) < len(read):
            text += f"; {len(read) - len(fitting)} leave no room in {longest} tokens, so raise max_model_len"
        log.info("%s", text)
    prompts = [list(tokens) for tokens in distinct]
    random.Random(0).shuffle(prompts)
    return prompts


def _unused_token(config: TrainConfig, answers: Sequence[Answer], vocab_size: int) -> int:
    """The rarest token in the data; among those, a special one if possible, and then the last."""
    counts = np.zeros(vocab_size, np.int64)
    for answer in answers:
        np.add.at(counts, answer.tokens, 1)
    special = set(Tokenizer(config.model).special_ids if has_tokenizer(config.model) else ())
    return max(np.flatnonzero(counts == counts.min()).tolist(), key=lambda token: (token in special, token))


def _prepare(config: TrainConfig, pair: Pair, output: Path) -> None:
    """Fail before any slow work."""
    if (output / "model.safetensors").exists():
        raise ConfigError(
            f"output {output} already holds model.safetensors; choose another folder, or delete that file"
        )
    if (output / "config.json").exists() and not (output / "training").is_dir():
        raise ConfigError(f"output {output} holds a config.json that training did not write; choose another folder")
    if pair.drafter and pair.drafter.head and pair.drafter.head.kind != "parent":
        raise ConfigError(f"drafter {config.drafter} is a DFlash2 or DSpark one; start from a plain DFlash drafter")
    if pair.drafter and pair.drafter.quantisation and not config.freeze_drafter:
        raise ConfigError(f"drafter {config.drafter} is quantised; give its 16-bit release, or set freeze_drafter")
    try:
        shutil.rmtree(_candidate(output), ignore_errors=True)
        _candidate(output).mkdir(parents=True)
        _describe(config, pair, output, config.mask_token_id or 0)
    except OSError as error:
        raise ConfigError(f"output {output} cannot be written: {error}") from None
    spec = read_drafter(_candidate(output))
    if problem := misfit(spec, pair.target):
        raise ConfigError(f"the drafter would not fit {config.model}: {problem}; change taps or mask_token_id")
    given = pair.drafter
    if given and (given.head or given.weaver) and not inherits_head(config, given, spec):
        outcome = "a new one is trained" if spec.head or spec.own_weaver else "both drafters are measured without one"
        log.warning("warning: head or head_rank differs from the head of %s, so %s", config.drafter, outcome)
    elif given and given.weaver and given.weaver.depths < spec.depths:
        raise ConfigError(
            f"the Weaver head scores {given.weaver.depths} depths (K) and the drafter has {spec.depths}; "
            "give a head that was trained for it, or train a new one"
        )


def _describe(config: TrainConfig, pair: Pair, output: Path, mask_token_id: int) -> None:
    if source := pair.config.drafter_source:
        values = ConfigFile(fetch("drafter", source, SMALL_FILES) / "config.json").values
    else:
        values = drafter_config(config, pair.target, mask_token_id)
    write_config(_candidate(output), with_head(config, values))


def _free_memory() -> None:
    """Of the engines and students that are done with. Ray Train's workers cannot use what this process has cached."""
    gc.collect()
    torch.cuda.empty_cache()


def _measured_answers(held_out: Sequence[Sequence[Answer]]) -> list[Answer]:
    """A few turns of each conversation, as far as their prefill takes minutes and not hours."""
    by_prompt: dict[bytes, Answer] = {}  # a prompt has an answer at each temperature, and the first counts
    context = 0
    for turns in held_out:
        for answer in turns[:: -(-len(turns) // _MOST_TURNS_MEASURED)]:
            by_prompt.setdefault(answer.tokens[: answer.prompt_length].tobytes(), answer)
        context += max(len(answer.tokens) for answer in turns)
        if context >= _MOST_CONTEXT_MEASURED:
            break
    return list(by_prompt.values())


def tokens_per_round(job: Job, **drafter: Any) -> float:
    """As the engine serves the drafter that these settings name: greedy, on the held-out prompts."""
    answers = _measured_answers(job.held_out)
    longest = max(len(answer.tokens) for answer in answers)
    config = job.config.engine(**drafter, tree_nodes=_EVALUATION_NODES, max_model_len=longest, max_num_seqs=4)
    config = replace(config, host_cache_gb=0)
    pair = resolve(config)
    if pair.drafter and job.config.head == "none":
        pair = replace(pair, drafter=replace(pair.drafter, head=None, weaver=None))
    prompts = [answer.tokens[: answer.prompt_length].tolist() for answer in answers]
    sampling = [SamplingParams(max_tokens=min(answer.output_length, _MOST_ANSWER_MEASURED)) for answer in answers]
    with running_engine(pair) as engine:
        rounds = [count for done in generate(engine, prompts, sampling, 4) for count in done.tokens_per_round]
    return sum(rounds) / max(len(rounds), 1)


def optimise(job: Job, ranks: Ranks | None = None) -> None:
    """One worker's part. Rank 0 writes the candidate, unless training diverged."""
    config = job.config
    folder = _candidate(job.output)
    ranks = ranks or Ranks()
    device = choose_device(job.pair.config)
    try:
        student = Student(config, job.pair, read_drafter(folder), device, job.answers, job.recording)
        has_result = Trainer(config, student, job.checkpoint, ranks).run(job.conversations, job.held_out)
    except torch.OutOfMemoryError:
        fix = "lower max_model_len or anchors" if job.recording else "set features to recorded, or raise accumulate"
        raise ConfigError(
            f"a training step does not fit in the GPU's free memory; stop what else uses it, {fix}"
        ) from None
    if ranks.rank != 0 or not has_result:
        return
    if student.head:
        write_weights(folder / HEAD_FILE, dict(student.head.stored()), config.storage)
    if student.weaver:
        write_weaver(folder / _WEAVER_FILE, student.weaver.spec, student.weaver.state_dict())
    original = job.pair.folder("drafter") / "model.safetensors" if config.freeze_drafter else None
    if original and original.exists():
        shutil.copyfile(original, folder / "model.safetensors")
    else:
        write_weights(folder / "model.safetensors", student.drafter_tensors(), config.storage)


def _judge(job: Job, before: float | None) -> str | None:
    """What is wrong with the candidate, if anything. `before` is what the starting drafter gave."""
    if not (_candidate(job.output) / "model.safetensors").exists():
        return "training diverged"
    if not job.held_out:
        return None
    after = tokens_per_round(job, drafter=str(_candidate(job.output)))
    change = f"{after:.2f} tokens a round" + ("" if before is None else f" after training and {before:.2f} before,")
    log.info("held out: %s with %d nodes", change, _EVALUATION_NODES)
    if before is not None and after < before:
        return f"at its best step the drafter gives {after:.3f} tokens a round, and it began with {before:.3f}"
    return None


def _publish(output: Path) -> None:
    """The drafter's own file goes last, since it marks the folder as finished."""
    for name in (HEAD_FILE, _WEAVER_FILE, "config.json", "model.safetensors"):
        if (_candidate(output) / name).exists():
            (output / name).parent.mkdir(exist_ok=True)
            (_candidate(output) / name).replace(output / name)


def _gather(config: TrainConfig, pair: Pair, prompt_files: Sequence[Path], logs: Sequence[Path], output: Path) -> Job:
    """A group holds one prompt's answers, or one conversation's turns. It is held out whole or not at all."""
    longest, longest_logged = (
        min(config.max_model_len or default, pair.target.max_positions)
        for default in (LONGEST_PROMPTED, LONGEST_CONVERSATION)
    )
    prompts = distinct_prompts(config, prompt_files, longest)
    groups = read_conversations(config.model, logs, longest_logged)
    if not prompts and not groups:
        raise ConfigError(
            f"max_model_len is {longest if prompt_files else longest_logged}, and no prompt leaves room for an answer "
            "of two tokens or more; raise it, or shorten them"
        )
    vocab_size = pair.target.stack.vocab_size
    for tokens in (*map(np.array, prompts), *(answer.tokens for group in groups for answer in group)):
        if not len(tokens) or not 0 <= np.min(tokens) <= np.max(tokens) < vocab_size:
            raise ConfigError(f"a prompt is empty or has token ids outside 0 to {vocab_size - 1}; use {config.model}'s")
    _prepare(config, pair, output)
    if prompts:
        longest = min(longest, max(map(len, prompts)) + config.max_tokens)
        by_temperature = []
        for temperature in config.temperatures:
            by_temperature.append(answer_prompts(config, prompts, longest, temperature, output / "training"))
            _free_memory()
        groups += [list(answers) for answers in zip(*by_temperature, strict=True)]
    groups = [[answer for answer in group if answer.output_length >= FEWEST_ANSWER_TOKENS] for group in groups]
    groups = [group for group in groups if group]
    if not groups:
        raise ConfigError("prompts: every answer ends at its first token; give prompts that call for longer ones")
    random.Random(0).shuffle(groups)
    split = min(len(groups) // 20, _MOST_HELD_OUT)
    if pair.drafter:  # it must not come out worse, which only unseen answers can show
        if len(groups) < 2:
            raise ConfigError("there is only one prompt or conversation, and one must be held out; give more")
        split = max(split, min(len(groups) // 5, _FEW_HELD_OUT), 1)
    return Job(config, pair, output, groups[split:], groups[:split])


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
    spec = read_drafter(_candidate(job.output))
    recording = Recording(job.output / "training" / "features", job.pair, taps_for(spec, job.pair), job.answers)
    needed = recording.nbytes
    if not (config.freeze_drafter or job.checkpoint.exists()):
        drafter = DFlash(RandomWeights(torch.device("meta"), torch.float32), spec)
        needed += _DISK_BYTES_A_WEIGHT * sum(weight.numel() for weight in drafter.parameters())
    if needed <= (room := recording.room()):
        return recording
    problem = (
        f"the features of {recording.tree.rows} tokens and the checkpoints need {needed / 2**30:.1f} GiB, "
        f"and output {job.output} has room for {room / 2**30:.1f}"
    )
    if is_needed:
        raise ConfigError(f"{problem}; choose an output on a larger disk, or give less to learn from")
    log.warning("warning: %s, so the target runs again at each step, which is slower and takes more memory", problem)
    return None


def _resolve(config: TrainConfig) -> tuple[TrainConfig, Pair]:
    """With the number of ranks settled."""
    speculation = "tree" if config.drafter else "off"
    pair = resolve(config.engine(speculation=speculation, **config.start))
    cards = card_sizes(pair.config)
    ranks = config.tensor_parallel_size or fewest_ranks(pair, cards)
    for name, count in (("tensor_parallel_size", ranks), ("workers", config.workers)):
        if cards and count > len(cards):
            raise ConfigError(f"{name} is {count} and this machine has {len(cards)} GPUs; lower it")
    if ranks > 1:
        log.info("the target is shared among %d ranks", ranks)
        check_weights(pair)  # here, where a fault can be told and a download has no time limit
    config = replace(config, tensor_parallel_size=ranks)
    return config, pair.with_config(replace(pair.config, tensor_parallel_size=ranks))


def train(
    config: TrainConfig,
    prompt_files: Sequence[Path],
    logs: Sequence[Path],
    output: Path,
    run: Callable[[Job], None] = optimise,
) -> None:
    config, pair = _resolve(config)
    job = _gather(config, pair, prompt_files, logs, output.absolute())
    tokens = sum(answer.output_length for answer in chain(*job.conversations))
    log.info("training on %d answer tokens; %d answers are held out", tokens, sum(map(len, job.held_out)))
    if config.mask_token_id is None and not config.drafter:
        _describe(config, pair, output, _unused_token(config, job.answers, pair.target.stack.vocab_size))
    job = job._replace(recording=_choose_recording(job))
    before = None
    if config.drafter:
        before = tokens_per_round(job, **config.start)
        log.info("held out: %.2f tokens a round with %d nodes before training", before, _EVALUATION_NODES)
    _free_memory()
    if job.recording:
        record(job.recording)
        _free_memory()
    run(job)
    _free_memory()
    fault = _judge(job, before)
    if not fault:
        _publish(job.output)
        shutil.rmtree(job.output / "training" / "features", ignore_errors=True)
    shutil.rmtree(_candidate(job.output))
    for file in (job.checkpoint, job.checkpoint.with_suffix(".partial")):
        file.unlink(missing_ok=True)
    if fault:
        raise ConfigError(f"{fault}, so no drafter was written; lower learning_rate, or give more to learn from")
    log.info("wrote %s", job.output)
