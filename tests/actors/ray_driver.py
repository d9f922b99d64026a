"""What test_executor.py checks, in a process of its own, since Ray reads its environment on import."""

import json
import os
import signal
import tempfile
import time
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from unittest import mock
from unittest.mock import patch

import ray

import actors.executor
from actors.executor import RayExecutor
from actors.faults import StalledError
from actors.placement import place
from actors.shells import DrafterActor, TargetActor
from coppice import Engine, SamplingParams, generate
from coppice.link import trial
from coppice.numerics import Numerics
from coppice.pair import resolve
from coppice.weights.hub import HEAD_FILE
from coppice.workers.drafters import formats
from tests.checkpoints import make_tiny
from tests.conversations import ROOM_FOR_FOUR, ask, share_found, take_turns
from tests.learners import learn, serve, unseen
from tests.parity import PROMPTS, config
from tests.servers import is_alive, wait_for


@contextmanager
def _executor(**changes):
    """Its actors are killed at the end, since a stopped one would stay."""
    settings = config(device="cpu", **changes)
    placement = place(settings, 0)
    group = ray.util.placement_group(placement.bundles)
    executor = RayExecutor(resolve(settings), placement, group)
    executor._transport._most_unasked = executor.lookahead  # results are then asked for in the order that a GPU has
    pids = {name: actor["pid"] for name, actor in executor.whereabouts().items()}
    try:
        yield executor, pids
    finally:
        for pid in pids.values():
            os.kill(pid, signal.SIGKILL)
        ray.util.remove_placement_group(group)


def _generate(executor, prompts, concurrency=1):
    engine = Engine(executor.pair.config, _executor=executor)
    return list(generate(engine, prompts, SamplingParams(max_tokens=48), concurrency))


def traffic():
    """What the process that drives the actors sends them and reads back, with plain refs."""
    made, sent, opened = {}, set(), set()
    order = []
    get, call = ray.get, ray.actor.ActorMethod._remote

    def spying_call(self, args=None, kwargs=None, **options):
        sent.update(
            (
                self._method_name,
                made.get(argument, "unknown") if isinstance(argument, ray.ObjectRef) else type(argument).__name__,
            )
            for argument in args
        )
        order.append(self._method_name)
        refs = call(self, args, kwargs, **options)
        made.update(
            {ref: f"{self._method_name}[{i}]" for i, ref in enumerate(refs if isinstance(refs, list) else [refs])}
        )
        return refs

    def spying_get(refs):
        values = get(refs)
        pairs = zip(refs, values, strict=True) if isinstance(refs, list) else [(refs, values)]
        opened.update((made[ref], type(value).__name__) for ref, value in pairs)
        return values

    with _executor(tree_nodes=64) as (executor, _):
        ray.get, ray.actor.ActorMethod._remote = spying_get, spying_call
        done = _generate(executor, PROMPTS)
        ray.get, ray.actor.ActorMethod._remote = get, call
    rounds = [d.tokens_per_round for d in done]
    return {"sent": sorted(sent), "opened": sorted(opened), "order": order, "rounds": rounds}


def _answers(engine):
    """More requests than slots: greedy and sampled, with and without a tree. Their prompts are prefilled in chunks."""
    greedy = SamplingParams(max_tokens=20)
    samplings = [greedy, replace(greedy, temperature=1, seed=1, logprobs=2), replace(greedy, tree_nodes=1), greedy]
    prompts = [PROMPTS[i % len(PROMPTS)] for i in range(len(samplings))]
    return [(done.token_ids, done.tokens_per_round) for done in generate(engine, prompts, samplings, 4)]


def _ahead(**changes):
    """The answers through actors and the answers in one process."""
    settings = {"tree_nodes": 16, "max_num_seqs": 3, "max_num_batched_tokens": 8} | changes
    with _executor(**settings) as (executor, _):
        got = _answers(Engine(executor.pair.config, _executor=executor))
    wanted = _answers(Engine(config(device="cpu", **settings | {"tensor_parallel_size": 1})))
    return {"got": got, "wanted": wanted}


def two_ranks_ahead():
    return _ahead(tensor_parallel_size=2)


def conversations(**changes):
    """The twelve-conversation trial through actors, and the last turns again from disk, on new actors."""
    with tempfile.TemporaryDirectory() as folder:
        hybrid = make_tiny("hybrid", Path(folder))
        pair = {"model": str(hybrid.folder), "drafter": str(hybrid.drafter), "tree_nodes": 16}
        cold = Engine(config(device="cpu", enable_prefix_caching=False, **pair))
        settings = pair | ROOM_FOR_FOUR | {"disk_cache_dir": folder} | changes
        with _executor(**settings) as (executor, _):
            turns = take_turns(Engine(executor.pair.config, _executor=executor))
        with _executor(**settings) as (executor, _):
            engine = Engine(executor.pair.config, _executor=executor)
            again = [ask(engine, turn.prompt) for turn in turns[-4:-2]]
    compared = turns[-12:] + again
    return {
        "found": share_found(turns),
        "from_host": sum(turn.reuse.from_host for turn in turns),
        "from_disk": [turn.reuse.from_disk / len(turn.prompt) for turn in again],
        "got": [turn.rounds for turn in compared],
        "wanted": [ask(cold, turn.prompt).rounds for turn in compared],
    }


