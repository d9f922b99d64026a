"""Programmatic dependent launch: from sm_90 on, a kernel may start while the one before it drains.

A kernel launched with `launch_pdl=hardware(...).overlaps` must call `await_inputs` before it touches memory or returns.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def await_inputs() -> None:
    if tl.target_info.cuda_capability_geq(9, 0):
        gdc_wait()
        gdc_launch_dependents()
