"""The labels of a traced tree's nodes."""

import pytest

from coppice.request import Tree
from serve_app.http.tree_labels import tree_labels


@pytest.mark.parametrize(
    ("pieces", "parents", "labels"),
    [
        ([b"a", " é".encode(), b""], [0, 0, 1], ["a", " é", ""]),
        ([b" \xf0\x9f", b"\x8c", b"\xb3", b"\xb2!"], [0, 0, 1, 1], [r" \xf0\x9f", r"\x8c", "🌳", "🌲!"]),
        ([b"\xe6\xa0", b"\x91\xe6", b"\x9c\xa8"], [0, 0, 1], [r"\xe6\xa0", r"树\xe6", "木"]),
        ([b"\xe6", b"x", b"\xf0", b""], [0, 0, 0, 0], [r"\xe6", "x", r"\xf0", ""]),  # drafts that break a character
        ([b"\x8c", b"\xb3", b"."], [0, 0, 1], [r"\x8c", r"\xb3", "."]),  # it began before the root
    ],
)
def test_a_character_is_shown_where_it_is_completed(pieces, parents, labels):
    tree = Tree(list(range(len(pieces))), parents, [0])
    assert tree_labels(tree, pieces.__getitem__) == labels
