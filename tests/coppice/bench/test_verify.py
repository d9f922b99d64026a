"""`coppice verify`, on a sound verifier and on broken ones."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from coppice.cli import main
from coppice.models.cache import Cache
from coppice.workers.target import TargetWorker
from tests.checkpoints import PARITY
from tests.parity import CASES, PAIR, PROMPTS, write_prompts


@pytest.fixture
def verify(tmp_path, capsys):
    def run(*flags):
        status = main(["verify", *PAIR, "--prompts", write_prompts(tmp_path / "p", PROMPTS), "--max-tokens=16", *flags])
        return status, "".join(capsys.readouterr()[: 1 + (status == 2)])

    return run


def tamper(monkeypatch, change):
    """Changes what the nodes of a tree draw, and leaves plain rounds alone."""
    draw = TargetWorker.draw_nodes

    def broken(self, hidden, rows, *others):
        drawn, logprobs = draw(self, hidden, rows, *others)
        return change(drawn) if len(hidden) > 1 else drawn, logprobs

    monkeypatch.setattr(TargetWorker, "draw_nodes", broken)


def test_a_sound_verifier_passes(verify):
    status, printed = verify("--concurrency=2")
    assert status == 0 and printed.startswith("same: 3, near-ties (gap up to 0.001): 0, faults: 0; 48 tokens agreed")
    assert verify("--speculation=off")[0] == verify("--tolerance=-1")[0] == 2


def test_an_int8_cache_widens_a_near_tie(verify):
    status, printed = verify("--kv-cache-dtype=int8", "--dtype=float32")
    assert status == 0 and "(gap up to 0.5)" in printed


def test_a_verifier_that_reads_the_wrong_nodes_is_a_fault_with_its_true_gap(verify, monkeypatch):
    from transformers import AutoModelForCausalLM

    tamper(monkeypatch, lambda drawn: drawn.roll(1))
    status, printed = verify("--json")
    assert status == 1
    oracle = AutoModelForCausalLM.from_pretrained(PARITY / "target")
    for case, row in zip(CASES, json.loads(printed)["prompts"], strict=True):
        logits = oracle(torch.tensor([case["prompt_token_ids"] + case["token_ids"][: row["agreed"]]])).logits[0, -1]
        assert (row["label"], row["plain_token"]) == ("fault", case["token_ids"][row["agreed"]])
        assert row["gap"] == pytest.approx((logits.max() - logits[row["speculative_token"]]).item(), abs=1e-3)


def test_a_verifier_that_keeps_the_wrong_path_in_its_cache_is_a_fault(verify, monkeypatch):
    commit = Cache.commit
    monkeypatch.setattr(Cache, "commit", lambda *a: commit(*a[:-1], a[-1]._replace(path=a[-1].path.clamp(max=1))))
    status, printed = verify()
    assert status == 1 and "p, line 1: fault after" in printed and "logit gap" in printed


def test_a_swap_of_tied_tokens_is_a_near_tie(verify, monkeypatch, tmp_path):
    target = shutil.copytree(PARITY / "target", tmp_path / "target")
    weights, token = load_file(target / "model.safetensors"), CASES[0]["token_ids"][1]
    twin = next(other for other in range(16) if other not in CASES[0]["token_ids"][:2])
    weights["lm_head.weight"][twin] = weights["lm_head.weight"][token] * (1 - 1e-5)
    save_file(weights, target / "model.safetensors")
    tamper(monkeypatch, lambda drawn: drawn.masked_fill(drawn == token, twin))
    status, printed = verify(f"--model={target}")
    assert status == 0 and "line 1: near-tie after 1 tokens" in printed
    assert verify(f"--model={target}", "--tolerance=0")[0] == 1
    status, printed = verify(f"--model={target}", "--exact")
    assert status == 1 and "line 1: fault after 1 tokens" in printed and "near-tie" not in printed


def test_with_exact_bfloat16_is_the_same_with_no_tolerance(verify):
    status, printed = verify("--exact", "--dtype=bfloat16", "--tree-nodes=8", "--concurrency=3")
    assert status == 0 and printed.startswith("same: 3, faults: 0; 48 tokens agreed")


def test_with_exact_seeded_samples_are_compared(verify, monkeypatch):
    sampled = ("--temperature=5", "--top-p=0.95", "--tree-nodes=4", "--max-tokens=6", "--json")
    status, printed = verify(*sampled)
    assert status == 2 and "add --exact" in printed
    status, printed = verify(*sampled, "--exact")
    assert status == 0 and [row["agreed"] for row in json.loads(printed)["prompts"]] == [6, 6, 6]
    tamper(monkeypatch, lambda drawn: drawn.roll(1))
    assert verify(*sampled, "--exact")[0] == 1
