"""The drafter's logits, which correct text says nothing about."""

import json

import numpy as np
import pytest
import torch

from coppice import ConfigError
from coppice.models.decoder import Target
from coppice.models.dflash import DFlash
from coppice.models.drafter_spec import parse_drafter, read_drafter
from coppice.models.shards import Ranks
from coppice.pair import resolve
from coppice.train.answers import Answer
from coppice.train.blocks import draft_blocks, make_blocks
from coppice.train.features import tap
from coppice.weights.config_file import ConfigFile
from coppice.workers.group import Workers
from coppice_kernels import reference
from tests.checkpoints import DEVICE, greedy, random_prompt, save_drafter
from tests.coppice.workers.drafters.by_hand import TAPS, hidden_by_hand, run
from tests.drafts import draft_logits
from tests.oracle import OracleWorkers

# Config overrides, and the (window, causal) that they must give the two layers.
VARIANTS = {
    "sliding then full": ({}, [(24, True), (None, False)]),
    "window inside the block": ({"sliding_window": 5}, [(5, True), (None, False)]),
    "is_causal false": ({"is_causal": False, "sliding_window": 9}, [(9, False), (None, False)]),
    "causal": ({"dflash_config": TAPS | {"causal": True}}, [(24, True), (None, True)]),
    "use_swa": (
        {"layer_types": ["full_attention"] * 2, "dflash_config": TAPS | {"use_swa": True, "swa_window_size": 30}},
        [(30, False), (30, False)],
    ),
}


@torch.no_grad()
def by_hand(oracle, folder, text, layers):
    return oracle.lm_head(hidden_by_hand(oracle, folder, text, layers))[1:]


def logits_after(workers, prompt, count):
    text = run(workers, prompt, count)
    return text, draft_logits(workers.drafter)


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("length", [3, 150])
def test_serving_and_training_match_an_explicit_mask(hybrid, tmp_path, variant, length):
    overrides, layers = VARIANTS[variant]
    pair = resolve(
        hybrid.config(drafter=str(save_drafter(tmp_path, **overrides)), max_num_batched_tokens=40, max_num_seqs=1)
    )
    text, served = logits_after(Workers.load(pair), random_prompt(length), 9)
    wanted = by_hand(hybrid.oracle, tmp_path, text, layers)
    torch.testing.assert_close(served, wanted, atol=2e-4, rtol=0)

    device = torch.device(DEVICE)
    target = Target(pair.target_weights(device, torch.float32), pair.target, Ranks())
    drafter = DFlash(pair.drafter_weights(device, torch.float32), pair.drafter)
    answers = [Answer(np.array(random_prompt(20)), 1), Answer(np.array(text + random_prompt(7)), 1)]
    blocks = make_blocks(answers, np.array([[2, 9], [len(text) - 1, len(text) - 3]]), pair.drafter, device)
    context = drafter.context(reference, tap(target, answers, pair.taps))
    hidden = draft_blocks(drafter, target.vocabulary, context, blocks).unflatten(0, (2, 2))
    torch.testing.assert_close(target.vocabulary.logits(reference, hidden[1, 0]).cpu(), wanted, atol=2e-4, rtol=0)
    assert blocks.labels[2].tolist() == random_prompt(7) + [-1] * 8


@pytest.mark.parametrize("nodes", [1, 40])
def test_context_is_right_after_long_paths_and_after_rounds_with_no_draft(hybrid, nodes):
    prompt = random_prompt(50)
    workers = OracleWorkers.load(resolve(hybrid.config(tree_nodes=nodes, max_num_seqs=1)))
    text, served = logits_after(workers.know([prompt + greedy(hybrid.oracle, prompt, 40)]), prompt, 40)
    wanted = by_hand(hybrid.oracle, hybrid.drafter, text, VARIANTS["sliding then full"][1])
    torch.testing.assert_close(served, wanted, atol=2e-4, rtol=0)


@pytest.mark.parametrize(("stated", "causal"), [(False, [True, False]), (True, [False, False]), (None, [False, False])])
def test_speculators_causality_is_that_of_sliding_layers_alone(tmp_path, stated, causal):
    layer = json.loads((save_drafter(tmp_path) / "config.json").read_text())
    outer = {"speculators_model_type": "dflash", "aux_hidden_state_layer_ids": [1, 3], "mask_token_id": 95}
    outer |= {"block_size": 16, "sliding_window_non_causal": stated, "transformer_layer_config": layer}
    assert [layer.causal for layer in parse_drafter(ConfigFile(tmp_path, outer)).stack.layers] == causal


@pytest.mark.parametrize("section", [None, "dflash_config", "rope_parameters"])
@pytest.mark.parametrize(
    ("name", "plain", "other"),
    [
        ("is_neox_style", True, False),
        ("rope_is_neox_style", True, False),
        ("partial_rotary_factor", 1.0, 0.5),
        ("rope_dim", 16, 8),
        ("attention_value_scale", None, 0.7),
        ("attention_sink_bias", False, True),
        ("add_swa_attention_sink_bias", False, True),
        ("use_aux_hidden_state", True, False),
        ("logit_scale", 1.0, 0.5),
        ("shift_label", False, True),
        ("projector_type", None, "domino"),
        ("eagle_aux_hidden_state_layer_ids", [1, 3], [0, 2]),
    ],
)
def test_a_field_that_changes_the_forward_pass_elsewhere_is_refused_by_name(hybrid, section, name, plain, other):
    def parse(value):
        values = json.loads((hybrid.drafter / "config.json").read_text())
        (values.setdefault(section, {}) if section else values)[name] = value
        return parse_drafter(ConfigFile(hybrid.drafter, values))

    assert parse(plain).taps == (0, 2)
    with pytest.raises(ConfigError, match=f"{name} is .*; supported"):
        parse(other)


def test_a_mask_embedding_of_its_own_is_refused(tmp_path):
    (save_drafter(tmp_path) / "mask_embedding.pt").touch()
    with pytest.raises(ConfigError, match=r"mask_embedding\.pt replaces"):
        read_drafter(tmp_path)


@pytest.mark.parametrize(("window", "layers"), [(40, [(24, True), (40, False)]), (9, [(9, True), (9, False)])])
def test_a_window_applies_to_full_layers_too(hybrid, window, layers):
    workers = Workers.load(resolve(hybrid.config(drafter_window=window, max_num_batched_tokens=40, max_num_seqs=1)))
    text, served = logits_after(workers, random_prompt(230), 9)
    torch.testing.assert_close(served, by_hand(hybrid.oracle, hybrid.drafter, text, layers), atol=2e-4, rtol=0)
    assert not len(workers.drafter.cache.kv)  # a hybrid's drafter then needs no pages
