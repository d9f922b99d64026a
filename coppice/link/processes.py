"""Ranks in plain child processes, for the checks and benchmarks that run with no Ray."""

import multiprocessing
import os
import tempfile
import time
import uuid
from collections.abc import Mapping, Sequence
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, Self

import torch

from .member import Member
from .trial import Ask, LinkError

_START_SECONDS = 300


def visible_gpus(count: int) -> list[str]:
    """The first few, as CUDA_VISIBLE_DEVICES names them."""
    named = os.environ.get("CUDA_VISIBLE_DEVICES")
    return named.split(",")[:count] if named else [str(gpu) for gpu in range(count)]


def _serve(
    pipe: Connection, environment: Mapping[str, str], kind: type[Member], rank: int, size: int, file: str
) -> None:
    os.environ.update(environment)
    device = torch.device("cuda", 0) if os.environ["CUDA_VISIBLE_DEVICES"] else torch.device("cpu")
    try:
        member = kind(rank, size, device, file, _START_SECONDS)
        pipe.send(None)
        while True:
            method, arguments, wants_answer = pipe.recv()
            answer = getattr(member, method)(*arguments)
            if wants_answer:
                pipe.send(answer)
    except RuntimeError as error:
        pipe.send(LinkError(str(error).splitlines()[0]))
        time.sleep(_START_SECONDS)  # until it is ended, so that the others' failures do not hide this one
    except EOFError:
        pass


class RankProcesses:
    """A `kind` of member on each of `gpus`, where an empty name is the CPU. Leaving the `with` block ends them."""

    def __init__(self, gpus: Sequence[str], kind: type[Member] = Member) -> None:
        self._gpus = gpus
        self._kind = kind
        self._folder = tempfile.TemporaryDirectory()
        self._pipes: list[Connection] = []
        self._processes: list[BaseProcess] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._end()
        self._folder.cleanup()

    def _end(self) -> None:
        for process in self._processes:
            process.kill()
        for process in self._processes:
            process.join()
        self._pipes, self._processes = [], []

    def start(self, environment: Mapping[str, str]) -> Ask:
        """For `connect`."""
        self._end()
        context = multiprocessing.get_context("spawn")
        file = str(Path(self._folder.name, uuid.uuid4().hex))
        for rank, gpu in enumerate(self._gpus):
            ours, theirs = context.Pipe()
            own_environment = {**environment, "CUDA_VISIBLE_DEVICES": gpu}  # one GPU, as Ray shows an actor
            arguments = (theirs, own_environment, self._kind, rank, len(self._gpus), file)
            process = context.Process(target=_serve, args=arguments, daemon=True)
            process.start()
            theirs.close()
            self._pipes.append(ours)
            self._processes.append(process)
        self._hear_all(_START_SECONDS)
        return lambda method, way, seconds: self.call(method, way, seconds=seconds)

    def tell(self, method: str, *arguments: Any) -> None:
        """Every rank, without waiting."""
        for pipe in self._pipes:
            pipe.send((method, arguments, False))

    def call(self, method: str, *arguments: Any, seconds: float) -> list[Any]:
        for pipe in self._pipes:
            pipe.send((method, arguments, True))
        return self._hear_all(seconds)

    def _hear_all(self, seconds: float) -> list[Any]:
        deadline = time.monotonic() + seconds
        heard: dict[Any, Any] = {}
        while waiting := [pipe for pipe in self._pipes if pipe not in heard]:
            ready: list[Any] = wait(waiting, max(deadline - time.monotonic(), 0))
            if not ready:
                raise LinkError(f"the ranks did not finish within {seconds:g} s")
            for pipe in ready:
                try:
                    heard[pipe] = pipe.recv()
                except (EOFError, ConnectionError):
                    raise LinkError(f"rank {self._pipes.index(pipe)} crashed") from None
                if isinstance(heard[pipe], LinkError):
                    raise heard[pipe]
        return [heard[pipe] for pipe in self._pipes]
