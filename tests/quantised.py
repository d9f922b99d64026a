"""Quantised copies of tiny checkpoints, packed with none of the product's code."""

import json
import re
import shutil
from dataclasses import replace
from functools import partial

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])


def config_for(method, group=64, **changes):
    weights = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": group, "symmetric": False}
    return {
        "fp8": {"weight_block_size": [32, 2 * group]},
        "gptq": {"bits": 4, "group_size": group, "sym": False},
        "awq": {"bits": 4, "group_size": group, "version": "gemm"},
        "auto-round": {"bits": 4, "group_size": group, "sym": True, "packing_format": "auto_round:auto_gptq"},
        "compressed-tensors": {"format": "pack-quantized", "config_groups": {"g": {"weights": weights}}},
    }[method] | {"quant_method": method, **changes}


def words(values, bits=4, order=None):
    count = 32 // bits
    columns = enumerate(order or range(count))
    return sum(values.long()[..., column::count] << bits * place for place, column in columns).int().contiguous()


def pack_int(method, codes, zeros, scales, groups, bits=4):
    if method == "gptq":
        packed = {"qweight": words(codes, bits).T, "qzeros": words(zeros.T - 1, bits)}
        return packed | {"scales": scales.T, "g_idx": groups.int()}
    if method == "awq":
        order = (0, 2, 4, 6, 1, 3, 5, 7)
        return {"qweight": words(codes.T, 4, order), "qzeros": words(zeros.T, 4, order), "scales": scales.T}
    packed = {"weight_packed": words(codes, bits), "weight_zero_point": words(zeros.T, bits).T, "weight_scale": scales}
    return packed | {"weight_shape": torch.tensor(codes.shape)}


# Each of the next three gives the stored tensors, and the matrix that they stand for.


