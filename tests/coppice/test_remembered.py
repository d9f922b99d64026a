"""Results that are kept between starts."""

import pytest

from coppice.remembered import file_of, recall, remembered


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "coppice"


def test_a_result_is_found_once_for_each_thing_that_it_depends_on():
    results = iter(range(9))
    asked = [("a", (1, 2)), ("a", (1, 2)), ("a", (1, 3)), ("b", (1, 2)), ("a", (1, 2))]
    assert [remembered(topic, key, results.__next__) for topic, key in asked] == [0, 0, 1, 2, 0]


@pytest.mark.parametrize("text", [b"", b"[]", b'{"format_version": 2, "depends_on": 1, "result": 5}', b"\xff{"])
def test_a_damaged_or_foreign_file_is_replaced(folder, text):
    remembered("a", 1, lambda: "old")
    (file,) = folder.iterdir()
    file.write_bytes(text)
    assert [remembered("a", 1, lambda word=word: word) for word in ("new", "newer")] == ["new", "new"]


def test_a_folder_that_cannot_be_written_costs_only_the_repeat(folder, caplog):
    folder.write_text("a file is in the way")
    assert remembered("a", 1, lambda: 7) == 7 and "will be repeated" in caplog.text


def test_a_changed_digit_or_another_things_file_counts_as_absent(folder):
    remembered("a", 1, lambda: 1234)
    (file,) = folder.iterdir()
    file_of("a", 2).write_bytes(file.read_bytes())
    file.write_text(file.read_text().replace('"result": 1234', '"result": 1284'))
    assert recall("a", 1) is None and recall("a", 2) is None
