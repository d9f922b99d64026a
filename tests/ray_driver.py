"""What test_executor.py checks, in a process of its own, since Ray reads its environment on import."""

import os
import signal
import time
from contextlib import contextmanager

import ray

import actors.executor
from actors.executor import RayExecutor
from actors.faults import StalledError
from actors.placement import place
from actors.shells import DrafterActor, TargetActor
from coppice import Engine, SamplingParams, generate
from coppice.pair import resolve

from .servers import is_alive, wait_for
from .test_parity import PROMPTS, config


@contextmanager
def _executor(**changes):
    """Its actors are killed at the end: idle ones poll, and a stopped one would stay."""
    settings = config(device="cpu", **changes)
    placement = place(settings, 0)
    group = ray.util.placement_group(placement.bundles)
    executor = RayExecutor(resolve(settings), placement, group)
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
    get, call = ray.get, ray.actor.ActorMethod._remote

    def spying_call(self, args=None, kwargs=None, **options):
        sent.update(
            (
                self._method_name,
                made.get(argument, "unknown") if isinstance(argument, ray.ObjectRef) else type(argument).__name__,
            )
            for argument in args
        )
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

    with _executor(tree_nodes=64, transport="refs") as (executor, _):
        ray.get, ray.actor.ActorMethod._remote = spying_get, spying_call
        done = _generate(executor, PROMPTS)
        ray.get, ray.actor.ActorMethod._remote = get, call
    return {"sent": sorted(sent), "opened": sorted(opened), "rounds": [d.tokens_per_round for d in done]}


def mixed_paths():
    """Plans that run ahead, as on a GPU, with long prompts going round the Compiled Graph and short ones through it."""
    results = []
    for changes in ({}, {"placement": "fused"}, {"alternate_groups": True}):
        with _executor(tree_nodes=64, max_num_batched_tokens=8, **changes) as (executor, _):
            executor.lookahead, executor._transport._most_tokens = executor._transport.lookahead, 6
            results.append([(d.token_ids, d.tokens_per_round) for d in _generate(executor, PROMPTS * 2, 2)])
    return results


def _stall(victim, **changes):
    """The tokens from before `victim` hung, and the error after."""
    with _executor(tree_nodes=8, **changes) as (executor, pids):
        (done,) = _generate(executor, PROMPTS[:1])
        executor._transport._seconds = 3  # as step_timeout, it would bound the start too
        if victim == "drafter":
            ray.get(executor._actors[victim].hang.remote())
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
    return {
        "rank, compiled": _stall("target rank 1", tensor_parallel_size=2),
        "rank, refs": _stall("target rank 1", tensor_parallel_size=2, placement="fused", transport="refs"),
        "drafter, compiled": _stall("drafter"),
        "drafter, refs": _stall("drafter", transport="refs"),
    }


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


def results(names):
    return {case.__name__: case() for case in (traffic, mixed_paths, stalls, absent_rank) if case.__name__ in names}
