"""Tensors that contradict the config or each other are read as transformers or their library reads them, or refused."""

import json
import os

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from coppice import ConfigError, SamplingParams, generate
from coppice.models.linear import read_matrix
from coppice.models.shards import Ranks
from coppice.models.vocabulary import Vocabulary
from coppice.pair import check_weights, resolve
from coppice.weights.config_file import ConfigFile
from coppice.weights.formats import read_quantisation
from coppice.weights.packings import read_codes
from coppice.weights.sources import Checkpoint, Part
from tests.checkpoints import greedy, random_prompt
from tests.quantised import as_fp4, as_fp8, as_int, config_for, edited, quantised

CPU, PROMPT = torch.device("cpu"), random_prompt(20)
EMBEDDING, NORM = "model.embed_tokens.weight", "model.norm.weight"


def answer(model, folder):
    config = model.config(model=str(folder), speculation="off")
    check_weights(resolve(config))
    engine = model.engine(model=str(folder), speculation="off", max_num_seqs=1)
    return next(generate(engine, [PROMPT], SamplingParams(max_tokens=6, ignore_eos=True))).token_ids


@pytest.mark.parametrize("head", ["different", "equal", "alone"])
def test_a_head_stored_beside_tie_word_embeddings_is_read_as_transformers_reads_it(tiny, tmp_path, head):
    model = tiny("llama")
    tensors = load_file(model.folder / "model.safetensors")
    embedding = tensors.pop(EMBEDDING) if head == "alone" else tensors[EMBEDDING]
    tensors["lm_head.weight"] = embedding.roll(1, 0) if head == "different" else embedding
    folder = edited(model.folder, tmp_path / "m", tensors)
    wanted = greedy(AutoModelForCausalLM.from_pretrained(folder), PROMPT, 6)
    assert (wanted != greedy(model.oracle, PROMPT, 6)) == (head == "different")
    assert answer(model, folder) == wanted

    pair = resolve(model.config(model=str(folder)))
    weights = pair.target_weights(CPU, torch.float32)
    vocabulary = Vocabulary.read(weights, pair.target, Ranks())
    is_held_once = vocabulary.head_matrix().data_ptr() == vocabulary.embedding.data_ptr()
    assert is_held_once == (head != "different")
    drafters = Vocabulary.with_cheap_head(weights, pair.target, vocabulary)
    torch.testing.assert_close(drafters.outputs(torch.arange(96)), tensors["lm_head.weight"], atol=0.01, rtol=0)


@pytest.mark.parametrize(("file", "name"), [("model-2", NORM), ("model", "model.language_model.norm.weight")])
@pytest.mark.parametrize("change", [0, 1])
def test_two_copies_of_a_tensor_must_agree(tiny, tmp_path, file, name, change):
    model = tiny("llama")
    tensors = load_file(model.folder / "model.safetensors")
    folder = edited(model.folder, tmp_path / "m")
    others = tensors if file == "model" else {}
    save_file(others | {name: tensors[NORM] + change}, folder / f"{file}.safetensors")
    pair = resolve(model.config(model=str(folder), speculation="off"))
    if change:
        with pytest.raises(ConfigError, match=r"norm.weight in model.* differs from .*norm.weight in model"):
            check_weights(pair)
    else:
        assert torch.equal(pair.target_weights(CPU, torch.float32).read(NORM, (64,)), tensors[NORM])


def test_one_file_goes_before_an_index_of_older_shards(tiny, tmp_path):
    model = tiny("llama")
    folder = edited(model.folder, tmp_path / "m")
    older = {name: -tensor for name, tensor in load_file(folder / "model.safetensors").items()}
    save_file(older, folder / "model-1.safetensors", {"format": "pt"})
    index = {"metadata": {}, "weight_map": dict.fromkeys(older, "model-1.safetensors")}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    wanted = AutoModelForCausalLM.from_pretrained(folder).model.norm.weight
    assert torch.equal(Checkpoint(folder, CPU, torch.float32).read(NORM, (64,)), wanted)


@pytest.mark.parametrize("text", ["", "[]", "{}", '{"weight_map": {"a": 1}}'])
def test_a_broken_index_is_named(tmp_path, text):
    (tmp_path / "model.safetensors.index.json").write_text(text)
    with pytest.raises(ConfigError, match=r"model\.safetensors\.index\.json"):
        Checkpoint(tmp_path, CPU, torch.float32)


