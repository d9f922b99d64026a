"""The executor on real actors, with no Serve: what crosses between them, and what a hung one causes."""

import json
import subprocess
import sys

import pytest

from tests.checkpoints import ROOT
from tests.parity import CASES

DRIVER = """
import json, pathlib, sys
from serve_app.cluster.private_ray import started_ray

with started_ray(log_to_driver=False, num_cpus=1):
    from tests.actors.ray_driver import results

    pathlib.Path(sys.argv[1]).write_text(json.dumps(results(sys.argv[2:])))
"""


def drive(folder, *cases):
    subprocess.run([sys.executable, "-c", DRIVER, folder / "results.json", *cases], cwd=ROOT, check=True)
    return json.loads((folder / "results.json").read_text())


@pytest.fixture(scope="module")
def driven(tmp_path_factory):
    return drive(tmp_path_factory.mktemp("driver"), "stalls", "absent_rank")


@pytest.fixture(scope="module")
def by_refs(tmp_path_factory):
    return drive(tmp_path_factory.mktemp("driver"), "traffic", "two_ranks_ahead", "two_ranks_conversations")


def test_later_steps_are_launched_before_a_result_is_asked_for(by_refs):
    assert by_refs["traffic"]["order"][:7] == ["draft", "verify", "draft", "verify", "result", "draft", "verify"]


def test_two_ranks_that_run_ahead_give_the_tokens_and_rounds_of_one_process(by_refs):
    seen = by_refs["two_ranks_ahead"]
    assert seen["got"] == seen["wanted"]
    assert max(max(rounds) for _, rounds in seen["got"]) > 1


@pytest.mark.slow
def test_every_placement_that_runs_ahead_gives_the_tokens_and_rounds_of_one_process(tmp_path):
    for seen in drive(tmp_path, "others_ahead")["others_ahead"]:
        assert seen["got"] == seen["wanted"]


def check_conversations(seen):
    assert seen["found"] >= 0.95 and seen["from_host"] and min(seen["from_disk"]) > 0.7
    assert seen["got"] == seen["wanted"]


def test_two_ranks_restore_conversations_from_host_memory_and_from_disk(by_refs):
    check_conversations(by_refs["two_ranks_conversations"])


@pytest.mark.slow
def test_every_placement_restores_conversations(tmp_path):
    for seen in drive(tmp_path, "other_conversations")["other_conversations"]:
        check_conversations(seen)


@pytest.mark.slow
def test_a_head_is_learnt_in_every_placement(tmp_path):
    for seen in drive(tmp_path, "learning")["learning"]:
        (text, rounds), (later_text, later_rounds) = seen["before"], seen["after"]
        assert seen["heads"] and seen["saved"]
        assert later_text == text and later_rounds < rounds


def test_trees_and_hidden_states_pass_by_ref_unopened(by_refs):
    seen = by_refs["traffic"]
    assert seen["opened"] == [["result[0]", "TimedResult"], ["result[0]", "list"]]
    passed = [pair for pair in seen["sent"] if pair[1] not in ("StepPlan", "int")]
    assert passed == [["draft", "verify[0]"], ["result", "verify[0]"], ["verify", "draft[0]"]]
    for case, rounds in zip(CASES, seen["rounds"], strict=True):
        assert rounds[: len(case["tokens_per_round"]["tree64"])] == case["tokens_per_round"]["tree64"]


@pytest.mark.slow
def test_a_hung_actor_ends_in_an_error_that_names_it(driven):
    for victim, (tokens, message) in driven["stalls"].items():
        assert message.partition(" did not finish")[0] == victim
        assert tokens == CASES[0]["token_ids"] and "NCCL_P2P_DISABLE=1" in message


@pytest.mark.slow
def test_a_rank_that_never_joins_is_named_and_no_rank_is_left(driven):
    message, ended = driven["absent_rank"]
    assert "target rank 1 did not finish joining" in message and "/dev/shm" in message and ended == 2


def test_ranks_that_crash_in_the_trial_start_again_and_take_another_way(tmp_path):
    """With a drafter actor beside them, since that is how two GPUs start."""
    link, same_tokens = drive(tmp_path, "crashing_link")["crashing_link"]
    assert link.startswith("sums go by host memory") and "By gloo, " in link and same_tokens


@pytest.mark.slow
def test_the_drafter_s_format_is_tried_on_the_ranks_answers(tmp_path):
    (format, tokens, text), fused = drive(tmp_path, "stepping_up")["stepping_up"]
    assert (format, text) == ("int8", CASES[0]["token_ids"][:8]) and min(tokens.values()) > 1.1
    assert fused == [format, pytest.approx(tokens, rel=0.01), text]
