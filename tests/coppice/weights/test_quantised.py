"""Quantised checkpoints give the tokens of the weights that they stand for."""

import json
import multiprocessing
from dataclasses import replace

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

from coppice import ConfigError, Engine, SamplingParams, generate
from coppice.engine.executor import LocalExecutor
from coppice.models.decoder import Target
from coppice.models.linear import Linear, PackedBlock
from coppice.models.shards import Ranks
from coppice.models.target_spec import read_target
from coppice.pair import check_weights, resolve
from coppice.weights.config_file import ConfigFile
from coppice.weights.formats import read_quantisation
from coppice.weights.sources import Checkpoint, Part, RandomWeights
from coppice.workers.group import Workers
from tests.checkpoints import PRESETS, ROOT, greedy, random_prompt, shared
from tests.drafts import begun
from tests.oracle import accepted_logits
from tests.quantised import RECIPES, config_for, edited, pack_int, quantised

FIXTURE, CPU = ROOT / "tests/data/packed/matrix.safetensors", torch.device("cpu")
PROMPT = random_prompt(70)


MORE = FIXTURE.with_name("more.safetensors")
MORE_CONFIGS = {case: json.loads(config) for case, config in safe_open(MORE, "pt").metadata().items()}


def form_of(values):
    return read_quantisation(ConfigFile(FIXTURE, {"quantization_config": values}))


