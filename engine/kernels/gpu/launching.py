"""The options that every Triton kernel is launched with."""

from functools import cache

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

# Triton's default differs between its releases, and results should not.
FUSED_ARITHMETIC = {"enable_fp_fusion": True}


@cache
def overlapping(device: torch.device) -> dict[str, bool]:
    """The options of a kernel that calls `await_inputs`.

    From Hopper on, such a kernel is started while the one before it still runs. That hides the
    gaps between a layer's small kernels, which are much of a step that has few rows.
    """
    overlaps = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (9, 0)
    return FUSED_ARITHMETIC | {"launch_pdl": overlaps, "OVERLAPS": overlaps}


@triton.jit
def await_inputs(OVERLAPS: tl.constexpr) -> None:
    """Call it before writing anything, and before reading what the kernel before may write."""
    if OVERLAPS:
        gdc_wait()
        gdc_launch_dependents()
