"""Packs one matrix with each format's own library. See README.md."""

import importlib.util
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import torch
from compressed_tensors.compressors.pack_quantized.base import PackedQuantizationCompressor
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from safetensors.torch import save_file
from transformers.integrations.finegrained_fp8 import Fp8Quantize


def one_module(package, path):
    """These packages' own imports need a GPU and an older transformers."""
    root = Path(importlib.util.find_spec(package).origin).parent
    spec = importlib.util.spec_from_file_location(path, root / path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


torch.manual_seed(0)
codes, zeros = torch.randint(16, (64, 256)), torch.randint(1, 16, (64, 4))
scales = (torch.rand(64, 4) / 50 + 0.01).half()
linear = torch.nn.Linear(256, 64, bias=False).requires_grad_(False)
linear.weight.copy_((codes - zeros.repeat_interleave(64, 1)) * scales.float().repeat_interleave(64, 1))
out = {"int4.codes": codes.byte(), "int4.zeros": zeros.byte(), "int4.scales": scales}

gptq = one_module("auto_gptq", "nn_modules/qlinear/qlinear_cuda.py").QuantLinear(4, 64, 256, 64, False)
gptq.pack(linear, scales.float(), zeros.float(), None)
out |= {f"gptq.{name}": tensor for name, tensor in gptq.state_dict().items()}

utilities = MagicMock(get_best_device=lambda: "cpu", try_import=lambda name: (None, ""))
sys.modules |= {f"awq.utils.{name}": utilities for name in ("module", "utils", "packing_utils")}
awq = one_module("awq", "modules/linear/gemm.py").WQLinear_GEMM.from_linear(linear, 4, 64, False, scales.T, zeros.T)
out |= {f"awq.{name}": tensor for name, tensor in awq.state_dict().items()}

scheme = QuantizationScheme(targets=["Linear"], weights=QuantizationArgs(num_bits=4, group_size=64, symmetric=False))
state = {"weight": linear.weight.data, "weight_scale": scales, "weight_zero_point": (zeros - 8).to(torch.int8)}
out |= {f"compressed-tensors.{k}": v for k, v in PackedQuantizationCompressor.compress(state, scheme).items()}

out["fp8.original"] = original = (torch.randn(64, 256) * torch.rand(64, 1) * torch.rand(256)).bfloat16()
quantiser = SimpleNamespace(quantization_config=SimpleNamespace(weight_block_size=(32, 128), scale_fmt="float"))
out |= Fp8Quantize(quantiser).convert({"fp8.weight": [original]})
save_file(
    {name: tensor.contiguous().clone() for name, tensor in out.items()}, Path(__file__).with_name("matrix.safetensors")
)