@pytest.mark.parametrize("method", ["gptq", "awq", "compressed-tensors", "fp8"])
def test_what_each_formats_own_library_packed_is_read(method):
    stored = load_file(FIXTURE)
    codes, zeros, scales = (stored[f"int4.{name}"] for name in ("codes", "zeros", "scales"))
    wanted, tolerance = (codes.float() - zeros.repeat_interleave(64, 1)) * scales.repeat_interleave(64, 1), 1e-6
    if method == "fp8":
        wanted, tolerance = stored["fp8.original"].float(), 2**-4
    else:  # so the packer that the other tests use is right too
        for name, tensor in pack_int(method, codes, zeros, scales, torch.arange(256) // 64).items():
            assert torch.equal(tensor, stored[f"{method}.{name}"].to(tensor.dtype))
    form = form_of(config_for(method))
    for rows, columns in ((slice(None), slice(None)), (slice(13, 44), slice(64, 192))):
        linear = Linear.read(Checkpoint(FIXTURE, CPU, torch.float32, form), Part(method, (64, 256), rows, columns))
        torch.testing.assert_close(linear.matrix(), wanted[rows, columns], rtol=tolerance, atol=1e-5)


@pytest.mark.parametrize("case", sorted(MORE_CONFIGS))
def test_a_matrix_and_its_shares_are_what_its_own_library_unpacks(case):
    wanted = load_file(MORE)[f"unpacked.{case}"].float()
    tolerance = 2**-6 if case.startswith("nvfp4") else 2**-9  # that library works in bfloat16
    forms = [form_of(MORE_CONFIGS[case])]
    if "auto_gptq" in case:  # GPTQ's own packing
        forms.append(form_of(MORE_CONFIGS[case] | {"quant_method": "gptq"}))
    for form in forms:
        for rows, columns in (
            (slice(None), slice(None)),
            (slice(5, 27), slice(32, 96)),
            (slice(16, 32), slice(64, 128)),
        ):
            weights = Checkpoint(MORE, CPU, torch.float32, form)
            linear = Linear.read(weights, Part(case, (32, 128), rows, columns))
            assert isinstance(linear.blocks[0], PackedBlock)
            torch.testing.assert_close(linear.matrix(), wanted[rows, columns], rtol=tolerance, atol=1e-6)
            weights.refuse_unread(within=f"{case}.")


CASES = [
    ("moe-hybrid", "fp8"),
    ("moe-hybrid", "gptq"),
    ("moe-hybrid", "awq"),
    ("moe-hybrid", "routed-only"),
    ("kimi", "compressed-tensors"),
    ("next-hybrid", "compressed-tensors"),
    ("next-hybrid", "auto-round-gates"),
    ("qwen3", "gptq-8"),
    ("hybrid", "auto-round"),
    ("moe-hybrid", "compressed-mixed"),
    ("moe-hybrid", "modelopt"),
]


@pytest.fixture(scope="module")
def models(tiny, tmp_path_factory):
    return {case: quantised(tiny(case[0]), case[1], tmp_path_factory.mktemp(case[1])) for case in CASES}


@pytest.mark.parametrize("case", CASES, ids="-".join)
def test_logits_are_those_of_the_dequantised_model(models, case):
    model = models[case]
    truth, config = greedy(model.oracle, PROMPT, 20), model.config(max_num_seqs=1)
    check_weights(resolve(config))
    output, logits, rounds = accepted_logits(config, PROMPT, truth, 20)
    assert (output, rounds) == (truth, [16, 3])
    with torch.no_grad():
        wanted = model.oracle(torch.tensor([PROMPT + truth])).logits[0, len(PROMPT) : -1]
    torch.testing.assert_close(logits, wanted, atol=1e-3, rtol=0)


def test_a_shared_expert_joins_the_others_only_in_their_format(tiny, tmp_path):
    """Qwen's own int4 release leaves it unquantised."""
    source = tiny("moe-hybrid")
    alike, apart = (quantised(source, recipe, tmp_path / recipe) for recipe in ("awq", "routed-only"))
    for model, count in ((source, 7), (alike, 7), (apart, 6)):
        mlp = Workers.load(resolve(model.config(speculation="off"))).target.model.stack.layers[0].mlp
        assert (mlp.count, mlp.shared is None) == (count, count == 7)


def test_random_weights_send_each_token_to_experts_of_its_own(tiny):
    """Or a benchmark on them would read too few."""
    wide = {"hidden_size": 512, "num_experts": 32, "linear_value_head_dim": 128, "num_experts_per_tok": 1}
    config = tiny("moe-hybrid").config(speculation="off", drafter=None, load_format="dummy", hf_overrides=wide)
    workers, reached = Workers.load(resolve(config), CPU), []
    last = workers.target.model.stack.layers[-1].mlp
    last.register_forward_pre_hook(lambda module, inputs: reached.append(module.choose(*inputs)[0].experts[:, 0]))
    engine = Engine(config, _executor=LocalExecutor(workers))
    for start in (0, 16):
        list(generate(engine, [[*range(start, start + 16), *range(40, 72)]], SamplingParams(max_tokens=1)))
    first, second = (experts[-32:] for experts in reached[-2:])
    assert len(first.unique()) > 14 and (first == second).sum() > 28


def rank_main(configs, rank, meeting_file):
    torch.set_num_threads(1)
    ranks = Ranks.join(rank, 2, CPU, meeting_file, 60)
    engines = (Engine(c, _executor=LocalExecutor(Workers.load(resolve(c), CPU, ranks))) for c in configs)
    return [next(generate(engine, [PROMPT], SamplingParams(max_tokens=12))).token_ids for engine in engines]


def test_two_ranks_share_quantised_weights(models, tmp_path):
    configs = [model.config(device="cpu", tensor_parallel_size=2, tree_nodes=4) for model in models.values()]
    multiprocessing.set_forkserver_preload([__name__])
    with multiprocessing.get_context("forkserver").Pool(2) as pool:
        results = pool.starmap(rank_main, [(configs, rank, str(tmp_path / "meet")) for rank in range(2)], chunksize=1)
    assert results == [[greedy(model.oracle, PROMPT, 12) for model in models.values()]] * 2


@pytest.mark.parametrize("family", ["hybrid", "moe"])
def test_fp8_at_load_is_close_and_its_own_plain_decoding(tiny, family):
    model, sampling = tiny(family), SamplingParams(max_tokens=20)
    workers = Workers.load(resolve(model.config(quantization="fp8")))
    for module in (workers.target.model, workers.drafter.model):
        assert sum(isinstance(part, PackedBlock) for part in module.modules()) >= 8
    config = model.config(quantization="fp8", max_num_seqs=1)
    (plain,) = generate(Engine(replace(config, speculation="off")), [PROMPT], sampling)
    output, logits, _ = accepted_logits(config, PROMPT, plain.token_ids, 20)
    assert output == plain.token_ids == next(generate(Engine(config), [PROMPT], sampling)).token_ids
    with torch.no_grad():
        exact = model.oracle(torch.tensor([PROMPT + output])).logits[0, len(PROMPT) : -1]
    assert 1e-3 < (logits - exact).norm() / exact.norm() < 0.3


@pytest.mark.parametrize("recipe", ["auto-round", "modelopt"])
def test_quantised_mtp_and_head_draft_as_the_weights_that_they_stand_for(hybrid, tmp_path, recipe):
    torch.manual_seed(0)
    tensors = load_file(hybrid.folder / "model.safetensors")
    tensors |= {f"mtp.layers.0.{name.split('layers.1.')[1]}": t for name, t in tensors.items() if "layers.1." in name}
    for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm", "fc"):
        tensors[f"mtp.{name}.weight"] = 0.15 * torch.randn((64, 128) if name == "fc" else 64)
    with_mtp = edited(hybrid.folder, tmp_path / "mtp", tensors, mtp_num_hidden_layers=1)
    model = quantised(replace(hybrid, folder=with_mtp), recipe, tmp_path)
    drafts = {}
    for name in ("stored", "meant"):
        config = model.config(model=str(tmp_path / name), speculation="mtp", tree_nodes=4, max_num_seqs=1)
        workers = Workers.load(resolve(config))
        list(generate(Engine(config, _executor=LocalExecutor(workers)), [PROMPT], SamplingParams(max_tokens=3)))
        drafts[name] = begun(workers.drafter).stages[0].scores.flatten().sort().values
        assert any(isinstance(part, PackedBlock) for part in workers.drafter.model.modules()) == (name == "stored")
    torch.testing.assert_close(drafts["stored"], drafts["meant"], atol=2e-3, rtol=0)


def formats_in(model):
    blocks = ((name, part) for name, part in model.named_modules() if isinstance(part, PackedBlock))
    return {name: (block.packed.format, [tensor.shape for tensor in block.packed.tensors]) for name, block in blocks}


@pytest.mark.parametrize("recipe", RECIPES)
def test_random_weights_are_sane_and_shared_out_whole_in_every_format(recipe):
    weights = RandomWeights(CPU, torch.float32, form_of(RECIPES[recipe][0]))
    for name in ("0.mlp.down_proj", "1.self_attn.o_proj", "0.linear_attn.in_proj_qkv"):
        part = Part(f"model.layers.{name}", (64, 256))
        (whole,) = Linear.read(weights, part).blocks
        assert isinstance(whole, PackedBlock)
        assert 0.015 < whole.matrix().std() < 0.03
        share = Linear.read(weights, part._replace(rows=slice(32, 64), columns=slice(128, 256)))
        assert torch.equal(share.matrix(), whole.matrix()[32:, 128:])


@pytest.mark.parametrize("case", CASES[-2:], ids="-".join)
def test_random_weights_take_the_formats_of_the_checkpoint(models, case):
    pairs = [resolve(models[case].config(load_format=load_format)) for load_format in ("auto", "dummy")]
    real, random = (formats_in(Target(pair.target_weights(CPU, torch.float32), pair.target, Ranks())) for pair in pairs)
    assert real == random
    assert {"fp4", "fp8"} <= {format for format, _ in real.values()}


def shape_formats(folder):
    spec = read_target(folder, {"num_hidden_layers": 4, "layer_types": ["linear_attention"] * 3 + ["full_attention"]})
    return formats_in(Target(RandomWeights(torch.device("meta"), torch.bfloat16, spec.quantisation), spec, Ranks()))


def test_the_nvfp4_shape_is_split_as_nvidias_release(tmp_path):
    (tmp_path / "config.json").write_text(shared("models/nvidia--Qwen3.6-27B-NVFP4.json").read_text())
    released = shape_formats(tmp_path)
    assert shape_formats(PRESETS / "qwen3.6-27b-nvfp4") == released
    assert sorted(format for format, _ in released.values()) == ["fp4"] * 9 + ["fp8"] * 8


def test_the_nvfp4_only_shape_quantises_what_the_int4_shape_does():
    only = shape_formats(PRESETS / "qwen3.6-27b-nvfp4-only")
    assert only.keys() == shape_formats(PRESETS / "qwen3.6-27b-int4").keys()
    assert {format for format, _ in only.values()} == {"fp4"}


def test_modelopts_own_file_is_read_when_config_json_says_nothing(models, tmp_path):
    model = models[CASES[-1]]
    folder = edited(model.folder, tmp_path / "m", quantization_config=None)
    (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": RECIPES["modelopt"][0]}))
    assert read_target(folder) == read_target(model.folder)


def compressed(**weights):
    return config_for("compressed-tensors", config_groups={"g": {"weights": weights}})


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ("gptq", "quantization_config must be a JSON object"),
        ({"quant_method": "bitsandbytes"}, "quant_method is bitsandbytes, which is not supported"),
        ({"quant_method": ["gptq"]}, "quant_method is .*not supported"),
        ({"bits": 4}, "quant_method is missing"),
        ({"quant_method": "fp8"}, "weight_block_size is None"),
        (config_for("fp8", modules_to_not_convert="lm_head"), "modules_to_not_convert is 'lm_head'"),
        (config_for("gptq", bits=3), "bits is 3"),
        (config_for("gptq", bits="4"), "bits is '4'"),
        (config_for("gptq", sym="false"), "sym is 'false'"),
        (config_for("gptq", group_size=64.5), "group_size is 64.5"),
        (config_for("gptq", checkpoint_format="marlin"), "checkpoint_format is 'marlin'"),
        (config_for("gptq", format="bitblas"), "format is 'bitblas'"),
        (config_for("gptq", checkpoint_format="gptq", format="gptq_v2"), "checkpoint_format and format differ"),
        (config_for("gptq", dynamic={".*": {"bits": 2}}), r"dynamic\.\.\*\.bits is 2"),
        (config_for("gptq", dynamic={"-:*attn": {}}), "dynamic holds .*no regular expression"),
        (config_for("gptq", dynamic=["-:attn"]), "dynamic must be a JSON object"),
        (config_for("awq", version="gemv"), "version is 'gemv'"),
        (config_for("awq", bits=8), "bits is 8"),
        (config_for("awq", zero_point="true"), "zero_point is 'true'"),
        (config_for("auto-round", packing_format="auto_round:mlx"), "packing_format is 'auto_round:mlx'"),
        (config_for("auto-round", data_type="mx_fp"), "data_type is 'mx_fp'"),
        (config_for("auto-round", rotation_config={"size": 32}), "rotation_config is"),
        (config_for("auto-round", extra_config={"lm_head": {"bits": 6}}), "extra_config.lm_head.bits is 6"),
        (config_for("compressed-tensors", format="mxfp4-pack-quantized"), "format is 'mxfp4"),
        (config_for("compressed-tensors", ignore=[None]), "ignore is"),
        (config_for("compressed-tensors", transform_config={"config_groups": {}}), "transform_config is"),
        (config_for("compressed-tensors", sparsity_config={"format": "sparse-24-bitmask"}), "sparsity_config.format"),
        (compressed(symmetric="false"), "weights.symmetric is 'false'"),
        (compressed(type="float", num_bits=4, group_size=32), "weights.group_size is 32"),
        (compressed(strategy="token"), "weights.strategy is 'token'"),
        (compressed(strategy="group"), "weights.group_size is missing"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, "quant_algo is 'NVFP4_AWQ'"),
        ({"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION"}, "quantized_layers is missing"),
    ],
)
def test_other_formats_and_mistyped_values_are_refused_by_name(values, message):
    with pytest.raises(ConfigError, match=message):
        form_of(values)


