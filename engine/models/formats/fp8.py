"""FP8 and other weights of one byte, with a scale for the whole, each output, or each block."""

from typing import Any

import torch
from torch import Tensor

from engine.kernels.quantized import (
    FP8,
    INPUTS_MULTIPLE,
    Encoding,
    Kind,
    Part,
    QuantizedWeight,
    Weight,
    take_part,
)
from engine.layers.context import Scope, Shape
from engine.models.formats.tensors import FLOATS, Floats, count_groups, mismatch, read_typed
from engine.models.refusals import refuse, refuse_unless

# Both multiply the codes, despite the second's name.
_SCALE_NAMES = "weight_scale", "weight_scale_inv"
_KINDS: dict[torch.dtype, Kind] = {FP8: "fp8", torch.int8: "int8"}

# How many outputs and inputs share a scale.
Block = tuple[int, int]


class Fp8(Floats):
    names = "fp8", "fbgemm_fp8"

    def __init__(self, settings: dict[str, Any]) -> None:
        refuse_unless("fmt", settings.get("fmt"), (None, "e4m3"))
        self._blocks = [as_block(size)] if (size := settings.get("weight_block_size")) else []
        self.encoding = Encoding("fp8", self._blocks[0][1] if self._blocks else None)

    def read_matrix(self, module: Scope, shape: Shape, part: Part) -> Weight:
        if weight := read_scaled(module, shape, self._blocks):
            return take_part(weight, part)
        return super().read_matrix(module, shape, part)


def as_block(sizes: list[int]) -> Block:
    outputs, inputs = sizes
    if min(sizes) < 1 or inputs % INPUTS_MULTIPLE:
        refuse("size of a quantized group", sizes)
    return outputs, inputs


def read_scaled(module: Scope, shape: Shape, blocks: list[Block]) -> QuantizedWeight | None:
    """None if the module has no scales. `blocks` are the sizes that the config allows."""
    name = next((name for name in _SCALE_NAMES if module.shape_of(name) is not None), None)
    if name is None:
        return None
    codes = read_typed(module, "weight", tuple(_KINDS), *shape)
    scales, group_size = read_scales(module, name, shape, blocks)
    return QuantizedWeight(
        kind=_KINDS[codes.dtype], codes=codes, scales=scales, group_size=group_size
    )


def read_scales(module: Scope, name: str, shape: Shape, blocks: list[Block]) -> tuple[Tensor, int]:
    """The scales as [outputs, groups], and the size of a group."""
    (*stack, outputs, inputs), stored = shape, module.shape_of(name)
    scales = read_typed(module, name, (*FLOATS, torch.float8_e8m0fnu), *stored or ())
    scales = scales if scales.dtype.itemsize == 2 else scales.float()
    if scales.numel() == 1:  # It may serve a whole stack of experts.
        scales = scales.reshape(()).expand(stack)
    for height, width in (*blocks, (1, inputs), (outputs, inputs)):
        grid = *stack, count_groups(outputs, height), count_groups(inputs, width)
        # Writers differ in which axes of length 1 they keep.
        if [size for size in grid if size > 1] == [size for size in scales.shape if size > 1]:
            by_output = scales.reshape(grid).repeat_interleave(height, -2)[..., :outputs, :]
            return by_output, min(width, inputs)
    raise mismatch(module, name, f"has shape {list(scales.shape)}")
