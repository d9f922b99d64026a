"""Against the DDTree authors' implementation."""

import json

import pytest
import torch

from coppice import Engine, Request, SamplingParams, generate
from coppice.engine.executor import LocalExecutor
from coppice.pair import resolve
from coppice.workers.group import Workers
from tests.checkpoints import PARITY
from tests.drafts import draft_logits
from tests.parity import CASES, PROMPTS, config


@pytest.mark.parametrize("concurrency", [1, 3])
@pytest.mark.parametrize(
    ("name", "settings"),
    [("chain", {"speculation": "chain"}), ("tree16", {"tree_nodes": 16}), ("tree64", {"tree_nodes": 64})],
)
def test_tokens_and_rounds(name, settings, concurrency):
    completions = generate(Engine(config(**settings)), PROMPTS, SamplingParams(max_tokens=48), concurrency)
    for case, done in zip(CASES, completions, strict=True):
        rounds = case["tokens_per_round"][name]
        assert done.token_ids == case["token_ids"]
        assert done.tokens_per_round[: len(rounds)] == rounds


@pytest.mark.parametrize("case", CASES)
def test_first_draft_logits(case):
    workers = Workers.load(resolve(config(tree_nodes=16)))
    engine = Engine(config(), _executor=LocalExecutor(workers))
    engine.add(Request("a", case["prompt_token_ids"], SamplingParams(max_tokens=1)))
    engine.step()
    logits = draft_logits(workers.drafter)
    torch.testing.assert_close(logits.cpu(), torch.tensor(case["first_draft_logits"]), atol=1e-4, rtol=0)


def test_taps_off_by_one_keep_the_text_and_change_the_rounds(tmp_path):
    values = json.loads((PARITY / "drafter" / "config.json").read_text())
    values["dflash_config"]["target_layer_ids"] = [0, 2, 4]
    (tmp_path / "config.json").write_text(json.dumps(values))
    (tmp_path / "model.safetensors").symlink_to(PARITY / "drafter" / "model.safetensors")
    done = list(generate(Engine(config(drafter=str(tmp_path), tree_nodes=64)), PROMPTS, SamplingParams(max_tokens=48)))
    assert [d.token_ids for d in done] == [case["token_ids"] for case in CASES]
    expected = [case["tokens_per_round"]["tree64"] for case in CASES]
    assert [d.tokens_per_round[: len(rounds)] for d, rounds in zip(done, expected, strict=True)] != expected
