"""Rounds a product's inputs to FP8, for the tensor cores that multiply FP8 by FP8."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.kernels.gpu import FUSED_ARITHMETIC
from engine.kernels.gpu.minifloats import LARGEST_FP8, to_fp8
from engine.kernels.quantized import FP8

_INPUTS_PER_PROGRAM = 2048


@triton.jit(do_not_specialize=["num_rows"])
def _quantize_rows(
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    num_rows: int,
    WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    GROUPS: tl.constexpr,
) -> None:
    row, groups = tl.program_id(0).to(tl.int64), tl.program_id(1) * GROUPS + tl.arange(0, GROUPS)
    columns = groups[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    source, inside = x + tl.minimum(row, num_rows - 1) * WIDTH, columns < WIDTH
    values = tl.load(source + columns, inside, other=0.0).to(tl.float32)
    # A NaN must reach the scale, and the maximum would lose it.
    sizes = tl.where(values == values, tl.abs(values), float("inf"))
    scale = tl.maximum(tl.max(sizes, axis=1), 1e-30) / LARGEST_FP8
    tl.store(scales + groups * tl.num_programs(0) + row, scale, groups * GROUP < WIDTH)
    tl.store(codes + row * WIDTH + columns, to_fp8(values * (1 / scale)[:, None]), inside)


def round_to_fp8(x: Tensor, group_size: int) -> tuple[Tensor, Tensor]:
    """Codes, and scales as [groups, rows]. With a `group_size` of 0, a row is one group.

    The last row is repeated up to a multiple of 4 rows, which cuBLAS wants.
    """
    (rows, width), padded = x.shape, len(x) + -len(x) % 4
    group = group_size or triton.next_power_of_2(width)
    groups, at_once = triton.cdiv(width, group), max(_INPUTS_PER_PROGRAM // group, 1)
    codes = x.new_empty(padded, width, dtype=torch.uint8)
    scales = x.new_empty(groups, padded, dtype=torch.float32)
    _quantize_rows[padded, triton.cdiv(groups, at_once)](
        *(x, codes, scales, rows, width, group, at_once),
        num_warps=4 if group <= 4096 else 8,
        **FUSED_ARITHMETIC,
    )
    return codes.view(FP8), scales
