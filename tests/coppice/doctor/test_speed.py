"""`coppice doctor --speed`. No time is held to a bound: only the report's sums, labels and choices are checked."""

import json

import pytest

from coppice.cli import main
from coppice.doctor import speed
from coppice.doctor.speed import PARTS, Load, in_words
from coppice.pair import resolve
from tests.cards import THE_27B
from tests.checkpoints import PARITY
from tests.parity import PAIR, config
from tests.servers import write_config


def report_of(capsys, *words):
    assert main(["doctor", "--speed", "--json", *words]) == 0
    return json.loads(capsys.readouterr().out)


def test_a_files_round_is_the_sum_of_its_parts_and_no_key_or_folder_is_touched(tmp_path, capsys):
    args = {"model": str(PARITY / "target"), "drafter": str(PARITY / "drafter"), "device": "cpu", "tree_nodes": 4}
    args |= {"api_key": "hunter2", "learned_dir": str(tmp_path / "learned")}
    report = report_of(capsys, str(write_config(tmp_path / "cluster.yaml", {}, None, args)))
    stages = report["stages_ms"]
    assert (report["projected"], report["nodes"], tuple(stages)) == (False, 4, PARTS)
    assert sum(stages.values()) == pytest.approx(report["round_ms"], abs=0.01) and report["floor_ms"] > 0
    assert all(stages[part] > 0 for part in PARTS[:4]) and stages["link"] == 0
    assert {"torch", "python"} <= set(report["versions"]) and report["hardware"]["cpus"]
    assert "hunter2" not in json.dumps(report) and not (tmp_path / "learned").exists()


@pytest.mark.slow
def test_two_real_ranks_are_timed_from_a_servers_command_line(capsys):
    report = report_of(capsys, *PAIR, "--tp=2", "--port=1", "--api-key=k", "--device=cpu", "--context=16")
    assert report["link"].startswith("2 real ranks") and report["nodes"] == 32


def test_cards_that_are_not_there_get_a_projection_that_says_so(capsys):
    report = report_of(capsys, THE_27B["model"], "--drafter", THE_27B["drafter"], "--gpus=47.4,47.4")
    assert (report["device"], report["context"], report["settings"]["tensor_parallel_size"]) == ("RTX A6000", 65536, 2)
    assert 25 < report["floor_ms"] < report["round_ms"] < 60 and report["stages_ms"]["link"] > 0
    assert next(in_words(report)).startswith("A projection, not a measurement")


@pytest.mark.parametrize(
    ("part", "settings", "streams", "remedy"),
    [
        ("attention", {}, 1, "--kv-cache-dtype int8"),
        ("attention", {"kv_cache_dtype": "int8"}, 1, "--tree-nodes 16"),
        ("products", {}, 4, "--no-pack-weights"),
        ("products", {"exact": True}, 1, "leave out --exact"),
        ("drafting", {"drafter_quantization": "none"}, 1, "--drafter-quantization int4"),
        ("link", {}, 1, "NVLink"),
        ("host", {}, 1, "more cores"),
    ],
)
def test_the_largest_gap_over_a_floor_is_named_and_not_the_largest_part(part, settings, streams, remedy):
    floors = {"products": 30}
    stages = {"products": 31} | {part: floors.get(part, 0) + 5}
    report = speed._report(resolve(config(**settings)), stages, floors, nodes=32, streams=streams, device="a card")
    gap = report["largest_gap"]
    assert (gap["part"], gap["ms"]) == (part, 5) and remedy in gap["remedy"]


def test_the_context_is_an_agents_unless_that_does_not_fit():
    assert [Load().tokens(longest, on_gpu=True) for longest in (262144, 49000, 512)] == [65536, 44904, 64]


def test_its_flags_alone_are_refused(capsys):
    assert main(["doctor", "--json"]) == 2 and "are for --speed" in capsys.readouterr().err
