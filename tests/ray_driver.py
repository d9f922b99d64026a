"""Run by the deployment tests as a Ray driver: `python -m tests.ray_driver FUNCTION` prints its result as JSON."""

import json
import os
import signal
import sys
import time
from dataclasses import replace

import ray
from ray import serve

import actors.executor
from actors.executor import RayExecutor
from actors.faults import StalledError
from actors.placement import place
from actors.shells import DrafterActor, TargetActor
from coppice import Engine, SamplingParams, generate
from coppice.pair import resolve

from .servers import is_alive, wait_for
from .test_parity import PROMPTS, config


def _executor(settings):
    placement = place(settings, 0)
    return RayExecutor(resolve(settings), placement, ray.util.placement_group(placement.bundles))


def whereabouts():
    return serve.get_deployment_handle("Router", "coppice").whereabouts.remote().result()


def traffic():
    """What the process that drives the actors sends them and reads back, with plain refs."""
    settings = config(tree_nodes=64, transport="refs", device="cpu")
    executor = _executor(settings)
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

    ray.get, ray.actor.ActorMethod._remote = spying_get, spying_call
    done = list(generate(Engine(settings, _executor=executor), PROMPTS, SamplingParams(max_tokens=48)))
    ray.get = get
    return {"sent": sorted(sent), "opened": sorted(opened), "rounds": [d.tokens_per_round for d in done]}


def mixed_paths():
    """Plans that run ahead, as on a GPU, with long prompts going round the Compiled Graph and short ones through it."""
    results = {}
    for name, changes in (
        ("split", {}),
        ("fused", {"placement": "fused"}),
        ("alternating", {"alternate_groups": True}),
    ):
        settings = replace(config(tree_nodes=64, device="cpu", max_num_batched_tokens=8), **changes)
        executor = _executor(settings)
        executor.lookahead, executor._transport._most_tokens = executor._transport.lookahead, 6
        done = generate(Engine(settings, _executor=executor), PROMPTS * 2, SamplingParams(max_tokens=48), 2)
        results[name] = [(d.token_ids, d.tokens_per_round) for d in done]
    return results


def _stall(victim, **changes):
    """The tokens from before `victim` hung, and the error after."""
    settings = config(tree_nodes=8, device="cpu", **changes)
    executor = _executor(settings)
    engine = Engine(settings, _executor=executor)
    (done,) = generate(engine, PROMPTS[:1], SamplingParams(max_tokens=48))
    pids = {name: actor["pid"] for name, actor in executor.whereabouts().items()}
    executor._transport._seconds = 3  # as step_timeout, it would bound the start too
    if victim == "drafter":
        ray.get(executor._actors[victim].hang.remote())
    else:
        os.kill(pids[victim], signal.SIGSTOP)
    try:
        list(generate(engine, PROMPTS[:1], SamplingParams(max_tokens=48)))
    except StalledError as error:
        return done.token_ids, str(error)
    finally:
        for pid in pids.values():
            os.kill(pid, signal.SIGKILL)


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
        _executor(config(device="cpu", tensor_parallel_size=2, placement="fused", step_timeout=3))
    except StalledError as error:
        message = str(error)
    pids = [actor["Pid"] for name, actor in ray._private.state.actors().items() if name not in before]
    wait_for(lambda: not any(map(is_alive, pids)), "the ranks to end", 30)
    return message, len(pids)


if __name__ == "__main__":
    ray.init(log_to_driver=False)
    print("RESULT", json.dumps(globals()[sys.argv[1]]()), flush=True)
