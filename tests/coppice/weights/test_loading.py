"""Settings and checkpoints that cannot be used are refused at start, by name."""

import json
import shutil

import pytest
import torch
import yaml
from safetensors.torch import load_file, save_file

from coppice import ConfigError, Engine, SamplingParams, generate
from coppice.config import ServerConfig
from coppice.models.drafter_spec import read_drafter
from coppice.models.target_spec import read_target
from coppice.pair import check_weights, resolve
from tests.checkpoints import PRESETS, ROOT, greedy, random_prompt, save_drafter, shared


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"dflash_config": {"mask_token_id": 1}}, "target_layer_ids is missing.*never guessed"),
        (
            {"dflash_config": {"mask_token_id": 1, "target_layer_ids": [0, 4]}},
            r"target_layer_ids are \[0, 4\].* 4 layers",
        ),
        ({"dflash_config": {"mask_token_id": 96, "target_layer_ids": [0, 2]}}, "mask_token_id is 96.* 96"),
        ({"dflash_config": {"target_layer_ids": [0, 2]}}, "mask_token_id is missing"),
        (
            {"dflash_config": {"mask_token_id": 1, "target_layer_ids": [0]}},
            r"fc.weight has shape \[64, 128\].*\[64, 64\]",
        ),
        ({"hidden_size": 32}, "hidden_size is 32 and the target's is 64"),
        ({"vocab_size": 100}, "vocab_size is 100 and the target's is 96"),
        ({"num_target_layers": 8}, "num_target_layers is 8 and the target's is 4"),
        ({"rope_theta": None}, "rope_theta is missing"),
        ({"sliding_window": None}, "sliding_window is missing"),
        ({"architectures": ["Eagle3Speculator"]}, "architectures is .*Eagle3"),
        ({"coppice_format_version": 2}, "coppice_format_version is 2"),
    ],
)
def test_a_drafter_that_does_not_fit(hybrid, tmp_path, overrides, message):
    with pytest.raises(ConfigError, match=message):
        hybrid.engine(drafter=str(save_drafter(tmp_path, **overrides)))


@pytest.mark.parametrize("load", [lambda config: check_weights(resolve(config)), Engine], ids=["headers", "engine"])
def test_missing_and_unknown_tensors(hybrid, tmp_path, load):
    path = save_drafter(tmp_path) / "model.safetensors"
    tensors = load_file(hybrid.drafter / "model.safetensors")
    save_file(tensors | {"markov_w1": torch.ones(2)}, path)
    with pytest.raises(ConfigError, match=r"no use for 1 .*markov_w1"):
        load(hybrid.config(drafter=str(tmp_path)))
    del tensors["layers.1.mlp.up_proj.weight"]
    save_file(tensors, path)
    with pytest.raises(ConfigError, match=r"layers.1.mlp.up_proj.weight is missing"):
        load(hybrid.config(drafter=str(tmp_path)))
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(ConfigError, match="download it again"):
        load(hybrid.config(drafter=str(tmp_path)))


def test_a_bare_drafter_file(hybrid, tmp_path):
    bare = shutil.copy(hybrid.drafter / "model.safetensors", tmp_path)
    for drafter in (bare, str(tmp_path)):
        with pytest.raises(ConfigError, match=r"drafter is .*config\.json"):
            hybrid.engine(drafter=drafter)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"speculation": "copy", "copy_drafts": False}, "speculation is copy and copy_drafts is false"),
        ({"model": "./absent"}, "no such folder"),
        ({"tree_nodes": 0}, "tree_nodes is 0; it must be a whole number from 1 to 256, or auto"),
        ({"tensor_parallel_size": 3}, "tensor_parallel_size is 3.*these do: 1, 2, 4$"),
        ({"max_num_seqs": True}, "max_num_seqs is True"),
        ({"speculation": "yes"}, "one of off, chain, tree"),
        ({"speculation": "mtp"}, "has no MTP head"),
        ({"quantization": "nf4"}, "quantization is 'nf4'"),
        ({"max_model_len": 2000}, "max_model_len is 2000.* 1024"),
        ({"max_model_len": 200, "num_gpu_blocks_override": 2}, "max_model_len is 200.* 128 tokens"),
    ],
)
def test_bad_settings(hybrid, settings, message):
    with pytest.raises(ConfigError, match=message):
        hybrid.engine(**settings)


def test_yaml_reads_a_bare_off_as_false_and_that_is_understood():
    assert ServerConfig.from_mapping(yaml.safe_load("{speculation: off, max-num-seqs: 3}")) == ServerConfig(
        speculation="off", max_num_seqs=3
    )


def test_cluster_yaml_holds_the_defaults():
    assert (
        ServerConfig.from_mapping(yaml.safe_load((ROOT / "cluster.yaml").read_text())["applications"][0]["args"])
        == ServerConfig()
    )


def test_the_released_layout_with_a_vision_tower_and_shards(hybrid, tmp_path):
    tensors = {
        name.replace("model.language_model.", "model.").replace("model.", "model.language_model."): tensor
        for name, tensor in load_file(hybrid.folder / "model.safetensors").items()
    }
    tensors |= {"model.visual.pos_embed.weight": torch.ones(2), "mtp.fc.weight": torch.ones(2)}
    files = {name: f"model-0000{1 + i % 2}-of-00002.safetensors" for i, name in enumerate(tensors)}
    for file in set(files.values()):
        save_file({name: tensor for name, tensor in tensors.items() if files[name] == file}, tmp_path / file)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    text_config = json.loads((hybrid.folder / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "qwen3_5", "text_config": text_config}))
    prompt = random_prompt(9)
    wanted = greedy(hybrid.oracle, prompt, 12)
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [wanted[-1]]}))
    (done,) = generate(hybrid.engine(model=str(tmp_path)), [prompt], SamplingParams(max_tokens=50))
    assert (done.token_ids, done.finish_reason) == (wanted[: wanted.index(wanted[-1]) + 1], "stop")


@pytest.mark.parametrize(
    ("preset", "target", "drafter"),
    [
        ("qwen3.6-27b", "Qwen--Qwen3.6-27B", "z-lab--Qwen3.6-27B-DFlash"),
        ("qwen3.6-35b-a3b", "Qwen--Qwen3.6-35B-A3B", None),
        ("qwen3-8b", "Qwen--Qwen3-8B", "z-lab--Qwen3-8B-DFlash-b16"),
    ],
)
def test_the_benchmark_shapes_are_the_released_ones(tmp_path, preset, target, drafter):
    if drafter:
        shutil.copyfile(shared(f"models/{drafter}.json"), tmp_path / "config.json")
        assert read_drafter(tmp_path) == read_drafter(PRESETS / f"{preset}-dflash")
    shutil.copyfile(shared(f"models/{target}.json"), tmp_path / "config.json")
    released, ours = read_target(tmp_path).stack, read_target(PRESETS / preset).stack
    for unused in ("mrope_interleaved", "mrope_section"):
        released.attention.rope.pop(unused, None)
    assert released == ours