@pytest.mark.parametrize(
    ("recipe", "values", "message"),
    [
        ("fp8", None, "in_proj_qkv.weight is F8_E4M3"),
        ("gptq", config_for("gptq", 32, bits=8), "in_proj_qkv.qweight has shape"),
        ("gptq", config_for("gptq", 64), "in_proj_qkv.scales has shape"),
        ("gptq", config_for("awq", 32), "in_proj_qkv.qweight has shape"),
        ("modelopt", {"quant_algo": "NVFP4"}, "in_proj_qkv.weight is F8_E4M3"),
        ("modelopt", {"quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"}, "in_proj_qkv.weight_scale has shape"),
    ],
)
def test_a_config_of_another_release_is_refused_by_tensor(models, tmp_path, recipe, values, message):
    model = models["moe-hybrid", recipe]
    folder = edited(model.folder, tmp_path / "m", quantization_config=values)
    with pytest.raises(ConfigError, match=message):
        check_weights(resolve(model.config(model=str(folder))))


def test_the_check_refuses_experts_in_activation_order_as_loading_would(models, tmp_path):
    model = models["moe-hybrid", "gptq"]
    tensors = load_file(model.folder / "model.safetensors")
    tensors |= {name: groups.flip(0) for name, groups in tensors.items() if ".experts." in name and "g_idx" in name}
    with pytest.raises(ConfigError, match="experts in activation order"):
        check_weights(resolve(model.config(model=str(edited(model.folder, tmp_path / "m", tensors)))))


def test_the_check_refuses_ranks_that_would_split_a_group(models):
    with pytest.raises(ConfigError, match="lower tensor_parallel_size"):
        check_weights(resolve(models["next-hybrid", "compressed-tensors"].config(tensor_parallel_size=4)))