def as_int(matrix, method, bits=4, group=32, symmetric=False, shuffled=False):
    groups = torch.arange(matrix.shape[1]) // group
    if shuffled:
        groups = groups[torch.randperm(len(groups), generator=torch.Generator().manual_seed(len(groups)))]
    shape, middle = (len(matrix), len(groups) // group), 2 ** (bits - 1)
    zeros = torch.randint(middle - 2, middle + 2, shape)
    scales = ((0.04 + torch.rand(shape) / 50) * 8 / middle).half()
    if symmetric:  # as AutoRound makes them, with scales of either sign
        zeros, scales = torch.full(shape, middle), scales * torch.randn(shape).sign().half()
    codes = ((matrix / scales[:, groups]).round() + zeros[:, groups]).clamp(0, 2**bits - 1)
    return pack_int(method, codes, zeros, scales, groups, bits), (codes - zeros[:, groups]) * scales[:, groups]


def as_fp8(matrix, rows=None, columns=None, scale_name="weight_scale"):
    rows, columns = rows or len(matrix), columns or matrix.shape[1]
    scales = matrix.unflatten(1, (-1, columns)).unflatten(0, (-1, rows)).abs().amax((1, 3)).bfloat16() / 400
    spread = scales.float().repeat_interleave(rows, 0).repeat_interleave(columns, 1)
    codes = (matrix / spread).to(torch.float8_e4m3fn)
    stored = {"weight": codes, scale_name: scales.squeeze() if scales.numel() == 1 else scales}
    return stored | {"input_scale": torch.tensor(0.1)}, codes.float() * spread


def as_fp4(matrix, modelopt):
    own = matrix.abs().max() / (6 * 448)
    scales = (matrix.unflatten(1, (-1, 16)).abs().amax(2) / 6 / own).to(torch.float8_e4m3fn)
    spread = scales.float().repeat_interleave(16, 1) * own
    codes = ((matrix / spread)[..., None] - E2M1).abs().argmin(2)
    pairs = (codes[:, ::2] | codes[:, 1::2] << 4).byte()
    if modelopt:
        stored = {"weight": pairs, "weight_scale_2": own, "input_scale": torch.tensor(0.1)}
    else:
        stored = {"weight_packed": pairs, "weight_global_scale": 1 / own[None], "input_global_scale": torch.ones(1)}
    return stored | {"weight_scale": scales}, E2M1[codes] * spread


def _modelopt_layers():
    """NVIDIA's split, which names a layer's experts together."""
    layers = {"lm_head": "W4A16_NVFP4"}
    for layer in (*(f"model.language_model.layers.{number}" for number in range(4)), "mtp.layers.0"):
        mlp = ("gate_proj", "up_proj", "down_proj", "experts", "shared_expert")
        layers |= {f"{layer}.mlp.{name}": "NVFP4" for name in mlp}
        layers |= {f"{layer}.self_attn.{name}_proj": "FP8" for name in "qkvo"}
        layers |= {f"{layer}.linear_attn.{name}": "FP8" for name in ("in_proj_qkv", "in_proj_z", "out_proj")}
    return {name: {"quant_algo": algorithm} for name, algorithm in layers.items()}


_FP4 = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}
_INT8 = {"num_bits": 8, "type": "int", "strategy": "group", "group_size": 32, "symmetric": False}
# Each recipe's quantization_config, and its quantisers: the first whose pattern is in a matrix's name.
RECIPES = {
    "fp8": (config_for("fp8", 32), {"proj": partial(as_fp8, rows=32, columns=64, scale_name="weight_scale_inv")}),
    "gptq": (
        config_for("gptq", 32),
        {"attn": partial(as_int, method="gptq", shuffled=True), "proj": partial(as_int, method="gptq")},
    ),
    "routed-only": (config_for("gptq", 32), {r"\.experts\.": partial(as_int, method="gptq")}),
    "awq": (config_for("awq", 32), {"proj": partial(as_int, method="awq")}),
    "compressed-tensors": (
        config_for("compressed-tensors", 32),
        {"proj": partial(as_int, method="compressed-tensors")},
    ),
    "gptq-8": (
        config_for("gptq", 32, bits=8, lm_head=True, dynamic={r"+:.*\.mlp\.": {"bits": 4}, r"-:.*k_proj": {}}),
        {
            "k_proj": None,
            "mlp": partial(as_int, method="gptq"),
            "proj|lm_head": partial(as_int, method="gptq", bits=8, shuffled=True),
        },
    ),
    "auto-round": (
        config_for(
            "auto-round",
            32,
            extra_config={
                "model.language_model.layers.0.linear_attn.in_proj_z": {"bits": 16, "data_type": "fp"},
                "model.language_model.layers.2.linear_attn.in_proj_z": {"bits": 4, "sym": False},
                r".*linear_attn\.in_proj_.*": {"bits": 8},
                "lm_head": {"bits": 8, "group_size": 64},
            },
        ),
        {
            "0.linear_attn.in_proj_z": None,
            "2.linear_attn.in_proj_z": partial(as_int, method="gptq"),
            "in_proj": partial(as_int, method="gptq", bits=8, symmetric=True),
            "lm_head": partial(as_int, method="gptq", bits=8, group=64, symmetric=True),
            "proj|mtp.fc": partial(as_int, method="gptq", symmetric=True),
        },
    ),
    "auto-round-gates": (  # the routers and Gated DeltaNet's gates too, which AutoRound takes unless it is told not to
        config_for("auto-round", 32),
        {r"proj|mlp\.gate\.": partial(as_int, method="gptq", symmetric=True)},
    ),
    "compressed-mixed": (
        config_for(
            "compressed-tensors",
            format="mixed-precision",
            kv_cache_scheme={"num_bits": 8, "type": "float"},
            config_groups={
                "rest": {"targets": ["Linear"], "weights": _FP4, "input_activations": _FP4},
                "attention": {
                    "targets": [r"re:model\.language_model\..*self_attn", "re:mtp.*self_attn", "lm_head"],
                    "weights": {"num_bits": 8, "type": "float", "strategy": "channel"},
                    "format": "float-quantized",
                },
                "recurrent": {"targets": ["re:.*linear_attn"], "weights": _INT8, "format": "pack-quantized"},
            },
        ),
        {
            "self_attn|lm_head": partial(as_fp8, rows=1),
            "linear_attn": partial(as_int, method="compressed-tensors", bits=8),
            "proj": partial(as_fp4, modelopt=False),
        },
    ),
    "modelopt": (
        {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": _modelopt_layers()},
        {"attn": as_fp8, "proj|lm_head": partial(as_fp4, modelopt=True)},
    ),
}


def edited(folder, copy, tensors=None, **fields):
    """A copy of a checkpoint, with these tensors in place of its own, and these fields added to its config."""
    shutil.copytree(folder, copy)
    if tensors is not None:
        tensors = {name: tensor.contiguous().clone() for name, tensor in tensors.items()}
        save_file(tensors, copy / "model.safetensors", {"format": "pt"})
    (copy / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | fields))
    return copy


def quantised(model, recipe, folder):
    """In `folder`, "stored" is quantised, and "meant" holds the weights that it stands for. Small matrices stay."""
    torch.manual_seed(0)
    config, quantisers = RECIPES[recipe]
    least_rows = 8 if recipe == "auto-round-gates" else 32
    stored, meant = {}, load_file(model.folder / "model.safetensors")
    for name, tensor in meant.items():
        quantise = next((way for pattern, way in quantisers.items() if re.search(pattern, name)), None)
        is_large = tensor.ndim == 2 and len(tensor) % least_rows == 0 and tensor.shape[1] % 64 == 0
        if quantise and is_large:
            tensors, meant[name] = quantise(tensor)
            stored |= {name.removesuffix("weight") + suffix: part for suffix, part in tensors.items()}
        else:
            stored[name] = tensor
        if name.endswith("k_proj.weight") and recipe in ("modelopt", "compressed-mixed"):
            stored[name.replace("weight" if recipe == "modelopt" else "k_proj.weight", "k_scale")] = torch.ones(1)
    oracle = AutoModelForCausalLM.from_pretrained(edited(model.folder, folder / "meant", meant))
    return replace(
        model, folder=edited(model.folder, folder / "stored", stored, quantization_config=config), oracle=oracle
    )