def two_ranks_conversations():
    return conversations(tensor_parallel_size=2)


def other_conversations():
    return [conversations(), conversations(placement="fused")]


def others_ahead():
    return [_ahead(), _ahead(placement="fused"), _ahead(speculation="off", tensor_parallel_size=2)]


def _learning(**changes):
    """Unseen prompts' answers and rounds before and after the drafter's actor has learnt, and what it saved."""
    with tempfile.TemporaryDirectory() as folder:
        settings = {"learn": True, "learned_dir": f"{folder}/learned", "tree_nodes": 8, "max_num_seqs": 8} | changes
        with _executor(**settings) as (executor, _):
            engine = Engine(executor.pair.config, _executor=executor)
            before = unseen(engine)
            serve(engine, count=96)
            heads = learn(engine)["learning_heads"]
            after = unseen(engine)
        return {"before": before, "after": after, "heads": heads, "saved": Path(folder, "learned", HEAD_FILE).exists()}


def learning():
    return [_learning(), _learning(placement="fused")]


def _stepped_up(**changes):
    """The format, what its trial found, and an answer; as if on a GPU, and as if int4 always lost."""
    with (
        tempfile.TemporaryDirectory() as cache,
        patch.dict(os.environ, XDG_CACHE_HOME=cache),
        patch.object(Numerics, "drafter_format", lambda numerics, *_: numerics.drafter_quantization or "int4"),
        patch.object(formats, "_MOST_LOSS", -1),
        _executor(**changes) as (executor, _),
    ):
        engine = Engine(executor.pair.config, _executor=executor)
        (done,) = generate(engine, [PROMPTS[0]], SamplingParams(max_tokens=8))
        (file,) = Path(cache).rglob("*.json")
        return executor.pair.config.drafter_quantization, json.loads(file.read_text())["result"], done.token_ids


def stepping_up():
    return [_stepped_up(tensor_parallel_size=2), _stepped_up(placement="fused")]


def _stall(victim, **changes):
    """The tokens from before `victim` hung, and the error after."""
    with _executor(tree_nodes=8, **changes) as (executor, pids):
        (done,) = _generate(executor, PROMPTS[:1])
        executor._actors.seconds = 3  # as step_timeout, it would bound the start too
        if victim == "drafter":
            ray.get(executor._actors.drafter.hang.remote())
        else:
            os.kill(pids[victim], signal.SIGSTOP)
        try:
            _generate(executor, PROMPTS[:1])
        except StalledError as error:
            return done.token_ids, str(error)


class _Hanging(DrafterActor):
    def hang(self):
        """From now on a draft never ends, though the process lives: so it is when a GPU hangs."""
        self._worker.step = lambda _: time.sleep(600)


def stalls():
    actors.executor.DrafterActor = _Hanging
    return {"target rank 1": _stall("target rank 1", tensor_parallel_size=2), "drafter": _stall("drafter")}


class _Absent(TargetActor):
    def join(self, config, rank, meeting_file):
        return time.sleep(600) if rank else super().join(config, rank, meeting_file)


def absent_rank():
    """The error when rank 1 never joins, and whether the actors' processes then end."""
    actors.executor.TargetActor, before = _Absent, set(ray._private.state.actors())
    try:
        with _executor(tensor_parallel_size=2, placement="fused", step_timeout=3):
            message = "it started"
    except StalledError as error:
        message = str(error)
    pids = [actor["Pid"] for name, actor in ray._private.state.actors().items() if name not in before]
    wait_for(lambda: not any(map(is_alive, pids)), "the ranks to end", 30)
    return message, len(pids)


class _Crashing(TargetActor):
    """Rank 1 dies in its first trial."""

    def try_way(self, way):
        if self._member.ranks.rank and way == "gloo":
            os._exit(1)
        return super().try_way(way)


def crashing_link():
    """The link that ranks end up with, and whether they then give one rank's tokens."""
    with (
        mock.patch.object(actors.executor, "TargetActor", _Crashing),
        mock.patch.object(trial, "_ways", return_value=[trial.Way("gloo"), trial.Way("host")]),
        _executor(tensor_parallel_size=2, placement="split", link="host") as (executor, _),
    ):
        (found,) = _generate(executor, PROMPTS[:1])
    (wanted,) = generate(Engine(config(device="cpu")), PROMPTS[:1], SamplingParams(max_tokens=48))
    return str(executor.link), found.token_ids == wanted.token_ids


def results(names):
    cases = (traffic, two_ranks_ahead, others_ahead, stalls, crashing_link, absent_rank)
    cases += (two_ranks_conversations, other_conversations, learning, stepping_up)
    return {case.__name__: case() for case in cases if case.__name__ in names}
