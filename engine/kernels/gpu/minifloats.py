"""Floats of 8 bits, converted by hand on cards that cannot do it themselves."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import target_info

from engine.kernels import quantized

LARGEST_FP8 = tl.constexpr(quantized.LARGEST_FP8)


def as_bytes_if_fp8(tensor: Tensor) -> Tensor:
    """Kernels take a uint8 tensor for one of FP8."""
    return tensor.view(torch.uint8) if tensor.dtype == quantized.FP8 else tensor


@triton.jit
def from_fp8(codes: tl.tensor) -> tl.tensor:
    """Decodes to float16, which has the same fields and a larger bias."""
    if target_info.cuda_capability_geq(8, 9):
        return codes.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    bits = codes.to(tl.uint16)
    halves = ((bits & 0x80) << 8 | (bits & 0x7F) << 7).to(tl.uint16)
    return halves.to(tl.float16, bitcast=True) * 256


@triton.jit
def to_fp8(x: tl.tensor) -> tl.tensor:
    """The code of the nearest value, or of the even one of two. What is too large is clipped."""
    wide = x.to(tl.float32)
    if target_info.cuda_capability_geq(8, 9):
        return wide.to(tl.float8e4nv).to(tl.uint8, bitcast=True)
    size = tl.minimum(tl.abs(wide), LARGEST_FP8)
    exponent = tl.maximum(size.to(tl.int32, bitcast=True) >> 23, 127 - 6)
    # A float this large has steps of FP8's own size, so the addition does the rounding.
    rounded = size + ((exponent + 20) << 23).to(tl.float32, bitcast=True)
    code = (rounded.to(tl.int32, bitcast=True) & 0x1F) + ((exponent - (127 - 6)) << 3)
    return (code | ((wide.to(tl.int32, bitcast=True) >> 24) & 0x80)).to(tl.uint8)
