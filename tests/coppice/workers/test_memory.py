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
from coppice.models.linear import Linear, PackedBlock, keep_unpacked, unpackable_bytes
from coppice.pair import resolve
from coppice.steps.reports import MemoryReport
from coppice.workers.memory import size_cache
from coppice_kernels import reference
from coppice_kernels.twelve_bits import pack_twelve_bits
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


@pytest.mark.parametrize(("spare", "unpacked", "cache"), [(12, 0, 12), (24, 0, 24), (34, 10, 24), (80, 48, 32)])
def test_unpacked_copies_take_only_what_an_ample_cache_leaves(spare, unpacked, cache):
    """In GiB. A page takes 4 MiB, so six conversations of 64k take 24."""
    target = MemoryReport("card", True, (spare + 3) * GIB, 2 * GIB, 3 * 2**20, unpackable_bytes=48 * GIB)
    drafter = MemoryReport("card", True, (spare + 3) * GIB, GIB, 2**20)
    size = size_cache(resolve(EngineConfig(**THE_27B)), [target, drafter])
    assert (size.unpacked_bytes, size.pages) == (unpacked * GIB, cache * 256)


def test_unpacked_copies_keep_to_their_budget_and_change_no_product():
    matrices = torch.randn(3, 128, 256).bfloat16()
    linear, x = Linear([PackedBlock(pack_twelve_bits(matrix)) for matrix in matrices]), torch.randn(2, 256).bfloat16()
    before = linear(reference, x)
    assert unpackable_bytes(linear) == matrices.nbytes
    keep_unpacked(reference, linear, matrices.nbytes - 1)
    assert [block.packed.unpacked is not None for block in linear.blocks] == [True, True, False]
    assert torch.equal(linear(reference, x), before)
