"""What Ray runs in each worker for `transport --as-sm86`. It is a file of its own, so that they import little.

It starts CUDA before Ray has chosen the worker's GPU, so all of them take the first.
"""

from coppice_kernels.fused.as_sm86 import run_as_sm86


def set_up() -> None:
    run_as_sm86(whole_gpu=True)
