"""The memory forecast: against the GPU's own count, and what it gives the 27B on the cards that people have."""

import json
import subprocess
import sys

import pytest
import torch

from coppice import EngineConfig
from coppice.doctor.findings import GIB
from coppice.doctor.memory import Fit, fewest_cards
from coppice.doctor.vision import check_vision
from coppice.pair import resolve
from tests.cards import A6000, THE_27B
from tests.checkpoints import PRESETS, ROOT

A6000_WITH_ECC = int(44.4 * GIB)


@pytest.mark.parametrize(("card", "tokens"), [(A6000, 262144), (A6000_WITH_ECC, 131072)])
def test_two_cards_hold_a_long_context_by_default(card, tokens):
    fit = Fit(resolve(EngineConfig(**THE_27B, tensor_parallel_size=2)), [card] * 2)
    assert fit.tokens >= tokens
    assert {finding.level for finding in fit.findings()} == {"ok"}


def test_the_vision_tower_is_counted_on_the_last_card_and_the_context_still_fits(tmp_path):
    text = json.loads((PRESETS / "qwen3.6-27b" / "config.json").read_text())
    # Its other sizes are transformers' defaults.
    config = {"model_type": "qwen3_5", "text_config": text, "vision_config": {"out_hidden_size": 5120}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    settings = THE_27B | {"model": str(tmp_path), "tensor_parallel_size": 2}
    assert Fit(resolve(EngineConfig(**settings)), [A6000] * 2).tokens == 262144
    settings["max_num_batched_tokens"] = 8192  # so that the fullest moment is a prefill, to which an image adds
    seeing, blind = (resolve(EngineConfig(**settings, language_model_only=only)) for only in (False, True))
    with_tower, without = (Fit(pair, [A6000] * 2) for pair in (seeing, blind))

    def added(term):
        return [round((with_tower.total(card, term) - without.total(card, term)) / GIB, 1) for card in range(2)]

    assert added("weights") == [0, 0.9] and added("working")[0] <= 0.1 < added("working")[1]
    (finding,) = check_vision(seeing, on_gpu=True)
    assert "on GPU 1, the vision tower's weights take 0.9 GiB" in finding.text
    assert not list(check_vision(blind, on_gpu=True))


@pytest.mark.parametrize(
    ("settings", "cards", "ranks"),
    [
        ({}, [A6000] * 4, 2),
        ({}, [2 * A6000] * 2, 1),
        ({}, [A6000 // 2] * 4, 4),
        ({"model": str(PRESETS / "qwen3.6-27b-int4"), "max_model_len": 65536}, [A6000] * 2, 1),
    ],
)
def test_as_many_cards_are_taken_as_the_context_needs(settings, cards, ranks):
    fit = fewest_cards(resolve(EngineConfig(**THE_27B | settings)), cards)
    assert fit.pair.config.tensor_parallel_size == ranks


@pytest.mark.parametrize(("name", "value"), [("max_num_batched_tokens", 32768), ("prefix_snapshots", 100)])
def test_the_setting_that_costs_most_is_named(name, value):
    config = EngineConfig(**THE_27B, tensor_parallel_size=2, max_model_len=262144, **{name: value})
    problem = next(finding for finding in Fit(resolve(config), [A6000] * 2).findings() if finding.level == "problem")
    assert f"the setting that costs most is {name}" in problem.text


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_the_forecast_is_within_a_gibibyte_of_the_peak(ranks):
    """It counts all that is on the GPU, so run it alone."""
    if torch.cuda.mem_get_info()[0] < 64 * GIB:
        pytest.skip("the 27B's processes need 64 GiB on one GPU")
    command = [sys.executable, "-m", "scripts.trials.memory", f"--ranks={ranks}"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
