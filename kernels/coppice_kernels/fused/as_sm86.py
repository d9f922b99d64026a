"""Running an RTX A6000's kernels on a Hopper GPU, for tests and benchmarks.

Triton lowers each kernel as it would for sm_86, with Ampere's tensor-core instructions, and assembles that PTX for the
GPU at hand. Tilings are those for an A6000's shared memory. This shows whether the A6000's code is right and how it
compares, not how long it takes there. cuBLAS keeps its own kernels.
"""

import os
from pathlib import Path
from typing import Any

import torch
import triton
from triton.backends.nvidia.compiler import CUDABackend

from . import hardware


def run_as_sm86(*, whole_gpu: bool) -> None:
    """Call before any kernel is launched. Grids are for an A6000's multiprocessors, or for all of this GPU's."""
    os.environ["TRITON_OVERRIDE_ARCH"] = "sm86"
    cache = Path(triton.knobs.cache.dir)
    if cache.name != "as-sm86":  # a child process inherits it
        os.environ["TRITON_CACHE_DIR"] = str(cache / "as-sm86")  # these binaries fit no A6000
    make_ptx = CUDABackend.make_ptx

    def make_ampere_ptx(backend: Any, module: Any, metadata: Any, options: Any, capability: int) -> str:
        ptx: str = make_ptx(backend, module, metadata, options, 86)
        assert "wgmma" not in ptx
        return ptx

    CUDABackend.make_ptx = make_ampere_ptx
    card = hardware.A6000
    if whole_gpu:
        card = card._replace(multiprocessors=torch.cuda.get_device_properties().multi_processor_count)
    hardware.pretended = card
