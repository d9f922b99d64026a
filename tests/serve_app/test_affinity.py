"""Which replica a request goes to."""

from collections import Counter

from coppice import Request
from serve_app import affinity
from serve_app.affinity import Conversations

SYSTEM, IDLE = list(range(3000)), {"a": 0, "b": 0, "c": 0}


def send(conversations, prompt, loads=IDLE, **fields):
    request = Request("", prompt, **fields)
    conversations.remember(request, chosen := conversations.choose(request, loads))
    return chosen


def test_conversations_that_differ_in_one_token_spread_and_stay():
    conversations = Conversations(4)
    homes = [send(conversations, [*SYSTEM, own]) for own in range(30)]
    assert Counter(homes) == {"a": 10, "b": 10, "c": 10}
    for turns in (1, 2):
        for own in reversed(range(30)):
            assert send(conversations, [*SYSTEM, own, *[7, 8] * turns]) == homes[own]


def test_a_conversation_moves_only_from_a_full_replica_to_a_much_emptier_one():
    conversations = Conversations(4)
    assert send(conversations, [1]) == "a"
    assert send(conversations, [1, 2], {"a": 3, "b": 0}) == "a"
    assert send(conversations, [1, 2, 3], {"a": 9, "b": 5}) == "a"
    assert send(conversations, [1, 2, 3, 4], {"a": 4, "b": 2}) == "b"
    assert send(conversations, [1, 2, 3, 4, 5]) == "b"
    assert send(conversations, [1, 2, 3, 4, 5, 6], {"a": 1, "c": 0}) == "c"  # its replica has gone


def test_only_the_stable_part_must_repeat_and_salts_and_tenants_keep_apart():
    conversations = Conversations(4)
    assert send(conversations, [1, 2, 99], stable_tokens=2) == "a"
    assert send(conversations, [1, 2, 3, 4]) == "a"
    assert send(conversations, [1, 2, 3, 4], cache_salt="other") == "b"
    assert send(conversations, [1, 2, 3, 4], tenant="other") == "c"


def test_the_least_recent_prompts_are_forgotten(monkeypatch):
    monkeypatch.setattr(affinity, "_MOST_TURNS", 2)
    conversations = Conversations(4)
    assert [send(conversations, [token]) for token in (1, 2, 1, 3, 1, 2)] == list("abacaa")
