"""Whatever a config.json says is read as transformers reads it, or refused by name."""

import json
import shutil

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from coppice import ConfigError, EngineConfig, SamplingParams, generate
from coppice.config import ServerConfig
from coppice.models.drafter_spec import read_drafter
from coppice.models.rope import Rope
from coppice.models.target_spec import read_target
from coppice.pair import default_sampling, resolve
from tests.checkpoints import PARITY, PRESETS, greedy, random_prompt, save_drafter

ABSENT = object()
YARN = {"rope_type": "yarn", "factor": 4.0}
OLD_STYLE = {"rope_parameters": ABSENT, "rope_theta": 5e5}
# As the cards of Qwen3.5 and Qwen3 give them.
HYBRID_CARD = {
    "mrope_interleaved": True,
    "mrope_section": [11, 11, 10],
    "rope_theta": 10000000,
    "partial_rotary_factor": 0.25,
    "original_max_position_embeddings": 262144,
    **YARN,
}
QWEN3_CARD = {"original_max_position_embeddings": 32768, **YARN}


def write_config(source, folder, changes):
    values = json.loads((source / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps({k: v for k, v in values.items() if v is not ABSENT}))
    return folder


def theirs(folder):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder)).model
    return model, type(model.rotary_emb)(model.config)


@pytest.mark.parametrize("family", ["llama", "smollm3", "qwen3", "moe", "hybrid", "next-hybrid", "kimi"])
@pytest.mark.parametrize(
    "changes",
    [
        {"rope_theta": 77.0},
        {"rope_parameters": ABSENT},
        OLD_STYLE,
        OLD_STYLE | {"rope_scaling": {"type": "linear", "factor": 2.0}},
        OLD_STYLE | {"rope_scaling": YARN},
        OLD_STYLE | {"rope_scaling": YARN | {"type": "linear", "truncate": False, "attention_factor": 1.5}},
        OLD_STYLE | {"rope_scaling": YARN | {"factor": None, "original_max_position_embeddings": 64}},
        OLD_STYLE | {"rope_scaling": YARN, "original_max_position_embeddings": 64},
        OLD_STYLE | {"partial_rotary_factor": 0.5},
        OLD_STYLE | {"partial_rotary_factor": None},
        {"rope_parameters": {"rope_type": "default"}, "rope_scaling": YARN, "rope_theta": 5e5},
        {"head_dim": ABSENT, "rms_norm_eps": ABSENT},
    ],
)
def test_rotation_is_that_of_transformers(tiny, tmp_path, family, changes):
    folder = write_config(tiny(family).folder, tmp_path, changes)
    model, rotary = theirs(folder)
    stack = read_target(folder).stack
    cos, sin = Rope(stack.attention, torch.device("cpu")).at(torch.tensor([1, 300]))
    angles = torch.tensor([[1], [300]]) * rotary.inv_freq
    torch.testing.assert_close(cos, angles.cos() * rotary.attention_scaling, atol=1e-4, rtol=0)
    torch.testing.assert_close(sin, angles.sin() * rotary.attention_scaling, atol=1e-4, rtol=0)
    assert stack.eps == model.config.rms_norm_eps


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("kimi", {"routed_scaling_factor": ABSENT}),
        ("kimi", {"norm_topk_prob": None, "rope_interleave": None}),
        ("kimi", {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 8.0, "mscale_all_dim": 2.0}}),
        ("smollm3", {"no_rope_layers": ABSENT, "no_rope_layer_interval": 3, "tie_word_embeddings": ABSENT}),
        ("smollm3", {"no_rope_layers": [0, 1, 1, 0, 1], "sliding_window": 4}),
        ("next-hybrid", {"norm_topk_prob": False}),
        ("moe-hybrid", {"mlp_only_layers": [0], "decoder_sparse_step": 2, "norm_topk_prob": False}),
    ],
)
def test_tokens_are_those_of_transformers(tiny, tmp_path, family, changes):
    made = tiny(family)
    folder = write_config(made.folder, shutil.copytree(made.folder, tmp_path / "target"), changes)
    prompt = random_prompt(9)
    (done,) = generate(made.engine(model=str(folder), speculation="off"), [prompt], SamplingParams(max_tokens=12))
    assert done.token_ids == greedy(AutoModelForCausalLM.from_pretrained(folder), prompt, 12)


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("hybrid", {"rope_scaling": YARN}, "rope_scaling would replace rope_parameters and lose"),
        ("hybrid", {"rope_parameters": {"full_attention": YARN}}, "rope_parameters.full_attention"),
        ("hybrid", {"rope_parameters": {"partial_rotary_factor": "0.5"}}, "partial_rotary_factor is '0.5'"),
        ("qwen3", {"rope_parameters": YARN | {"factor": "4"}}, "factor is '4'"),
        ("qwen3", {"rope_parameters": YARN | {"truncate": "false"}}, "truncate is 'false'"),
        ("qwen3", {"rope_parameters": {"rope_type": ["yarn"]}}, "rope_type is"),
        ("qwen3", {"partial_rotary_factor": 0.5}, "partial_rotary_factor is 0.5"),
        ("qwen3", {"tie_word_embeddings": "false"}, "tie_word_embeddings is 'false'"),
        ("qwen3", {"rms_norm_eps": "1e-6"}, "rms_norm_eps is '1e-6'"),
        ("qwen3", {"rms_norm_eps": True}, "rms_norm_eps is True"),
        ("qwen3", {"eos_token_id": "5"}, "eos_token_id is '5'"),
        ("qwen3", {"eos_token_id": [5, None]}, "eos_token_id is"),
        ("qwen3", {"num_key_value_heads": ABSENT}, "num_key_value_heads is 32"),
        ("qwen3", {"is_causal": False}, "is_causal is False"),
        ("llama", {"sliding_window": 16}, "sliding_window is 16"),
        ("smollm3", {"no_rope_layers": [1, 0]}, r"no_rope_layers is \[1, 0\], but num_hidden_layers is 4"),
        ("smollm3", {"use_sliding_window": True}, "use_sliding_window is True"),
        ("next-hybrid", {"linear_num_value_heads": 6}, "linear_num_value_heads is 6"),
        ("llama", {"model_type": ["llama"]}, "model_type is .*supported: llama, smollm3"),
        ("moe", {"norm_topk_prob": "false"}, "norm_topk_prob is 'false'"),
        ("moe", {"mlp_only_layers": ["1"]}, "mlp_only_layers is"),
        ("moe", {"num_experts": 4, "num_local_experts": 6}, "num_experts is 4 and num_local_experts is 6"),
        ("kimi", {"n_group": ABSENT}, "n_group is missing"),
    ],
)
def test_refused_by_name(tiny, tmp_path, family, changes, message):
    with pytest.raises(ConfigError, match=message):
        read_target(write_config(tiny(family).folder, tmp_path, changes))


