"""Serve's choice of replica for a request: one of the ingress's version, and where the conversation last ran.

Serve's controller imports this module, so it must not import the engine.
"""

import asyncio
import zlib
from array import array
from collections import Counter, OrderedDict
from collections.abc import Hashable, Mapping
from itertools import count
from typing import TYPE_CHECKING, Any

from ray.serve.request_router import RequestRouter

from .versions import Version, usable

if TYPE_CHECKING:
    from coppice import Request

_MOST_TURNS = 4096
_PROMISE_SECONDS = 10  # no hook tells of a request that is cancelled before it is sent
_TRIES = 3  # Serve probes a replica before using it, and waits twice as long each time, from 0.1 s


class Conversations:
    """Where recent prompts ran. A request continues one if it starts with all of it; a shared opening is not enough."""

    def __init__(self, slots: int) -> None:
        self._slots = slots
        self._clock = count(1)
        self._homes: OrderedDict[tuple[int, int], Hashable] = OrderedDict()  # by a prompt's length and checksum
        self._last_given: dict[Hashable, int] = {}

    def remember(self, request: "Request", replica: Hashable) -> None:
        stable = array("q", request.prompt_token_ids[: request.stable_tokens or None])
        key = len(stable), zlib.crc32(stable, _start(request))
        self._homes[key] = replica
        self._homes.move_to_end(key)
        if len(self._homes) > _MOST_TURNS:
            self._homes.popitem(last=False)

    def _home(self, request: "Request") -> Hashable | None:
        """Where the longest remembered prompt that this one starts with ran."""
        tokens = memoryview(array("q", request.prompt_token_ids))
        checksum = _start(request)
        done = 0
        home = None
        for length in sorted({length for length, _ in self._homes if length <= len(tokens)}):
            checksum = zlib.crc32(tokens[done:length], checksum)
            done = length
            home = self._homes.get((length, checksum), home)
        return home

    def choose(self, request: "Request", loads: Mapping[Hashable, int]) -> Hashable:
        """`loads` holds each replica's open requests. Among equals, new conversations are dealt out in turn."""
        home = self._home(request) if len(loads) > 1 else None
        if home in loads:
            has_a_free_slot = loads[home] < self._slots
            others_are_busy_too = loads[home] < 2 * min(loads.values())
            if has_a_free_slot or others_are_busy_too:
                return home
        self._last_given = {replica: self._last_given.get(replica, 0) for replica in loads}
        chosen = min(loads, key=lambda replica: (loads[replica], self._last_given[replica]))
        self._last_given[chosen] = next(self._clock)
        return chosen


def _start(request: "Request") -> int:
    return zlib.crc32(f"{request.tenant}\n{request.cache_salt}".encode(errors="replace"))


def _version(metadata: Mapping[str, str]) -> Version | None:
    """None for a replica of a release that had no versions."""
    return Version(metadata["output"], metadata["engine"]) if "engine" in metadata else None


class ConversationRouter(RequestRouter):
    """It lives in the ingress, through which every request passes, so its own counts are the replicas' loads.

    Serve matches a choice to its call by request id, so calls that are made at once must each have their own.
    """

    def initialize_state(self, slots: int) -> None:
        self._conversations = Conversations(slots)
        self._open: dict[str, Hashable] = {}  # each request's replica
        self._promised: dict[str, Hashable] = {}  # chosen but not yet accepted, so that a burst spreads too

    async def choose_replicas(self, candidate_replicas: list[Any], pending_request: Any = None) -> list[list[Any]]:
        if pending_request is None:
            return [candidate_replicas]
        pending_request.routing_context.should_backoff = True
        if version := pending_request.kwargs.get("version"):
            versions = {replica: _version(replica.replica_metadata) for replica in candidate_replicas}
            candidate_replicas = usable(versions, version)  # if there is none, Serve asks again
        if pending_request.metadata.call_method != "generate" or not candidate_replicas:
            return [candidate_replicas]
        replicas = {replica.replica_id: replica for replica in candidate_replicas}
        key = pending_request.metadata.internal_request_id
        self._promised.pop(key, None)
        loads = Counter([*self._open.values(), *self._promised.values()])
        chosen = self._conversations.choose(pending_request.args[0], {name: loads[name] for name in replicas})
        self._promised[key] = chosen
        asyncio.get_running_loop().call_later(_PROMISE_SECONDS, self._promised.pop, key, None)
        return [[replicas[chosen]]] * _TRIES + [candidate_replicas]

    def on_request_routed(self, pending_request: Any, replica_id: Hashable, result: Any) -> None:
        if pending_request.metadata.call_method == "generate":
            self._conversations.remember(pending_request.args[0], replica_id)
        key = pending_request.metadata.internal_request_id
        if self._promised.pop(key, None):  # it may have ended already
            self._open[key] = replica_id

    def on_request_completed(self, replica_id: Hashable, internal_request_id: str) -> None:
        self._promised.pop(internal_request_id, None)
        self._open.pop(internal_request_id, None)