def read_one(folder, tensors, values):
    save_file({f"x.{suffix}": tensor.contiguous() for suffix, tensor in tensors.items()}, folder / "model.safetensors")
    form = read_quantisation(ConfigFile(folder / "config.json", {"quantization_config": values}))
    weights = Checkpoint(folder, CPU, torch.float32, form)
    matrix = read_matrix(weights, Part("x", (32, 64)))
    weights.refuse_unread()
    return matrix


@pytest.fixture
def matrix():
    torch.manual_seed(0)
    return 0.15 * torch.randn(32, 64)


@pytest.mark.parametrize(("method", "flag"), [("gptq", {"sym": True}), ("awq", {"zero_point": False})])
def test_zero_points_that_a_flag_denies_are_used(tmp_path, matrix, method, flag):
    tensors, meant = as_int(matrix, method)
    torch.testing.assert_close(read_one(tmp_path, tensors, config_for(method, 32, **flag)), meant)


@pytest.mark.parametrize("word", [0x77777777, 0x88888888 - 2**32, None])
def test_symmetric_gptq_is_symmetric_however_its_writer_stored_the_middle(tmp_path, matrix, word):
    tensors, meant = as_int(matrix, "gptq", symmetric=True)
    zeros = tensors.pop("qzeros")
    tensors |= {"qzeros": zeros.fill_(word)} if word else {}
    torch.testing.assert_close(read_one(tmp_path, tensors, config_for("gptq", 32, sym=True)), meant)


def test_compressed_zero_points_that_a_flag_denies_are_refused(tmp_path, matrix):
    values = config_for("compressed-tensors", 32)
    values["config_groups"]["g"]["weights"]["symmetric"] = True
    with pytest.raises(ConfigError, match=r"x\.weight_zero_point"):
        read_one(tmp_path, as_int(matrix, "compressed-tensors")[0], values)


def test_activation_order_is_used_though_desc_act_is_false(tmp_path, matrix):
    tensors, meant = as_int(matrix, "gptq", shuffled=True)
    torch.testing.assert_close(read_one(tmp_path, tensors, config_for("gptq", 32, desc_act=False)), meant)


@pytest.mark.parametrize(
    ("suffix", "tensor"),
    [
        ("g_idx", torch.full((64,), 2, dtype=torch.int32)),
        ("g_idx", torch.full((64,), -1, dtype=torch.int32)),
        ("weight", torch.zeros(32, 64)),
        ("bias", torch.ones(32)),
        ("pre_quant_scale", torch.ones(64)),
        ("scales", torch.ones(2, 32, dtype=torch.int32)),
    ],
)
def test_a_tensor_that_would_change_the_product_is_refused(tmp_path, matrix, suffix, tensor):
    with pytest.raises(ConfigError, match=f"x.{suffix}"):
        read_one(tmp_path, as_int(matrix, "gptq")[0] | {suffix: tensor}, config_for("gptq", 32))


def test_negative_nvfp4_scales_are_refused(tmp_path, matrix):
    tensors, _ = as_fp4(matrix, modelopt=True)
    tensors["weight_scale"].view(torch.uint8)[3, 1] |= 128
    with pytest.raises(ConfigError, match=r"x\.weight_scale holds a scale that is negative"):
        read_one(tmp_path, tensors, {"quant_algo": "NVFP4"})


def test_one_unquantised_expert_among_quantised_ones_is_refused(tiny, tmp_path):
    model = quantised(tiny("moe"), "awq", tmp_path)
    odd = "model.layers.0.mlp.experts.3."
    tensors = {name: t for name, t in load_file(model.folder / "model.safetensors").items() if odd not in name}
    tensors |= {name: t for name, t in load_file(tmp_path / "meant/model.safetensors").items() if odd in name}
    with pytest.raises(ConfigError, match=r"experts\.3\.gate_proj: .*mixed formats"):
        check_weights(resolve(model.config(model=str(edited(model.folder, tmp_path / "m", tensors)))))


