"""Pairing tools' results with their calls. Most chat templates write no ids, so a model goes by the order alone."""

from collections import defaultdict, deque
from collections.abc import Sequence
from typing import Any

from .messages import Message

NO_RESULT = "[This call has no result.]"


def _paired(ids: list[Any], messages: list[Message]) -> list[Message]:
    """The `messages` between one answer and the next, with a result in the place of each of the answer's calls.

    A result whose id names no call takes the first place that is left.
    """
    places: dict[str, deque[int]] = defaultdict(deque)
    for place, identity in enumerate(ids):
        places[str(identity)].append(place)
    results = [message for message in messages if message["role"] == "tool"]
    named: dict[int, Message] = {}
    others: deque[Message] = deque()
    for result in results:
        identity = result.get("tool_call_id")
        if identity and places[str(identity)]:
            named[places[str(identity)].popleft()] = result
        else:
            others.append(result)
    ordered = []
    for place in range(max(named, default=-1) + 1):
        missing = {"role": "tool", "tool_call_id": ids[place], "content": NO_RESULT}
        ordered.append(named.get(place) or (others.popleft() if others else missing))
    ordered += others
    if ordered == results:
        return messages
    first = messages.index(results[0])
    return [*messages[:first], *ordered, *(message for message in messages[first:] if message["role"] != "tool")]


def in_order_of_calls(messages: Sequence[Message]) -> list[Message]:
    done: list[Message] = []
    ids: list[Any] = []  # of the latest answer's calls, which a client may spread over several messages
    since: list[Message] = []
    for message in messages:
        if message["role"] != "assistant":
            since.append(message)
            continue
        if since:
            done += _paired(ids, since)
            ids, since = [], []
        done.append(message)
        ids += [call.get("id") for call in message.get("tool_calls") or ()]
    return done + _paired(ids, since)
