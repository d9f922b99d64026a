"""Entries that are taken from an earlier prompt are those that hashing would give."""

import random

import numpy as np

from coppice.engine.prefixes import keys as keys_module
from coppice.engine.prefixes.keys import Keys, RecentPrompts
from coppice.vision.places import Image


def test_no_entry_is_taken_across_a_difference_of_tokens_images_tenant_or_salt():
    rng, recent = random.Random(0), RecentPrompts()
    for _ in range(400):
        tokens = [0] * rng.choice([1, 63, 64, 65, 200, 320])
        tokens[rng.choice([0, -1, len(tokens) // 2])] = rng.randrange(2)
        starts = [start for start in (0, 63, 128) if start < len(tokens) and rng.random() < 0.2]
        images = [Image(b"", rng.choice([b"a", b"b"]), 1, 1, start) for start in starts]
        given = tokens, b"", rng.choice(["", "tenant"]), rng.choice(["", "salt"]), images
        keys = Keys(*given)
        keys.start_from(recent, np.array(tokens), len(tokens))
        tokens += rng.choices(range(2), k=rng.choice([0, 100]))  # its answer
        assert keys.upto(len(tokens)) == Keys(*given).upto(len(tokens))


def test_a_later_turn_hashes_only_its_new_pages(monkeypatch):
    recent, hashed = RecentPrompts(), []
    first, second = (Keys([1] * length, b"", "", "") for length in (650, 770))
    first.start_from(recent, np.ones(650), 650)
    first.upto(650)
    monkeypatch.setattr(keys_module, "_hash", lambda content: hashed.append(content) or b"key")
    second.start_from(recent, np.ones(770), 770)
    assert len(second.upto(770)) == 12 and len(hashed) == 2


def test_a_prompt_is_a_next_turn_only_if_it_goes_on_from_all_that_a_recent_one_said_would_stay():
    recent = RecentPrompts()

    def is_next_turn(tokens, salt=""):
        keys = Keys(tokens, b"", "", salt)
        keys.start_from(recent, np.array(tokens), len(tokens) - 2)  # the last two open the answer
        return keys.is_next_turn

    first = [1] * 70 + [2, 9, 9]
    another_question, later = [1] * 70 + [3] * 99, [*first[:-2], 4, 4, 9, 9]
    found = [is_next_turn(first), is_next_turn(first), is_next_turn(another_question), is_next_turn(later, "salt")]
    assert not any(found) and is_next_turn(later)