@pytest.mark.parametrize(
    ("tensor", "change", "message"),
    [
        ("up_proj.scales", lambda tensor: tensor[:1], r"experts\.4\.up_proj\.scales has shape"),
        ("down_proj.qweight", lambda tensor: tensor.long(), r"experts\.4\.down_proj\.qweight is I64"),
        ("gate_proj.qzeros", lambda tensor: None, r"experts\.4\.gate_proj\.qzeros is missing"),
        ("gate_proj.bias", lambda tensor: torch.ones(128), r"no use for 1 .*experts\.4\.gate_proj\.bias"),
    ],
)
def test_the_check_unpacks_one_expert_a_layer_and_finds_a_fault_in_any(
    tiny, tmp_path, monkeypatch, tensor, change, message
):
    model = quantised(tiny("moe"), "awq", tmp_path)
    unpacked = []
    monkeypatch.setattr("coppice.weights.sources.read_codes", lambda m, s: unpacked.append(m._name) or read_codes(m, s))
    check_weights(resolve(model.config()))
    assert {name.split(".")[5] for name in unpacked if ".experts." in name} == {"0"}

    tensors = load_file(model.folder / "model.safetensors")
    name = f"model.layers.2.mlp.experts.4.{tensor}"
    if (changed := change(tensors.pop(name, None))) is not None:
        tensors[name] = changed
    with pytest.raises(ConfigError, match=message):
        check_weights(resolve(model.config(model=str(edited(model.folder, tmp_path / "m", tensors)))))


INT8_GROUPS = {"num_bits": 8, "type": "int", "strategy": "group", "group_size": 32, "symmetric": False}


@pytest.mark.parametrize(
    ("family", "target", "weights"),
    [
        ("hybrid", "re:.*embed_tokens$", INT8_GROUPS),
        ("hybrid", "model.language_model.embed_tokens", INT8_GROUPS | {"num_bits": 4}),
        ("llama", "Embedding", INT8_GROUPS),  # tied
        ("hybrid", "Embedding", {"num_bits": 8, "type": "float", "strategy": "channel"}),
    ],
)
def test_a_quantised_embedding_is_read(tiny, tmp_path, monkeypatch, family, target, weights):
    monkeypatch.setattr("coppice.models.vocabulary._ROWS_UNPACKED_AT_ONCE", 20)
    model = tiny(family)
    tensors = load_file(model.folder / "model.safetensors")
    (name,) = (name for name in tensors if "embed_tokens" in name)
    matrix = tensors.pop(name)
    is_int = weights["type"] == "int"
    stored, meant = as_int(matrix, "compressed-tensors", weights["num_bits"]) if is_int else as_fp8(matrix, rows=1)
    wanted = AutoModelForCausalLM.from_pretrained(edited(model.folder, tmp_path / "meant", tensors | {name: meant}))
    values = config_for("compressed-tensors")
    values["config_groups"]["embedding"] = {"targets": [target], "weights": weights}
    tensors |= {name.removesuffix("weight") + suffix: tensor for suffix, tensor in stored.items()}
    folder = edited(model.folder, tmp_path / "m", tensors, quantization_config=values)
    assert answer(model, folder) == greedy(wanted, PROMPT, 6)
    pair = resolve(model.config(model=str(folder)))
    second_rank = Vocabulary.read(pair.target_weights(CPU, torch.float32), pair.target, Ranks(1, 2))
    torch.testing.assert_close(second_rank.embedding, meant[48:].float())


def test_a_file_larger_than_the_hosts_memory_is_read(tmp_path):
    """The file is sparse. Its last tensor starts at an odd byte."""
    gap = 2 * (psutil.virtual_memory().total + psutil.swap_memory().total) + 1
    header = {
        "other": {"dtype": "U8", "shape": [gap], "data_offsets": [0, gap]},
        "x": {"dtype": "F32", "shape": [2, 3], "data_offsets": [gap, gap + 24]},
    }
    text = json.dumps(header).encode().ljust(256)
    wanted = torch.arange(6.0).view(2, 3)
    path = tmp_path / "model.safetensors"
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.seek(gap, os.SEEK_CUR)
        file.write(wanted.numpy().tobytes())
    try:
        assert torch.equal(Checkpoint(tmp_path, CPU, torch.float32).read("x", (2, 3), (slice(1, 2),)), wanted[1:])
    finally:
        path.unlink()
