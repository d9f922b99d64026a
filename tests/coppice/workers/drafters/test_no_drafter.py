"""A model with no drafter drafts with its MTP head if it stores one, and otherwise with copies alone."""

import json

import pytest
import torch
from safetensors.torch import load_file

from coppice import ConfigError, EngineConfig, Request, SamplingParams, generate
from coppice.doctor.memory import Fit
from coppice.pair import _advise_a_drafter, check_weights, resolve
from tests.cards import A6000
from tests.checkpoints import PRESETS, greedy, random_prompt
from tests.engines import deltas_of
from tests.quantised import edited

PROMPTS = [random_prompt(1), random_prompt(70), [0, 0, 5] * 9]


@pytest.mark.parametrize(("family", "nodes"), [("hybrid", 8), ("llama", "auto"), ("kimi", 64)])
def test_copies_alone_give_transformers_tokens(tiny, family, nodes):
    model = tiny(family)
    check_weights(resolve(model.config(drafter=None)))
    done = generate(model.engine(drafter=None, tree_nodes=nodes), PROMPTS, SamplingParams(max_tokens=12), 3)
    assert [each.token_ids for each in done] == [greedy(model.oracle, prompt, 12) for prompt in PROMPTS]


@pytest.mark.parametrize("token", [0, 7])
def test_a_text_that_repeats_is_copied_in_whole_paths_even_from_a_cached_prefix(hybrid, token):
    engine = hybrid.engine(drafter=None, tree_nodes=32)
    request = Request("a", [*random_prompt(130), token, token], SamplingParams(max_tokens=65, logit_bias={token: 100}))
    for cached in (0, 128):
        (deltas,) = deltas_of(engine, request)
        assert [len(delta.token_ids) for delta in deltas if delta.token_ids] == [1, 32, 32]
        assert deltas[0].cached_tokens == cached


def test_it_says_what_would_be_faster_and_takes_no_actor(hybrid, caplog):
    _advise_a_drafter.cache_clear()
    config = resolve(hybrid.config(drafter=None)).config
    assert "copies from each request's text. A DFlash drafter would be faster" in caplog.text
    assert config.speculation == "copy" and not config.has_drafter_actor
    assert resolve(hybrid.config(drafter=None, copy_drafts=False)).drafter is None


@pytest.mark.parametrize("indexed", [False, True])
@pytest.mark.parametrize(("extra", "speculation"), [({}, "copy"), ({"mtp.fc.weight": torch.ones(1)}, "mtp")])
def test_an_mtp_head_drafts_only_if_it_is_stored(hybrid, tmp_path, indexed, extra, speculation):
    tensors = load_file(hybrid.folder / "model.safetensors") | extra
    folder = edited(hybrid.folder, tmp_path / "m", tensors, mtp_num_hidden_layers=1)
    if indexed:
        index = {"weight_map": dict.fromkeys(tensors, "model.safetensors")}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    assert resolve(hybrid.config(model=str(folder), drafter=None)).config.speculation == speculation


@pytest.mark.parametrize("speculation", ["mtp", "both"])
def test_a_release_that_left_out_its_mtp_head_is_told_what_to_set(hybrid, tmp_path, speculation):
    tensors = load_file(hybrid.folder / "model.safetensors")
    folder = edited(hybrid.folder, tmp_path / "m", tensors, mtp_num_hidden_layers=1)
    with pytest.raises(ConfigError, match="leave out its MTP head; set speculation to tree"):
        check_weights(resolve(hybrid.config(model=str(folder), speculation=speculation)))


def test_an_index_that_one_file_overrides_has_no_say_in_that(hybrid, tmp_path):
    folder = edited(hybrid.folder, tmp_path / "m", mtp_num_hidden_layers=1)
    (folder / "model.safetensors.index.json").write_text('{"weight_map": {"mtp.fc.weight": "gone.safetensors"}}')
    assert resolve(hybrid.config(model=str(folder), drafter=None)).config.speculation == "copy"


def test_copies_take_next_to_no_memory():
    settings = {"model": str(PRESETS / "qwen3-8b"), "hf_overrides": {"num_hidden_layers": 2}}
    copies, plain = (Fit(resolve(EngineConfig(**settings, speculation=way)), [A6000]) for way in ("tree", "off"))
    assert copies.total(0, "weights") == plain.total(0, "weights")
    assert copies.total(0, "page_bytes") == plain.total(0, "page_bytes") + 64 * 4
