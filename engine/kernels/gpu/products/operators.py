"""Products that one of torch's own operators computes."""

import math
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from engine.kernels.experts import Routing
from engine.kernels.gpu import FUSED_ARITHMETIC
from engine.kernels.gpu.minifloats import as_bytes_if_fp8
from engine.kernels.gpu.products.rounding import round_to_fp8
from engine.kernels.gpu.products.stored import StoredWeight, read_tile

_LINES, _DEPTH = 32, 256


@triton.jit
def _dequantize(
    values: tl.tensor,
    scales: tl.tensor,
    offsets: tl.tensor,
    output_scales: tl.tensor,
    floats: tl.tensor,
    outputs: int,
    inputs: int,
    KIND: tl.constexpr,
    GROUP: tl.constexpr,
    PIECE: tl.constexpr,
    LINES: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    lines = tl.program_id(1).to(tl.int64) * LINES + tl.arange(0, LINES)
    start, is_line = tl.program_id(0) * DEPTH, (lines < outputs)[:, None]
    place = values, scales, offsets, 0, lines, start, outputs, inputs
    tile = read_tile(*place, GROUP, PIECE, DEPTH, floats.dtype.element_ty, KIND)
    if output_scales is not None:
        tile *= tl.load(output_scales + lines[:, None], is_line, other=0.0)
    depth = start + tl.arange(0, DEPTH)[None, :]
    tl.store(floats + lines[:, None] * inputs + depth, tile, is_line & (depth < inputs))


@dataclass(frozen=True)
class Cublas:
    """Quantized weights are first written out as floats, which pays only with many rows."""

    name = "cublas"
    rounds_inputs = False

    def multiply(self, weight: StoredWeight, x: Tensor, routing: Routing | None = None) -> Tensor:
        floats, (outputs, inputs) = weight.values, weight.shape
        if weight.kind != "float":
            floats = x.new_empty(outputs, inputs)
            _dequantize[triton.cdiv(inputs, _DEPTH), triton.cdiv(outputs, _LINES)](
                *(as_bytes_if_fp8(weight.values), weight.scales, weight.offsets),
                *(weight.output_scales, floats, outputs, inputs, weight.kind, weight.group_size),
                *(math.gcd(weight.group_size, _DEPTH), _LINES, _DEPTH),
                **FUSED_ARITHMETIC,
            )
        return functional.linear(x, floats, weight.bias)


@dataclass(frozen=True)
class GroupedMM:
    """Experts in bfloat16."""

    name = "grouped_mm"
    rounds_inputs = False

    def multiply(self, weight: StoredWeight, x: Tensor, routing: Routing | None = None) -> Tensor:
        assert routing is not None
        output = torch._grouped_mm(x.flatten(0, 1), weight.values.mT, routing.extents)
        if weight.bias is not None:
            output += weight.bias.index_select(0, routing.experts.flatten())
        return output.unflatten(0, x.shape[:2])


@dataclass(frozen=True)
class ScaledMM:
    """FP8 weights with a scale for each output, or for each 128 of its inputs."""

    name = "scaled_mm"
    rounds_inputs = True

    def multiply(self, weight: StoredWeight, x: Tensor, routing: Routing | None = None) -> Tensor:
        by_output = weight.scales if weight.group_size else weight.output_scales
        assert by_output is not None
        codes, scales = round_to_fp8(x, weight.group_size)
        by_row = scales.T if weight.group_size else scales.view(-1, 1)
        operands = codes, weight.values.T, by_row, by_output, weight.bias
        output = torch._scaled_mm(
            *operands, out_dtype=x.dtype, use_fast_accum=not weight.group_size
        )
        return output[: len(x)]