def test_a_drafters_switches_are_not_strings_and_its_window_follows_qwen3s_rule(tmp_path):
    with pytest.raises(ConfigError, match="is_causal is 'false'"):
        read_drafter(save_drafter(tmp_path, is_causal="false"))
    folder = save_drafter(tmp_path, layer_types=None, use_sliding_window=True, max_window_layers=1)
    assert AutoConfig.from_pretrained(folder).layer_types == ["full_attention", "sliding_attention"]
    assert [layer.window for layer in read_drafter(folder).stack.layers] == [0, 24]


def wrapped(source, folder, **outer):
    text = json.loads((source / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({"model_type": "qwen3_5", "text_config": text, **outer}))
    return folder


def test_two_answers_on_tied_embeddings_are_refused_until_overridden(hybrid, tmp_path):
    folder = wrapped(hybrid.folder, tmp_path, tie_word_embeddings=True)
    with pytest.raises(ConfigError, match="tie_word_embeddings differs"):
        read_target(folder)
    assert not read_target(folder, {"tie_word_embeddings": False}).tied


@pytest.mark.parametrize(
    "overrides",
    [
        {"text_config": {"rope_parameters": HYBRID_CARD}},
        {"rope_parameters": YARN},
        json.dumps({"rope_scaling": {"type": "yarn", "factor": 4}}),
    ],
)
def test_yarn_in_hf_overrides_allows_four_times_the_length(tmp_path, overrides):
    for folder in (PRESETS / "qwen3.6-27b", wrapped(PRESETS / "qwen3.6-27b", tmp_path)):
        settings = {"model": str(folder), "speculation": "off", "max_model_len": 4 * 262144}
        with pytest.raises(ConfigError, match=r"262144.*hf_overrides"):
            resolve(EngineConfig(**settings))
        target = resolve(EngineConfig(**settings, hf_overrides=overrides)).target
        assert target.max_positions == 4 * 262144
        assert (target.stack.attention.rope["rope_theta"], target.stack.attention.rotary_dim) == (10**7, 64)


def test_yarn_added_to_the_file_as_qwen3s_card_says(tmp_path):
    folder = write_config(PRESETS / "qwen3-8b", tmp_path, {"rope_scaling": QWEN3_CARD})
    assert read_target(folder).max_positions == 131072
    with pytest.raises(ConfigError, match="did you mean rope_scaling"):
        read_target(folder, {"rope_scalling": YARN})


def test_tokens_past_the_old_limit_are_those_of_transformers(hybrid, tmp_path):
    folder = write_config(
        hybrid.folder, shutil.copytree(hybrid.folder, tmp_path / "t"), {"max_position_embeddings": 32}
    )
    engine = hybrid.engine(model=str(folder), hf_overrides={"rope_parameters": YARN})
    (done,) = generate(engine, [random_prompt(100)], SamplingParams(max_tokens=12))
    write_config(folder, folder, {"rope_parameters": hybrid.oracle.config.rope_parameters | YARN})
    assert done.token_ids == greedy(AutoModelForCausalLM.from_pretrained(folder), random_prompt(100), 12)
    assert done.token_ids != greedy(hybrid.oracle, random_prompt(100), 12)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("tokenizer_config.json", {"eos_token": "h"}),
        ("tokenizer_config.json", {"eos_token": {"content": "h"}}),
        ("tokenizer_config.json", {"eos_token": "<end>", "added_tokens_decoder": {"7": {"content": "<end>"}}}),
        ("special_tokens_map.json", {"eos_token": "h"}),
    ],
)
def test_an_end_token_that_only_the_tokenizer_names(tmp_path, name, values):
    write_config(PARITY / "target", tmp_path, {"eos_token_id": 3})
    shutil.copy(PARITY / "target/tokenizer.json", tmp_path)
    (tmp_path / name).write_text(json.dumps(values))
    assert read_target(tmp_path).eos_token_ids == (3, 7)


def test_sampling_defaults_and_their_overrides(tmp_path):
    def defaults(stored, **overrides):
        (tmp_path / "generation_config.json").write_text(json.dumps(stored))
        return default_sampling(ServerConfig(model=str(tmp_path), override_generation_config=overrides))

    write_config(PARITY / "target", tmp_path, {})
    stored = {"temperature": 0.6, "top_k": 20, "top_p": 0.9}
    assert defaults(stored, top_k=-1, temperature=0.2) == SamplingParams(temperature=0.2, top_p=0.9)
    assert defaults(stored | {"do_sample": False}).temperature == 0
    with pytest.raises(ConfigError, match=r"generation_config\.json: top_k is '20'"):
        defaults({"top_k": "20"})
    with pytest.raises(ConfigError, match="override_generation_config: top_p"):
        defaults(stored, top_p=7)
    with pytest.raises(ConfigError, match="override_generation_config holds temprature"):
        defaults(stored, temprature=1)
